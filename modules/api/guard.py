"""What every request passes first, the page's included."""

import json
from http import HTTPStatus
from urllib.parse import unquote

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.access.policy import IDENTITY_KEY, AccessPolicy
from modules.access.redaction import showing_to
from modules.api.reading import check_body_size, read_bytes
from modules.api.subpath import route_path
from modules.api.unknown import no_such_route
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity, Permission, require
from modules.operations.visits import current_visit

_HEADERS = {
    # No image that a reply names is fetched from another host, and no other site may frame the page.
    "Content-Security-Policy": "img-src 'self' data: blob:; media-src 'self' data: blob:; frame-src 'none'; "
    "connect-src 'self'; frame-ancestors 'self'; form-action 'self'",
    "Referrer-Policy": "same-origin",  # A link in a reply must not give the share link away.
}
_GRADIO = "/gradio_api/"
_PAGE_ROUTES = ("/page/", _GRADIO)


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
        if identity and (visit := current_visit()):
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
