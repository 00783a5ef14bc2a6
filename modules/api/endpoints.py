"""Adds a route that takes a JSON body."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request
from starlette.responses import Response

from modules.api.reading import Body, read_body


def add_post(
    router: APIRouter,
    path: str,
    body_type: type[Body],
    handle: Callable[[Body, Request], Awaitable[Response]],
    summary: str,
) -> None:
    async def endpoint(request: Request) -> Response:
        return await handle(await read_body(request, body_type), request)

    router.post(path, summary=summary)(endpoint)
