"""The page's own routes, for what Gradio's events do not carry. Gradio's file routes stay closed."""

import asyncio
import json
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from fastapi import APIRouter, Request
from starlette.responses import FileResponse, JSONResponse, Response

from modules.access.policy import identity_of
from modules.api.reading import UPLOAD_PATH, read_bytes
from modules.api.services import Services
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.characters import CharacterLibrary, PersonaLibrary
from modules.store.named_files import find_named
from modules.webui.markup import render
from modules.webui.transfers import File, Transfers

STATIC = Path(__file__).parent / "static"
_MAX_FILE_NAME_CHARACTERS = 255


def avatar_address(kind: str, picture: Path | None) -> str:
    """It changes with the picture, so that a browser may keep that."""
    if picture is None:
        return ""
    return f"page/avatars/{kind}/{quote(picture.stem, safe='')}?v={picture.stat().st_mtime_ns}"


class PageRoutes:
    def __init__(self, services: Services, transfers: Transfers) -> None:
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
