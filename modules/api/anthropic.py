"""Anthropic's Messages API."""

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from modules.access.policy import identity_of
from modules.api.anthropic_body import CountTokensBody, MessagesBody
from modules.api.anthropic_encoder import AnthropicEncoder
from modules.api.anthropic_errors import AnthropicRoute
from modules.api.endpoints import add_post
from modules.api.generation import generate
from modules.api.services import Services


def anthropic_routes(services: Services) -> APIRouter:
    async def answer(body: MessagesBody, _: Request) -> Response:
        chat = body.for_chat()
        return generate(services, chat, AnthropicEncoder(chat.stop))

    async def count_tokens(body: CountTokensBody, request: Request) -> Response:
        fields = body.for_chat()
        chat, has_constraint = fields.chat(services.callers_data()), fields.constraint() is not None
        engine = (await services.host.find(body.model))[1]
        chat_format, user = (await engine.describe()).chat_format, identity_of(request.scope).user
        rendered = await services.responder.render(chat_format, chat, has_constraint, user)
        return JSONResponse({"input_tokens": len(await engine.tokenize(rendered.text))})

    router = APIRouter(route_class=AnthropicRoute)
    add_post(router, "/v1/messages", MessagesBody, answer, "Answer a chat in Anthropic's API")
    add_post(router, "/v1/messages/count_tokens", CountTokensBody, count_tokens, "The number of a chat's tokens")
    return router
