"""Authentication: finds the user behind a password, an API key or a login cookie, and slows password guessing."""

import base64
import hashlib
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from itsdangerous import TimestampSigner
from starlette.requests import HTTPConnection

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER, Identity

FREE_ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 60
_FAILURE_WINDOW_SECONDS = 900
_MAX_UNKNOWN_NAMES = 10_000
_MAX_WRONG_PASSWORDS = 10_000

LOGIN_SECONDS = 30 * 86400
KNOWN_BROWSER_SECONDS = 365 * 86400


@dataclass(frozen=True)
class Credentials:
    passwords: Mapping[str, str] = field(default_factory=dict, repr=False)  # The first is the owner's.
    api_keys: Sequence[str] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    user_ids: Mapping[str, str] = field(default_factory=dict)  # By name. A generated account has none.

    def __bool__(self) -> bool:
        return bool(self.passwords or self.api_keys or self.admin_key)


class Accounts:
    """With no credentials at all, everyone is the owner. A client's address never counts: tunnels look local."""

    def __init__(self, credentials: Credentials, signing_key: bytes) -> None:
        self.is_locked = bool(credentials)
        self.cookie_name = f"gramarye-{_digest(signing_key.hex()).hex()[:8]}"  # Cookies are shared between ports.
        self._passwords = credentials.passwords
        self._signing_key = signing_key
        self._user_ids = credentials.user_ids
        self.owner = self._user_ids.get(next(iter(self._passwords), ""), OWNER)
        self._keys = {
            digest: Identity(f"key:{digest.hex()[:16]}", owner=self.owner)
            for digest in map(_digest, credentials.api_keys)
        }
        if credentials.admin_key:
            self._keys[_digest(credentials.admin_key)] = Identity(self.owner, owner=self.owner)
        self._throttle = Throttle(self._passwords)
        self._known_browsers_throttle = Throttle(self._passwords)

    def identify(self, request: HTTPConnection, may_use_cookie: bool, may_use_password: bool = True) -> Identity | None:
        if not self.is_locked:
            return Identity(OWNER)
        if may_use_cookie and (identity := self._by_cookie(request.cookies.get(self.cookie_name, ""))):
            return identity
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic" and may_use_password:
            with suppress(ValueError):  # A header that is not Base64 counts as no login.
                name, _, password = base64.b64decode(token).decode().partition(":")
                return self.log_in(name, password)
        offered = [token.strip() * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")]
        return self._by_key([key for key in offered if key])

    def log_in(self, name: str, password: str, cookies: Mapping[str, str] | None = None) -> Identity:
        """Guessing cannot lock out a browser that has logged in before, nor the owner who gives the admin key."""
        key = self._keys.get(_digest(password))
        if name in self._passwords and key and key.user == self._identity_for(name).user:
            return self._identity_for(name)
        throttle = self._known_browsers_throttle if self._is_known_browser(name, cookies or {}) else self._throttle
        throttle.check(name)
        if not (secrets.compare_digest(_digest(password), _digest(self._passwords.get(name, ""))) and password):
            throttle.record_failure(name, _digest(password))
            raise GramaryeError(ErrorCode.UNAUTHORIZED, "The name or the password is wrong.")
        return self._identity_for(name)

    def cookie_for(self, identity: Identity) -> str:
        return self._signer(identity.name).sign(identity.name.encode().hex()).decode()

    def known_browser_cookie(self, name: str) -> tuple[str, str]:
        """The name and value of a cookie that outlasts a logout, gives no rights and does not reveal the user."""
        signature = self._signer(name).get_signature(f"known browser of {name}".encode(errors="replace")).decode()
        return f"{self.cookie_name}-{signature[:8]}", signature[8:]

    def _is_known_browser(self, name: str, cookies: Mapping[str, str]) -> bool:
        if name not in self._passwords:
            return False
        cookie_name, value = self.known_browser_cookie(name)
        return secrets.compare_digest(_digest(cookies.get(cookie_name, "")), _digest(value))

    def _by_key(self, keys: Sequence[str]) -> Identity | None:
        """Keys are not throttled, since anyone could then block the API. They are too long to guess."""
        if not keys:
            return None
        if identity := next(filter(None, (self._keys.get(_digest(key)) for key in keys)), None):
            return identity
        raise GramaryeError(ErrorCode.UNAUTHORIZED, "The API key is wrong. Ask the server's owner for the right one.")

    def _by_cookie(self, cookie: str) -> Identity | None:
        names = {name.encode().hex(): name for name in self._passwords}
        if (name := names.get(cookie.partition(".")[0])) is None:
            return None
        return (
            self._identity_for(name)
            if self._signer(name).validate(cookie.encode(errors="replace"), LOGIN_SECONDS)
            else None
        )

    def _signer(self, name: str) -> TimestampSigner:
        """Salted with the password, so that changing it ends the existing logins."""
        return TimestampSigner(self._signing_key, _digest(self._passwords[name]), digest_method=hashlib.sha256)

    def _identity_for(self, name: str) -> Identity:
        return Identity(self._user_ids.get(name, OWNER), name, self.owner)


class _Failures(NamedTuple):
    num_failures: int = 0
    last_failure: float = -math.inf


class Throttle:
    """Delays logins after wrong passwords. It counts by name, since everyone behind a tunnel has the same address."""

    def __init__(self, known_names: Iterable[str], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Real accounts are kept apart, so that a flood of other names cannot evict them. Other names are throttled
        # too, or a delay would reveal that an account exists.
        self._known = dict.fromkeys(known_names, _Failures())
        self._unknown: LRUCache[str, _Failures] = LRUCache(_MAX_UNKNOWN_NAMES)
        self._seen_wrong: LRUCache[tuple[str, bytes], bool] = LRUCache(_MAX_WRONG_PASSWORDS)

    def check(self, name: str) -> None:
        """Call it before comparing the password, so that parallel attempts gain nothing."""
        count, last = self._records(name).get(name[:200], _Failures())
        wait = min(LONGEST_WAIT_SECONDS, 2 ** min(count - FREE_ATTEMPTS, 10)) if count >= FREE_ATTEMPTS else 0
        if (seconds := last + wait - self._clock()) > 0:
            message = f"There were too many wrong passwords for this name. Try again in {math.ceil(seconds)} s."
            raise GramaryeError(ErrorCode.RATE_LIMITED, message, retry_after=math.ceil(seconds))

    def record_failure(self, name: str, password_digest: bytes) -> None:
        """A repeated wrong password does not count again: that is a client with an old password, not a guess."""
        if self._seen_wrong.get((name[:200], password_digest)):
            return
        self._seen_wrong[name[:200], password_digest] = True
        count, last = self._records(name).get(name[:200], _Failures())
        now = self._clock()
        self._records(name)[name[:200]] = _Failures(count + 1 if now - last < _FAILURE_WINDOW_SECONDS else 1, now)

    def _records(self, name: str) -> MutableMapping[str, _Failures]:
        return self._known if name in self._known else self._unknown


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
