"""The login page. It is plain HTML, so that nothing of Gradio is served before a login."""

from http import HTTPStatus
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from modules.api.access import IDENTITY_KEY, AccessPolicy
from modules.api.accounts import KNOWN_BROWSER_SECONDS, LOGIN_SECONDS
from modules.api.endpoints import read_bytes
from modules.contracts.errors import GramaryeError
from modules.webui.markup import render


class LoginRoutes:
    def __init__(self, policy: AccessPolicy) -> None:
        self._accounts = policy.accounts
        self._home = f"{policy.subpath}/"
        self.router = router = APIRouter(include_in_schema=False)
        router.get("/login")(self.form)
        router.post("/login")(self.log_in)
        router.post("/logout")(self.log_out)

    async def form(self, request: Request) -> Response:
        return self._to_page(request) if request.scope[IDENTITY_KEY] else HTMLResponse(render("login", "page", "", ""))

    async def log_in(self, request: Request) -> Response:
        fields = dict(parse_qsl((await read_bytes(request)).decode(errors="replace")))
        name, is_browser = fields.get("username", "").strip(), "text/html" in request.headers.get("accept", "")
        try:
            identity = self._accounts.log_in(name, fields.get("password", "").strip(), request.cookies)
        except GramaryeError as error:
            if not is_browser:
                raise
            return HTMLResponse(render("login", "page", name, error.message), error.code.status)
        response = self._to_page(request) if is_browser else JSONResponse({"success": True})
        is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        cookie = self._accounts.cookie_for(identity)
        response.set_cookie(self._accounts.cookie_name, cookie, LOGIN_SECONDS, secure=is_secure, httponly=True)
        known = self._accounts.known_browser_cookie(name)
        response.set_cookie(*known, KNOWN_BROWSER_SECONDS, path=f"{self._home}login", secure=is_secure, httponly=True)
        return response

    async def log_out(self) -> Response:
        response = RedirectResponse(f"{self._home}login", HTTPStatus.SEE_OTHER)
        response.delete_cookie(self._accounts.cookie_name)
        return response

    def _to_page(self, request: Request) -> Response:
        query = request.url.query
        return RedirectResponse(f"{self._home}{'?' * bool(query)}{query}", HTTPStatus.SEE_OTHER)
