"""The models as Ollama's API lists, shows, loads and unloads them."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fastapi import Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from modules.api.replies import Json
from modules.api.translation import WireModel
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, ModelInfo
from modules.models.inspection.report import ModelReport
from modules.models.matching import best_matches, is_name_for
from modules.models.ollama_store import Modelfile, find_ollama_model, ollama_models
from modules.serving.hosted_model import ModelStatus
from modules.serving.request_context import may_load_models, model_name, without_loading
from modules.serving.services import Services

logger = logging.getLogger(__name__)

_MAX_LISTING_SECONDS = 1  # A model whose headers are not read by then is listed with fewer details.
_NEVER = "2262-01-01T00:00:00+00:00"  # Ollama's command line shows a time this far off as "Forever".
_NO_MODELFILE = Modelfile("", [], {})


class ShowBody(WireModel):
    model: str = ""
    name: str = Field("", description="The older name of model.")


@dataclass(frozen=True)
class _OllamaEntry:
    name: str
    report: ModelReport | None  # None until its headers are read, and for an outside engine.
    status: ModelStatus | None = None  # Set if it is loaded.

    @property
    def info(self) -> ModelInfo | None:
        return self.status.info if self.status else None

    @property
    def architecture(self) -> str:
        return (self.report and self.report.architecture) or "unknown"

    @property
    def context_length(self) -> int | None:
        """The context length on this server, and not the trained one, since apps fill the context that is reported."""
        if self.info:
            return self.info.context_length
        return (self.report.memory or self.report).context_length if self.report else None

    def details(self) -> Json:
        report = self.report or ModelReport(Path())
        return {
            "parent_model": "",
            "format": report.format or "",
            "family": report.architecture or "",
            "families": list(filter(None, [report.architecture])),
            "parameter_size": _count_text(report.footprint.num_parameters) if report.footprint else "",
            "quantization_level": report.quantization or "",
        }


class OllamaModels:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._host = services.host
        self._started_at = datetime.now(UTC).timestamp()

    async def load(self, asked: str | None) -> tuple[str, Modelfile]:
        name, _ = await self._host.find(asked)
        files = [path for status in self._host.statuses() if status.name == name for path in status.files]
        return await asyncio.to_thread(_with_modelfile, asked or name, name, files)

    async def unload(self, asked: str | None) -> str:
        if not may_load_models():
            raise GramaryeError(ErrorCode.FORBIDDEN, "Only the server's owner may unload a model, and no other site.")
        loaded, on_disk = await self._host.offered()
        names = {name: each.name for each in loaded if each.name for name in (each.name, *each.aliases)}
        if len(matches := best_matches(asked or "", [*names, *on_disk])) != 1:
            message = f"No one model is named {(asked or '')[:200]}. Name one from /api/ps."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        if matches[0] in names:
            await self._host.unload(names[matches[0]])
        return names.get(matches[0], matches[0])

    async def tags(self) -> Response:
        loaded, on_disk = await self._host.offered()
        if on_disk:
            with suppress(TimeoutError):  # The headers are still read in the background, for the next request.
                await asyncio.wait_for(self._services.inventory.read(), _MAX_LISTING_SECONDS)
        reports = self._services.inventory.reports
        models = [*_loaded_models(loaded), *(_OllamaEntry(name, reports.get(name)) for name in on_disk)]
        return JSONResponse({"models": await asyncio.to_thread(lambda: list(map(self._entry, models)))})

    async def running(self) -> Response:
        with without_loading():
            loaded, _ = await self._host.offered()
        models = [_OllamaEntry(model_name(s.name), s.report, s) for s in loaded if s.name and s.state == "ready"]
        return JSONResponse({"models": await asyncio.to_thread(lambda: list(map(self._running_entry, models)))})

    async def show(self, body: ShowBody, _: Request) -> Response:
        model = await self._find(asked := body.model or body.name)
        report, info = model.report, model.info
        if report and report.error:
            raise report.error.with_traceback(None)
        _name, modelfile = await asyncio.to_thread(_with_modelfile, asked, model.name, [report.path] if report else [])
        chat_format = (info.chat_format if info else report and report.chat_format) or ChatFormat()
        parameters = modelfile.parameters | ({"num_ctx": model.context_length} if model.context_length else {})
        lines = [f"{name} {json.dumps(each)}" for name, value in parameters.items() for each in _as_list(value)]
        return JSONResponse(
            {
                "modelfile": "\n".join([f"FROM {model.name}", *(f"PARAMETER {line}" for line in lines), ""]),
                "parameters": "\n".join(lines),
                "template": chat_format.template or "",
                "system": modelfile.system,
                "messages": modelfile.messages,
                "details": model.details(),
                "model_info": _model_info(model),
                "capabilities": await self._capabilities(model, chat_format),
                "modified_at": (await asyncio.to_thread(self._entry, model))["modified_at"],
            }
        )

    async def _find(self, asked: str) -> _OllamaEntry:
        """The model that a request with this name would get."""
        loaded, on_disk = await self._host.offered()
        models = {model.name: model for model in _loaded_models(loaded)}
        if len(matches := best_matches(asked, [*models, *on_disk])) != 1:
            with without_loading():
                matches = [model_name((await self._host.find(asked))[0])]
            models = {model.name: model for model in _loaded_models(self._host.statuses())}
        name = matches[0]
        return models.get(name) or _OllamaEntry(name, await self._services.inventory.report(name, {}))

    async def _capabilities(self, model: _OllamaEntry, chat_format: ChatFormat) -> list[str]:
        """Every language model can call tools here, if need be through generic instructions."""
        if (source := model.status or model.report) and source.purpose == "embedding":
            return ["embedding"]
        sees = bool((seer := model.info or model.report) and seer.sees)
        thinks = await self._services.generator.preparer.can_think(chat_format)
        return ["completion", "tools", *["vision"] * sees, *["thinking"] * thinks]

    def _entry(self, model: _OllamaEntry) -> Json:
        num_bytes, modified = self._size_and_time(model)
        return {
            "name": model.name,
            "model": model.name,
            "modified_at": datetime.fromtimestamp(modified, UTC).isoformat(),
            "size": model.report.footprint.weight_bytes if model.report and model.report.footprint else num_bytes,
            "digest": hashlib.sha256(f"{model.name} {modified}".encode(errors="replace")).hexdigest(),
            "details": model.details(),
        }

    def _running_entry(self, model: _OllamaEntry) -> Json:
        entry, memory = self._entry(model), model.report and model.report.memory
        size = memory.needed_bytes if memory else entry["size"]
        is_on_cpu = not model.info or model.info.device == "cpu"
        sizes = {"size": size, "size_vram": 0 if is_on_cpu else size, "context_length": model.context_length}
        return entry | sizes | {"expires_at": _NEVER}

    def _size_and_time(self, model: _OllamaEntry) -> tuple[int, float]:
        try:
            if path := model.report.path if model.report else self._host.planner.local_path(model.name, {}):
                files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
                return sum(file.stat().st_size for file in files), path.stat().st_mtime
        except (GramaryeError, OSError) as error:  # Such as a loaded model whose file was deleted.
            logger.debug("The files of %s cannot be measured: %s", model.name, error)
        return 0, self._started_at


def _loaded_models(statuses: Sequence[ModelStatus]) -> list[_OllamaEntry]:
    """One entry for each model and each of its aliases."""
    return [_OllamaEntry(name, s.report, s) for s in statuses if s.name for name in (model_name(s.name), *s.aliases)]


def _with_modelfile(asked: str, found: str, files: Sequence[Path]) -> tuple[str, Modelfile]:
    """Picks the Modelfile by the requested name, since several Ollama models may share their weights and worker."""
    # For a guest, a name that matches the loaded model means that model, since guests are shown no others.
    is_listed = not may_load_models() and is_name_for(asked, found)
    name = found if is_listed else next(iter(best_matches(asked, ollama_models())), found)
    if (modelfile := _modelfile_of(name, files)) is None:
        return found, _modelfile_of(found, files) or _NO_MODELFILE
    # Only the owner may use the system prompt and example messages of a model that is not loaded.
    if not may_load_models() and modelfile not in (_NO_MODELFILE, _modelfile_of(found, files)):
        message = f"{asked} is not loaded. Name a model from /api/tags, or ask the server's owner to load it."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
    return name, modelfile


def _modelfile_of(name: str, files: Sequence[Path]) -> Modelfile | None:
    model = find_ollama_model(name)
    return model.modelfile() if model and model.path.resolve() in map(Path.resolve, files) else None


def _model_info(model: _OllamaEntry) -> Json:
    footprint = model.report and model.report.footprint
    facts = {
        "general.architecture": model.architecture,
        "general.parameter_count": footprint and footprint.num_parameters,
        f"{model.architecture}.context_length": model.context_length,
        f"{model.architecture}.block_count": footprint and footprint.num_layers,
        f"{model.architecture}.embedding_length": model.info and model.info.embedding_width,
    }
    return {key: value for key, value in facts.items() if value}


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _count_text(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 10**9 else f"{count / 1e6:.2f}M"
