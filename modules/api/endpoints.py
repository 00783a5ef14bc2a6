"""Adds a route that takes a JSON body."""

from collections.abc import Awaitable, Callable
from typing import Generic

from fastapi import APIRouter, Request
from starlette.responses import Response

from modules.api.reading import Body, client_leaves, read_body
from modules.isolation.racing import first_of


class JsonEndpoint(Generic[Body]):
    """An object, so that the OpenAPI document can ask it for its body's type."""

    def __init__(self, body_type: type[Body], handle: Callable[[Body, Request], Awaitable[Response]]) -> None:
        self.body_type = body_type
        self._handle = handle

    async def __call__(self, request: Request) -> Response:
        body = await read_body(request, self.body_type)
        return await first_of(self._handle(body, request), client_leaves(request))  # Leaving frees its place.


def add_post(
    router: APIRouter,
    path: str,
    body_type: type[Body],
    handle: Callable[[Body, Request], Awaitable[Response]],
    summary: str,
) -> None:
    router.post(path, summary=summary, name="post")(JsonEndpoint(body_type, handle))
