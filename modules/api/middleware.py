"""What every request passes first, the page's included."""

import asyncio
import json
from http import HTTPStatus
from typing import NoReturn
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.api.access import IDENTITY_KEY, AccessPolicy, route_path
from modules.api.endpoints import check_body_size, read_bytes
from modules.api.errors import error_response, no_such_route, reshaping_errors
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.users import Identity, Permission, require
from modules.isolation.child import first_of
from modules.serving.metrics import CANCELLED, Monitor, RequestStats
from modules.serving.request_context import RequestContext, current_request, new_request_id, showing_to, working_for
from modules.serving.request_queue import RequestQueue, shutting_down

# With these an operator clears a full queue.
_NEVER_REFUSED = ("/v1/internal/model/load", "/v1/internal/model/unload", "/v1/internal/stop-generation")

_ROUTE_LABELS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/v1/grammar/check": "grammar_check",
}

_HEADERS = {
    # No image that a reply names is fetched from another host, and no other site may frame the page.
    "Content-Security-Policy": "img-src 'self' data: blob:; media-src 'self' data: blob:; frame-src 'none'; "
    "connect-src 'self'; frame-ancestors 'self'; form-action 'self'",
    "Referrer-Policy": "same-origin",  # A link in a reply must not give the share link away.
}
_GRADIO = "/gradio_api/"
_PAGE_ROUTES = ("/page/", _GRADIO)


# MERGED queueing: Makes each request that may have to wait take a place in the queue, before its body is read.


class Queueing:
    def __init__(self, app: ASGIApp, queue: RequestQueue) -> None:
        self._app = app
        self._queue = queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = current_request()
        if visit is None or not _may_wait(scope):
            await self._app(scope, receive, send)
            return
        with self._queue.place(visit.user):
            visit.holds_place = True
            await first_of(self._app(scope, receive, send), self._server_stops(visit))

    async def _server_stops(self, visit: RequestContext) -> NoReturn:
        await self._queue.closed.wait()
        if visit.is_answering:  # A stream gets its last event when its model is unloaded.
            await asyncio.Event().wait()
        raise shutting_down()


def _may_wait(scope: Scope) -> bool:
    path = route_path(scope)
    if scope["method"] == "POST":
        return path.startswith("/v1/") and path not in _NEVER_REFUSED
    return path.startswith("/v1/models/")


# MERGED tracking: Gives each request its id, turns any failure into a coded error, and records requests that led to no reply.  # noqa: E501


class Tracking:
    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        visit = RequestContext(
            _route_label(route_path(scope)), new_request_id(Headers(scope=scope).get("x-request-id"))
        )
        exchange = _Exchange(visit, scope, receive, send)
        with working_for(visit):
            try:
                await self._app(scope, exchange.receive, exchange.send)
            except Exception as error:
                coded = as_coded(error)
                if not visit.is_answering:  # Otherwise the connection is closed with the answer unfinished.
                    send_error = reshaping_errors(exchange.send) if visit.route == "messages" else exchange.send
                    with showing_to(scope.get(IDENTITY_KEY)):
                        await error_response(coded)(scope, exchange.receive, send_error)
            finally:
                if exchange.is_worth_recording:
                    self._monitor.record(exchange.report())
                visit.is_over = True


