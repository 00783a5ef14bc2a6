"""Gives each guest a quota, and has the page's routes charge it."""

from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from modules.api.access import IDENTITY_KEY
from modules.contracts.users import Identity
from modules.store.database import MeteredDatabase
from modules.store.paths import UserData
from modules.store.quota import Quota, charging


class Quotas:
    def __init__(self, limit: int, data: UserData, database: MeteredDatabase) -> None:
        self._limit = limit
        self._data = data
        self._database = database
        self._by_user: dict[str, Quota] = {}

    def of(self, identity: Identity | None) -> Quota | None:
        """The owner has none, and a client with an API key can store nothing."""
        if identity is None or identity.is_owner or not identity.name:
            return None
        if (user := identity.user) not in self._by_user:
            measure_rows = partial(self._database.bytes_of, user)
            self._by_user[user] = Quota(self._limit, self._data.folders_of(user), measure_rows)
        return self._by_user[user]


class QuotaMiddleware:
    def __init__(self, app: ASGIApp, quotas: Quotas) -> None:
        self._app = app
        self._quotas = quotas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with charging(self._quotas.of(scope.get(IDENTITY_KEY))):
            await self._app(scope, receive, send)
