"""Finds the model that a request means, by its name, an alias or the default."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

from cachetools import TTLCache
from huggingface_hub import constants

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.contracts.loader import Purpose
from modules.models.inspection.report import join_names
from modules.models.inventory import file_stamp
from modules.models.matching import is_full_name_for
from modules.models.ollama_store import ollama_folders
from modules.models.planner import Planner
from modules.serving.hosted_model import HostedModel
from modules.serving.request_context import may_load_models, model_name

# Cached misses expire, since a change deep inside a model folder, such as a finished download, does not change the file
# stamps that are watched.
_KEPT_SECONDS = 2
_MAX_NAMES = 256
_MAX_NAME_CHARACTERS = 256


class ModelRouter:
    def __init__(
        self,
        models: Callable[[], Sequence[HostedModel]],
        load_on_demand: Callable[[str, str], HostedModel],
        planner: Planner,
        aliases: Mapping[str, str | None],
        embedding_model: str | None,
    ) -> None:
        self._models = models  # Called again after each await, since models come and go.
        self._load_on_demand = load_on_demand  # Gets the name as it was asked for, and as it is listed.
        self._planner = planner
        self._lookup = ModelLookup(planner)
        self._aliases = aliases
        self._embedding_model = embedding_model

    async def find(self, name: str | None, purpose: Purpose, is_strict: bool) -> tuple[str, Engine]:
        """Returns the model's real name and its engine. Waits while the model loads.

        A model on disk that is named is loaded for the owner, and is an error for anyone else. Any other name gets the
        default model, unless `is_strict`.
        """
        fall_back = partial(_refuse_unknown, name) if is_strict else partial(self._default, name, purpose)
        while (model := await self._named(name) or fall_back()).is_pending or model.successor:
            await asyncio.wait([(model.successor or model).loading])
            if model.is_on_demand and not model.supervisor and (model.error or not self.with_name(model.name)):
                break  # Its load failed or was cancelled, and must not begin again.
        if model.supervisor is None:
            error = model.error or GramaryeError(ErrorCode.MODEL_UNLOADED, "Its load was cancelled.")
            raise error.with_traceback(None)
        return model.shown_name, model.supervisor

    async def offered(self) -> tuple[list[HostedModel], list[str]]:
        listed = await asyncio.to_thread(self._planner.available_models) if may_load_models() else []
        models = [model for model in self._reachable() if model.status().state != "failed"]
        known = {name for model in models for name in (model.name, model.canonical_name, *model.aliases)}
        return models, [name for name in listed if name not in known]

    def exactly(self, name: str) -> HostedModel | None:
        """Matches only the model's name or `stable_name` as the caller sees them, and no alias or short form."""
        matches = [
            m for m in self._routable() if name in (m.shown_name, model_name(m.shown_name), model_name(m.stable_name))
        ]
        return min(matches, key=lambda m: (not m.is_pending, not m.is_loaded), default=None)

    def with_name(self, name: str) -> list[HostedModel]:
        found = _find_by_name(self._models(), name)
        return [model for model in self._models() if found and model.name == found.name]

    def _reachable(self) -> list[HostedModel]:
        """For a caller who may not load models, leaves out those without a worker, unless they are default models."""
        defaults = default_candidates(self._models(), "generation")
        return [model for model in self._models() if may_load_models() or model in defaults or not model.is_sleeping]

    def _routable(self) -> list[HostedModel]:
        """Leaves out the on-demand models whose supervisor has given up, so that a request loads them anew."""
        return [m for m in self._reachable() if not (m.is_on_demand and m.supervisor and m.supervisor.failure)]

    async def _named(self, name: str | None) -> HostedModel | None:
        """None if the name means no model on this machine."""
        if not name:
            return None
        model = _find_by_name(self._routable(), name)
        # A guest is shown only the last part of a model's path, so that part must select this model and no other.
        if model and (model.has_full_name(name) or name == model_name(model.name)):
            return model
        target = self._aliases.get(name)
        listed = await self._lookup.listed_matches(target or name)
        model = _find_by_name(self._routable(), name)  # Another request may have begun to load it meanwhile.
        is_listed_in_full = any(is_full_name_for(name, each) for each in listed)
        if model and (model.has_full_name(name) or (model.is_pending and not model.plan) or not is_listed_in_full):
            return model
        if listed:
            return await self._listed(name, listed)
        if target:
            message = f"{name} is an alias of {target}, which is not loaded. Load that model."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        return None

    async def _listed(self, asked: str, names: Sequence[str]) -> HostedModel:
        """The model on disk that was asked for, which may be loaded already under another name."""
        files = [await asyncio.to_thread(self._planner.files_of, name) for name in names]
        for model in self._routable():
            if not model.error and (
                {model.name, model.canonical_name} & {*names} or any(map(model.is_made_from, files))
            ):
                return model
        if not may_load_models():
            message = f"{asked} is not loaded. Name a model from /v1/models, or ask the server's owner to load it."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        if len(names) > 1:
            message = f"{asked} can mean several models. Name one of: {join_names(names)}."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
        return self._load_on_demand(asked, names[0])

    def _default(self, name: str | None, purpose: Purpose) -> HostedModel:
        models = default_candidates(self._models(), purpose)
        default_name = self._embedding_model if purpose == "embedding" else None
        if default_name is None:
            return _default_model(models, name, purpose)
        # Never fall back to a language model: its vectors would end up in the same index as the embedder's.
        default = _find_by_name(self._models(), default_name)
        others = [m for m in models if m.purpose == purpose and not m.error and not m.is_on_demand]
        if not (default or others):
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, f"{default_name} is not loaded. Load an embedding model.")
        return default if default and not (default.error and others) else others[-1]