class _Exchange:
    """Watches one request's messages."""

    def __init__(self, visit: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        self._visit = visit
        self._scope = scope
        self._receive = receive
        self._send = send
        self._report = RequestStats(visit.route, texts={"request": f"{scope['method']} {scope['path']}"})
        self._is_api_call = (path := route_path(scope)).startswith("/v1/") and path != "/v1/internal/health"
        self._is_abandoned = False
        self._is_refused = False
        self._error_body = b""

    @property
    def is_worth_recording(self) -> bool:
        """Replies are recorded by the generator, and clients poll the routes that only read."""
        is_poll = self._scope["method"] != "POST" and not self._is_refused
        return self._is_api_call and not is_poll and not self._visit.num_replies

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._visit.is_answering:
            self._is_abandoned = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["X-Request-ID"] = self._visit.request_id
            self._visit.is_answering = True
            self._is_refused = self._is_api_call and message["status"] >= HTTPStatus.BAD_REQUEST
        elif self._is_refused:
            self._error_body += message.get("body", b"")
        await self._send(message)

    def report(self) -> RequestStats:
        if self._is_abandoned or not self._visit.is_answering:
            self._report.end(CANCELLED)
        elif self._error_body:  # Read from the wire, so that it does not matter who wrote the error.
            error = json.loads(self._error_body)["error"]
            self._report.end(error["code"])
            self._report.texts["error"] = error["message"]
        else:
            self._report.end("ok")
        return self._report


def _route_label(path: str) -> str:
    return _ROUTE_LABELS.get(path, "embeddings" if path.endswith("/embeddings") else "other")


# MERGED guard: What every request passes first, the page's included.


class Guard:
    def __init__(self, app: ASGIApp, policy: AccessPolicy, has_page: bool) -> None:
        self._app = app
        self._policy = policy
        self._has_page = has_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if path == "/" or path.startswith(_PAGE_ROUTES):  # The browser's cache outlasts a logout.
                    headers.setdefault("Cache-Control", "no-store")
            await send(message)

        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, path = Request(scope, receive), route_path(scope)
        permission = self._policy.routes.needed_for(path)
        identity = scope[IDENTITY_KEY] = self._identify(request, path, permission)
        if identity is None and self._should_see_login(request, path):
            login = f"{self._policy.subpath}/login{'?' * bool(request.url.query)}{request.url.query}"
            await RedirectResponse(login, HTTPStatus.SEE_OTHER)(scope, receive, send)
            return
        _check(request, path, permission, identity)
        if identity and (visit := current_request()):
            visit.user = identity.user
        if identity and path.startswith(_GRADIO) and self._policy.accounts.is_locked:
            receive = await self._check_event(request, path, identity)
        with showing_to(identity):
            await self._app(scope, receive, send_with_headers)

    def _identify(self, request: Request, path: str, permission: Permission | None) -> Identity | None:
        is_own_page = self._policy.sources.check(request.headers)
        if not is_own_page and not path.startswith(("/v1/", "/health", "/extensions/")):
            raise GramaryeError(ErrorCode.FORBIDDEN, "Pages from another site may use only the API.")
        is_open = permission is Permission.PUBLIC or self._should_see_login(request, path)
        try:
            # A proxy may send a login of its own, which must neither hide ours nor count as a wrong guess.
            return self._policy.accounts.identify(request, may_use_cookie=is_own_page, may_use_password=not is_open)
        except GramaryeError:
            if is_open:
                return None
            raise

    def _should_see_login(self, request: Request, path: str) -> bool:
        is_navigation = request.method == "GET" and "text/html" in request.headers.get("accept", "")
        return self._has_page and is_navigation and path in ("/", "/docs")

    async def _check_event(self, request: Request, path: str, identity: Identity) -> Receive:
        """Returns what the body can be read from once more."""
        page_ids = request.query_params.getlist("session_hash")
        page_ids += [path.rpartition("/")[2]] * path.startswith(f"{_GRADIO}heartbeat/")
        body = await read_bytes(request)
        try:
            event = json.loads(body or b"{}", object_hook=_without_files)
        except (ValueError, RecursionError) as error:  # Gradio's parser might get further than this one.
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The event is not readable JSON.") from error
        page_ids += [event.get("session_hash", "")] if isinstance(event, dict) else []
        for page_id in filter(None, page_ids):
            self._policy.claim_page(str(page_id), identity)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        return receive


def _check(request: Request, path: str, permission: Permission | None, identity: Identity | None) -> None:
    require(permission or Permission.USER, identity)
    if identity:
        _check_page_user(request, path, identity)
    if permission is None and path.startswith(_GRADIO):  # Its file routes would fetch any URL, for instance.
        raise GramaryeError(ErrorCode.FORBIDDEN, "This route of Gradio's is closed.")
    if permission is None:
        raise no_such_route(request.scope, None)
    if (length := request.headers.get("content-length", "")).isdecimal():
        check_body_size(path, int(length))


def _check_page_user(request: Request, path: str, identity: Identity) -> None:
    """static/session.js names the user for whom a tab was opened, and reloads the tab when that is refused."""
    if (name := request.headers.get("x-page-user")) is not None and unquote(name) != identity.name:
        raise GramaryeError(ErrorCode.UNAUTHORIZED, "This page was opened by another user. Reload it.")
    if path.startswith(_PAGE_ROUTES) and not (identity.name or identity.is_owner):  # It would edit the owner's files.
        raise GramaryeError(ErrorCode.FORBIDDEN, "An API key is for the API. Log in to use the page.")


def _without_files(value: dict[str, object]) -> dict[str, object]:
    """Gradio would fetch or copy whatever such a value names, before any handler is asked."""
    if isinstance(value.get("path"), str) and value.keys() & {"meta", "url"}:
        raise GramaryeError(ErrorCode.FORBIDDEN, "An event may not name a file or an address.")
    return value
