"""Chooses the model and shows its state."""

from html import escape

import gradio as gr

from modules.catalog.host import HostStatus, ModelHost
from modules.webui.transcript import notice

_POLL_SECONDS = 1
_STATE_TEXT = {
    "no_model": "No model is loaded. Pick one, or type a folder, a GGUF file or a Hugging Face id, and press Load.",
    "downloading": "Downloading {name}. The terminal shows progress.",
    "loading": "Loading {name}…",
    "restarting": "Restarting the worker of {name}…",
    "failed": "{name} did not load.",
    "ready": "{name} is ready.",
}


class ModelPicker:
    def __init__(self, page: gr.Blocks, host: ModelHost) -> None:
        self._host = host
        with gr.Row(equal_height=False, elem_id="model-row"):
            name = gr.Dropdown(label="Model", allow_custom_value=True, elem_id="model", scale=4, container=True)
            load = gr.Button("Load", scale=0, min_width=70, elem_id="load")
        status = gr.HTML(elem_id="model-status")
        page.load(self._choices, outputs=name, show_progress="hidden")
        load.click(self._load, name, status, show_progress="hidden")
        triggers = [page.load, gr.Timer(_POLL_SECONDS).tick]
        gr.on(triggers, self._status, outputs=status, show_progress="hidden", queue=False)

    async def _choices(self) -> gr.Dropdown:
        current = self._host.status().name
        names = dict.fromkeys(filter(None, [current, *self._host.available_models()]))
        return gr.Dropdown(choices=list(names), value=current)

    async def _load(self, name: str | None) -> str:
        self._host.load((name or "").strip())
        return await self._status()

    async def _status(self) -> str:
        return _status_html(self._host.status())


def _status_html(status: HostStatus) -> str:
    text = _STATE_TEXT[status.state].format(name=status.name)
    notices = [notice(status.error.message, "problem")] if status.error else []
    if info := status.info:
        text += f" ({info.loader}, {info.device}, context {info.context_length:,})"
        notices += [notice(warning, "warning") for warning in info.warnings]
    return f'<div class="model-state {status.state}">{escape(text)}</div>{"".join(notices)}'
