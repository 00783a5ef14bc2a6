"""One bound on all the work in flight, whether it waits for a load, a compile process or a slot, or runs."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER


class RequestQueue:
    def __init__(self, limit: int, guest_limit: int | None = None, owner: str = OWNER) -> None:
        self._owner = owner
        self.limit = limit
        self._guest_limit = min(limit, guest_limit or limit)
        self._in_flight: Counter[str] = Counter()
        self.closed = asyncio.Event()  # Set when the server begins to stop.

    @property
    def num_in_flight(self) -> int:
        return self._in_flight.total()

    def limit_for(self, user: str) -> int:
        return self.limit if user == self._owner else self._guest_limit

    @contextmanager
    def admit(self, user: str = OWNER) -> Iterator[None]:
        """Holds a place in the queue. It never waits: a full queue raises at once."""
        if self.closed.is_set():
            raise shutting_down()
        if self.num_in_flight >= self.limit:
            message = f"The server is full, with {self.limit} requests in flight. Try again, or raise --max-queue."
            raise GramaryeError(ErrorCode.OVERLOADED, message)
        if self._in_flight[user] >= (limit := self.limit_for(user)):
            message = (
                f"You are at your limit of {limit} requests in flight. Wait for one to end, or raise --max-user-queue."
            )
            raise GramaryeError(ErrorCode.RATE_LIMITED, message)
        self._in_flight[user] += 1
        try:
            yield
        finally:
            self._in_flight[user] -= 1


def shutting_down() -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_UNLOADED, "The server is shutting down. Send the request again once it is up.")
