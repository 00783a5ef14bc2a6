"""A user's identity, and the permission that a route or a handler requires."""

from dataclasses import dataclass
from enum import Enum

from modules.contracts.errors import ErrorCode, GramaryeError

OWNER = "owner"  # Everyone's user id on a server with no login. The server's first account inherits it.


class Permission(Enum):
    PUBLIC = "public"  # Also for those who have not logged in.
    USER = "user"
    OWNER = "owner"


@dataclass(frozen=True)
class Identity:
    user: str  # The id under which the user's data is stored.
    name: str = ""  # Empty unless they logged in with one.
    owner: str = OWNER  # The user id of the current owner, who is the first account listed.

    @property
    def is_owner(self) -> bool:
        return self.user == self.owner


def require(permission: Permission, identity: Identity | None) -> None:
    if identity is None and permission is not Permission.PUBLIC:
        message = 'Log in, or send an API key in the header "Authorization: Bearer KEY".'
        raise GramaryeError(ErrorCode.UNAUTHORIZED, message)
    if identity and permission is Permission.OWNER and not identity.is_owner:
        raise GramaryeError(ErrorCode.FORBIDDEN, "Only the server's owner may do this, or a client with the admin key.")
