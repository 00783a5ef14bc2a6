"""Errors in Anthropic's shape. They keep our code and its details."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

_ERROR_TYPES: Mapping[int, str] = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def in_anthropic_shape(body: Mapping[str, Any], status: int) -> dict[str, object]:
    """`body` is an error in OpenAI's shape."""
    error = body["error"] | {"type": _ERROR_TYPES.get(status, "invalid_request_error")}
    return {**body, "type": "error", "error": error, "request_id": error.get("request_id")}


class AnthropicRoute(APIRoute):
    """Reshapes an error on its way out, whether reading the body or making the reply raised it."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().handle(scope, receive, reshaping_errors(send))


def reshaping_errors(send: Send) -> Send:
    error_start: Message | None = None

    async def send_reshaped(message: Message) -> None:
        nonlocal error_start
        if message["type"] == "http.response.start" and message["status"] >= HTTPStatus.BAD_REQUEST:
            error_start = message
        elif error_start is None:
            await send(message)
        else:  # An error's body comes in one piece.
            body = json.dumps(in_anthropic_shape(json.loads(message["body"]), error_start["status"])).encode()
            MutableHeaders(scope=error_start)["content-length"] = str(len(body))
            await send(error_start)
            await send({**message, "body": body})

    return send_reshaped
