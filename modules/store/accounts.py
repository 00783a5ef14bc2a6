"""What is stored about accounts: the user id behind each name, the hashes of passwords and keys, and the cookie key."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, StringConstraints, TypeAdapter, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.store.files import UnusableFileError, read_text, reporting_unusable, write_atomically
from modules.store.paths import UserData

_MAX_FILE_BYTES = 2**24
_KEY_BYTES = 32
_NAMES = TypeAdapter(dict[str, str])
_ARGON2_HASH = r"^\$argon2id\$v=19\$m=\d+,t=\d+,p=\d+\$[A-Za-z0-9+/]+\$[A-Za-z0-9+/]+$"
_REPAIR = "Correct it, or delete it to forget the users and keys that were added in the page. Their chats stay."


class StoredKey(BaseModel):
    """An API key's hash. Keys are long and random, so a fast hash is enough."""

    model_config = ConfigDict(extra="forbid")

    sha256: Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
    added: date


class StoredLogins(BaseModel):
    """The accounts and API keys that were added in the page."""

    model_config = ConfigDict(extra="forbid")  # A misspelt field must not leave the server without its login.

    format: Literal[1]
    password_hashes: dict[str, Annotated[str, StringConstraints(pattern=_ARGON2_HASH)]]  # By user id.
    keys: dict[str, StoredKey]  # By label.

    @classmethod
    def empty(cls) -> "StoredLogins":
        return cls(format=1, password_hashes={}, keys={})


def read_logins(data: UserData) -> tuple[StoredLogins, dict[str, str]]:
    """Also returns the name of every user id, even one with no account. Without a logins file, both are empty."""
    if not os.path.lexists(data.logins):  # A dangling symlink must not turn the login off.
        return StoredLogins.empty(), {}
    names = read_names(data)
    with reporting_unusable(str(data.logins)):
        try:
            logins = StoredLogins.model_validate_json(read_text(data.logins, _MAX_FILE_BYTES))
        except ValidationError as error:
            first = error.errors()[0]
            raise UnusableFileError(f"{': '.join([*map(str, first['loc']), first['msg']])}. {_REPAIR}") from None
        if nameless := logins.password_hashes.keys() - names.keys():
            raise UnusableFileError(f"{min(nameless)} has no name in {data.account_names.name}. {_REPAIR}")
    return logins, names


def write_logins(data: UserData, logins: StoredLogins) -> None:
    _write(data.logins, logins.model_dump_json(indent=2), mode=0o600)


def read_names(data: UserData) -> dict[str, str]:
    """Returns the name of every user id."""
    if not data.account_names.exists():
        return {}
    with reporting_unusable(str(data.account_names)):
        try:
            names = _NAMES.validate_json(read_text(data.account_names, _MAX_FILE_BYTES))
        except ValidationError as error:
            raise UnusableFileError(f"{error.errors()[0]['msg']}. Correct it.") from error
        if OWNER not in names or not all(user == OWNER or user.startswith("user:") for user in names):
            raise UnusableFileError(
                f'it needs the id "{OWNER}", and the other ids begin with "user:". Edit only names.'
            )
        ids: dict[str, str] = {}
        for user, name in names.items():
            if ids.setdefault(name, user) != user:
                raise UnusableFileError(f"{ids[name]} and {user} are both named {name}. Give one of them another name.")
    return names


def write_names(data: UserData, names: Mapping[str, str]) -> None:
    _write(data.account_names, json.dumps(names, indent=2, ensure_ascii=False), mode=0o666)


def user_ids(data: UserData, names: Sequence[str]) -> dict[str, str]:
    """Returns the user id of every account name, including former ones, and assigns ids to new names.

    Data is stored by user id. The first name ever given inherits the data that was stored without a login.
    """
    ids = {name: user for user, name in read_names(data).items()}
    if new_names := [name for name in names if name not in ids]:
        for name in new_names:
            ids[name] = _unused_id(name, set(ids.values()))
        write_names(data, {user: name for name, user in ids.items()})
    return ids


def signing_key(data: UserData) -> bytes:
    """The key is stored so that logins survive a restart. Deleting its file logs everyone out."""
    path = data.root / "login.key"
    if not path.is_file() or path.stat().st_size != _KEY_BYTES:
        write_atomically(path, secrets.token_bytes(_KEY_BYTES), mode=0o600)
    return path.read_bytes()


def _unused_id(name: str, used: set[str]) -> str:
    """The obvious id may be taken, since a renamed account keeps the id made from its old name."""
    for user in (OWNER, f"user:{name}"):
        if user not in used:
            return user
    return next(user for number in count(2) if (user := f"user:{name}:{number}") not in used)


def _write(path: Path, text: str, mode: int) -> None:
    try:
        write_atomically(path, f"{text}\n".encode(errors="backslashreplace"), mode)
    except OSError as error:
        message = f"{path} cannot be written ({error.strerror}). Check the disk and the folder's permissions."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
