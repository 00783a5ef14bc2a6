"""OpenAI's two routes for text."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from modules.api.bodies import CompletionBody
from modules.api.chat_body import ChatBody
from modules.api.endpoints import add_post
from modules.api.generation import generate
from modules.api.replies import ChatEncoder, CompletionEncoder
from modules.api.services import Services


def completion_routes(services: Services) -> APIRouter:
    async def text_of(prompt: str | tuple[int, ...], model: str | None) -> str:
        return prompt if isinstance(prompt, str) else await (await services.host.find(model))[1].decode(prompt)

    async def complete(body: CompletionBody, _: Request) -> Response:
        echoes = [await text_of(prompt, body.model) for prompt in body.plain_prompts()] if body.echo else []
        return generate(services, body, CompletionEncoder(body, echoes))

    async def chat(body: ChatBody, _: Request) -> Response:
        return generate(services, body, ChatEncoder(body))

    router = APIRouter()
    add_post(router, "/v1/completions", CompletionBody, complete, "Continue a text, or fill in its middle")
    add_post(router, "/v1/chat/completions", ChatBody, chat, "Answer a chat")
    return router
