"""Chooses the model and shows its state."""

import asyncio
from html import escape

import gradio as gr

from modules.catalog.host import ModelHost
from modules.catalog.hosted import LoadRequest, ModelStatus
from modules.contracts.errors import GramaryeError
from modules.webui.transcript import notice

_POLL_SECONDS = 1
_STATE_TEXT = {
    "no_model": "No model is loaded. Pick one, or type a folder, a GGUF file or a Hugging Face id, and press Load.",
    "downloading": "Downloading {name}…",
    "loading": "Loading {name}…",
    "restarting": "Restarting the worker of {name}…",
    "failed": "{name} did not load.",
    "ready": "{name} is ready.",
    "idle": "{name} is resting, and loads again at the next message.",
}


class ModelPicker:
    def __init__(self, page: gr.Blocks, host: ModelHost) -> None:
        self._host = host
        with gr.Row(equal_height=False, elem_id="model-row"):
            name = gr.Dropdown(label="Model", allow_custom_value=True, elem_id="model", scale=4, container=True)
            load = gr.Button("Load", scale=0, min_width=70, elem_id="load")
            unload = gr.Button("Unload", scale=0, min_width=70, elem_id="unload")
        status = gr.HTML(elem_id="model-status")
        page.load(self._choices, outputs=name, show_progress="hidden")
        load.click(self._load, name, status, show_progress="hidden")
        unload.click(self._unload, name, status, show_progress="hidden", concurrency_limit=None)
        triggers = [page.load, gr.Timer(_POLL_SECONDS).tick]
        gr.on(triggers, self._status, outputs=status, show_progress="hidden", queue=False)

    async def _choices(self) -> gr.Dropdown:
        current = self._host.status().name
        available = await asyncio.to_thread(self._host.planner.available_models)
        names = dict.fromkeys(filter(None, [current, *available]))
        return gr.Dropdown(choices=list(names), value=current)

    async def _load(self, name: str | None) -> str:
        try:
            self._host.load(LoadRequest((name or "").strip()))
        except GramaryeError as error:
            raise gr.Error(escape(error.message), print_exception=False) from error
        return await self._status()

    async def _unload(self, name: str | None) -> str:
        """It also cancels a download."""
        try:
            await self._host.unload((name or "").strip())
        except GramaryeError as error:
            raise gr.Error(escape(error.message), print_exception=False) from error
        return await self._status()

    async def _status(self) -> str:
        return "".join(map(_status_html, self._host.statuses() or [self._host.status()]))


def _status_html(status: ModelStatus) -> str:
    text = _STATE_TEXT[status.state].format(name=status.name)
    notices = [notice(status.error.message, "problem")] if status.error else []
    if (progress := status.progress) and progress.total_bytes:
        text += f" {progress.done_bytes >> 20:,} of {progress.total_bytes >> 20:,} MiB. Unload cancels it."
    if info := status.info:
        text += f" ({info.loader}, {info.device}, context {info.context_length:,})"
        notices += [notice(warning, "warning") for warning in info.warnings]
    return f'<div class="model-state {status.state}">{escape(text)}</div>{"".join(notices)}'