def _find_by_name(models: Sequence[HostedModel], name: str | None) -> HostedModel | None:
    """Prefers an exact name to a short one, then a loading model to a loaded one, and that to a failed one."""
    matches = [model for model in models if model.has_name(name)]
    return min(matches, key=lambda m: (m.name != name, not m.is_pending, not m.is_loaded), default=None)


def default_candidates(models: Sequence[HostedModel], purpose: Purpose) -> list[HostedModel]:
    """The models that may serve a request without a model name. An on-demand one counts only if no other can."""
    chosen = [model for model in models if not model.is_on_demand]
    if any(not model.error and (purpose == "embedding" or model.purpose != "embedding") for model in chosen):
        return chosen
    on_demand = sorted((model for model in models if model.is_on_demand), key=lambda model: model.purpose != purpose)
    return chosen + on_demand[:1]


def _default_model(models: Sequence[HostedModel], name: str | None, purpose: Purpose) -> HostedModel:
    """The model for a request that names none, or an unknown one. It may still be loading."""
    loaded = [model for model in models if model.is_loaded]
    fitting = [model for model in loaded if model.purpose == purpose]
    for index, model in enumerate(models):
        has_substitute = any(earlier in fitting or (earlier in loaded and not fitting) for earlier in models[:index])
        has_substitute |= any(later.is_switch and not later.error for later in models[index + 1 :])
        # Requests wait for a model switch, but not for its download if another model can answer.
        if model.is_pending and model.is_switch and not (model.progress and has_substitute):
            return model
    pending = [model for model in models if model.is_pending]
    failed = [model for model in reversed(models) if model.error]
    if purpose == "embedding":
        fitting = fitting or loaded
    if name and len(fitting) > 1:
        names = ", ".join(model.shown_name for model in fitting)
        message = f"No model named {name[:200]} is loaded. Name one of: {names}."
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "model")
    if candidates := fitting or pending or failed or loaded:
        return candidates[0]
    message = "No model is loaded. Choose one in the Models tab, or start the server with --model."
    raise GramaryeError(ErrorCode.MODEL_UNLOADED, message)


def _refuse_unknown(name: str | None) -> HostedModel:
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"{name} is no longer loaded. Choose another model.", "model")


class ModelLookup:
    """Caches the names that match no model on disk, since many clients send one such as gpt-4o every time."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        stores = (constants.HF_HUB_CACHE, *(folder / "blobs" for folder in ollama_folders()))
        self._paths = list(map(str, (planner.models_dir, planner.saved.path, *stores)))
        self._missing: TTLCache[str, Hashable] = TTLCache(_MAX_NAMES, _KEPT_SECONDS)

    async def listed_matches(self, asked: str) -> list[str]:
        """As `Planner.listed_matches`. A name is looked for anew as soon as a model or an alias has been added."""
        if (stamps := self._missing.get(asked)) is not None and stamps == self._stamps():
            return []
        stamps, matches = await asyncio.to_thread(lambda: (self._stamps(), self._planner.listed_matches(asked)))
        if not matches and len(asked) <= _MAX_NAME_CHARACTERS:
            self._missing[asked] = stamps
        return matches

    def _stamps(self) -> Hashable:
        return tuple(map(file_stamp, self._paths))
