"""What is stored about accounts: the user id behind each name, and the key that signs login cookies."""

import json
import secrets
from collections.abc import Sequence
from itertools import count

from pydantic import TypeAdapter, ValidationError

from modules.contracts.users import OWNER
from modules.store.files import UnusableFileError, read_text, reporting_unusable, write_atomically
from modules.store.paths import UserData

_MAX_FILE_BYTES = 2**24
_KEY_BYTES = 32
_NAMES = TypeAdapter(dict[str, str])


def user_ids(data: UserData, names: Sequence[str]) -> dict[str, str]:
    """Returns the user id of every account name, including former ones, and assigns ids to new names.

    Data is stored by user id. The first name ever given inherits the data that was stored without a login.
    """
    with reporting_unusable(str(data.account_names)):
        ids = _read_user_ids(data)
    if new_names := [name for name in names if name not in ids]:
        for name in new_names:
            ids[name] = _unused_id(name, set(ids.values()))
        text = json.dumps({user: name for name, user in ids.items()}, indent=2, ensure_ascii=False)
        write_atomically(data.account_names, f"{text}\n".encode(errors="backslashreplace"))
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


def _read_user_ids(data: UserData) -> dict[str, str]:
    if not data.account_names.exists():
        return {}
    try:
        names = _NAMES.validate_json(read_text(data.account_names, _MAX_FILE_BYTES))
    except ValidationError as error:
        raise UnusableFileError(f"{error.errors()[0]['msg']}. Correct it.") from error
    if OWNER not in names or not all(user == OWNER or user.startswith("user:") for user in names):
        raise UnusableFileError(f'it needs the id "{OWNER}", and the other ids begin with "user:". Edit only names.')
    ids: dict[str, str] = {}
    for user, name in names.items():
        if ids.setdefault(name, user) != user:
            raise UnusableFileError(f"{ids[name]} and {user} are both named {name}. Give one of them another name.")
    return ids
