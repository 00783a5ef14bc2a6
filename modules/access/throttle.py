"""Slows the guessing of passwords. It counts by name, since all who come through a tunnel have one address."""

import math
import time
from collections.abc import Callable, Iterable, MutableMapping
from typing import NamedTuple

from cachetools import LRUCache

from modules.contracts.errors import ErrorCode, GramaryeError

FREE_ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 60
_FORGETTING_SECONDS = 900
_MAX_UNKNOWN_NAMES = 10_000
_MAX_WRONG_PASSWORDS = 10_000


class _Record(NamedTuple):
    num_failures: int = 0
    last_failure: float = -math.inf


class Throttle:
    def __init__(self, known_names: Iterable[str], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._known = dict.fromkeys(known_names, _Record())  # Apart, so that no flood of names pushes them out.
        self._unknown: LRUCache[str, _Record] = LRUCache(_MAX_UNKNOWN_NAMES)  # Or a wait would show that one exists.
        self._wrong: LRUCache[tuple[str, bytes], bool] = LRUCache(_MAX_WRONG_PASSWORDS)

    def check(self, name: str) -> None:
        """Before the password is looked at, so that trying many at once gains nothing."""
        count, last = self._records(name).get(name[:200], _Record())
        wait = min(LONGEST_WAIT_SECONDS, 2 ** min(count - FREE_ATTEMPTS, 10)) if count >= FREE_ATTEMPTS else 0
        if (seconds := last + wait - self._clock()) > 0:
            message = f"There were too many wrong passwords for this name. Try again in {math.ceil(seconds)} s."
            raise GramaryeError(ErrorCode.RATE_LIMITED, message, retry_after=math.ceil(seconds))

    def note_failure(self, name: str, password_digest: bytes) -> None:
        """The same wrong password again is no new guess, but a client that has an old one."""
        if self._wrong.get((name[:200], password_digest)):
            return
        self._wrong[name[:200], password_digest] = True
        count, last = self._records(name).get(name[:200], _Record())
        now = self._clock()
        self._records(name)[name[:200]] = _Record(count + 1 if now - last < _FORGETTING_SECONDS else 1, now)

    def _records(self, name: str) -> MutableMapping[str, _Record]:
        return self._known if name in self._known else self._unknown
