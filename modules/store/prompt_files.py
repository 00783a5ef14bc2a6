"""The user's instruction templates and characters, as far as a prompt needs them."""

import json
from pathlib import Path
from typing import Any

import yaml

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.named_files import find_named
from modules.store.paths import UserData

_MAX_BYTES = 2**20
_CHARACTER_FIELDS = {
    "bot_name": ("name", "bot", "char_name"),
    "user_name": ("your_name", "user"),
    "context": ("context", "char_persona"),
    "greeting": ("greeting", "char_greeting"),
}


def read_instruction_template(data: UserData, name: str) -> str:
    path = find_named(data.root / "instruction-templates", name, (".jinja", ".jinja2", ".yaml", ".yml"), "template")
    template = _text(path) if path.suffix.lower().startswith(".jinja") else _mapping(path).get("instruction_template")
    if not isinstance(template, str) or not template.strip():
        raise _unreadable(path, "it holds no Jinja template; in YAML that goes under instruction_template")
    return template


def read_character(data: UserData, name: str) -> dict[str, str]:
    """Those of bot_name, user_name, context and greeting that it has."""
    saved = _mapping(find_named(data.root / "characters", name, (".yml", ".yaml", ".json"), "character"))
    return {
        field: str(saved[key])
        for field, keys in _CHARACTER_FIELDS.items()
        for key in reversed(keys)
        if isinstance(saved.get(key), str | int) and saved[key] != ""
    }


def _mapping(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        value = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _unreadable(path, " ".join(str(error).split())[:300]) from error
    if not isinstance(value, dict):
        raise _unreadable(path, "it is not a map of names to values")
    return value


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise _unreadable(path, f"it is larger than {_MAX_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise _unreadable(path, "it is not saved as UTF-8") from error
    except OSError as error:
        raise _unreadable(path, str(error.strerror)) from error


def _unreadable(path: Path, cause: str) -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{path.name} cannot be used: {cause}. Correct the file.")
