"""Remembers the models that were loaded last, for the next start.

The file's first line is the main language model. Each further line is a purpose, a colon and another model.
"""

import logging
import os
from collections.abc import Mapping

from modules.contracts.loader import Purpose
from modules.store.atomic import write_atomically
from modules.store.paths import UserData

logger = logging.getLogger(__name__)


def remember_models(data: UserData, loaded: Mapping[str, Purpose]) -> None:
    """With no language model among them the last one stays, since a start would otherwise download the default."""
    try:
        main = next((name for name, purpose in loaded.items() if purpose == "generation"), None) or recall_model(data)
        lines = [main or "", *(f"{purpose}: {name}" for name, purpose in loaded.items() if name != main)]
        write_atomically(data.last_model, os.fsencode("\n".join(lines)) + b"\n")
    except OSError as error:
        logger.warning("The models could not be remembered for the next start: %s", error)


def recall_model(data: UserData) -> str | None:
    return _lines(data)[0] or None


def recall_others(data: UserData, purpose: Purpose) -> list[str]:
    """Those that were loaded beside the main model."""
    prefix = f"{purpose}: "
    return [line.removeprefix(prefix) for line in _lines(data)[1:] if line.startswith(prefix)]


def _lines(data: UserData) -> list[str]:
    text = os.fsdecode(data.last_model.read_bytes()) if data.last_model.is_file() else ""
    return [line.strip() for line in text.split("\n")]
