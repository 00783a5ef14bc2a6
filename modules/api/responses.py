"""OpenAI's Responses API, without stored state."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from modules.api.endpoints import add_post
from modules.api.generation import generate
from modules.api.responses_body import ResponsesBody
from modules.api.responses_encoder import ResponsesEncoder
from modules.api.services import Services


def responses_routes(services: Services) -> APIRouter:
    async def respond(body: ResponsesBody, _: Request) -> Response:
        chat = body.for_chat()
        return generate(services, chat, ResponsesEncoder(body, chat))

    router = APIRouter()
    add_post(router, "/v1/responses", ResponsesBody, respond, "Answer a chat in the Responses API")
    return router
