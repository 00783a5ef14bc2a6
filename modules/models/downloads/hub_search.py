"""Searches Hugging Face, and lists a repository's quantizations with their sizes. It writes nothing to the cache.

The requests are those of huggingface_hub's `list_models`, `model_info`, `list_repo_refs` and `auth_check`, sent through
its async client. Most of those functions take no timeout, and `list_models` sleeps between retries, for up to minutes.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from huggingface_hub import ModelInfo, constants, errors, get_async_session, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.downloads.hub import connection_fault, explain_refusal
from modules.models.downloads.names import HubName, is_plain_path, parse_hub_name
from modules.models.downloads.projector_names import projectors_for
from modules.models.downloads.selection import GgufVariant, Listing, NoModelError, gguf_models, select, tag_of

logger = logging.getLogger(__name__)

MAX_QUERY_LENGTH = 200
MAX_RESULTS = 30
TIMEOUT_SECONDS = 15
_NUM_ASKED = 100  # More than are shown, since other kinds of models are left out afterwards.
_MAX_BRANCHES = 16
_FIELDS = ("downloads", "gated", "lastModified", "likes", "pipeline_tag", "tags")
_EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")
_TEXT_TASKS = (None, "text-generation", "text2text-generation", "image-text-to-text", "any-to-any", *_EMBEDDING_TASKS)
_FORMAT_TAGS = ("gguf", "exl2", "exl3", "gptq", "awq", "safetensors")  # The first that a repository has is shown.
_OTHER_RUNTIMES = frozenset({"mlx", "diffusers"})
_OWN_FORMATS = ("exl2", "exl3", "gptq")  # Other quantized safetensors load with transformers.

_Get = Callable[[str, Mapping[str, Any]], Awaitable[Any]]


@dataclass(frozen=True)
class FoundRepo:
    id: str
    format: str
    is_for_embeddings: bool
    is_gated: bool
    downloads: int
    likes: int
    updated: datetime | None


@dataclass(frozen=True)
class HubVariant:
    """One set of weights in a repository."""

    name: str  # The name by which to download and load it.
    label: str
    format: str
    weight_bytes: int  # 0 if the hub does not say, as some mirrors do not.
    num_shards: int
    projector_bytes: int = 0
    num_parameters: int = 0  # Set only for weights that are not quantized.
    gguf: GgufVariant | None = None
    is_complete: bool = True


@dataclass(frozen=True)
class RepoVariants:
    variants: list[HubVariant]  # The smallest first.
    why_locked: str = ""  # Set if the repository is gated, and this server may not download from it.


async def search(query: str, is_gguf_only: bool) -> list[FoundRepo]:
    """The language and embedding models whose names match: an exact id first, then the most downloaded."""
    query = " ".join(query.split())
    if len(query) > MAX_QUERY_LENGTH:
        raise GramaryeError(ErrorCode.TOO_LARGE, f"A search has at most {MAX_QUERY_LENGTH} characters. Shorten it.")
    if wanted := parse_hub_name(query):  # A pasted link.
        query = wanted.repo_id
    parameters = {"search": query, "filter": "gguf" * is_gguf_only, "sort": "downloads", "limit": _NUM_ASKED}
    async with _asking_hub() as get:
        items = await get("", {name: value for name, value in parameters.items() if value} | {"expand": _FIELDS})
        found = filter(None, (_found(_model_info(item)) for item in items))
        return sorted(found, key=lambda repo: repo.id.casefold() != query.casefold())[:MAX_RESULTS]


async def list_variants(repo_id: str) -> RepoVariants:
    """Lists the variants on the main branch, or else on the other branches, as most ExLlama models need."""
    if parse_hub_name(repo_id) != HubName(repo_id):
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, f"{repo_id[:200]} is not a Hugging Face id. Search again.")
    async with _asking_hub(repo_id) as get:
        info = _model_info(await get(f"/{repo_id}", {"blobs": True}))
        try:
            variants = _variants_in(repo_id, info)
        except NoModelError:
            if not (variants := await _variants_of_branches(get, repo_id)):
                raise
        variants.sort(key=lambda variant: (not variant.is_complete, variant.weight_bytes))
        return RepoVariants(variants, await _why_locked(get, repo_id) if info.gated else "")


def _model_info(answer: Mapping[str, Any]) -> ModelInfo:
    return ModelInfo(**answer)  # type: ignore[no-untyped-call]


def _found(info: ModelInfo) -> FoundRepo | None:
    """Returns None for a repository that no loader can open."""
    tags = set(info.tags or ())
    kind = next((tag for tag in _FORMAT_TAGS if tag in tags), "")
    is_other = bool(tags & _OTHER_RUNTIMES) or "peft" in tags if kind != "gguf" else "diffusers" in tags
    if (tags and not kind) or is_other or info.pipeline_tag not in _TEXT_TASKS or not parse_hub_name(info.id):
        return None
    counts = int(info.downloads or 0), int(info.likes or 0)
    return FoundRepo(
        info.id, kind, info.pipeline_tag in _EMBEDDING_TASKS, bool(info.gated), *counts, info.last_modified
    )


def _variants_in(repo_id: str, info: ModelInfo, branch: str = "") -> list[HubVariant]:
    """Lists the variants in one revision. Raises, with the cause, if there are none."""
    sizes = {file.rfilename: int(file.size or 0) for file in info.siblings or () if is_plain_path(file.rfilename)}
    ggufs = [] if branch else gguf_models(sizes)
    variants = [_gguf_variant(repo_id, model, ggufs, sizes) for model in ggufs]
    if not variants or any(name.endswith(".safetensors") for name in sizes):
        try:
            variants += _folder_variant(repo_id, info, branch, sizes)
        except GramaryeError as error:
            if not variants:
                raise
            logger.debug("Only the GGUF files of %s can be used: %s", repo_id, error)
    return variants


def _gguf_variant(repo_id: str, model: GgufVariant, models: list[GgufVariant], sizes: dict[str, int]) -> HubVariant:
    tag = tag_of(model, models)
    # A file name may have characters that owner/name:tag does not allow.
    name = f"{repo_id}:{tag}" if parse_hub_name(f"{repo_id}:{tag}") else f"hf://{repo_id}/{quote(model.files[0])}"
    projectors = projectors_for(model.files[0], sizes, is_one_repository=True)
    return HubVariant(
        name,
        tag,
        "gguf",
        sum(sizes.get(file, 0) for file in model.files),
        len(model.files),
        sizes[projectors[0]] if projectors else 0,
        gguf=model,
        is_complete=all(file in sizes for file in model.files),
    )


def _folder_variant(repo_id: str, info: ModelInfo, branch: str, sizes: dict[str, int]) -> list[HubVariant]:
    """The weights that the repository's id alone stands for, unless those are a GGUF file."""
    # The index files are hidden so that `select` reads nothing, and goes by the shards' names.
    names = [name for name in sizes if not name.endswith((".index.json", "modules.json"))]
    selection = select(Listing(repo_id, names, lambda _: b"{}"))
    if not selection.supporting:
        return []
    if not any(name.rpartition("/")[2] == "config.json" for name in selection.supporting):
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{repo_id} is a LoRA adapter, and no model. Search for its base.")
    method = str(((info.config or {}).get("quantization_config") or {}).get("quant_method") or "").lower()
    method = method or next((tag for tag in _OWN_FORMATS if tag in (info.tags or ())), "")
    weight_bytes = sum(sizes[name] for name in selection.weights)
    num_parameters = int(info.safetensors.total) if info.safetensors else weight_bytes // 2
    variant = HubVariant(
        f"{repo_id}:{branch}" if branch else repo_id,
        branch or method.upper() or "Original weights",
        method if method in _OWN_FORMATS else "safetensors",
        weight_bytes,
        len(selection.weights),
        num_parameters=0 if method else num_parameters,
    )
    return [variant]


