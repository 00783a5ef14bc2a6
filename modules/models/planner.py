"""From a model's name to a plan that a worker can load: find or download it, gather its settings, inspect it."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from loaders.registry import MMPROJ, NO_PROJECTOR, Registry
from modules.contracts.errors import ErrorCode, GramaryeError, draft_model_error
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.models.downloads.hub_cache import cached_copy, cached_models
from modules.models.downloads.names import is_server_address, refuse_server_address, without_secrets
from modules.models.downloads.transfer import OnProgress, Progress
from modules.models.inspection.inspector import draft_settings, inspect_model
from modules.models.inspection.projector import with_projector_tried
from modules.models.inspection.report import ModelReport
from modules.models.job_process import download, downloaded_copy
from modules.models.locate import find_in_ollama, find_on_disk, list_models, list_stored_models, name_in_store
from modules.models.matching import best_matches
from modules.models.settings import (
    MODEL_DRAFT,
    SERVER_SETTINGS,
    Values,
    draft_name,
    merge_settings,
    to_load_settings,
    validate_settings,
    without_cleared,
)
from modules.models.uses import ModelUses

logger = logging.getLogger(__name__)

INSPECTION_LIMITS = SandboxLimits(seconds=120, stall_seconds=60)  # A network disk may be slow to wake.


class SavedSettings(Protocol):
    """The file that keeps each model's saved settings."""

    path: Path

    def read(self, model: str) -> Values: ...

    def models_with_alias(self, alias: str) -> list[str]: ...

    def write(self, model: str, values: Values) -> None: ...


