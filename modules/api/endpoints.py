"""Adds a route that takes a JSON body."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive

from modules.api.access import route_path
from modules.api.errors import invalid_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import first_of

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 16 * 2**20
MAX_FILE_BYTES = 64 * 2**20
_MAX_LOGIN_BYTES = 2**14
UPLOAD_PATH = "/page/uploads"
MAX_UPLOAD_SECONDS = 120  # Or a client that stalls would keep its place in the queue for ever.


# MERGED reading: Reads a request's body, within a limit.


def check_body_size(path: str, num_bytes: int) -> None:
    if num_bytes > (limit := {UPLOAD_PATH: MAX_FILE_BYTES, "/login": _MAX_LOGIN_BYTES}.get(path, MAX_BODY_BYTES)):
        raise GramaryeError(
            ErrorCode.TOO_LARGE, f"A request may have at most {limit / 2**20:.2g} MiB. Send less at once."
        )


async def read_body(request: Request, body_type: type[Body]) -> Body:
    try:
        # This parser also refuses lone surrogates and endless nesting.
        return body_type.model_validate_json(await read_bytes(request) or b"{}")
    except ValidationError as error:
        raise invalid_body(error) from error


async def read_bytes(request: Request) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                data += chunk
                check_body_size(route_path(request.scope), len(data))
    except ClientDisconnect as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The request ended before its body did.") from error
    except TimeoutError as error:
        message = f"The request's body did not arrive within {MAX_UPLOAD_SECONDS} seconds. Send it again."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
    return bytes(data)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


async def client_leaves(request: Request) -> NoReturn:
    """To race against work that should end when nobody waits for it."""
    await wait_for_disconnect(request.receive)
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The client left before the answer was ready.")


# MERGED endpoints: Adds a route that takes a JSON body.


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
