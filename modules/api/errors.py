"""Error responses in OpenAI's, Anthropic's and Ollama's shapes, also for unknown routes and FastAPI's refusals."""

import json
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NoReturn

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Message, Receive, Scope, Send

from modules.api.access import OLLAMA_ROOT, route_path
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.serving.request_context import current_request, redact

_RETRYABLE_CODES = {
    ErrorCode.WORKER_CRASHED,
    ErrorCode.WORKER_STALLED,
    ErrorCode.OVERLOADED,
    ErrorCode.OUT_OF_MEMORY,
    ErrorCode.RATE_LIMITED,
}
_RETRY_AFTER_SECONDS = 2

_ANTHROPIC_ERROR_TYPES: Mapping[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}

# The second row is what a client asks for when its base URL lacks /v1.
_API_PATH_ROOTS = {
    *("v1", "api", "health", "metrics", "docs", "openapi.json"),
    *("models", "completions", "chat", "embeddings", "responses", "messages"),
}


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


class OllamaError(BaseModel):
    model_config = ConfigDict(extra="allow")

    error: str = Field(description="The cause and the next step.")
    param: str | None
    code: ErrorCode
    request_id: str | None


def error_body(error: GramaryeError) -> dict[str, object]:
    kind = "server_error" if error.code.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    context = current_request()
    fields = {"message": redact(error.message), "type": kind, "param": error.param, "code": error.code}
    return {"error": {**fields, "request_id": context.request_id if context else None, **error.details}}


def error_response(error: GramaryeError) -> JSONResponse:
    headers = {}
    if error.code in _RETRYABLE_CODES:
        headers["Retry-After"] = str(error.details.get("retry_after", _RETRY_AFTER_SECONDS))
    if error.code is ErrorCode.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), error.code.status, headers)


def invalid_body(error: ValidationError) -> GramaryeError:
    first = error.errors()[0]
    return _invalid_field(first["loc"], first["msg"])


def _invalid_field(location: Sequence[int | str], problem: str) -> GramaryeError:
    place = ".".join(map(str, location)).partition(".dict[")[0]  # Pydantic appends the name of a union's member.
    message = f"{place or 'The request body'}: {problem.removeprefix('Value error, ')}."
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, str(location[0]) if location else None)


def to_anthropic_error(body: Mapping[str, Any], status: int) -> dict[str, object]:
    """Converts an error from OpenAI's shape, and keeps our code and its details."""
    error = body["error"] | {"type": _ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error")}
    return {**body, "type": "error", "error": error, "request_id": error.get("request_id")}


def to_ollama_error(body: Mapping[str, Any]) -> dict[str, object]:
    """In Ollama's API `error` is just the message, so our code and its details become top-level fields."""
    details = {name: value for name, value in body["error"].items() if name not in ("message", "type")}
    return {"error": body["error"]["message"], **details}


class AnthropicRoute(APIRoute):
    """Converts error responses to Anthropic's shape as they are sent, whatever raised them."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().handle(scope, receive, with_anthropic_errors(send))


def with_anthropic_errors(send: Send) -> Send:
    return _with_reshaped_errors(send, to_anthropic_error)


def with_ollama_errors(send: Send) -> Send:
    return _with_reshaped_errors(send, lambda body, _: to_ollama_error(body))


def _with_reshaped_errors(send: Send, reshape: Callable[[Mapping[str, Any], int], object]) -> Send:
    error_start: Message | None = None

    async def send_reshaped(message: Message) -> None:
        nonlocal error_start
        if message["type"] == "http.response.start" and message["status"] >= HTTPStatus.BAD_REQUEST:
            error_start = message
        elif error_start is None:
            await send(message)
        else:  # An error's body comes in one piece.
            body = json.dumps(reshape(json.loads(message["body"]), error_start["status"])).encode()
            MutableHeaders(scope=error_start)["content-length"] = str(len(body))
            await send(error_start)
            await send({**message, "body": body})

    return send_reshaped


class UnknownApiRoute(BaseRoute):
    """Answers API paths that no route matched. A catch-all pattern would miss odd methods, and line breaks in paths."""

    def __init__(self, methods_by_path: Mapping[str, str]) -> None:
        self._methods_by_path = methods_by_path

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_ours = scope["type"] == "http" and route_path(scope).lstrip("/").partition("/")[0] in _API_PATH_ROOTS
        return Match.FULL if is_ours else Match.NONE, {}

    def url_path_for(self, name: str, /, **path_params: Any) -> NoReturn:
        raise NoMatchFound(name, path_params)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise no_such_route(scope, self._methods_by_path.get(route_path(scope)))


async def raise_coded(request: Request, error: Exception) -> NoReturn:
    """The exception handler that gives FastAPI's own refusals one of our codes."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        raise _invalid_field(first["loc"][1:], first["msg"]) from error
    if isinstance(error, HTTPException) and error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        raise no_such_route(request.scope, None) from error
    raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"The request cannot be read ({error}). See /docs.") from error


def no_such_route(scope: Scope, right_method: str | None) -> GramaryeError:
    known = "GET /v1/models, POST /v1/completions, POST /v1/chat/completions or POST /v1/embeddings"
    if route_path(scope).startswith(OLLAMA_ROOT):
        known = "GET /api/tags, POST /api/chat, POST /api/generate or POST /api/embed"
    advice = f"Use {right_method}." if right_method else f"Try {known}; /docs lists every route."
    return GramaryeError(ErrorCode.NOT_FOUND, f"There is no {scope['method']} {scope['path'][:200]}. {advice}")
