"""Adds and removes users and API keys while the server runs, and changes passwords."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date
from itertools import chain, count
from typing import NoReturn

from modules.api.accounts import (
    GENERATED_NAME,
    Account,
    Accounts,
    CredentialSource,
    digest_of,
    hash_password,
    key_user,
    new_api_key,
)
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER, Identity
from modules.store.accounts import StoredKey, StoredLogins, read_logins, read_names, write_logins, write_names
from modules.store.paths import UserData

logger = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 100
MIN_PASSWORD_CHARACTERS = 8
MAX_PASSWORD_CHARACTERS = 1000
MAX_USERS = 1000
MAX_KEYS = 1000
_JOINERS = str.maketrans("", "", "\u200c\u200d")  # Not printable, but Persian names and emoji need them.
_SET_ELSEWHERE = {CredentialSource.FLAG: "--gradio-auth", CredentialSource.FILE: "the accounts file"}

UserAction = Callable[[str], Awaitable[None]]


@dataclass(frozen=True)
class AccountList:
    accounts: list[Account]  # The owner's is first.
    keys: dict[str, StoredKey]  # Those added in the page, by label.
    leftovers: dict[str, str]  # The name of each user id that has data but no account.
    first_name: str  # The name given to the user id that is used without a login, if any.


class AccountEditor:
    """Callers check the permission. Each change rereads the files, so that another server's changes are kept."""

    def __init__(self, accounts: Accounts, data: UserData, stop_work: UserAction, erase_data: UserAction) -> None:
        self._accounts = accounts
        self._data = data
        self._stop_work = stop_work
        self._erase_data = erase_data
        self._lock = asyncio.Lock()

    @property
    def owner_needs_account(self) -> bool:
        """True if the owner has no login, or only the one that was generated at startup."""
        owner = self.account_of(self._accounts.owner)
        return owner is None or owner.source is CredentialSource.GENERATED

    def account_of(self, user: str) -> Account | None:
        return next((account for account in self._accounts.by_name.values() if account.identity.user == user), None)

    async def listed(self) -> AccountList:
        async with self._editing() as (logins, names):
            accounts = self._accounts.by_name.values()
            ordered = sorted(accounts, key=lambda each: (not each.identity.is_owner, each.identity.name.casefold()))
            return AccountList(ordered, logins.keys, self._leftovers(names), names.get(OWNER, ""))

    async def create_owner(self, name: str, password: str, current_password: str) -> Identity:
        """The new account gets the owner's existing user id, and with it their data."""
        async with self._editing() as (logins, names):
            if not self.owner_needs_account:
                _refuse("The owner has an account already. Reload the page.")
            name = _checked_name(name)
            if any(other == name and user != OWNER for user, other in names.items()):
                _refuse(f"{name} is another user's name. Choose a different one.", "name")
            if generated := self.account_of(OWNER):
                await self._confirm(generated, current_password)
            logins.password_hashes[OWNER] = await _checked_hash(password)
            await self._save(logins, names | {OWNER: name})
            logger.info("The owner's account is now %s.", name)
            return self._accounts.by_name[name].identity

    async def change_password(self, user: str, password: str, current_password: str) -> Identity:
        async with self._editing() as (logins, _):
            await self._confirm(account := self._stored_account(user), current_password)
            await self._set_password(account, password, logins)
            return account.identity

    async def reset_password(self, user: str, password: str) -> str:
        """Sets a guest's password without asking for the current one. Returns the guest's name."""
        async with self._editing() as (logins, _):
            await self._set_password(account := self._stored_guest(user), password, logins)
            return account.identity.name

    async def add_user(self, name: str, password: str, leftover: str = "") -> str:
        """The user starts empty, or with the data of the user id `leftover`. Returns the name."""
        async with self._editing() as (logins, names):
            if self.owner_needs_account:
                _refuse("Create your own account first, so that you can still log in.")
            if len(logins.password_hashes) >= MAX_USERS:
                _refuse(f"The page can add {MAX_USERS:,} users. Remove one first.")
            name, leftovers = _checked_name(name), self._leftovers(names)
            if leftover and leftover not in leftovers:
                _refuse("Those chats and files are no longer without an account.", "leftover")
            self._require_free(name, {user: other for user, other in names.items() if user != leftover})
            user = leftover or f"user:{name}:{secrets.token_hex(4)}"  # Never the id of an earlier user of that name.
            logins.password_hashes[user] = await _checked_hash(password)
            await self._save(logins, names | {user: name})
            logger.info("The user %s was added.", name)
            return name

    async def remove_user(self, user: str) -> str:
        """Returns the old name. The data is kept under a name that no account can have, so no new user inherits it."""
        async with self._editing() as (logins, names):
            name = self._stored_guest(user).identity.name
            del logins.password_hashes[user]
            await self._save(logins)
            await self._stop_work(user)
            label = f"{name}, removed {date.today()}"
            labels = chain([label], (f"{label} ({number})" for number in count(2)))
            names[user] = next(each for each in labels if each not in names.values())
            await asyncio.to_thread(write_names, self._data, names)
            logger.info("The user %s was removed.", name)
            return name

    async def erase_leftover(self, user: str) -> None:
        async with self._editing() as (_, names):
            if user not in self._leftovers(names):
                _refuse("Those chats and files are no longer without an account.")
            await self._erase_data(user)
            logger.info("The chats and files of %s were erased.", names.pop(user))
            await asyncio.to_thread(write_names, self._data, names)

    async def add_key(self, label: str) -> str:
        """Returns the key, which cannot be read again."""
        async with self._editing() as (logins, _):
            if not self._accounts.is_locked:
                _refuse("Without a login, the API needs no key. Create your account first.")
            if len(logins.keys) >= MAX_KEYS:
                _refuse(f"The page can add {MAX_KEYS:,} keys. Remove one first.")
            if (label := _checked_line(label, "label")) in logins.keys:
                _refuse(f"A key has the label {label} already. Choose a different one.", "label")
            key = new_api_key()
            logins.keys[label] = StoredKey(sha256=digest_of(key).hex(), added=date.today())
            await self._save(logins)
            logger.info("The API key %s was added.", label)
            return key

    async def remove_key(self, label: str) -> None:
        async with self._editing() as (logins, _):
            if (key := logins.keys.pop(label, None)) is None:
                raise GramaryeError(ErrorCode.NOT_FOUND, "That key has been removed already.")
            await self._save(logins)
            await self._stop_work(key_user(bytes.fromhex(key.sha256)))
            logger.info("The API key %s was removed.", label)

    @asynccontextmanager
    async def _editing(self) -> AsyncIterator[tuple[StoredLogins, dict[str, str]]]:
        if self._accounts.is_disabled:
            message = "Under --no-auth every visitor is the owner, so the page manages no users or keys."
            raise GramaryeError(ErrorCode.FORBIDDEN, f"{message} Start the server without that flag.")
        async with self._lock:
            logins, names = await asyncio.to_thread(read_logins, self._data)
            names = names or await asyncio.to_thread(read_names, self._data)
            self._accounts.set_stored(logins, names)
            yield logins, names

    async def _save(self, logins: StoredLogins, new_names: dict[str, str] | None = None) -> None:
        """The names are written first, so that every stored password always has a name."""
        if new_names:
            await asyncio.to_thread(write_names, self._data, new_names)
        await asyncio.to_thread(write_logins, self._data, logins)
        self._accounts.set_stored(*await asyncio.to_thread(read_logins, self._data))

    async def _set_password(self, account: Account, password: str, logins: StoredLogins) -> None:
        logins.password_hashes[account.identity.user] = await _checked_hash(password)
        await self._save(logins)
        logger.info("The password of %s was changed.", account.identity.name)

    async def _confirm(self, account: Account, password: str) -> None:
        """A login cookie alone must not be enough to take an account over."""
        try:
            await self._accounts.log_in(account.identity.name, password.strip(), is_known_browser=True)
        except GramaryeError as error:
            if error.code is not ErrorCode.UNAUTHORIZED:
                raise
            _refuse("The current password is wrong.", "current_password")

    def _stored_account(self, user: str) -> Account:
        if (account := self.account_of(user)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That user has no account.")
        # A stored password needs a stored name, which a generated account lacks.
        if account.source is CredentialSource.GENERATED:
            _refuse("This password is made anew at each start. Reload the page, and create your account.")
        if place := _SET_ELSEWHERE.get(account.source):
            advice = "The server's owner can change it there, and restart the server."
            _refuse(f"The account {account.identity.name} is set in {place}. {advice}")
        return account

    def _stored_guest(self, user: str) -> Account:
        if user == self._accounts.owner:
            _refuse("That is the owner's account. It cannot be removed, and a new password needs the current one.")
        return self._stored_account(user)

    def _leftovers(self, names: dict[str, str]) -> dict[str, str]:
        """The name of each user id that has data but no account.

        The first owner's id never counts: its data is mixed with the server's own files, and is used when the server
        starts without a login.
        """
        in_use = {OWNER, *(account.identity.user for account in self._accounts.by_name.values())}
        return {user: name for user, name in names.items() if user not in in_use}

    def _require_free(self, name: str, names: dict[str, str]) -> None:
        taken = {GENERATED_NAME, names.get(OWNER, ""), *self._accounts.by_name}
        if name.casefold() in map(str.casefold, taken):
            _refuse(f"The name {name} is taken. Choose a different one.", "name")
        if name in names.values():
            advice = "Choose them under “Starts with”, erase them first, or choose a different name."
            _refuse(f"The chats and files of an earlier {name} are still here. {advice}", "name")


def _checked_name(name: str) -> str:
    """HTTP Basic ends a name at a colon, and a comma marks the name of a removed user."""
    if {":", ","} & set(name):
        _refuse("A name cannot hold a colon or a comma.", "name")
    return _checked_line(name, "name")


def _checked_line(text: str, field: str) -> str:
    visible = (text := text.strip()).translate(_JOINERS)
    if not (visible.strip() and len(text) <= MAX_NAME_CHARACTERS and visible.isprintable()):
        _refuse(f"A {field} has 1 to {MAX_NAME_CHARACTERS} characters, and no invisible ones.", field)
    return text


async def _checked_hash(password: str) -> str:
    """Strips spaces at the ends, as the login form does."""
    if not MIN_PASSWORD_CHARACTERS <= len(password := password.strip()) <= MAX_PASSWORD_CHARACTERS:
        _refuse(f"A password has {MIN_PASSWORD_CHARACTERS} to {MAX_PASSWORD_CHARACTERS:,} characters.", "password")
    return await hash_password(password)


def _refuse(message: str, field: str | None = None) -> NoReturn:
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, field)
