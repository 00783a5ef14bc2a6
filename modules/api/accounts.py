"""Authentication: finds the user behind a password, an API key or a login cookie, and tells when a login is revoked."""

import asyncio
import base64
import hashlib
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError, VerifyMismatchError
from cachetools import LRUCache
from itsdangerous import TimestampSigner
from starlette.requests import HTTPConnection

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER, Identity
from modules.store.accounts import StoredLogins, signing_key
from modules.store.paths import UserData

LOGIN_SECONDS = 30 * 86400
KNOWN_BROWSER_SECONDS = 365 * 86400
GENERATED_NAME = "owner"

_HASHER = PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)  # Argon2id, at OWASP's recommended cost.
_REFUSAL_SECONDS = 0.2  # Several times as long as a hash takes.

FREE_ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 60
_FAILURE_WINDOW_SECONDS = 900
_MAX_UNKNOWN_NAMES = 10_000
_MAX_WRONG_PASSWORDS = 10_000


class _Failures(NamedTuple):
    num_failures: int = 0
    last_failure: float = -math.inf


class Throttle:
    """Delays logins after wrong passwords. It counts by name, since everyone behind a tunnel has the same address."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Real accounts are kept apart, so that a flood of other names cannot evict them. Other names are throttled
        # too, or a delay would reveal that an account exists.
        self._known: dict[str, _Failures] = {}
        self._unknown: LRUCache[str, _Failures] = LRUCache(_MAX_UNKNOWN_NAMES)
        self._seen_wrong: LRUCache[tuple[str, bytes], bool] = LRUCache(_MAX_WRONG_PASSWORDS)

    def reset(self, name: str) -> None:
        """Forgets the failures. Call it for a new account or password, which may be one that was rejected before."""
        self._known[name] = _Failures()
        for seen in [seen for seen in self._seen_wrong if seen[0] == name]:
            del self._seen_wrong[seen]

    def has_seen(self, name: str, password_digest: bytes) -> bool:
        """Whether this password has been wrong before."""
        return self._seen_wrong.get((name[:200], password_digest), False)

    def check(self, name: str) -> None:
        """Call it before comparing the password, so that parallel attempts gain nothing."""
        count, last = self._records(name).get(name[:200], _Failures())
        wait = min(LONGEST_WAIT_SECONDS, 2 ** min(count - FREE_ATTEMPTS, 10)) if count >= FREE_ATTEMPTS else 0
        if (seconds := last + wait - self._clock()) > 0:
            message = f"There were too many wrong passwords for this name. Try again in {math.ceil(seconds)} s."
            raise GramaryeError(ErrorCode.RATE_LIMITED, message, retry_after=math.ceil(seconds))

    def record_failure(self, name: str, password_digest: bytes) -> None:
        """A repeated wrong password does not count again: that is a client with an old password, not a guess."""
        if self.has_seen(name, password_digest):
            return
        self._seen_wrong[name[:200], password_digest] = True
        count, last = self._records(name).get(name[:200], _Failures())
        now = self._clock()
        self._records(name)[name[:200]] = _Failures(count + 1 if now - last < _FAILURE_WINDOW_SECONDS else 1, now)

    def _records(self, name: str) -> MutableMapping[str, _Failures]:
        return self._known if name in self._known else self._unknown


class CredentialSource(StrEnum):
    FLAG = "flag"
    FILE = "file"
    GENERATED = "generated"  # Generated and printed at each start.
    PAGE = "page"


@dataclass(frozen=True)
class Credentials:
    """The passwords and keys that the server is started with."""

    passwords: Mapping[str, str] = field(default_factory=dict, repr=False)  # The first is the owner's.
    api_keys: Sequence[str] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    user_ids: Mapping[str, str] = field(default_factory=dict)  # By name. A generated account has none.
    sources: Mapping[str, CredentialSource] = field(default_factory=dict)  # By name.
    generated_keys: Sequence[str] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.passwords or self.api_keys or self.admin_key)


@dataclass
class Account:
    identity: Identity
    source: CredentialSource
    password_hash: str = field(default="", repr=False)  # Only a stored account has one.
    # A fast digest of the password, in memory only. A stored account gets it at the first login, so that a client with
    # HTTP Basic waits for the slow hash only once.
    password_digest: bytes = field(default=b"", repr=False)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock, repr=False)

    @property
    def cookie_salt(self) -> bytes:
        """Changes with the password, which ends the existing logins."""
        return self.password_hash.encode() or self.password_digest

    async def verify(self, password: str) -> None:
        """Sets `password_digest` if the password is right."""
        try:
            await asyncio.to_thread(_HASHER.verify, self.password_hash, password)
        except VerifyMismatchError:
            return
        except VerificationError as error:
            message = "This account's stored password is damaged. The server's owner can set a new one."
            raise GramaryeError(ErrorCode.UNAUTHORIZED, message) from error
        self.password_digest = digest_of(password)


class Accounts:
    """With no credentials, everyone is the owner. A client's address is never trusted, since tunnels look local."""

    def __init__(self, given: Credentials, data: UserData, is_disabled: bool = False) -> None:
        self.given = given
        self.is_disabled = is_disabled  # By --no-auth.
        self.is_locked = bool(given)
        self.owner = given.user_ids.get(next(iter(given.passwords), ""), OWNER)
        self.by_name: dict[str, Account] = {}
        self._data = data
        self._keys: dict[bytes, Identity] = {}
        self._revocations: defaultdict[Identity, asyncio.Event] = defaultdict(asyncio.Event)
        self._throttle, self._known_browsers_throttle = Throttle(), Throttle()
        self.set_stored(StoredLogins.empty(), {})

    @property
    def cookie_name(self) -> str:
        # The name differs for each data folder, since browsers share cookies between a host's ports.
        return f"gramarye-{digest_of(self._signing_key.hex()).hex()[:8]}"

    def set_stored(self, logins: StoredLogins, names: Mapping[str, str]) -> None:
        """Applies the accounts and keys added in the page, and revokes logins that are gone or have a new password."""
        accounts = self._accounts_with(logins, names)
        for name, old in self.by_name.items():
            new = accounts.get(name)
            if new and (new.identity, new.password_hash) == (old.identity, old.password_hash):
                accounts[name] = old
            else:
                self._revoke(old.identity)
        for name, account in accounts.items():
            if account is not self.by_name.get(name):
                self._throttle.reset(name)
                self._known_browsers_throttle.reset(name)
        digests = [*map(digest_of, self.given.api_keys), *(bytes.fromhex(key.sha256) for key in logins.keys.values())]
        keys = {digest: Identity(key_user(digest), owner=self.owner) for digest in digests}
        if self.given.admin_key:
            keys[digest_of(self.given.admin_key)] = Identity(self.owner, owner=self.owner)
        for digest in self._keys.keys() - keys.keys():
            self._revoke(self._keys[digest])
        self.by_name, self._keys = accounts, keys
        self.is_locked |= bool(accounts)

    def revocation(self, identity: Identity) -> asyncio.Event:
        """An event that is set when the password or key that has just identified this user is revoked."""
        return self._revocations[identity]

    async def identify(
        self, request: HTTPConnection, may_use_cookie: bool, may_use_password: bool = True
    ) -> Identity | None:
        if not self.is_locked:
            return Identity(OWNER)
        if may_use_cookie and (identity := self._by_cookie(request.cookies)):
            return identity
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic" and may_use_password and (login := _basic_login(token)):
            return await self.log_in(*login)
        offered = [token.strip() * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")]
        return self._by_key([key for key in offered if key])

    async def log_in(self, name: str, password: str, is_known_browser: bool = False) -> Identity:
        """Wrong guesses cannot lock out a browser that has logged in before, or an owner who enters the admin key."""
        account, digest, began = self.by_name.get(name), digest_of(password), time.monotonic()
        if account and (key := self._keys.get(digest)) and key.user == account.identity.user:
            return account.identity
        throttle = self._known_browsers_throttle if is_known_browser else self._throttle
        # One attempt at a time, so that each is counted before the next is checked.
        async with account.lock if account else asyncio.Lock():
            throttle.check(name)
            is_new = not throttle.has_seen(name, digest)
            if account and is_new and not account.password_digest:
                await account.verify(password)
            if account is not self.by_name.get(name):  # The account was removed or changed in the meantime.
                return await self.log_in(name, password, is_known_browser)
            if account and secrets.compare_digest(digest, account.password_digest):
                return account.identity
            throttle.record_failure(name, digest)
        if is_new and any(each.password_hash for each in self.by_name.values()):
            # Every refusal takes the same time, or a slow one would reveal that the account exists.
            await asyncio.sleep(began + _REFUSAL_SECONDS - time.monotonic())
        raise GramaryeError(ErrorCode.UNAUTHORIZED, "The name or the password is wrong.")

    def cookie_for(self, identity: Identity) -> str:
        return self._signer(identity.name).sign(identity.name.encode().hex()).decode()

    def known_browser_cookie(self, name: str) -> tuple[str, str]:
        """The name and value of a cookie that outlasts a logout, gives no rights and does not reveal the user."""
        signature = self._signer(name).get_signature(f"known browser of {name}".encode(errors="replace")).decode()
        return f"{self.cookie_name}-{signature[:8]}", signature[8:]

    def is_known_browser(self, name: str, cookies: Mapping[str, str]) -> bool:
        if name not in self.by_name:
            return False
        cookie_name, value = self.known_browser_cookie(name)
        return secrets.compare_digest(digest_of(cookies.get(cookie_name, "")), digest_of(value))

    @cached_property
    def _signing_key(self) -> bytes:
        """Made at first use, since a server without accounts needs none."""
        return signing_key(self._data)

    def _accounts_with(self, logins: StoredLogins, names: Mapping[str, str]) -> dict[str, Account]:
        """A password from the startup options overrides a stored one, which overrides a generated one."""
        accounts = {
            names[user]: Account(Identity(user, names[user], self.owner), CredentialSource.PAGE, password_hash)
            for user, password_hash in logins.password_hashes.items()
        }
        for name, password in self.given.passwords.items():
            source = self.given.sources[name]
            if not (source is CredentialSource.GENERATED and OWNER in logins.password_hashes):
                identity = Identity(self.given.user_ids.get(name, OWNER), name, self.owner)
                accounts[name] = Account(identity, source, password_digest=digest_of(password))
        return accounts

    def _revoke(self, identity: Identity) -> None:
        if revocation := self._revocations.pop(identity, None):
            revocation.set()

    def _by_key(self, keys: Sequence[str]) -> Identity | None:
        """Keys are not throttled, since anyone could then block the API. They are too long to guess."""
        if not keys:
            return None
        if identity := next(filter(None, (self._keys.get(digest_of(key)) for key in keys)), None):
            return identity
        raise GramaryeError(ErrorCode.UNAUTHORIZED, "The API key is wrong. Ask the server's owner for the right one.")

    def _by_cookie(self, cookies: Mapping[str, str]) -> Identity | None:
        if not (self.by_name and (cookie := cookies.get(self.cookie_name))):
            return None
        names = {name.encode().hex(): name for name in self.by_name}
        if (name := names.get(cookie.partition(".")[0])) is None:
            return None
        is_valid = self._signer(name).validate(cookie.encode(errors="replace"), LOGIN_SECONDS)
        return self.by_name[name].identity if is_valid else None

    def _signer(self, name: str) -> TimestampSigner:
        return TimestampSigner(self._signing_key, self.by_name[name].cookie_salt, digest_method=hashlib.sha256)


async def hash_password(password: str) -> str:
    return await asyncio.to_thread(_HASHER.hash, password)


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def new_api_key() -> str:
    return f"gk-{secrets.token_hex(20)}"


def key_user(digest: bytes) -> str:
    """Each API key is a user."""
    return f"key:{digest.hex()[:16]}"


def _basic_login(token: str) -> tuple[str, str] | None:
    """A header that is not Base64 counts as no login."""
    try:
        name, _, password = base64.b64decode(token).decode().partition(":")
    except ValueError:
        return None
    return name, password
