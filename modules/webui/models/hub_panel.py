"""The Hugging Face search: the models found, and one model's quantizations with whether each fits in memory."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import TTLCache

from loaders.registry import LLAMA_CPP, is_installed, require_usable
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadSettings
from modules.models.downloads.hub_cache import cached_copy, free_disk_bytes
from modules.models.downloads.hub_search import MAX_QUERY_LENGTH, HubVariant, RepoVariants, list_variants, search
from modules.models.downloads.selection import default_gguf
from modules.models.hardware import FreeMemory, Place
from modules.models.planner import Planner
from modules.models.settings import merge_settings
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render
from modules.webui.models.chosen_model import ChosenModel

_MAX_KEPT_REPOS = 32
_KEPT_SECONDS = 600


@dataclass(frozen=True)
class VariantRow:
    variant: HubVariant
    needed_bytes: int
    place: Place | None
    is_here: bool
    obstacle: str  # Why a download would be of no use.


class HubPanel:
    def __init__(self, context: PageContext) -> None:
        self._events, self._services = context.events, context.services
        self._repos: TTLCache[str, RepoVariants] = TTLCache(_MAX_KEPT_REPOS, _KEPT_SECONDS)
        frame = render("hub_search", "frame", MAX_QUERY_LENGTH, is_installed(LLAMA_CPP))
        self._frame = widget(frame, ("hub_search", "mount"), elem_id="hub")

    def connect(self, chosen: ChosenModel) -> None:
        async def use_hub(event: UiEvent) -> Updates:
            match event.action:
                case "choose":
                    return await chosen.pick(event, event.field("name"))
                case "download":
                    self._services.jobs.download(event.field("name"))
                    event.run_script("models", "poll", "#model-jobs")
                case "search" | "variants":
                    await self._answer(event)
            return {}

        self._events.for_owner(self._frame.submit, use_hub, outputs=chosen.outputs)

    async def _answer(self, event: UiEvent) -> None:
        """`ticket` lets the browser drop the response to a request that a later one has replaced."""
        try:
            html = await (self._results(event) if event.action == "search" else self._variants(event.field("repo")))
        except GramaryeError as error:
            html = render("models", "message", error.message)
        event.run_script("hub_search", "show", {"ticket": event.field("ticket"), "html": html})

    async def _results(self, event: UiEvent) -> str:
        is_gguf_only = bool(event.fields.get("form.gguf"))
        return render("hub_search", "results", await search(event.field("form.query"), is_gguf_only), is_gguf_only)

    async def _variants(self, repo_id: str) -> str:
        if (repo := self._repos.get(repo_id)) is None:
            repo = await list_variants(repo_id)
            # A locked repository is not cached, since the owner may be about to accept its terms.
            if not repo.why_locked:
                self._repos[repo_id] = repo
        host = self._services.host
        rows = await asyncio.to_thread(variant_rows, repo.variants, host.planner)
        has_loaded = any(status.worker_pid for status in host.statuses())
        return render("hub_search", "variants", repo_id, rows, suggested(rows), repo.why_locked, has_loaded)


def variant_rows(variants: Sequence[HubVariant], planner: Planner) -> list[VariantRow]:
    device, disk_bytes = merge_settings(planner.flag_values).get("device", "auto"), free_disk_bytes()
    memories, obstacles = dict[str, FreeMemory](), dict[str, str]()
    for kind in {variant.format for variant in variants}:
        memories[kind] = FreeMemory.now(spec := planner.registry.default_for(kind), device)
        try:
            require_usable(spec, LoadSettings(device=device))
        except GramaryeError as error:
            obstacles[kind] = error.message

    def row(variant: HubVariant) -> VariantRow:
        free, is_here = memories[variant.format], cached_copy(variant.name) is not None
        obstacle = obstacles.get(variant.format, "")
        if not variant.is_complete:
            obstacle = "The repository lacks some of its files."
        elif not is_here and variant.weight_bytes + variant.projector_bytes > disk_bytes:
            obstacle = obstacle or "The disk has no room for it."
        needed = free.needed_for(variant)
        return VariantRow(variant, needed, free.place_for(needed), is_here, obstacle)

    return list(map(row, variants))


def suggested(rows: Sequence[VariantRow]) -> VariantRow | None:
    """Of the quantizations that fit, the one that a download would prefer, or else the largest."""
    usable = {row.variant.gguf: row for row in reversed(rows) if row.variant.gguf and row.place and not row.obstacle}
    return usable[default_gguf(usable.keys())] if usable and len(rows) > 1 else None
