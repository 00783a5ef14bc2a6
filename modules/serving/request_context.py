"""The server's log lines: each names its request, and none can be forged by text that it quotes."""

import logging
import os
import re
import secrets
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from modules.contracts.errors import GramaryeError
from modules.contracts.users import OWNER, Identity

_SANE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")

# A folder's name may hold spaces, but not what ends a clause.
_FOLDER = r"""(?:(?![.,:;] )[^/\\\n"<>|])*[^/\\\s"<>|'`(\[=:][/\\]+"""
_PATH = re.compile(rf"(?<![\w#/\\.-])(?:file://)?(?P<top>~/|/[^/\s]+/|[A-Za-z]:[/\\]+|\\\\+(?=\w+\\))(?:{_FOLDER})*")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+")
_IS_FOR_GUEST = ContextVar("is_for_guest", default=False)


# MERGED request_context: The server's log lines: each names its request, and none can be forged by text that it quotes.


# MERGED visits: The request that the running task works for.


def new_request_id(offered: str | None = None) -> str:
    """A client's own id is kept if it is safe in a header and in the log."""
    return offered if offered and _SANE_ID.fullmatch(offered) else f"req_{secrets.token_hex(8)}"


@dataclass
class RequestContext:
    route: str  # One of a few fixed words, since it becomes a label.
    request_id: str = field(default_factory=new_request_id)
    user: str = OWNER
    num_replies: int = 0
    holds_place: bool = False  # In the queue. Its first reply uses that place.
    is_answering: bool = False  # The status has been sent.
    is_over: bool = False


_CURRENT: ContextVar[RequestContext | None] = ContextVar("visit", default=None)


def current_request() -> RequestContext | None:
    """A task that outlives the request which started it, as a model's supervisor does, no longer speaks for it."""
    visit = _CURRENT.get()
    return None if visit is None or visit.is_over else visit


@contextmanager
def working_for(visit: RequestContext) -> Iterator[None]:
    token = _CURRENT.set(visit)
    try:
        yield
    finally:
        _CURRENT.reset(token)


# MERGED log_format: The server's log lines: each names its request, and none can be forged by text that it quotes.


class ServerFormatter(logging.Formatter):
    def __init__(self, is_verbose: bool) -> None:
        super().__init__()
        self._is_verbose = is_verbose

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}"
        if visit := current_request():
            head += f" [{visit.request_id}]"
        text = record.getMessage().rstrip("\n")
        if record.exc_info and (error := record.exc_info[1]):
            text += "\n" + self._trace(error).rstrip("\n")
        first, *further = map(_printable, text.split("\n"))
        return "\n".join([f"{head} {first}", *(f"{head} | {line}" for line in further)])

    def _trace(self, error: BaseException) -> str:
        if self._is_verbose:
            return "".join(traceback.format_exception(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        # An exception's message can quote a prompt.
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__} (--verbose shows its message)"


def _printable(line: str) -> str:
    """Without what would move a terminal's cursor or pass for a line break."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


# MERGED redaction: Keeps the server's paths out of the errors, warnings and model names that anyone but the owner is shown.  # noqa: E501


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
