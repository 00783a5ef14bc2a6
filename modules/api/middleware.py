"""The middleware for all requests, the web page's included. The classes are in the order in which they run."""

import asyncio
import json
from http import HTTPStatus
from typing import NoReturn
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.api.access import API_ROOTS, IDENTITY_KEY, OLLAMA_ROOT, AccessPolicy, route_path
from modules.api.endpoints import body_too_large, max_body_bytes, read_bytes, replaying
from modules.api.errors import error_response, no_such_route, with_anthropic_errors, with_ollama_errors
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.users import Identity, Permission, require
from modules.isolation.child import first_of
from modules.serving.metrics import CANCELLED, Monitor, RequestStats
from modules.serving.request_context import (
    RequestContext,
    current_request,
    login_revoked,
    new_request_id,
    showing_to,
    working_for,
)
from modules.serving.request_queue import RequestQueue, shutting_down

# An operator needs these to clear a full queue.
_UNQUEUED_PATHS = ("/v1/internal/model/load", "/v1/internal/model/unload", "/v1/internal/stop-generation")

_ROUTE_LABELS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/v1/grammar/check": "grammar_check",
    "/api/chat": "ollama_chat",
    "/api/generate": "ollama_generate",
    "/api/embed": "embeddings",
}

_SECURITY_HEADERS = {
    # No image that a reply names is fetched from another host, and no other site may frame the page.
    "Content-Security-Policy": "img-src 'self' data: blob:; media-src 'self' data: blob:; frame-src 'none'; "
    "connect-src 'self'; frame-ancestors 'self'; form-action 'self'",
    "Referrer-Policy": "same-origin",  # A link in a reply must not give the share link away.
}
# These routes may replace the caller's login, so a revocation must not cancel them.
_LOGIN_PATHS = ("/login", "/page/account/password", "/page/account/create")
_GRADIO = "/gradio_api/"
_PAGE_ROUTES = ("/page/", _GRADIO)


class SubpathMiddleware:
    """Serves everything under --subpath, whether or not the proxy in front strips it."""

    def __init__(self, app: ASGIApp, subpath: str) -> None:
        self._app = app
        self._subpath = subpath

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._subpath:
            if scope["path"] == self._subpath:  # The page's URLs are relative, so they need the trailing slash.
                query = scope["query_string"].decode("latin-1")
                await RedirectResponse(f"{self._subpath}/{'?' * bool(query)}{query}")(scope, receive, send)
                return
            if not scope["path"].startswith(f"{self._subpath}/"):
                scope["path"] = self._subpath + scope["path"]
            scope["root_path"] = self._subpath
        await self._app(scope, receive, send)


