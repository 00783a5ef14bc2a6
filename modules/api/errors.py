"""Errors in OpenAI's shape."""

from collections.abc import Sequence
from http import HTTPStatus

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse

from modules.access.redaction import redact
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.operations.visits import current_visit

_RETRY_CAN_HELP = {
    ErrorCode.WORKER_CRASHED,
    ErrorCode.WORKER_STALLED,
    ErrorCode.OVERLOADED,
    ErrorCode.OUT_OF_MEMORY,
    ErrorCode.RATE_LIMITED,
}
_RETRY_AFTER_SECONDS = 2


class ErrorObject(BaseModel):
    """Some codes add fields, as `grammar_invalid` does with `line` and `column`, or `pointer`."""

    model_config = ConfigDict(extra="allow")

    message: str = Field(description="The cause and the next step.")
    type: str
    param: str | None
    code: ErrorCode
    request_id: str | None = Field(description="As in the X-Request-ID header and the server's log.")


class ErrorReply(BaseModel):
    error: ErrorObject


def error_body(error: GramaryeError) -> dict[str, object]:
    kind = "server_error" if error.code.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    visit = current_visit()
    fields = {"message": redact(error.message), "type": kind, "param": error.param, "code": error.code}
    return {"error": {**fields, "request_id": visit.request_id if visit else None, **error.details}}


def error_response(error: GramaryeError) -> JSONResponse:
    headers = {}
    if error.code in _RETRY_CAN_HELP:
        headers["Retry-After"] = str(error.details.get("retry_after", _RETRY_AFTER_SECONDS))
    if error.code is ErrorCode.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), error.code.status, headers)


def invalid_body(error: ValidationError) -> GramaryeError:
    first = error.errors()[0]
    return invalid_field(first["loc"], first["msg"])


def invalid_field(location: Sequence[int | str], complaint: str) -> GramaryeError:
    place = ".".join(map(str, location)).partition(".dict[")[0]  # Less the name of a union's member.
    message = f"{place or 'The request body'}: {complaint.removeprefix('Value error, ')}."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, str(location[0]) if location else None)
