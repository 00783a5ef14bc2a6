"""Declares, validates and merges a model's load settings. Flags, requests and the saved file all give one flat map."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loaders.registry import Registry
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderOption, LoadSettings

Values = Mapping[str, Any]  # Holds only the settings that were given. A value of None clears a saved setting.

MAX_TEMPLATE_BYTES = 2**20
SERVER_SETTINGS = ("served_model", "api_key")  # For an outside engine.
KEY_VARIABLE = "GRAMARYE_ENGINE_API_KEY"

MODEL_DRAFT = LoaderOption(
    "model_draft",
    "",
    "A small model with the same vocabulary, which proposes tokens for --model while that saves time; or none.",
    flag_aliases=("-md", "--draft-model", "--spec-draft-model"),
)
COMMON_OPTIONS = (
    LoaderOption(
        "ctx_size",
        0,
        "Tokens of context, at most the model's own; 0 is as many as fit.",
        flag_aliases=("--n_ctx", "--max_seq_len"),
        limits=(0, 2**24),
    ),
    LoaderOption("parallel", 0, "Replies written at once; 0 is 8, or fewer where memory is short.", limits=(0, 256)),
    LoaderOption("threads", 0, "CPU threads; 0 is automatic.", limits=(0, 1024)),
    LoaderOption("device", "auto", "auto, cpu, mps, cuda, or the only GPUs to touch, as in cuda:1 or cuda:0,2."),
    LoaderOption("cpu", False, "Short for --device cpu."),
    MODEL_DRAFT,
)
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:\d{1,3}(,\d{1,3})*)?")
_LISTS = ("lora", "aliases")
_MAX_LIST_LENGTH = 64
_MAX_TEXT_LENGTH = 4096


@dataclass(frozen=True)
class Secret:
    """An API key. Its repr hides the value, and it cannot be serialized to JSON."""

    value: str = field(repr=False)


def read_key(given: object, name: str) -> Secret | None:
    if isinstance(given, Secret):
        return given
    if not isinstance(given, str) or not re.fullmatch(f"[!-~]{{0,{_MAX_TEXT_LENGTH}}}", given.strip()):
        raise _invalid(name, f"takes up to {_MAX_TEXT_LENGTH:,} ASCII characters with no spaces")
    return Secret(given.strip()) if given.strip() else None


def declared_options(registry: Registry) -> dict[str, LoaderOption]:
    options = [*COMMON_OPTIONS, *(option for spec in registry.specs for option in spec.options)]
    return {option.name: option for option in reversed(options)}  # The first declaration of a name counts.


def validate_settings(values: Values, registry: Registry) -> dict[str, Any]:
    """Returns the settings under their declared names, whatever alias they were given by."""
    options = declared_options(registry)
    names = {_normalize(alias): name for name, option in options.items() for alias in (name, *option.flag_aliases)}
    names |= {name: name for name in ("loader", "chat_template", *SERVER_SETTINGS, *_LISTS)}
    result: dict[str, Any] = {}
    for written, value in values.items():
        if (name := names.get(_normalize(written))) is None:
            close = difflib.get_close_matches(written[:100], names, n=1)
            raise _invalid(written[:100], f"is not a setting{f'; did you mean {close[0]}' if close else ''}")
        if value is None:
            result.setdefault(name, None)
        elif name == "api_key":
            result[name] = read_key(value, name)
        elif name == "chat_template":
            result[name] = _validate_template(value)
        else:
            result[name] = _validate_option(options[name], value) if name in options else _validate_names(name, value)
    if result.get("loader"):
        registry.named(str(result["loader"]))
    return result


def merge_settings(*layers: Values) -> dict[str, Any]:
    """Later layers win. `cpu` becomes `device` first, so that a later layer can override it."""
    result: dict[str, Any] = {}
    for layer in layers:
        result |= {name: value for name, value in layer.items() if name != "cpu" and value is not None}
        result |= {"device": "cpu"} if layer.get("cpu") else {}
    return result


def without_cleared(saved: Values, given: Values) -> dict[str, Any]:
    """The saved settings, without those that `given` clears."""
    return {name: value for name, value in merge_settings(saved).items() if given.get(name, value) is not None}


def draft_name(values: Values) -> str | None:
    name = str(values.get(MODEL_DRAFT.name) or "").strip()
    return name if name.lower() not in ("", "none") else None


def to_load_settings(values: Values, registry: Registry, lora_dir: Path) -> LoadSettings:
    given = merge_settings(values)
    options = {name: given.get(name, option.default) for name, option in declared_options(registry).items()}
    return LoadSettings(
        context_length=options["ctx_size"],
        num_slots=options["parallel"] or LoadSettings.num_slots,
        may_lower_slots=not options["parallel"],
        num_threads=options["threads"],
        options=options,
        device=options["device"],
        loras=tuple(_find_adapter(name, lora_dir) for name in given.get("lora", ())),
        chat_template=given.get("chat_template"),
    )


def _validate_option(option: LoaderOption, value: object) -> object:
    if isinstance(option.default, str) and type(value) in (int, float):  # Sizes are strings, since they may be lists.
        value = str(value)
    if type(value) is not type(option.default) or len(str(value)) > _MAX_TEXT_LENGTH:
        kind = {bool: "true or false", int: "a whole number", str: "a short text"}[type(option.default)]
        raise _invalid(option.name, f"takes {kind}")
    if option.choices and value not in option.choices:
        raise _invalid(option.name, f"takes one of {', '.join(option.choices)}")
    if type(value) is int and not option.limits[0] <= value <= option.limits[1]:
        raise _invalid(option.name, f"must be from {option.limits[0]} to {option.limits[1]}")
    if option.name == "device" and not _DEVICE.fullmatch(str(value)):
        raise _invalid(option.name, "takes auto, cpu, mps, cuda, or GPU numbers as in cuda:0,2")
    return value


def _validate_template(value: object) -> str | None:
    if not isinstance(value, str) or len(value.encode(errors="replace")) > MAX_TEMPLATE_BYTES:
        raise _invalid("chat_template", f"takes a Jinja template of up to {MAX_TEMPLATE_BYTES >> 20} MiB")
    return value if value.strip() else None


def _validate_names(name: str, value: object) -> object:
    items = value if isinstance(value, list) and name in _LISTS else [value]
    if len(items) > _MAX_LIST_LENGTH or not all(isinstance(i, str) and 0 < len(i) <= _MAX_TEXT_LENGTH for i in items):
        raise _invalid(name, f"takes a list of up to {_MAX_LIST_LENGTH} names" if name in _LISTS else "takes a name")
    return items if name in _LISTS else value


def _find_adapter(name: str, lora_dir: Path) -> Path:
    for path in (lora_dir / name, os.path.expanduser(name)):
        if os.path.exists(path):
            return Path(path).absolute()
    message = f"There is no adapter named {name}. Give a folder, a GGUF file or a name in {lora_dir}."
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message, "lora")


def _normalize(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _invalid(name: str, problem: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name} {problem}.", name)
