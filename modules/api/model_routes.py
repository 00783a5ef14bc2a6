"""The routes that list, load and unload models."""

import asyncio
import time
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.api.access import IDENTITY_KEY
from modules.api.endpoints import add_post
from modules.api.errors import error_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.locate import list_models
from modules.models.settings import checked
from modules.serving.hosted_model import LoadRequest, ModelStatus
from modules.serving.request_context import model_name, redact
from modules.serving.services import Services
from modules.store.prompts import read_instruction_template


class LoadBody(BaseModel):
    model_name: str
    args: dict[str, Any] | None = Field(None, max_length=1000)
    keep_others: bool = False
    save_settings: bool = False
    instruction_template: str | None = Field(None, description="A file in instruction-templates, as the override.")
    instruction_template_str: str | None = Field(None, description="Jinja text, as the template override.")


class LoraBody(BaseModel):
    lora_names: list[str]


class UnloadBody(BaseModel):
    model_name: str | None = None


class ModelRoutes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._host = services.host
        self._started_at = int(time.time())
        self.router = router = APIRouter()
        router.head("/health", include_in_schema=False)(self.health)
        for path in ("/health", "/v1/internal/health"):
            router.get(path, summary="The state of the server and its models")(self.health)
        router.get("/v1/models", summary="The loaded models and their aliases")(self.models)
        router.get("/v1/models/{name:path}", summary="One loaded model")(self.model)
        router.get("/v1/internal/model/info", summary="The main model and its adapters")(self.info)
        router.get("/v1/internal/model/list", summary="The models that can be loaded")(self.available)
        router.get("/v1/internal/lora/list", summary="The adapters that can be loaded")(self.available_loras)
        add_post(router, "/v1/internal/model/load", LoadBody, self.load, "Load a model")
        add_post(router, "/v1/internal/model/unload", UnloadBody, self.unload, "Unload one model, or all")
        add_post(router, "/v1/internal/lora/load", LoraBody, self.load_loras, "Load the main model with these adapters")
        router.post("/v1/internal/lora/unload", summary="Load the main model without adapters")(self.unload_loras)

    async def health(self, request: Request) -> Response:
        status = self._host.status()
        body = _state(status) | {"models": list(map(_state, self._host.statuses()))}
        if request.scope[IDENTITY_KEY] is None:  # Names, paths and errors are not for strangers.
            body = {"status": status.state}
        is_healthy = status.state in ("ready", "idle", "no_model")
        return JSONResponse(body, HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list(self._entries().values())})

    async def model(self, name: str) -> Response:
        entries = self._entries()
        return JSONResponse(entries.get(name) or entries[model_name((await self._host.find(name))[0])])

    async def available(self) -> Response:
        return JSONResponse({"model_names": await asyncio.to_thread(self._host.planner.available_models)})

    async def info(self) -> Response:
        """text-generation-webui's clients take the text "None" for no model."""
        status = self._host.status()
        name = model_name(status.name) if status.name and status.state != "failed" else "None"
        return JSONResponse({"model_name": name, "lora_names": status.loras, **_facts(status)})

    async def available_loras(self) -> Response:
        return JSONResponse({"lora_names": await asyncio.to_thread(list_models, self._host.planner.lora_dir)})

    async def load(self, body: LoadBody, _: Request) -> Response:
        template = body.instruction_template_str
        if body.instruction_template and not template:
            data = self._services.data
            template = await asyncio.to_thread(read_instruction_template, data, body.instruction_template)
        values = self._host.planner.checked_remote(
            (body.args or {}) | ({"chat_template": template} if template else {})
        )
        if override := values.get("chat_template"):
            await self._services.responder.check_override(override)
        return await self._load(LoadRequest(body.model_name, values, body.keep_others, body.save_settings))

    async def unload(self, body: UnloadBody, _: Request) -> Response:
        await self._host.unload(body.model_name)
        return JSONResponse("OK")

    async def load_loras(self, body: LoraBody, _: Request) -> Response:
        return await self._reload_with(body.lora_names)

    async def unload_loras(self) -> Response:
        return await self._reload_with([])

    async def _reload_with(self, lora_names: list[str]) -> Response:
        loras, request = checked({"lora": lora_names}, self._host.planner.registry), await self._host.main_request()
        values = {**(request.values or {}), **loras}
        return await self._load(replace(request, values=values, keep_others=True, should_save=False))

    async def _load(self, request: LoadRequest) -> Response:
        """The load goes on if the client leaves."""
        model = self._host.load(request)
        await asyncio.wait([model.loading])
        if model.loading.cancelled():
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, "A later load or unload took the place of this one.")
        if model.error:
            raise model.error.with_traceback(None)
        return JSONResponse("OK")

    def _entries(self) -> dict[str, dict[str, object]]:
        """An alias has the limits of the model behind it."""
        return {
            name: {"id": name, "object": "model", "created": self._started_at, "owned_by": "gramarye", **_facts(status)}
            for status in self._host.statuses()
            if status.name and status.state != "failed"
            for name in (model_name(status.name), *status.aliases)
        }


def _facts(status: ModelStatus) -> dict[str, object]:
    name = status.name and model_name(status.name)
    facts: dict[str, object] = {"root": name, "status": status.state, "purpose": status.purpose}
    if info := status.info:
        facts |= {"loader": info.loader, "device": info.device, "loras": status.loras}
        facts |= {"context_length": info.context_length, "embedding_dimensions": info.embedding_width}
    return facts


def _state(status: ModelStatus) -> dict[str, object]:
    name = status.name and model_name(status.name)
    body: dict[str, object] = {"status": status.state, "model": name, "worker_pid": status.worker_pid}
    if status.info:
        body["warnings"] = list(map(redact, status.info.warnings))
    if status.replicas:
        body["replicas"] = [vars(replica) for replica in status.replicas]
    if status.progress:
        body["download"] = {"done_bytes": status.progress.done_bytes, "total_bytes": status.progress.total_bytes}
    if status.state == "failed" and status.error:
        body |= error_body(status.error)
    return body