@dataclass(frozen=True)
class Planner:
    """Knows where models and their settings are, and turns a name into a `LoadPlan`."""

    registry: Registry
    models_dir: Path
    lora_dir: Path
    saved: SavedSettings
    flag_values: Values  # Settings from the command line that apply to every model.
    uses: ModelUses = field(default_factory=ModelUses)

    def available_models(self, named_in: str | None = None) -> list[str]:
        """With `named_in`, it may save time by leaving out models that this text cannot mean."""
        names = [*list_models(self.models_dir), *cached_models(named_in), *list_stored_models(named_in)]
        return list(dict.fromkeys(names))

    def listed_matches(self, asked: str) -> list[str]:
        """The available models that a request's `model` can mean, by their names or their saved aliases."""
        try:
            matches = best_matches(asked, self.available_models(asked))
            return matches or [
                each for each in self.saved.models_with_alias(asked) if each in self.available_models(each)
            ]
        except (GramaryeError, OSError) as error:  # Loaded models must keep serving, as during a file edit.
            logger.warning("The models on disk cannot be looked up: %s", error)
            return []

    def listed_name(self, path: Path) -> str:
        """The name that `available_models` gives to the model at `path`, or else the path itself."""
        if path.parent == self.models_dir:
            return path.name
        return next((name for name in cached_models() if cached_copy(name) == path), str(path))

    def canonical_name(self, name: str) -> str:
        """The name that finds this model from any working folder. Its settings are saved under that name."""
        path = find_on_disk(name, self.models_dir)
        if path is None:
            return without_secrets(name.strip().rstrip("/") if is_server_address(name) else name)
        return path.name if path.parent == self.models_dir else name_in_store(name, self.models_dir) or str(path)

    def values_for(self, name: str, own_values: Values) -> Values:
        """Merges the settings: the saved ones, then the flags, then this load's own. Later ones win."""
        return merge_settings(without_cleared(self.saved_for(name), own_values), self.flag_values, own_values)

    def saved_for(self, name: str) -> Values:
        saved = self.saved.read(self.canonical_name(name))
        try:
            return merge_settings(validate_settings(saved, self.registry))
        except GramaryeError as error:
            message = f"The saved settings of {name} are faulty: {error} Correct {self.saved.path}."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error

    def save(self, name: str, values: Values) -> None:
        """Adds to the settings that are saved already."""
        key, paths = self.canonical_name(name), self.settings_from(values).loras
        if paths:
            values = {**values, "lora": [path.name if path.parent == self.lora_dir else str(path) for path in paths]}
        if os.path.dirname(projector := values.get(MMPROJ.name) or "") and os.path.isfile(projector):
            values = {**values, MMPROJ.name: os.path.abspath(projector)}  # The server may start in another folder.
        if draft := draft_name(values):
            values = {**values, MODEL_DRAFT.name: self.canonical_name(draft)}
        merged = merge_settings(without_cleared(self.saved_for(name), values), values)
        self.saved.write(key, merged | ({"api_key": merged["api_key"].value} if "api_key" in merged else {}))

    def forget(self, name: str) -> None:
        self.saved.write(self.canonical_name(name), {})

    def validate_remote(self, values: Values) -> dict[str, Any]:
        """Validates settings from a request or the page, which may not switch on trust_remote_code."""
        result = validate_settings(values, self.registry)
        if result.get("trust_remote_code") and not self.flag_values.get("trust_remote_code"):
            message = "Only whoever starts the server can allow a model's own code. Start it with --trust-remote-code."
            raise GramaryeError(ErrorCode.FORBIDDEN, message, "args")
        return result

    def settings_from(self, values: Values) -> LoadSettings:
        return to_load_settings(values, self.registry, self.lora_dir)

    def settings_for(self, name: str, values: Values) -> LoadSettings:
        """The load settings, with an Ollama model's projector and adapters, and the draft model if it is downloaded."""
        if model := find_in_ollama(name, self.models_dir):
            values = {**values, "lora": [*map(str, model.adapters), *(values.get("lora") or ())]}
            values[MMPROJ.name] = values.get(MMPROJ.name) or str(model.projector or "")
        return replace(self.settings_from(values), draft_model=self.draft_path(values))

    def draft_path(self, values: Values) -> Path | None:
        """None if there is no draft model, or if it is not downloaded yet."""
        try:
            return self.local_path(name, values) if (name := draft_name(values)) else None
        except GramaryeError as error:
            raise draft_model_error(error) from error

    def is_on_disk(self, name: str, values: Values) -> bool:
        """Whether a load would download nothing."""
        return bool(self.local_path(name, values) and (self.draft_path(values) or not draft_name(values)))

    def files_of(self, name: str) -> tuple[Path, ...]:
        """The model's path and its adapters', as its saved settings have them. Empty if it is not downloaded yet."""
        path = self.local_path(name, {})
        return (path, *self.settings_for(name, self.values_for(name, {MODEL_DRAFT.name: None})).loras) if path else ()

    def local_path(self, name: str, values: Values) -> Path | None:
        """None if the model is not downloaded yet."""
        refuse_server_address(name)
        trust = bool(values.get("trust_remote_code"))
        return find_on_disk(name, self.models_dir) or downloaded_copy(name, self.models_dir, trust)

    async def plan(
        self, name: str, values: Values, on_progress: Callable[[Progress | None], None]
    ) -> tuple[LoadPlan, ModelReport]:
        """Downloads the model if need be, and inspects it. `on_progress` gets None when a download has ended."""
        if unfit := next((each for each in SERVER_SETTINGS if values.get(each)), None):
            message = f"{unfit} is for an outside engine, whose address ends in /v1. Leave it out."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, unfit)
        settings, warnings = await asyncio.to_thread(self.settings_for, name, values), list[str]()
        if (path := await asyncio.to_thread(self.local_path, name, values)) is None:
            on_progress(Progress(0, 0))
            path = await self._download(name, values, on_progress, warnings.append)
            on_progress(None)
        if (draft := draft_name(values)) and not settings.draft_model:
            settings = replace(settings, draft_model=await self._download_draft(draft, values, on_progress))
        # A sandbox keeps the server from growing by the size of each tokenizer that is read.
        async with aclosing(Sandbox(INSPECTION_LIMITS)) as sandbox:
            report = await inspect_in(sandbox, inspect_model, path, self.registry, values.get("loader"), settings)
        if report.error:
            raise report.error
        spec = self.registry.named(str(report.loader))
        report = await asyncio.to_thread(with_projector_tried, replace(report, warnings=(*warnings, *report.warnings)))
        settings = replace(settings, footprint=report.footprint, projector=report.projector, why_blind=report.why_blind)
        return LoadPlan(spec, report.path, settings, report.purpose, self._plan_draft(report, settings)), report

    def _plan_draft(self, report: ModelReport, settings: LoadSettings) -> LoadPlan | None:
        if (draft := report.draft) is None:
            return None
        own = replace(draft_settings(settings, self.registry), footprint=draft.footprint)
        if report.memory:  # Otherwise the draft model would take the memory that the main model's KV cache needs.
            own = replace(own, context_length=report.memory.context_length)
        return LoadPlan(self.registry.named(draft.loader), draft.path, own)

    async def _download_draft(self, name: str, values: Values, on_progress: Callable[[Progress | None], None]) -> Path:
        on_progress(Progress(0, 0))
        try:
            trust = bool(values.get("trust_remote_code"))
            path = await download(name, self.models_dir, on_progress, trust, with_projector=False)
        except GramaryeError as error:
            raise draft_model_error(error) from error
        on_progress(None)
        return path

    async def _download(self, name: str, values: Values, on_progress: OnProgress, warn: Callable[[str], None]) -> Path:
        trust, wanted = bool(values.get("trust_remote_code")), values.get(MMPROJ.name, "").lower() != NO_PROJECTOR
        try:
            return await download(name, self.models_dir, on_progress, trust, with_projector=wanted)
        except GramaryeError as error:
            if (path := await asyncio.to_thread(self.local_path, name, values)) is None:
                raise
            warn(f"The model was downloaded, but its projector was not. {error.message}")
            return path


async def inspect_in(sandbox: Sandbox, inspect: Callable[..., ModelReport], path: Path, *rest: object) -> ModelReport:
    try:
        return await sandbox.run(inspect, path, *rest)
    except SandboxError as error:
        message = f"Reading the headers of {path} {error}. Check the disk, or download the model again."
        raise GramaryeError(ErrorCode.MODEL_INVALID, message) from error
