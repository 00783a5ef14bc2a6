"""Errors in OpenAI's shape."""

from http import HTTPStatus

from pydantic import ValidationError
from starlette.responses import JSONResponse

from modules.contracts.errors import ErrorCode, GramaryeError

_RETRY_CAN_HELP = {ErrorCode.WORKER_CRASHED, ErrorCode.WORKER_STALLED, ErrorCode.OVERLOADED, ErrorCode.OUT_OF_MEMORY}
_RETRY_AFTER_SECONDS = "2"


def error_body(error: GramaryeError) -> dict[str, object]:
    kind = "server_error" if error.code.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code, **error.details}
    }


def error_response(error: GramaryeError) -> JSONResponse:
    headers = {"Retry-After": _RETRY_AFTER_SECONDS} if error.code in _RETRY_CAN_HELP else None
    return JSONResponse(error_body(error), error.code.status, headers)


def invalid_body(error: ValidationError) -> GramaryeError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"])).partition(".dict[")[0]  # Less the name of a union's member.
    message = f"{place or 'The request body'}: {first['msg'].removeprefix('Value error, ')}."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, str(first["loc"][0]) if first["loc"] else None)
