"""The request that the running task serves: its id, its user, its log lines, and what that user may be shown."""

import asyncio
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

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER, Identity
from modules.serving.advice import for_guest

_SANE_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")

# A folder's name may hold spaces, but no punctuation that ends a clause.
_FOLDER = r"""(?:(?![.,:;] )[^/\\\n"<>|])*[^/\\\s"<>|'`(\[=:][/\\]+"""
_PATH = re.compile(rf"(?<![\w#/\\.-])(?:file://)?(?P<top>~/|/[^/\s]+/|[A-Za-z]:[/\\]+|\\\\+(?=\w+\\))(?:{_FOLDER})*")
_AT_SERVER = re.compile(r" at (?i:https?)://\S+/v1\b")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:-]+")
_IS_FOR_GUEST = ContextVar("is_for_guest", default=False)
_MAY_LOAD = ContextVar("may_load", default=False)


def new_request_id(offered: str | None = None) -> str:
    """A client's own id is kept if it is safe in a header and in the log."""
    return offered if offered and _SANE_ID.fullmatch(offered) else f"req_{secrets.token_hex(8)}"


@dataclass
class RequestContext:
    route: str  # One of a few fixed words, since it becomes a metric's label.
    request_id: str = field(default_factory=new_request_id)
    user: str = OWNER
    num_replies: int = 0
    is_admitted: bool = False  # The request has a place in the queue, which its first reply uses.
    is_answering: bool = False  # The HTTP status has been sent.
    is_over: bool = False
    revocation: asyncio.Event | None = None  # Set when the request's password or key is revoked.

    def require_login(self) -> None:
        if self.revocation and self.revocation.is_set():
            raise login_revoked()


def login_revoked() -> GramaryeError:
    message = "This account or key was removed, or the password was changed. Log in again, or ask the server's owner."
    return GramaryeError(ErrorCode.UNAUTHORIZED, message)


_CURRENT: ContextVar[RequestContext | None] = ContextVar("request", default=None)


def current_request() -> RequestContext | None:
    """None in a task that has outlived the request which started it, such as a model's supervisor."""
    request = _CURRENT.get()
    return None if request is None or request.is_over else request


@contextmanager
def working_for(request: RequestContext) -> Iterator[None]:
    token = _CURRENT.set(request)
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def showing_to(identity: Identity | None, is_foreign_page: bool = False) -> Iterator[None]:
    """Sets the caller's rights for `redact` and `may_load_models`. Tasks started in the block inherit them."""
    is_owner = identity is not None and identity.is_owner
    guest_token, load_token = _IS_FOR_GUEST.set(not is_owner), _MAY_LOAD.set(is_owner and not is_foreign_page)
    try:
        yield
    finally:
        _IS_FOR_GUEST.reset(guest_token)
        _MAY_LOAD.reset(load_token)


def is_for_guest() -> bool:
    return _IS_FOR_GUEST.get()


def may_load_models() -> bool:
    """Whether the caller is shown the models on disk, and loads one by naming it."""
    return _MAY_LOAD.get()


@contextmanager
def without_loading() -> Iterator[None]:
    token = _MAY_LOAD.set(False)
    try:
        yield
    finally:
        _MAY_LOAD.reset(token)


def redact(message: str) -> str:
    """Hides folders, outside engines' addresses and the advice that only the owner can follow from a guest.

    It is not for text that a user or a model wrote.
    """
    if not _IS_FOR_GUEST.get():
        return message
    return for_guest(_PATH.sub(_without_folders, _AT_SERVER.sub("", message)), controls={})


def redacted(error: GramaryeError) -> GramaryeError:
    if (message := redact(error.message)) == error.message:
        return error
    return GramaryeError(error.code, message, error.param, **error.details)


def model_name(name: str) -> str:
    """A guest sees only the last part of a model's path or URL, which also works as its name."""
    if _IS_FOR_GUEST.get() and not _HUB_ID.fullmatch(name):
        return PureWindowsPath(name).name  # This class accepts both kinds of slash.
    return name


def _without_folders(match: re.Match[str]) -> str:
    """Removes a path's folders. Routes and JSON pointers are kept, since their first part is no folder on disk."""
    top = match["top"]
    is_network_share = os.name == "nt" and top.startswith("\\")
    return "" if top == "~/" or is_network_share or os.path.isdir(top) else match[0]


class ServerFormatter(logging.Formatter):
    """Adds the request id to each log line, and prefixes continuation lines so quoted text cannot forge an entry."""

    def __init__(self, is_verbose: bool) -> None:
        super().__init__()
        self._is_verbose = is_verbose

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}"
        if request := current_request():
            head += f" [{request.request_id}]"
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
    """Escapes the characters that would move a terminal's cursor or look like a line break."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
