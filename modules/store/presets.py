"""Named sampler settings: the built-in ones and the user's YAML files."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import yaml

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameters import parse_sampling
from modules.store.named_files import list_named, look_up_named, not_found

MAX_PRESET_BYTES = 64 * 1024
DEFAULT_PRESET = "Balanced"
_BUILT_IN: Mapping[str, Mapping[str, object]] = MappingProxyType(
    {
        DEFAULT_PRESET: {"temperature": 0.7, "min_p": 0.05},
        "Greedy": {"do_sample": False},
        "Neutral": {},
        "Precise": {"temperature": 0.3, "min_p": 0.1},
        "Storyteller": {"min_p": 0.03, "dry_multiplier": 0.8, "xtc_probability": 0.3, "xtc_threshold": 0.15},
    }
)
_MAX_DEPTH = 10
_SUFFIXES = (".yaml", ".yml")
_FORM = 'Write one setting on each line, such as "temperature: 0.7".'


class PresetLibrary:
    """A user's file hides the built-in preset of the same name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return sorted({*_BUILT_IN, *list_named(self._folder, _SUFFIXES)}, key=str.casefold)

    def read(self, name: str) -> dict[str, Any]:
        """The values that the preset sets, under their own names. Whatever it leaves out is neutral."""
        if path := look_up_named(self._folder, name, _SUFFIXES):
            return read_preset(path)
        if name not in _BUILT_IN:
            raise not_found(name, "preset", self.names())
        return parse_sampling(_BUILT_IN[name]).given_values()


def read_preset(path: Path) -> dict[str, Any]:
    try:
        return parse_sampling(_parse(_read_text(path))).given_values()
    except GramaryeError as error:
        raise GramaryeError(error.code, f"The preset {path.name} cannot be used: {error}", "preset") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PRESET_BYTES + 1)
    except OSError as error:
        raise _invalid(f"{error.strerror}. Check that the server may read it.") from error
    if len(data) > MAX_PRESET_BYTES:
        raise _invalid(f"it is larger than the limit of {MAX_PRESET_BYTES:,} bytes. Keep only sampler settings in it.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _invalid(f"line {line} is not UTF-8. Save the file as UTF-8.") from error


def _parse(text: str) -> dict[str, object]:
    text = text.replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")  # As left by editors and by web pages.
    try:
        _check_structure(text)
        document = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise _invalid(f"{place} is not valid YAML ({error.problem}). {_FORM}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # From bad tags too.
        raise _invalid(f"it is not valid YAML in UTF-8. {_FORM}") from error
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise _invalid(f"it holds no named settings. {_FORM}")
    return {re.sub("[ -]", "_", str(name).strip().lower()): value for name, value in document.items()}


def _check_structure(text: str) -> None:
    """A few lines of aliases can expand to gigabytes, and deep nesting is slow to parse."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise _invalid(f"it is nested more than {_MAX_DEPTH} levels deep. {_FORM}")
        if isinstance(event, yaml.AliasEvent):
            raise _invalid("it has a YAML alias (a value that starts with *). Write the value out, or quote the *.")


def _invalid(reason: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, reason)