class TrackingMiddleware:
    """Gives each request its id, turns any failure into a coded error, and records requests that generate nothing."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        context = RequestContext(
            _route_label(route_path(scope)), new_request_id(Headers(scope=scope).get("x-request-id"))
        )
        if route_path(scope).startswith(OLLAMA_ROOT):
            send = with_ollama_errors(send)
        observer = _RequestObserver(context, scope, receive, send)
        with working_for(context):
            try:
                await self._app(scope, observer.receive, observer.send)
            except Exception as error:
                coded = as_coded(error)
                if not context.is_answering:  # Otherwise the connection is closed with the answer unfinished.
                    send_error = with_anthropic_errors(observer.send) if context.route == "messages" else observer.send
                    with showing_to(scope.get(IDENTITY_KEY)):
                        await error_response(coded)(scope, observer.receive, send_error)
            finally:
                if observer.should_record:
                    self._monitor.record(observer.final_stats())
                context.is_over = True


class _RequestObserver:
    """Watches one request's ASGI messages to learn how it ended."""

    def __init__(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        self._context = context
        self._scope = scope
        self._receive = receive
        self._send = send
        self._stats = RequestStats(context.route, texts={"request": f"{scope['method']} {scope['path']}"})
        self._is_api_call = (path := route_path(scope)).startswith(API_ROOTS) and path != "/v1/internal/health"
        self._is_abandoned = False
        self._is_refused = False
        self._error_body = b""

    @property
    def should_record(self) -> bool:
        """False for generations, which the generator records, and for read-only routes, which clients poll."""
        is_poll = self._scope["method"] != "POST" and not self._is_refused
        return self._is_api_call and not is_poll and not self._context.num_replies

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._context.is_answering:
            self._is_abandoned = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["X-Request-ID"] = self._context.request_id
            self._context.is_answering = True
            self._is_refused = self._is_api_call and message["status"] >= HTTPStatus.BAD_REQUEST
        elif self._is_refused:
            self._error_body += message.get("body", b"")
        await self._send(message)

    def final_stats(self) -> RequestStats:
        if self._is_abandoned or not self._context.is_answering:
            self._stats.end(CANCELLED)
        elif self._error_body:  # Read from the response, so that it does not matter who wrote the error.
            error = json.loads(self._error_body)["error"]
            self._stats.end(error["code"])
            self._stats.texts["error"] = error["message"]
        else:
            self._stats.end("ok")
        return self._stats


def _route_label(path: str) -> str:
    return _ROUTE_LABELS.get(path, "embeddings" if path.endswith("/embeddings") else "other")


class AccessMiddleware:
    """Identifies the caller, enforces the access policy and the size of the body, and adds security headers."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy, has_page: bool) -> None:
        self._app = app
        self._policy = policy
        self._has_page = has_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await RequestBodyLimitMiddleware(self._handle, max_body_bytes(scope))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                if path == "/" or path.startswith(_PAGE_ROUTES):  # The browser's cache outlasts a logout.
                    headers.setdefault("Cache-Control", "no-store")
            await send(message)

        request, path = Request(scope, receive), route_path(scope)
        permission = self._policy.routes.needed_for(path)
        is_own_page = self._policy.origin_policy.check(request.headers)
        identity = scope[IDENTITY_KEY] = await self._identify(request, path, permission, is_own_page)
        if identity is None and self._is_page_navigation(request, path):
            login = f"{self._policy.subpath}/login{'?' * bool(request.url.query)}{request.url.query}"
            await RedirectResponse(login, HTTPStatus.SEE_OTHER)(scope, receive, send)
            return
        _authorize(request, path, permission, identity)
        context = current_request()
        if identity and context:
            context.user = identity.user
            if self._policy.accounts.is_locked and path not in _LOGIN_PATHS:
                context.revocation = self._policy.accounts.revocation(identity)
        if identity and path.startswith(_GRADIO) and self._policy.accounts.is_locked:
            receive = await self._check_gradio_event(request, path, identity)
        with showing_to(identity, is_foreign_page=not is_own_page):
            answering = self._app(scope, receive, send_with_headers)
            if context and context.revocation:
                await first_of(answering, _fail_on_revocation(context, context.revocation))
            else:
                await answering

    async def _identify(
        self, request: Request, path: str, permission: Permission | None, is_own_page: bool
    ) -> Identity | None:
        if not is_own_page and not path.startswith((*API_ROOTS, "/health", "/extensions/")):
            raise GramaryeError(ErrorCode.FORBIDDEN, "Pages from another site may use only the API.")
        is_open = permission is Permission.PUBLIC or self._is_page_navigation(request, path)
        try:
            # A proxy may send its own HTTP Basic login, which must neither block our login page nor count as a wrong
            # guess.
            return await self._policy.accounts.identify(request, is_own_page, may_use_password=not is_open)
        except GramaryeError:
            if is_open:
                return None
            raise

    def _is_page_navigation(self, request: Request, path: str) -> bool:
        is_navigation = request.method == "GET" and "text/html" in request.headers.get("accept", "")
        return self._has_page and is_navigation and path in ("/", "/docs")

    async def _check_gradio_event(self, request: Request, path: str, identity: Identity) -> Receive:
        """Refuses an event for another user's page. Returns a `receive` that gives the body again."""
        page_ids = request.query_params.getlist("session_hash")
        page_ids += [path.rpartition("/")[2]] * path.startswith(f"{_GRADIO}heartbeat/")
        body = await read_bytes(request)
        try:
            event = json.loads(body or b"{}", object_hook=_refuse_file_references)
        except (ValueError, RecursionError) as error:  # Gradio's parser might accept the body without our checks.
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The event is not readable JSON.") from error
        page_ids += [event.get("session_hash", "")] if isinstance(event, dict) else []
        for page_id in filter(None, page_ids):
            self._policy.claim_page(str(page_id), identity)
        return replaying(body, request.receive)


async def _fail_on_revocation(context: RequestContext, revocation: asyncio.Event) -> NoReturn:
    await revocation.wait()
    if context.is_answering and context.is_admitted:  # The generator ends this stream, with an error event.
        await asyncio.Event().wait()
    raise login_revoked()


def _authorize(request: Request, path: str, permission: Permission | None, identity: Identity | None) -> None:
    require(permission or Permission.USER, identity)
    if identity:
        _check_page_user(request, path, identity)
    if permission is None and path.startswith(_GRADIO):  # Gradio's file routes would fetch any URL, for instance.
        raise GramaryeError(ErrorCode.FORBIDDEN, "This route of Gradio's is closed.")
    if permission is None:
        raise no_such_route(request.scope, None)
    length = request.headers.get("content-length", "")
    # Starlette's limit would answer this case itself, in plain text and with no error code.
    if length.isdecimal() and int(length) > max_body_bytes(request.scope):
        raise body_too_large(request.scope)


def _check_page_user(request: Request, path: str, identity: Identity) -> None:
    """static/session.js sends the user for whom a tab was opened, and reloads the tab if this check fails."""
    if (name := request.headers.get("x-page-user")) is not None and unquote(name) != identity.name:
        raise GramaryeError(ErrorCode.UNAUTHORIZED, "This page was opened by another user. Reload it.")
    # An API key has no files of its own, so in the page it would edit the owner's.
    if path.startswith(_PAGE_ROUTES) and not (identity.name or identity.is_owner):
        raise GramaryeError(ErrorCode.FORBIDDEN, "An API key is for the API. Log in to use the page.")


def _refuse_file_references(value: dict[str, object]) -> dict[str, object]:
    """Refuses a Gradio file reference, since Gradio would fetch or copy the file before any handler runs."""
    if isinstance(value.get("path"), str) and value.keys() & {"meta", "url"}:
        raise GramaryeError(ErrorCode.FORBIDDEN, "An event may not name a file or an address.")
    return value


class QueueMiddleware:
    """Gives each request that may have to wait a place in the queue, before its body is read."""

    def __init__(self, app: ASGIApp, queue: RequestQueue) -> None:
        self._app = app
        self._queue = queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = current_request()
        if context is None or not _needs_queue_place(scope):
            await self._app(scope, receive, send)
            return
        with self._queue.admit(context.user):
            context.is_admitted = True
            await first_of(self._app(scope, receive, send), self._fail_on_shutdown(context))

    async def _fail_on_shutdown(self, context: RequestContext) -> NoReturn:
        await self._queue.closed.wait()
        if context.is_answering:  # A stream gets its last event when its model is unloaded.
            await asyncio.Event().wait()
        raise shutting_down()


def _needs_queue_place(scope: Scope) -> bool:
    path = route_path(scope)
    if scope["method"] == "POST":
        return path.startswith(API_ROOTS) and path not in _UNQUEUED_PATHS
    return path.startswith("/v1/models/")
