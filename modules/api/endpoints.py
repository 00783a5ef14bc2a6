"""Reads request bodies within limits of size and time, and declares routes that take a JSON body."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope

from modules.api.access import route_path
from modules.api.errors import invalid_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.child import first_of

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 16 * 2**20
MAX_CHAT_BYTES = 96 * 2**20  # Includes pictures. The largest allowed picture takes 86 MiB in base64.
_CHAT_PATHS = (
    *("/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/v1/internal/chat-prompt", "/api/chat", "/api/generate"),
)
_BASE64_START = re.compile(rb'(?:"|;base64,)[A-Za-z0-9+/\\]{256}')
UPLOAD_PATH = "/page/uploads"
MAX_UPLOAD_BYTES = 64 * 2**20
_MAX_BYTES_BY_PATH = {UPLOAD_PATH: MAX_UPLOAD_BYTES, "/login": 2**14} | dict.fromkeys(_CHAT_PATHS, MAX_CHAT_BYTES)
_MAX_UPLOAD_SECONDS = 120  # A client that stalls must not keep its place in the queue for ever.


def add_post(
    router: APIRouter,
    path: str,
    body_type: type[Body],
    handle: Callable[[Body, Request], Awaitable[Response]],
    summary: str,
) -> None:
    router.post(path, summary=summary, name="post")(JsonEndpoint(body_type, handle))


class JsonEndpoint(Generic[Body]):
    """Reads the body, and cancels the handler if the client leaves. The OpenAPI document reads `body_type`."""

    def __init__(self, body_type: type[Body], handle: Callable[[Body, Request], Awaitable[Response]]) -> None:
        self.body_type = body_type
        self._handle = handle

    async def __call__(self, request: Request) -> Response:
        body = await read_body(request, self.body_type)
        return await first_of(self._handle(body, request), fail_on_disconnect(request))


async def read_body(request: Request, body_type: type[Body]) -> Body:
    body = await read_bytes(request)
    if route_path(request.scope) in _CHAT_PATHS and not fits_without_pictures(body):
        raise body_too_large(request.scope)
    try:
        # This parser also refuses lone surrogates and endless nesting.
        return body_type.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise invalid_body(error) from error


def fits_without_pictures(body: bytes) -> bool:
    """Whether the body is within MAX_BODY_BYTES when long base64 strings are not counted.

    This is checked before parsing, since many small values cost far more to parse than one long string.
    """
    position, room = 0, MAX_BODY_BYTES
    while len(body) - position > room:
        if not (found := _BASE64_START.search(body, position, position + room)):
            return False
        room -= found.end() - position
        position = body.find(b'"', found.end()) + 1 or len(body)
    return True


async def read_bytes(request: Request) -> bytes:
    """The middleware limits the size."""
    try:
        async with asyncio.timeout(_MAX_UPLOAD_SECONDS):
            return await request.body()
    except HTTPException as error:  # Starlette's error has no error code, and does not say what the limit is.
        raise body_too_large(request.scope) from error
    except ClientDisconnect as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The request ended before its body did.") from error
    except TimeoutError as error:
        message = f"The request's body did not arrive within {_MAX_UPLOAD_SECONDS} seconds. Send it again."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


def replaying(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that gives the body again, so that a request can be passed on after it was read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def max_body_bytes(scope: Scope) -> int:
    return _MAX_BYTES_BY_PATH.get(route_path(scope), MAX_BODY_BYTES)


def body_too_large(scope: Scope) -> GramaryeError:
    limit = f"{max_body_bytes(scope) / 2**20:.2g} MiB"
    if route_path(scope) in _CHAT_PATHS:
        limit = f"{MAX_BODY_BYTES >> 20} MiB, or {limit} with its pictures"
    return GramaryeError(ErrorCode.TOO_LARGE, f"A request may have at most {limit}. Send less at once.")


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


async def fail_on_disconnect(request: Request) -> NoReturn:
    await wait_for_disconnect(request.receive)
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The client left before the answer was ready.")
