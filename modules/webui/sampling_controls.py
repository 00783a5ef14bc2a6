"""The Sampling panel, built from the parameters' declarations."""

import textwrap
from collections.abc import Mapping
from html import escape
from typing import Any

import gradio as gr

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameter_forms import as_text
from modules.contracts.parameter_groups import MAX_NEGATIVE_PROMPT_CHARACTERS, Slider
from modules.contracts.parameters import GROUPS, SamplingParams, parse_sampling
from modules.store.presets import DEFAULT_PRESET, PresetLibrary
from modules.webui.transcript import notice

_UP_FRONT = ("temperature",)
_NOT_SHOWN = ("penalty_alpha",)
_KEPT_ACROSS_PRESETS = ("seed", "negative_prompt")  # They belong to an experiment, not to a style.
_MAX_SUMMARY_CHARACTERS = 200

Control = gr.Slider | gr.Checkbox | gr.Textbox


class SamplingControls:
    def __init__(self, presets: PresetLibrary) -> None:
        self._presets = presets
        self._controls: dict[str, Control] = {}
        with gr.Accordion("Sampling", open=False, elem_id="sampling"):
            self._build_panel()
        self.inputs = {self._max_tokens, self._finish_in_budget, *self._controls.values()}
        gr.on(fn=self._choices, outputs=self._preset, show_progress="hidden")  # With no trigger, at each page load.
        outputs = [self._summary, *self._controls.values()]
        # Not `input`, which also fires when the list loses focus, and would undo the edits made since.
        picked = [self._preset.change, self._preset.select]
        gr.on(picked, self._apply_preset, self._preset, outputs, show_progress="hidden", trigger_mode="always_last")

    def settings(self, values: Mapping[object, Any]) -> ReplySettings:
        fields = {name: values[control] for name, control in self._controls.items()}
        sampling = parse_sampling(fields | {"seed": (fields["seed"] or "").strip() or None})
        return ReplySettings(
            sampling, int(values[self._max_tokens]), shrink_to_fit=True, finish_in_budget=values[self._finish_in_budget]
        )

    def _build_panel(self) -> None:
        preset, summary = self._read(DEFAULT_PRESET)
        start = SamplingParams(**preset or {})
        self._preset = gr.Dropdown(
            self._presets.names(), value=DEFAULT_PRESET, label="Preset", filterable=False, elem_id="preset"
        )
        self._summary = gr.HTML(summary, elem_id="preset-summary")
        self._max_tokens = gr.Slider(1, 4096, 512, step=1, label="max_tokens", info="The longest reply.")
        self._finish_in_budget = gr.Checkbox(
            True, label="finish_in_budget", info="Steer to a short valid ending before max_tokens is reached."
        )
        self._controls |= {name: _control(name, start) for name in _UP_FRONT}
        for group in GROUPS:
            with gr.Accordion(group.__doc__, open=False):
                names = [name for name in group.model_fields if name not in _UP_FRONT + _NOT_SHOWN]
                self._controls |= {name: _control(name, start) for name in names}

    def _choices(self) -> gr.Dropdown:
        return gr.Dropdown(choices=self._presets.names())

    def _apply_preset(self, preset_name: str) -> dict[object, object]:
        preset, summary = self._read(preset_name)
        if preset is None:
            return {self._summary: summary}
        params = SamplingParams(**preset)
        names = [name for name in self._controls if name in preset or name not in _KEPT_ACROSS_PRESETS]
        return {self._summary: summary} | {self._controls[name]: _control(name, params) for name in names}

    def _read(self, preset_name: str) -> tuple[dict[str, Any] | None, str]:
        """The preset's values, and a line that shows them, since most controls are folded away."""
        try:
            preset = self._presets.read(preset_name)
        except GramaryeError as error:
            return None, notice(error.message, "problem")
        neutral = SamplingParams()
        changes = [f"{name} {as_text(value)}" for name, value in preset.items() if value != getattr(neutral, name)]
        summary = textwrap.shorten(" · ".join(changes) or "Every sampler is off.", _MAX_SUMMARY_CHARACTERS)
        return preset, f'<div class="reply-facts">{escape(summary)}</div>'


def _control(name: str, params: SamplingParams) -> Control:
    field, value = SamplingParams.model_fields[name], getattr(params, name)
    if span := next((item for item in field.metadata if isinstance(item, Slider)), None):
        # A preset may lie outside the usual span, and Gradio would refuse it.
        low, high = min(span.low, value), max(span.high, value)
        return gr.Slider(low, high, value, step=span.step, label=name, info=field.description)
    if isinstance(value, bool):
        return gr.Checkbox(value, label=name, info=field.description)
    text = "" if value in (None, {}) else as_text(value)  # The seed too: a browser would round a large number.
    return gr.Textbox(text, label=name, info=field.description, max_lines=8, max_length=MAX_NEGATIVE_PROMPT_CHARACTERS)
