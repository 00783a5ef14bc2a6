"""The routes that list, load and unload models."""

import asyncio
import time
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.api.errors import error_body
from modules.api.reading import read_body
from modules.catalog.host import ModelHost
from modules.catalog.hosted import LoadRequest, ModelStatus
from modules.catalog.model_settings import checked
from modules.contracts.errors import ErrorCode, GramaryeError


class LoadBody(BaseModel):
    model_name: str
    args: dict[str, Any] | None = Field(None, max_length=1000)
    keep_others: bool = False
    save_settings: bool = False


class UnloadBody(BaseModel):
    model_name: str | None = None


class ModelRoutes:
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._started_at = int(time.time())
        self.router = APIRouter()
        self.router.api_route("/health", methods=["GET", "HEAD"])(self.health)
        self.router.get("/v1/models")(self.models)
        self.router.get("/v1/models/{name:path}")(self.model)
        self.router.get("/v1/internal/model/list")(self.available)
        self.router.post("/v1/internal/model/load")(self.load)
        self.router.post("/v1/internal/model/unload")(self.unload)

    async def health(self) -> Response:
        status = self._host.status()
        body = _state(status) | {"models": list(map(_state, self._host.statuses()))}
        is_healthy = status.state in ("ready", "idle", "no_model")
        return JSONResponse(body, HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(self._entries().values())})

    async def model(self, name: str) -> Response:
        entries = self._entries()
        return JSONResponse(entries.get(name) or entries[(await self._host.find(name))[0]])

    async def available(self) -> Response:
        return JSONResponse({"model_names": await asyncio.to_thread(self._host.planner.available_models)})

    async def load(self, request: Request) -> Response:
        """The load goes on if the client leaves."""
        body = await read_body(request, LoadBody)
        values = checked(body.args or {}, self._host.planner.registry)
        if values.get("trust_remote_code"):
            message = "A request cannot allow a model's own code. Start the server with --trust-remote-code."
            raise GramaryeError(ErrorCode.FORBIDDEN, message, "args")
        model = self._host.load(LoadRequest(body.model_name, values, body.keep_others, body.save_settings))
        await asyncio.wait([model.loading])
        if model.loading.cancelled():
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, "A later load or unload took the place of this one.")
        if model.error:
            raise model.error.with_traceback(None)
        return JSONResponse("OK")

    async def unload(self, request: Request) -> Response:
        await self._host.unload((await read_body(request, UnloadBody)).model_name)
        return JSONResponse("OK")

    def _entries(self) -> dict[str, dict[str, object]]:
        """An alias has the limits of the model behind it."""
        return {
            name: {"id": name, "object": "model", "created": self._started_at, "owned_by": "gramarye", **_facts(status)}
            for status in self._host.statuses()
            if status.name and status.state != "failed"
            for name in (status.name, *status.aliases)
        }


def _facts(status: ModelStatus) -> dict[str, object]:
    facts: dict[str, object] = {"root": status.name, "status": status.state, "purpose": status.purpose}
    if info := status.info:
        facts |= {"loader": info.loader, "device": info.device, "loras": status.loras}
        facts |= {"context_length": info.context_length, "embedding_dimensions": info.embedding_width}
    return facts


def _state(status: ModelStatus) -> dict[str, object]:
    body: dict[str, object] = {"status": status.state, "model": status.name, "worker_pid": status.worker_pid}
    if status.info:
        body["warnings"] = status.info.warnings
    if status.progress:
        body["download"] = {"done_bytes": status.progress.done_bytes, "total_bytes": status.progress.total_bytes}
    if status.state == "failed" and status.error:
        body |= error_body(status.error)
    return body
