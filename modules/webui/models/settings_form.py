"""The form for a model's load settings: which of them it offers, and the values that its entries stand for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loaders.registry import (
    GGUF_COPY,
    LLAMA_CPP,
    Registry,
    is_installed,
    is_package_installed,
    require_fit,
    require_usable,
)
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoaderOption, LoaderSpec, LoadSettings
from modules.models import hardware
from modules.models.conversion.limits import ARCHITECTURES
from modules.models.downloads.names import is_server_address
from modules.models.inspection.report import ModelReport, size_text
from modules.models.locate import list_models
from modules.models.planner import Planner
from modules.models.settings import COMMON_OPTIONS, MODEL_DRAFT, Values, declared_options, merge_settings
from modules.models.starters import DEFAULT_MODEL
from modules.webui.models.setting_labels import SETTING_LABELS, SettingLabel, label_of

Entries = Mapping[str, Any]  # Maps a control's name to its text, or for checkboxes to the list of ticked values.

_TRUST = "trust_remote_code"
_BITS = {"load_in_4bit": "4", "load_in_8bit": "8"}
_COVERED = ("cpu", "bf16", *_BITS)  # The form shows these through the fields `device`, `dtype` and `quantize`.
_OWN_FIELDS = tuple(LoaderOption(name, "", "") for name in ("served_model", "api_key", "loader", "quantize"))
_SERVER_FIELDS = ("served_model", "api_key", "ctx_size", "parallel")
_MAX_GPUS_IN_LIST = 2  # With more GPUs any subset may be wanted, so the list gives way to a text box.


@dataclass(frozen=True)
class FormField:
    name: str
    words: SettingLabel
    kind: str  # "select", "checkbox", "number", "text" or "password".
    value: Any  # Empty for a text or number box whose setting is at its default.
    is_changed: bool
    has_flag: bool
    suggestions: Sequence[str] = ()  # Completions for a text box, which also takes any other text.


@dataclass(frozen=True)
class FormLayout:
    fields: Sequence[FormField]
    loras: Mapping[str, bool] | None = None  # Whether each adapter is ticked. None if the model takes no adapters.
    template: str | None = None  # None if the model does not chat.


class SettingsForm:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._flags = merge_settings(planner.flag_values)

    def entered(self, entries: Entries) -> dict[str, Any]:
        """Parses the form's settings, without validating them.

        The entry `shown` lists their names, since an unticked checkbox sends nothing.
        """
        options, values = self._options(), dict[str, Any]()
        for name in str(entries.get("shown", "")).split():
            if name == "lora":
                ticked, typed = entries.get("lora"), str(entries.get("lora_path", "")).strip().strip('"')
                values[name] = [*(ticked if isinstance(ticked, list) else ()), *filter(None, [typed])]
            elif name == "chat_template":
                values[name] = str(entries.get(name, ""))
            elif name in options:
                values[name] = _parsed(options[name], entries.get(name))
        if "quantize" in values:
            bits = values.pop("quantize")
            values |= {name: bits == own for name, own in _BITS.items()}
        return values | ({"bf16": False} if "dtype" in values else {})

    def values(self, entered: Values, model: str = "") -> Values:
        """Returns the values to load or save with.

        A default becomes None, which clears a saved value. A value that a flag already gives is left out.
        """
        options, values = self._options(), dict[str, Any]()
        for name, value in entered.items():
            if name in self._flags:
                values |= {name: value} if value != self._flags[name] else {}
            elif name == "api_key":  # With its box empty, the key that is in use or saved stays.
                values |= {name: value} if value else {}
            elif name == GGUF_COPY.name and model == DEFAULT_MODEL:
                # Even the default value is kept, since the start script may turn this on if nothing is saved.
                values[name] = value
            else:
                is_default = value == options[name].default if name in options else not value
                values[name] = None if is_default else value
        return self._planner.validate_remote(values)

    def layout(
        self, model: str, stored: Values, entered: Values, report: ModelReport | None, is_remote: bool = False
    ) -> FormLayout:
        """`is_remote` says that a cluster runs the models, whose GPUs cannot be seen from here."""
        options, registry = self._options(), self._planner.registry
        stored, values = _as_shown(stored), _as_shown(merge_settings(stored, entered))
        if is_server_address(model):
            values.pop("api_key", None)  # A key never goes to the browser.
            return FormLayout([self._field(options[name], SETTING_LABELS[name], values) for name in _SERVER_FIELDS])
        if values.get("loader"):
            values["loader"] = registry.named(values["loader"]).name
        applicable = _ApplicableSettings(registry, report, values, is_remote)

        def is_shown(name: str) -> bool:
            """A setting that has a value stays visible, so that the user can clear it."""
            if name == _TRUST:
                return bool(self._flags.get(_TRUST))
            is_set = any(each.get(name, options[name].default) != options[name].default for each in (stored, values))
            return applicable.has_effect(name) or (is_set and name not in self._flags)

        shown = (options[name] for name in applicable.names() if is_shown(name))
        fields = [self._field(option, applicable.label(option), values) for option in shown]
        loras = self._loras(applicable.spec, report, stored.get("lora", ()), values.get("lora", ()))
        chats = not report or report.purpose == "generation"
        return FormLayout(fields, loras, values.get("chat_template", "") if chats else None)

    def _options(self) -> dict[str, LoaderOption]:
        return declared_options(self._planner.registry) | {option.name: option for option in _OWN_FIELDS}

    def _field(self, option: LoaderOption, words: SettingLabel, values: Values) -> FormField:
        value = values.get(option.name, option.default)
        is_changed, has_flag = value != option.default, option.name in self._flags
        if choices := words.choices or {choice: choice for choice in option.choices}:
            words, kind = replace(words, choices={**choices, value: choices.get(value, value)}), "select"
        elif isinstance(option.default, bool):
            kind = "checkbox"
        else:
            kind = "password" if option.name == "api_key" else "number" if isinstance(option.default, int) else "text"
            value = value if is_changed else ""
        suggestions = self._planner.available_models() if option is MODEL_DRAFT else ()
        return FormField(option.name, words, kind, value, is_changed, has_flag, suggestions)

    def _loras(
        self, spec: LoaderSpec | None, report: ModelReport | None, stored: Sequence[str], ticked: Sequence[str]
    ) -> dict[str, bool] | None:
        """llama.cpp takes GGUF adapters, and the other loaders take folders."""
        if spec and not (spec.takes_loras or stored or ticked):
            return None
        names = list_models(self._planner.lora_dir)
        if report and report.format:
            names = [name for name in names if name.lower().endswith(".gguf") == (report.format == "gguf")]
        return {name: name in ticked for name in (*stored, *names, *ticked)}


class _ApplicableSettings:
    """Tells which settings can have an effect, for one model on this machine."""

    def __init__(self, registry: Registry, report: ModelReport | None, values: Values, is_remote: bool) -> None:
        self.spec = registry.named(report.loader) if report and report.loader else None
        self._report, self._values, self._is_remote = report, values, is_remote
        self._loaders = [spec.name for spec in registry.specs if _can_run(spec, report, is_remote)]
        self._needs_cuda = self.spec is not None and self.spec.needs_cuda
        self._gpus = hardware.usable_gpus(self.spec)
        self._has_gpu = is_remote or hardware.has_gpu(self.spec)

    def names(self) -> list[str]:
        """The loader's settings and the common ones, in the form's order."""
        own = ["loader", *(option.name for option in (*COMMON_OPTIONS, *(self.spec.options if self.spec else ())))]
        own += ["quantize"] if _BITS.keys() <= set(own) else []
        return [name for name in dict.fromkeys([*SETTING_LABELS, *own]) if name in own and name not in _COVERED]

    def has_effect(self, name: str) -> bool:
        report, values = self._report, self._values
        uses_gpu = self._has_gpu and values.get("device") != "cpu"
        writes, sees = not report or report.purpose == "generation", bool(report and report.sees)
        is_quantized = bool(report and report.footprint and report.footprint.is_quantized)
        has_converter = bool(report and report.architecture in ARCHITECTURES) and is_installed(LLAMA_CPP)
        return {
            "loader": len(self._loaders) > 1,
            "device": self._has_gpu and not (self._needs_cuda and len(self._gpus) == 1),
            "gpu_layers": uses_gpu,
            "gpu_memory": uses_gpu and not hardware.is_apple_silicon(),
            "gpu_split": uses_gpu,
            "enable_tp": len(self._gpus) > 1 or self._is_remote,
            "quantize": not is_quantized and is_package_installed("bitsandbytes"),
            "gguf_copy": writes and has_converter and not self._has_gpu,
            "quant_type": values.get("quantize") == "4",
            "use_double_quant": values.get("quantize") == "4",
            "cpu_memory": uses_gpu or not values.get("quantize"),
            "parallel": writes,
            "cache_type": writes,
            "mmproj": writes,
            "model_draft": writes,
            "max_picture_size": sees,
            "max_picture_tokens": sees,
        }.get(name, True)

    def label(self, option: LoaderOption) -> SettingLabel:
        words = label_of(option)
        if option.name == "loader":
            return replace(words, choices={**words.choices, **{name: name for name in self._loaders}})
        if option.name != "device":
            return words
        if len(self._gpus) > _MAX_GPUS_IN_LIST or self._is_remote:
            return replace(words, choices={}, help="cpu, or the only GPUs to use, as in cuda:1 or cuda:0,2.")
        choices = {value: label for value, label in words.choices.items() if value != "cpu" or not self._needs_cuda}
        for index, gpu in enumerate(self._gpus if len(self._gpus) > 1 else ()):
            choices[f"cuda:{index}"] = f"GPU {index}: {gpu.name}, {size_text(gpu.total_bytes)}"
        return replace(words, choices=choices)


def _as_shown(values: Values) -> dict[str, Any]:
    shown = {**values, "quantize": next((bits for name, bits in _BITS.items() if values.get(name)), "")}
    return shown | ({"dtype": "bfloat16"} if values.get("bf16") else {})


def _parsed(option: LoaderOption, entry: object) -> object:
    """Text that is not a number is returned as text, which validation then refuses."""
    if isinstance(option.default, bool):
        return bool(entry)
    if not (text := str(entry or "").strip()):
        return option.default
    if isinstance(option.default, int) and re.fullmatch(r"-?(\d{1,18}|\d{1,3}(,\d{3}){1,5})", text):
        return int(text.replace(",", ""))
    return text


def _can_run(spec: LoaderSpec, report: ModelReport | None, is_remote: bool) -> bool:
    """Before a download, the format is unknown, and so the loader is left automatic."""
    if report is None or report.format is None:
        return False
    try:
        require_fit(spec, report.format, report.purpose, spec)
        require_usable(replace(spec, needs_cuda=False) if is_remote else spec, LoadSettings())
    except GramaryeError:  # If a flag or a saved setting chooses this loader, the report says why it cannot run.
        return False
    return True
