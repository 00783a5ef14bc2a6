"""The Parameters tab: presets, length limits, and a control for each sampler, built from its declaration."""

import asyncio
from typing import Annotated, Any

import gradio as gr
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from modules.api.bodies import MAX_STOP_CHARACTERS, MAX_STOP_STRINGS
from modules.api.errors import invalid_body
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameter_forms import as_lines, as_text, read_strings
from modules.contracts.parameter_groups import MAX_NEGATIVE_PROMPT_CHARACTERS, Slider
from modules.contracts.parameters import GROUPS, SamplingParams, parse_sampling
from modules.store.presets import BUILT_IN_PRESETS, DEFAULT_PRESET, PresetLibrary
from modules.webui.events import EventRouter, UiEvent, Updates, value_update, widget
from modules.webui.markup import recovery_lists, render

_COMMON = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
_NOT_SHOWN = ("penalty_alpha",)
_KEPT_ACROSS_PRESETS = ("seed", "negative_prompt")  # Choosing a preset keeps what the user typed into these.
_MIN_REPLY_TOKENS = 512  # The oldest turns are truncated to leave the reply this many tokens.

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class _LengthSettings(BaseModel):
    max_tokens: int = Field(ge=0, le=2**24)
    context_limit: int = Field(ge=0, le=2**24)
    stop_strings: Annotated[tuple[_Stop, ...], BeforeValidator(read_strings)] = Field(max_length=MAX_STOP_STRINGS)
    finish_in_budget: bool
    fill_values: bool
    show_schema: bool
    add_bos: bool


