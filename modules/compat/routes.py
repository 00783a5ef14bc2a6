"""text-generation-webui's routes for tokens, prompts and logits."""

import math
from dataclasses import replace

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.api.access import identity_of
from modules.api.bodies import ChatBody, CompletionBody
from modules.api.endpoints import add_post
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.contracts.parameters import SamplingParams
from modules.serving.next_token import score_next_token
from modules.serving.services import Services

MAX_TEXT_CHARACTERS = 4_000_000
MAX_TOP_LOGITS = 1000


class TextBody(BaseModel):
    text: str = Field(max_length=MAX_TEXT_CHARACTERS)
    model: str | None = None
    add_bos_token: bool = True


class TokensBody(BaseModel):
    tokens: list[int] = Field(max_length=MAX_TEXT_CHARACTERS)
    model: str | None = None


class LogitsBody(CompletionBody):
    prompt: str
    use_samplers: bool = False
    top_logits: int = Field(50, ge=1, le=MAX_TOP_LOGITS)


class InternalRoutes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self.router = router = APIRouter(prefix="/v1/internal")
        add_post(router, "/encode", TextBody, self.encode, "A text's token ids")
        add_post(router, "/token-count", TextBody, self.count, "The number of a text's tokens")
        add_post(router, "/decode", TokensBody, self.decode, "The text of token ids")
        add_post(router, "/chat-prompt", ChatBody, self.chat_prompt, "The prompt that a chat becomes")
        add_post(router, "/logits", LogitsBody, self.logits, "The likeliest next tokens")
        router.post("/stop-generation", summary="End the caller's running replies where they are")(self.stop_generation)

    async def encode(self, body: TextBody, _: Request) -> Response:
        tokens = await self._tokens(body)
        return JSONResponse({"tokens": tokens, "length": len(tokens)})

    async def count(self, body: TextBody, _: Request) -> Response:
        return JSONResponse({"length": len(await self._tokens(body))})

    async def decode(self, body: TokensBody, _: Request) -> Response:
        return JSONResponse({"text": await (await self._engine(body.model)).decode(body.tokens)})

    async def chat_prompt(self, body: ChatBody, request: Request) -> Response:
        chat, info = body.chat(self._services.callers_data()), await (await self._engine(body.model)).describe()
        user = identity_of(request.scope).user
        rendered = await self._services.responder.render(info.chat_format, chat, body.constraint() is not None, user)
        return JSONResponse({"prompt": rendered.text})

    async def stop_generation(self, request: Request) -> Response:
        self._services.host.stop_replies(identity_of(request.scope).user)
        return JSONResponse("OK")

    async def logits(self, body: LogitsBody, _: Request) -> Response:
        settings = body.settings(self._services.callers_data())
        if not body.use_samplers:
            settings = replace(settings, sampling=SamplingParams())
        constraint = body.constraint() if body.use_samplers else None
        responder, get_engine = self._services.responder, lambda: self._engine(body.model)
        score = await score_next_token(
            responder, get_engine, body.prompt, settings, constraint, num_top=body.top_logits
        )
        if score is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The constraint allows no next token. Leave it out.")
        if body.use_samplers:
            ranked = [(odds.piece, odds.weight) for odds in score.odds]
        else:
            ranked = [(token.piece, math.exp(token.logprob or 0)) for token in score.top]
        shares: dict[str, float] = {}
        for piece, share in ranked[: body.top_logits]:
            shares.setdefault(piece.decode(errors="backslashreplace"), share)  # Of two written alike, the first counts.
        return JSONResponse({text: share for text, share in shares.items() if share})

    async def _tokens(self, body: TextBody) -> list[int]:
        return await (await self._engine(body.model)).tokenize(body.text, body.add_bos_token)

    async def _engine(self, name: str | None) -> Engine:
        return (await self._services.host.find(name))[1]
