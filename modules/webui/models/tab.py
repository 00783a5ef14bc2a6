"""The Models tab: its layout, and the poll that keeps it true while it is showing."""

import asyncio
import hashlib

import gradio as gr
from fastapi import APIRouter

from modules.store.last_model import recall_model
from modules.webui.calls import Call, Updates
from modules.webui.markup import render
from modules.webui.models.activity import Activity
from modules.webui.models.chosen_model import ChosenModel
from modules.webui.models.model_list import ModelList
from modules.webui.models.starter_cards import StarterCards
from modules.webui.shell import Shell
from modules.webui.wiring import edits_of, widget


class ModelsTab:
    def __init__(self, shell: Shell) -> None:
        self._services, wiring = shell.services, shell.wiring
        pulse = widget(render("models", "pulse"), elem_id="models-pulse")
        self._starters = StarterCards(shell)
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                self._activity = Activity(shell)
                self._list = ModelList(shell)
                self._starters.build_folded()
            with gr.Column(scale=3, min_width=320):
                self._chosen = ChosenModel(shell)
        for part in (self._activity, self._list, self._starters):
            part.wire(self._chosen)
        self._seen = wiring.carrier({})  # Digests of what this browser shows, so that only changes are sent.
        inputs = [self._seen, self._chosen.name, self._list.filter]
        outputs = [self._seen, *self._activity.live, *self._list.live, *self._starters.live]
        wiring.for_owner(
            [pulse.submit, edits_of(self._list.filter)], self._poll, inputs, outputs, repeats="always_last"
        )
        wiring.for_owner(shell.tabs["models"].select, self._open, [self._chosen.name], self._chosen.outputs)
        self.router = APIRouter(include_in_schema=False)
        self.router.get("/page/models/version")(self._version)

    async def _version(self) -> str:
        """Changes with what the tab shows. The browser asks for it, since an event costs both sides far more."""
        return _digest((*self._activity.show().values(), self._activity.situation(), self._services.inventory.version))

    async def _open(self, call: Call) -> Updates:
        await self._refresh()
        call.run_script("models", "watch")
        call.run_script("models", "review")
        loaded, listed = [status.name for status in self._services.host.statuses()], self._services.inventory.reports
        last = await asyncio.to_thread(recall_model, self._services.data)
        first = next(filter(None, [*loaded, last if last in listed else None, *listed]), None)
        return await self._chosen.choose(call, first) if first and not self._chosen.name_in(call) else {}

    async def _poll(self, call: Call) -> Updates:
        seen = call[self._seen] if isinstance(call[self._seen], dict) else {}
        digests = {"situation": _digest(self._activity.situation())}
        if seen and seen.get("situation") != digests["situation"]:
            await self._refresh()
            call.run_script("models", "review")
        parts = self._activity.show() | self._list.show(call, self._chosen.name_in(call)) | self._starters.show()
        digests |= {part.elem_id: _digest(update) for part, update in parts.items()}
        changed = {part: update for part, update in parts.items() if seen.get(part.elem_id) != digests[part.elem_id]}
        return changed | {self._seen: digests}

    async def _refresh(self) -> None:
        await self._services.inventory.refresh()
        await self._starters.refresh()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