async def _variants_of_branches(get: _Get, repo_id: str) -> list[HubVariant]:
    async def variants_of(branch: str) -> list[HubVariant]:
        info = _model_info(await get(f"/{repo_id}/revision/{quote(branch, safe='')}", {"blobs": True}))
        try:
            return _variants_in(repo_id, info, branch)
        except GramaryeError as error:
            logger.debug("The branch %s of %s has no model: %s", branch, repo_id, error)
            return []

    names = [str(branch["name"]) for branch in (await get(f"/{repo_id}/refs", {}))["branches"]]
    branches = [name for name in names if name != "main" and parse_hub_name(f"{repo_id}:{name}")][:_MAX_BRANCHES]
    return [variant for variants in await asyncio.gather(*map(variants_of, branches)) for variant in variants]


async def _why_locked(get: _Get, repo_id: str) -> str:
    try:
        await get(f"/{repo_id}/auth-check", {})
    except errors.GatedRepoError as error:
        return explain_refusal(repo_id, error)
    except errors.HfHubHTTPError as error:  # A mirror may lack the route. A download then gives the answer.
        logger.info("Access to %s could not be checked (HTTP %d).", repo_id, error.response.status_code)
    return ""


@asynccontextmanager
async def _asking_hub(repo_id: str = "") -> AsyncIterator[_Get]:
    """Yields a function that gets a route under /api/models. The whole block has one time limit."""

    async def get(path: str, parameters: Mapping[str, Any]) -> Any:
        url = f"{constants.ENDPOINT}/api/models{path}"
        response = await client.get(url, params=parameters, headers=build_hf_headers())
        hf_raise_for_status(response)
        return None if path.endswith("/auth-check") else response.json()

    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), await asyncio.to_thread(get_async_session) as client:
            yield get
    except GramaryeError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, _explain(error, repo_id)) from error


def _explain(error: Exception, repo_id: str) -> str:
    by_name = "You can still download a model by its id, under “Another model”."
    if isinstance(error, TimeoutError):
        return f"Hugging Face did not answer within {TIMEOUT_SECONDS} seconds. Check the connection, and try again."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "Hugging Face is limiting your requests. Wait a few minutes, or set HF_TOKEN to your token."
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"Hugging Face answered HTTP {status}. Try again later."
        if repo_id or status == HTTPStatus.UNAUTHORIZED:
            return explain_refusal(repo_id or "the search", error)
        return f"The hub, or a mirror or proxy before it, offers no search (HTTP {status}). {by_name}"
    if isinstance(error, ValueError | TypeError | LookupError | AttributeError):
        return f"The hub's answer cannot be read ({connection_fault(error)}). A proxy may be in the way. {by_name}"
    return f"Hugging Face cannot be reached ({connection_fault(error)}). The models on this machine work without it."