class ParametersTab:
    def __init__(self, events: EventRouter, tab: gr.Tab) -> None:
        self._defaults = parse_sampling(BUILT_IN_PRESETS[DEFAULT_PRESET])
        self._samplers: dict[str, Any] = {}
        with gr.Row(elem_classes="columns"):
            with gr.Column(min_width=320):
                self._build_presets()
                self._build_common()
            with gr.Column(min_width=320):
                self._build_length()
                self._build_accordions()
        self.inputs = (*self._length.values(), *self._samplers.values())
        for name, control in (self._length | self._samplers).items():
            events.remember(name, control)
        events.remember("preset", self._preset)
        self._wire_presets(events, tab)
        self._ranges = _allowed_ranges()
        events.on_load(self._start, self._preset_inputs, [self._applied], problem=self._problem)

    def build_shortcuts(self, events: EventRouter, tab: gr.Tab) -> None:
        """Adds preset and temperature controls to another tab. They store nothing, and set this tab's controls."""
        shortcuts = widget(
            render("parameters", "shortcuts", _slider_range("temperature"), self._ranges["temperature"]),
            ("parameters", "mountShortcuts"),
            elem_id="sampler-shortcuts",
        )
        triggers = [shortcuts.submit, tab.select]
        events.for_users(triggers, self._use_shortcut, self._preset_inputs, self._preset_outputs)

    def settings(self, event: UiEvent) -> ReplySettings:
        """Reads the controls. The handler must list `self.inputs`."""
        try:
            length = _LengthSettings(**{name: event[control] for name, control in self._length.items()})
        except ValidationError as error:
            raise invalid_body(error) from error
        return ReplySettings(
            self._sampling(event),
            length.max_tokens or None,
            shrink_to_fit=True,
            stop=length.stop_strings,
            finish_in_budget="fill" if length.finish_in_budget and length.fill_values else length.finish_in_budget,
            show_schema=length.show_schema,
            add_bos=length.add_bos,
            min_room=_MIN_REPLY_TOKENS,
            context_limit=length.context_limit or None,
            user=event.user,
        )

    def _sampling(self, event: UiEvent) -> SamplingParams:
        return parse_sampling(self._shown(event) | {"seed": event.text(self._samplers["seed"]).strip() or None})

    def _build_presets(self) -> None:
        with gr.Column(elem_classes="card"):
            self._preset = gr.Dropdown(
                list(BUILT_IN_PRESETS),
                value=DEFAULT_PRESET,
                label="Preset",
                info="Sets every sampler. Your changes apply at once, in Chat, Notebook and trial runs.",
                filterable=False,
                elem_id="preset",
            )
            self._summary = widget(elem_id="preset-summary")
            self._buttons = widget(render("parameters", "preset_buttons", False, ""), elem_id="preset-buttons")
            self._problem = widget(elem_id="preset-problem")

    def _build_common(self) -> None:
        with gr.Column(elem_classes="card"):
            self._samplers |= {name: self._control(name) for name in _COMMON}

    def _build_length(self) -> None:
        with gr.Column(elem_classes="card"):
            self._length: dict[str, Any] = {
                "max_tokens": gr.Slider(
                    0,
                    16384,
                    1024,
                    step=1,
                    label="max_tokens",
                    info="The longest reply; 0 fills the context.",
                ),
                "finish_in_budget": gr.Checkbox(
                    True,
                    label="finish_in_budget",
                    info="Under a grammar, close open quotes and brackets before max_tokens.",
                ),
                "fill_values": gr.Checkbox(
                    False,
                    label="fill_values",
                    info="Where closing is not enough, make up the missing values. The reply names them.",
                ),
                "stop_strings": gr.Textbox(
                    "", label="stop_strings", info='A reply ends before any of these, as in "\\n\\n", "The end".'
                ),
            }

    def _build_accordions(self) -> None:
        for group in GROUPS:
            with gr.Accordion(group.__doc__, open=False):
                names = [name for name in group.model_fields if name not in _COMMON + _NOT_SHOWN]
                self._samplers |= {name: self._control(name) for name in names}
        with gr.Accordion("Prompt", open=False):
            self._length["context_limit"] = gr.Slider(
                0, 131072, 0, step=256, label="context_limit", info="Use at most this much context; 0 is all of it."
            )
            self._length["show_schema"] = gr.Checkbox(
                True, label="show_schema", info="In a chat, tell the model a schema's names, descriptions and choices."
            )
            self._length["add_bos"] = gr.Checkbox(
                True, label="add_bos", info="Begin a raw prompt with the start token, if the model has one."
            )

    def _control(self, name: str) -> Any:
        field, value = SamplingParams.model_fields[name], _control_value(getattr(self._defaults, name), name)
        options: dict[str, Any] = {"label": name, "info": field.description}
        if slider := _slider_range(name):
            return gr.Slider(slider.low, slider.high, value, step=slider.step, **options)
        if isinstance(value, bool):
            return gr.Checkbox(value, **options)
        lines = 3 if name == "banned_strings" else 1  # In a box of one line, Enter makes no new line.
        return gr.Textbox(value, lines=lines, max_lines=8, max_length=MAX_NEGATIVE_PROMPT_CHARACTERS, **options)

    def _wire_presets(self, events: EventRouter, tab: gr.Tab) -> None:
        self._applied = events.client_state({})  # The name and the values of the preset that was last applied.
        self._before = events.client_state({})  # The values that Undo restores.
        self._preset_inputs = inputs = [self._preset, self._applied, self._before, *self._samplers.values()]
        self._preset_outputs = outputs = [*inputs, self._summary, self._buttons]
        # `select` would miss a pick by keyboard, and `change` would also fire when the saved values are restored.
        events.for_users(self._preset.input, self._pick, inputs, outputs, problem=self._problem)
        events.for_users(self._buttons.submit, self._act, inputs, outputs, problem=self._problem)
        events.for_users(tab.select, self._list, [self._preset, self._before], [self._preset, self._buttons])
        events.for_users(tab.select, self._describe, [self._preset], [self._summary], problem=self._problem)

    async def _pick(self, event: UiEvent) -> Updates:
        """The event also fires when the dropdown loses focus, which must not reset the samplers edited since."""
        name = event.text(self._preset)
        return {} if name == event[self._applied].get("name") else await self._apply(event, name)

    async def _act(self, event: UiEvent) -> Updates:
        library, name = PresetLibrary(event.data.presets), event.text(self._preset)
        match event.action:
            case "save":
                name = await asyncio.to_thread(library.save, event.field("text").strip(), self._sampling(event))
                event.toast(f"Saved the preset {name}.")
            case "remove":
                await asyncio.to_thread(library.remove, name)
                event.toast(f"Removed the preset {name}. Restore brings it back.")
                name = DEFAULT_PRESET
            case "restore":
                name = await asyncio.to_thread(library.restore, event.field("id"))
                event.toast(f"Restored the preset {name}.")
            case "undo":
                before = event[self._before]
                return await self._set(event, before["applied"], before["values"], {}) if before else {}
        return await self._apply(event, name)

    async def _use_shortcut(self, event: UiEvent) -> Updates:
        updates: Updates = {}
        name, values = event.text(self._preset), self._shown(event)
        try:
            if event.action == "temperature":
                values["temperature"] = parse_sampling({"temperature": event.field("value")}).temperature
                control = self._samplers["temperature"]
                updates = {control: value_update(control, values["temperature"])}
            elif event.action in ("pick", "reset", "undo"):
                if await self._changes(event, name, values) and event.action != "undo":
                    offer = {"text": f"Discarded your changes to {name}.", "fields": {"action": "undo"}}
                    event.run_script("undo", "offerAction", offer | {"widget": "shortcut-preset"})
                if event.action == "pick":
                    updates = await self._apply(event, event.field("value"))
                elif not (updates := await self._act(event)):
                    return {}
                name = updates[self._preset]["value"]
                values = {key: _value_in(updates[control]) for key, control in self._samplers.items()}
        finally:
            await self._show_shortcuts(event, name, values)
        return updates

    async def _show_shortcuts(self, event: UiEvent, name: str, values: dict[str, Any]) -> None:
        names = await asyncio.to_thread(PresetLibrary(event.data.presets).names)
        state = {
            "names": list(dict.fromkeys([*names, name])),
            "preset": name,
            "changes": await self._changes(event, name, values),
            "temperature": values["temperature"],
            "isGreedy": not values["do_sample"],
        }
        event.run_script("parameters", "showShortcuts", state)

    async def _changes(self, event: UiEvent, name: str, values: dict[str, Any]) -> list[str]:
        """The samplers whose values are not the preset's."""
        try:
            preset = await asyncio.to_thread(PresetLibrary(event.data.presets).read, name)
        except GramaryeError:  # The preset's file is gone or damaged, which this tab reports elsewhere.
            preset = {}
        params = SamplingParams(**preset)
        keys = (key for key in values if key in preset or key not in _KEPT_ACROSS_PRESETS)
        return [key for key in keys if values[key] != _control_value(getattr(params, key), key)]

    def _shown(self, event: UiEvent) -> dict[str, Any]:
        return {key: event[control] for key, control in self._samplers.items()}

    async def _apply(self, event: UiEvent, name: str) -> Updates:
        applied, shown = event[self._applied], self._shown(event)
        preset = await asyncio.to_thread(PresetLibrary(event.data.presets).read, name)
        params, previous = SamplingParams(**preset), applied.get("preset", {})
        values = {key: _control_value(getattr(params, key), key) for key in self._samplers}
        values |= {
            key: shown[key] for key in _KEPT_ACROSS_PRESETS if key not in preset and shown[key] != previous.get(key)
        }
        before = {"applied": applied, "values": shown} if applied and values != shown else event[self._before]
        return await self._set(event, _as_applied(name, preset), values, before)

    async def _set(self, event: UiEvent, applied: dict[str, Any], values: dict[str, Any], before: object) -> Updates:
        listing = await self._listing(event, applied["name"], can_undo=bool(before))
        listing[self._preset]["value"] = applied["name"]
        return {
            **listing,
            **{control: value_update(control, values[key]) for key, control in self._samplers.items()},
            self._summary: render("parameters", "summary", applied["preset"]),
            self._applied: applied,
            self._before: before,
        }

    async def _list(self, event: UiEvent) -> Updates:
        return await self._listing(event, event.text(self._preset), can_undo=bool(event[self._before]))

    async def _listing(self, event: UiEvent, name: str, can_undo: bool) -> Updates:
        names = await asyncio.to_thread(PresetLibrary(event.data.presets).names)
        recovery = await asyncio.to_thread(recovery_lists, event.data.presets)
        return {
            self._preset: gr.update(choices=list(dict.fromkeys([*names, name]))),
            self._buttons: render("parameters", "preset_buttons", can_undo, recovery),
        }

    async def _describe(self, event: UiEvent) -> Updates:
        return {self._summary: render("parameters", "summary", (await self._read_chosen(event))["preset"])}

    async def _start(self, event: UiEvent) -> Updates:
        event.run_script("parameters", "keepTypedNumbers", self._ranges)
        await self._show_shortcuts(event, event.text(self._preset), self._shown(event))
        return {self._applied: await self._read_chosen(event)}

    async def _read_chosen(self, event: UiEvent) -> dict[str, Any]:
        name = event.text(self._preset)
        return _as_applied(name, await asyncio.to_thread(PresetLibrary(event.data.presets).read, name))


def _allowed_ranges() -> dict[str, list[float | None]]:
    """The minimum and maximum that each parameter accepts, which may lie beyond its slider's ends."""
    fields = SamplingParams.model_json_schema()["properties"] | _LengthSettings.model_json_schema()["properties"]
    return {name: [field.get("minimum"), field.get("maximum")] for name, field in fields.items()}


def _slider_range(name: str) -> Slider | None:
    return next((item for item in SamplingParams.model_fields[name].metadata if isinstance(item, Slider)), None)


def _control_value(value: Any, name: str) -> Any:
    """The seed is shown as text, since JavaScript would round a large number."""
    if _slider_range(name) or isinstance(value, bool):
        return value
    if name == "banned_strings":
        return as_lines(value)
    return "" if value in (None, {}) else as_text(value)


def _value_in(update: object) -> object:
    return update["value"] if isinstance(update, dict) else update


def _as_applied(name: str, preset: dict[str, Any]) -> dict[str, Any]:
    """The preset's name and, as text, its values that differ from the neutral ones."""
    neutral = SamplingParams()
    changes = {key: as_text(value) for key, value in preset.items() if value != getattr(neutral, key)}
    return {"name": name, "preset": changes}
