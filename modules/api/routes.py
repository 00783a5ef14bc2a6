"""The HTTP routes."""

from http import HTTPMethod

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from modules.api.bodies import ChatBody, CompletionBody, GenerationBody
from modules.api.delivery import Delivery
from modules.api.embeddings import embeddings
from modules.api.errors import error_response
from modules.api.grammar_check import CheckBody, check_reply
from modules.api.guard import Guard
from modules.api.model_routes import ModelRoutes
from modules.api.reading import read_body
from modules.api.replies import ChatReply, CompletionReply
from modules.catalog.host import ModelHost
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import Engine
from modules.conversation.responder import Responder
from modules.grammar.service import GrammarService


def create_api(host: ModelHost, responder: Responder, grammars: GrammarService, loopback_only: bool) -> FastAPI:
    routes = _Routes(host, responder, grammars)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, loopback_only=loopback_only)
    for error_type in (GramaryeError, Exception):
        app.add_exception_handler(error_type, lambda _, error: error_response(as_coded(error)))
    app.include_router(ModelRoutes(host).router)
    for path in ("/v1/embeddings", "/v1/engines/{model:path}/embeddings"):
        app.post(path)(routes.embeddings)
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

    async def embeddings(self, request: Request) -> Response:
        return await embeddings(self._host, request)

    async def completions(self, request: Request) -> Response:
        return self._generate(await read_body(request, CompletionBody), CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return self._generate(await read_body(request, ChatBody), ChatReply)

    async def grammar_check(self, request: Request) -> Response:
        body = await read_body(request, CheckBody)
        constraint = body.required_constraint()
        return JSONResponse(
            check_reply(constraint, await self._grammars.check(constraint, body.texts, self._host.engine))
        )

    async def unknown(self, request: Request) -> Response:
        known = "GET /v1/models, POST /v1/completions, POST /v1/chat/completions or POST /v1/embeddings"
        raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no {request.method} {request.url.path}. Try {known}.")

    def _generate(self, body: GenerationBody, reply_type: type[CompletionReply]) -> Response:
        reply = reply_type()

        async def get_engine() -> Engine:
            reply.model, engine = await self._host.find(body.model)
            return engine

        events = self._responder.respond(get_engine, body.to_prompt(), body.settings(), body.constraint())
        return Delivery(events, reply, body)
