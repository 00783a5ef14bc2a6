"""Remembers the model that was loaded last, for the next start."""

import logging
import os

from modules.store.paths import UserData

logger = logging.getLogger(__name__)


def remember_model(data: UserData, name: str) -> None:
    scratch = data.last_model.with_suffix(f".{os.getpid()}.tmp")
    try:
        data.root.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(os.fsencode(name) + b"\n")
        scratch.replace(data.last_model)
    except OSError as error:
        logger.warning("The model could not be remembered for the next start: %s", error)


def recall_model(data: UserData) -> str | None:
    return os.fsdecode(data.last_model.read_bytes()).strip() or None if data.last_model.is_file() else None
