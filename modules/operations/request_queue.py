"""One bound on all the work in flight, whether it waits for a load, a compile process or a slot, or runs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from modules.contracts.errors import ErrorCode, GramaryeError


class RequestQueue:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.num_in_flight = 0
        self.closed = asyncio.Event()  # Set when the server begins to stop.

    @contextmanager
    def place(self) -> Iterator[None]:
        """Never waits: a full queue refuses."""
        if self.closed.is_set():
            raise shutting_down()
        if self.num_in_flight >= self.limit:
            message = f"The server has {self.limit} requests in flight, which is its --max-queue. Try again shortly."
            raise GramaryeError(ErrorCode.OVERLOADED, message)
        self.num_in_flight += 1
        try:
            yield
        finally:
            self.num_in_flight -= 1


def shutting_down() -> GramaryeError:
    return GramaryeError(ErrorCode.MODEL_UNLOADED, "The server is shutting down. Send the request again once it is up.")
