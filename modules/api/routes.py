"""The HTTP routes."""

import time
from http import HTTPMethod, HTTPStatus
from typing import TypeVar

from fastapi import FastAPI, Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from modules.api.bodies import ChatBody, CompletionBody, GenerationBody
from modules.api.delivery import Delivery
from modules.api.errors import error_body, error_response, invalid_body
from modules.api.grammar_check import CheckBody, check_reply
from modules.api.guard import Guard
from modules.api.replies import ChatReply, CompletionReply
from modules.catalog.host import ModelHost
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.conversation.responder import Responder
from modules.grammar.service import GrammarService

Body = TypeVar("Body", bound=BaseModel)

MAX_BODY_BYTES = 16 * 2**20


def create_api(host: ModelHost, responder: Responder, grammars: GrammarService, loopback_only: bool) -> FastAPI:
    routes = _Routes(host, responder, grammars)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, loopback_only=loopback_only)
    for error_type in (GramaryeError, Exception):
        app.add_exception_handler(error_type, lambda _, error: error_response(as_coded(error)))
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/v1/models")(routes.models)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/grammar/check")(routes.grammar_check)
    for path in ("/v1/{rest:path}", "/health", "/models", "/completions", "/chat/completions"):
        app.api_route(path, methods=list(HTTPMethod))(routes.unknown)
    return app


class _Routes:
    def __init__(self, host: ModelHost, responder: Responder, grammars: GrammarService) -> None:
        self._grammars = grammars
        self._host = host
        self._responder = responder
        self._started_at = int(time.time())

    async def health(self) -> Response:
        status = self._host.status()
        body: dict[str, object] = {"status": status.state, "model": status.name, "worker_pid": status.worker_pid}
        if status.info:
            body["warnings"] = status.info.warnings
        if status.state == "failed" and status.error:
            body |= error_body(status.error)
        is_healthy = status.state in ("ready", "no_model")
        return JSONResponse(body, HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)

    async def models(self) -> Response:
        status = self._host.status()
        entry = {"id": status.name, "object": "model", "created": self._started_at, "owned_by": "gramarye"}
        return JSONResponse({"object": "list", "data": [entry] if status.name and status.state != "failed" else []})

    async def completions(self, request: Request) -> Response:
        return self._generate(await _read_body(request, CompletionBody), CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return self._generate(await _read_body(request, ChatBody), ChatReply)

    async def grammar_check(self, request: Request) -> Response:
        body = await _read_body(request, CheckBody)
        constraint = body.required_constraint()
        return JSONResponse(
            check_reply(constraint, await self._grammars.check(constraint, body.texts, self._host.engine))
        )

    async def unknown(self, request: Request) -> Response:
        known = "GET /v1/models, POST /v1/completions, POST /v1/chat/completions or POST /v1/grammar/check"
        raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no {request.method} {request.url.path}. Try {known}.")

    def _generate(self, body: GenerationBody, reply_type: type[CompletionReply]) -> Response:
        events = self._responder.respond(body.to_prompt(), body.settings(), body.constraint())
        return Delivery(events, reply_type(self._host.status().name or ""), body)


async def _read_body(request: Request, body_type: type[Body]) -> Body:
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_BODY_BYTES:
                raise GramaryeError(ErrorCode.TOO_LARGE, f"A request may have at most {MAX_BODY_BYTES >> 20} MiB.")
        return body_type.model_validate_json(data)  # This parser also refuses lone surrogates and endless nesting.
    except ClientDisconnect as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The request ended before its body did.") from error
    except ValidationError as error:
        raise invalid_body(error) from error
