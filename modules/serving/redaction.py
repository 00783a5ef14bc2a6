"""Keeps the server's paths out of the errors, warnings and model names that anyone but the owner is shown."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PureWindowsPath

from modules.contracts.errors import GramaryeError
from modules.contracts.users import Identity

# A folder's name may hold spaces, but not what ends a clause.
_FOLDER = r"""(?:(?![.,:;] )[^/\\\n"<>|])*[^/\\\s"<>|'`(\[=:][/\\]+"""
_PATH = re.compile(rf"(?<![\w#/\\.-])(?:file://)?(?P<top>~/|/[^/\s]+/|[A-Za-z]:[/\\]+|\\\\+(?=\w+\\))(?:{_FOLDER})*")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+")
_IS_FOR_GUEST = ContextVar("is_for_guest", default=False)


@contextmanager
def showing_to(identity: Identity | None) -> Iterator[None]:
    """Also holds for the tasks that are started meanwhile, such as a reply that outlives its request."""
    token = _IS_FOR_GUEST.set(identity is None or not identity.is_owner)
    try:
        yield
    finally:
        _IS_FOR_GUEST.reset(token)


def redact(message: str) -> str:
    """Of each path, a guest gets only the last part. Not for what a user or a model wrote."""
    return _PATH.sub(_without_folders, message) if _IS_FOR_GUEST.get() else message


def redacted(error: GramaryeError) -> GramaryeError:
    if (message := redact(error.message)) == error.message:
        return error
    return GramaryeError(error.code, message, error.param, **error.details)


def model_name(name: str) -> str:
    """A model also answers to the last part of its path or URL."""
    if _IS_FOR_GUEST.get() and not _HUB_ID.fullmatch(name):
        return PureWindowsPath(name).name  # It knows both separators.
    return name


def _without_folders(match: re.Match[str]) -> str:
    """Routes and JSON pointers look like paths, but begin with no folder of this machine."""
    top = match["top"]
    is_network_share = os.name == "nt" and top.startswith("\\")
    return "" if top == "~/" or is_network_share or os.path.isdir(top) else match[0]
