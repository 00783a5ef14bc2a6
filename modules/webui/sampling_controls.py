"""Sliders built from the parameters' declarations."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from modules.contracts.generation import ReplySettings
from modules.contracts.parameter_groups import Slider
from modules.contracts.parameters import SamplingParams
from modules.store.presets import PresetLibrary

# Calmer than the API's neutral values, which make small models ramble.
_CHAT_DEFAULTS = {"temperature": 0.7, "min_p": 0.05}


class SamplingControls:
    def __init__(self, presets: PresetLibrary) -> None:
        self._sliders: dict[str, gr.Slider] = {}
        with gr.Accordion("Sampling", open=False):
            self._max_tokens = gr.Slider(1, 4096, 512, step=1, label="max_tokens", info="The longest reply.")
            self._finish_in_budget = gr.Checkbox(
                True, label="finish_in_budget", info="Steer to a short valid ending before max_tokens is reached."
            )
            for name, field in SamplingParams.model_fields.items():
                for span in (item for item in field.metadata if isinstance(item, Slider)):
                    value = _CHAT_DEFAULTS.get(name, field.default)
                    self._sliders[name] = gr.Slider(
                        span.low, span.high, value, step=span.step, label=name, info=field.description
                    )
        self.inputs = {self._max_tokens, self._finish_in_budget, *self._sliders.values()}

    def settings(self, values: Mapping[object, Any]) -> ReplySettings:
        sampling = SamplingParams(**{name: values[slider] for name, slider in self._sliders.items()})
        return ReplySettings(
            sampling, int(values[self._max_tokens]), shrink_to_fit=True, finish_in_budget=values[self._finish_in_budget]
        )
