"""The routes that report on the server and its models: /health, /metrics and /v1/models."""

import time
from http import HTTPStatus

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse, PlainTextResponse, Response

from modules.api.access import IDENTITY_KEY
from modules.api.errors import error_body
from modules.models.matching import best_matches
from modules.serving.hosted_model import ModelStatus
from modules.serving.request_context import model_name, redact, without_loading
from modules.serving.services import Services


class ModelRoutes:
    def __init__(self, services: Services) -> None:
        self._host = services.host
        self._metrics = services.monitor.metrics
        self._started_at = int(time.time())
        self.router = router = APIRouter()
        router.head("/health", include_in_schema=False)(self.health)
        for path in ("/health", "/v1/internal/health"):
            router.get(path, summary="The state of the server and its models")(self.health)
        router.get("/v1/models", summary="The models that the caller can ask for, loaded ones first")(self.models)
        router.get("/v1/models/{name:path}", summary="One model")(self.model)
        router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)(self.metrics)

    async def health(self, request: Request) -> Response:
        status = self._host.status()
        body = _health_of(status) | {"models": list(map(_health_of, self._host.statuses()))}
        if request.scope[IDENTITY_KEY] is None:  # Names, paths and errors need a login.
            body = {"status": status.state}
        is_healthy = status.state in ("ready", "idle", "no_model")
        return JSONResponse(body, HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(self) -> Response:
        return Response(await self._metrics.render(self._host.statuses()), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": list((await self._entries()).values())})

    async def model(self, name: str) -> Response:
        """Unlike a generation request, this never loads a model."""
        entries = await self._entries()
        if len(matches := best_matches(name, entries)) == 1:
            return JSONResponse(entries[matches[0]])
        with without_loading():
            found, _ = await self._host.find(name)
            # The entries are read again, since the model may have finished loading meanwhile.
            return JSONResponse((await self._entries())[model_name(found)])

    async def _entries(self) -> dict[str, dict[str, object]]:
        """One entry for each model and each of its aliases."""
        loaded, on_disk = await self._host.offered()
        facts = {name: model_facts(s) for s in loaded if s.name for name in (model_name(s.name), *s.aliases)}
        facts |= {name: {"root": name, "status": "unloaded", "purpose": None} for name in on_disk}
        common = {"object": "model", "created": self._started_at, "owned_by": "gramarye"}
        return {name: {"id": name, **common, **each} for name, each in facts.items()}


def model_facts(status: ModelStatus) -> dict[str, object]:
    name = status.name and model_name(status.name)
    facts: dict[str, object] = {"root": name, "status": status.state, "purpose": status.purpose}
    if info := status.info:
        facts |= {"loader": info.loader, "device": info.device, "loras": status.loras, "vision": info.sees}
        facts |= {"context_length": info.context_length, "embedding_dimensions": info.embedding_width}
    return facts


def _health_of(status: ModelStatus) -> dict[str, object]:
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
