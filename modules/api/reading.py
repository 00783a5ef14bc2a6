"""Reads a request's body, within a limit."""

from typing import NoReturn, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from modules.api.errors import invalid_body
from modules.contracts.errors import ErrorCode, GramaryeError

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 16 * 2**20


async def read_body(request: Request, body_type: type[Body]) -> Body:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise GramaryeError(ErrorCode.TOO_LARGE, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.")
        # This parser also refuses lone surrogates and endless nesting.
        return body_type.model_validate_json(data or b"{}")
    except ClientDisconnect as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The request ended before its body did.") from error
    except ValidationError as error:
        raise invalid_body(error) from error


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        continue


async def client_leaves(request: Request) -> NoReturn:
    """To race against work that should end when nobody waits for it."""
    await wait_for_disconnect(request.receive)
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The client left before the answer was ready.")
