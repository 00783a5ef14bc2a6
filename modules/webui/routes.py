"""The page's own routes, for what Gradio's events do not carry. Gradio's file routes stay closed."""

import asyncio
import json
import secrets
from collections import defaultdict
from http import HTTPStatus
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, quote

from cachetools import TTLCache
from fastapi import APIRouter, Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, RedirectResponse, Response

from modules.api.access import IDENTITY_KEY, AccessPolicy, identity_of
from modules.api.accounts import KNOWN_BROWSER_SECONDS, LOGIN_SECONDS
from modules.api.endpoints import UPLOAD_PATH, read_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.serving.services import Services
from modules.store.named_files import find_named
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.markup import render

_KEPT_BYTES = 256 * 2**20  # For each user.
_KEPT_SECONDS = 600
_LEAST_COST = 2**16  # Bounds the number of small files.


STATIC = Path(__file__).parent / "static"
_MAX_FILE_NAME_CHARACTERS = 255


# MERGED routes: The page's own routes, for what Gradio's events do not carry. Gradio's file routes stay closed.


# MERGED transfers: Files on their way between a browser and a handler. They wait in memory, and only for their own user.  # noqa: E501


class File(NamedTuple):
    name: str
    data: bytes


class FileTransfers:
    def __init__(self) -> None:
        self._by_user: defaultdict[str, TTLCache[str, File]] = defaultdict(_new_shelf)

    def put(self, user: str, file: File) -> str:
        for shelf in self._by_user.values():
            shelf.expire()
        ticket = secrets.token_hex(16)
        self._by_user[user][ticket] = file
        return ticket

    def take(self, user: str, ticket: str) -> File:
        if (file := self._by_user[user].pop(ticket, None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Try again.")
        return file


def _new_shelf() -> TTLCache[str, File]:
    return TTLCache(_KEPT_BYTES, _KEPT_SECONDS, getsizeof=lambda file: min(_KEPT_BYTES, len(file.data) + _LEAST_COST))


# MERGED routes: The page's own routes, for what Gradio's events do not carry. Gradio's file routes stay closed.


def avatar_address(kind: str, picture: Path | None) -> str:
    """It changes with the picture, so that a browser may keep that."""
    if picture is None:
        return ""
    return f"page/avatars/{kind}/{quote(picture.stem, safe='')}?v={picture.stat().st_mtime_ns}"


class PageRoutes:
    def __init__(self, services: Services, transfers: FileTransfers) -> None:
        self._services = services
        self._transfers = transfers
        self.router = router = APIRouter(include_in_schema=False)
        router.get("/page/static/{name}")(self.script)
        router.get("/page/user.js")(self.user)
        router.get("/page/status")(self.status)
        router.post(UPLOAD_PATH)(self.upload)
        router.get("/page/downloads/{ticket}")(self.download)
        router.get("/page/avatars/{kind}/{name}")(self.avatar)

    async def script(self, name: str) -> Response:
        path = find_named(STATIC, name, (".js",), "script")
        return FileResponse(path, media_type="text/javascript", headers={"Cache-Control": "no-cache"})

    async def user(self, request: Request) -> Response:
        """A module, so that the page knows whose it is before any of its scripts runs."""
        source = f"export const name = {json.dumps(identity_of(request.scope).name)};"
        return Response(source, media_type="text/javascript")

    async def status(self, request: Request) -> Response:
        status = self._services.host.status()
        identity, html = identity_of(request.scope), render("page", "model_state", status)
        return JSONResponse({"state": status.state, "html": html, "name": identity.name, "isOwner": identity.is_owner})

    async def upload(self, request: Request, name: str) -> Response:
        file = File(name[-_MAX_FILE_NAME_CHARACTERS:], await read_bytes(request))
        return JSONResponse({"ticket": self._transfers.put(identity_of(request.scope).user, file)})

    async def download(self, request: Request, ticket: str) -> Response:
        name, data = self._transfers.take(identity_of(request.scope).user, ticket)
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
        return Response(data, media_type="application/octet-stream", headers=headers)

    async def avatar(self, request: Request, kind: Literal["characters", "personas"], name: str) -> Response:
        data = self._services.data.of(identity_of(request.scope).user)
        library = CharacterLibrary(data.characters) if kind == "characters" else PersonaLibrary(data.personas)
        if (picture := await asyncio.to_thread(library.avatar, name)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "It has no picture.")
        return Response(
            picture, media_type="image/png", headers={"Cache-Control": "private, max-age=86400", "Vary": "Cookie"}
        )


# MERGED login: The login page. It is plain HTML, so that nothing of Gradio is served before a login.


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
