"""The page's HTTP side: scripts, file transfers, avatars and guests' quotas."""

import asyncio
import json
import secrets
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from cachetools import TTLCache
from fastapi import APIRouter, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from modules.api.access import IDENTITY_KEY, identity_of
from modules.api.endpoints import UPLOAD_PATH, read_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Identity
from modules.serving.services import Services
from modules.store.database import MeteredDatabase
from modules.store.named_files import find_named
from modules.store.paths import UserData
from modules.store.pictures import media_type_of
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.store.quota import Quota, charging

_MAX_PENDING_BYTES = 256 * 2**20  # For each user.
_PENDING_SECONDS = 600
_BYTES_PER_FILE = 2**16  # Added to each file's size, to limit the number of small files.
STATIC = Path(__file__).parent / "static"
_MAX_FILE_NAME_CHARACTERS = 255


class File(NamedTuple):
    name: str
    data: bytes


class FileTransfers:
    """Uploads and downloads that wait in memory between a route and a handler, each for its own user only.

    gr.UploadButton and gr.DownloadButton are not used, because Gradio's file routes serve any cached file to anyone who
    knows its path. Those routes stay closed.
    """

    def __init__(self) -> None:
        self._by_user: defaultdict[str, TTLCache[str, File]] = defaultdict(_new_cache)

    def put(self, user: str, file: File) -> str:
        """Returns the ticket with which the file can be taken, once."""
        for cache in self._by_user.values():
            cache.expire()
        ticket = secrets.token_hex(16)
        self._by_user[user][ticket] = file
        return ticket

    def take(self, user: str, ticket: str) -> File:
        if (file := self._by_user[user].pop(ticket, None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That file is no longer waiting. Try again.")
        return file


class PageRoutes:
    def __init__(self, services: Services, transfers: FileTransfers) -> None:
        self._services = services
        self._transfers = transfers
        self.router = router = APIRouter(include_in_schema=False)
        router.get("/page/static/{name}")(self.script)
        router.get("/page/user.js")(self.user)
        router.post(UPLOAD_PATH)(self.upload)
        router.get("/page/downloads/{ticket}")(self.download)
        router.get("/page/avatars/{kind}/{name}")(self.avatar)

    async def script(self, name: str) -> Response:
        path = find_named(STATIC, name, (".js",), "script")
        return FileResponse(path, media_type="text/javascript", headers={"Cache-Control": "no-cache"})

    async def user(self, request: Request) -> Response:
        """Sent as a JavaScript module, so that the page knows its user before any of its scripts runs."""
        identity = identity_of(request.scope)
        source = f"export const name = {json.dumps(identity.name)}, isOwner = {json.dumps(identity.is_owner)};"
        return Response(source, media_type="text/javascript")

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
        return picture_response(picture)


class Quotas:
    """The storage quota of each guest."""

    def __init__(self, limit: int, data: UserData, database: MeteredDatabase) -> None:
        self._limit = limit
        self._data = data
        self._database = database
        self._by_user: dict[str, Quota] = {}

    def of(self, identity: Identity | None) -> Quota | None:
        """None for the owner, who has no limit, and for an API key, which can store nothing."""
        if identity is None or identity.is_owner or not identity.name:
            return None
        if (user := identity.user) not in self._by_user:
            measure_rows = partial(self._database.bytes_of, user)
            self._by_user[user] = Quota(self._limit, self._data.folders_of(user), measure_rows)
        return self._by_user[user]


class QuotaMiddleware:
    """Charges whatever a request stores to its user's quota."""

    def __init__(self, app: ASGIApp, quotas: Quotas) -> None:
        self._app = app
        self._quotas = quotas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with charging(self._quotas.of(scope.get(IDENTITY_KEY))):
            await self._app(scope, receive, send)


def picture_response(data: bytes) -> Response:
    """A cacheable response. The server must have encoded the picture, and its URL must change with its content."""
    headers = {
        "Cache-Control": "private, max-age=86400, immutable",
        "Vary": "Cookie, Authorization",  # So that the next user of this browser does not get it from the cache.
        "X-Content-Type-Options": "nosniff",
        "Cross-Origin-Resource-Policy": "same-origin",
    }
    return Response(data, media_type=media_type_of(data), headers=headers)


def avatar_url(kind: str, picture: Path | None) -> str:
    """The URL changes with the picture, so a browser may cache it."""
    if picture is None:
        return ""
    return f"page/avatars/{kind}/{quote(picture.stem, safe='')}?v={picture.stat().st_mtime_ns}"


def _new_cache() -> TTLCache[str, File]:
    return TTLCache(
        _MAX_PENDING_BYTES,
        _PENDING_SECONDS,
        getsizeof=lambda file: min(_MAX_PENDING_BYTES, len(file.data) + _BYTES_PER_FILE),
    )
