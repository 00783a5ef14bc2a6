"""Remembers the model that was loaded last, for the next start."""

import logging
import os

from modules.store.atomic import write_atomically
from modules.store.paths import UserData

logger = logging.getLogger(__name__)


def remember_model(data: UserData, name: str) -> None:
    try:
        write_atomically(data.last_model, os.fsencode(name) + b"\n")
    except OSError as error:
        logger.warning("The model could not be remembered for the next start: %s", error)


def recall_model(data: UserData) -> str | None:
    return os.fsdecode(data.last_model.read_bytes()).strip() or None if data.last_model.is_file() else None
