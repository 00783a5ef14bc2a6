"""text-generation-webui's routes under /v1/internal: loading models and adapters, tokens, prompts and logits."""

import asyncio
import math
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.api.access import identity_of
from modules.api.bodies import ChatBody, CompletionBody
from modules.api.endpoints import add_post
from modules.api.model_routes import model_facts
from modules.api.replies import render_prompt_of
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.contracts.parameters import SamplingParams
from modules.contracts.pictures import with_marks_named
from modules.models.locate import list_models
from modules.models.settings import validate_settings
from modules.serving.hosted_model import LoadRequest
from modules.serving.request_context import may_load_models, model_name
from modules.serving.services import Services
from modules.store.prompts import read_instruction_template

MAX_TEXT_CHARACTERS = 4_000_000
MAX_TOP_LOGITS = 1000


class LoadBody(BaseModel):
    model_name: str
    args: dict[str, Any] | None = Field(None, max_length=1000)
    keep_others: bool = False
    save_settings: bool = False
    instruction_template: str | None = Field(None, description="A file in instruction-templates, as the override.")
    instruction_template_str: str | None = Field(None, description="Jinja text, as the template override.")


class LoraBody(BaseModel):
    lora_names: list[str]


class UnloadBody(BaseModel):
    model_name: str | None = None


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


class ModelSwitchRoutes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._host = services.host
        self.router = router = APIRouter(prefix="/v1/internal")
        router.get("/model/info", summary="The main model and its adapters")(self.info)
        router.get("/model/list", summary="The models that can be loaded")(self.available)
        router.get("/lora/list", summary="The adapters that can be loaded")(self.available_loras)
        add_post(router, "/model/load", LoadBody, self.load, "Load a model")
        add_post(router, "/model/unload", UnloadBody, self.unload, "Unload one model, or all")
        add_post(router, "/lora/load", LoraBody, self.load_loras, "Load the main model with these adapters")
        router.post("/lora/unload", summary="Load the main model without adapters")(self.unload_loras)

    async def available(self) -> Response:
        return JSONResponse({"model_names": await asyncio.to_thread(self._host.planner.available_models)})

    async def info(self) -> Response:
        """text-generation-webui's clients expect the string "None" when no model is loaded."""
        status = self._host.status()
        name = model_name(status.name) if status.name and status.state != "failed" else "None"
        return JSONResponse({"model_name": name, "lora_names": status.loras, **model_facts(status)})

    async def available_loras(self) -> Response:
        return JSONResponse({"lora_names": await asyncio.to_thread(list_models, self._host.planner.lora_dir)})

    async def load(self, body: LoadBody, _: Request) -> Response:
        template = body.instruction_template_str
        if body.instruction_template and not template:
            data = self._services.data
            template = await asyncio.to_thread(read_instruction_template, data, body.instruction_template)
        values = self._host.planner.validate_remote(
            (body.args or {}) | ({"chat_template": template} if template else {})
        )
        if override := values.get("chat_template"):
            await self._services.generator.preparer.check_override(override)
        return await self._load(LoadRequest(body.model_name, values, body.keep_others, body.save_settings))

    async def unload(self, body: UnloadBody, _: Request) -> Response:
        await self._host.unload(body.model_name)
        return JSONResponse("OK")

    async def load_loras(self, body: LoraBody, _: Request) -> Response:
        return await self._reload_with(body.lora_names)

    async def unload_loras(self) -> Response:
        return await self._reload_with([])

    async def _reload_with(self, lora_names: list[str]) -> Response:
        loras, request = (
            validate_settings({"lora": lora_names}, self._host.planner.registry),
            await self._host.main_request(),
        )
        values = {**(request.values or {}), **loras}
        return await self._load(replace(request, values=values, keep_others=True, should_save=False))

    async def _load(self, request: LoadRequest) -> Response:
        """The load goes on even if the client disconnects."""
        if not may_load_models():
            message = "A page from another web site may not load a model. Use the Models tab, or a program."
            raise GramaryeError(ErrorCode.FORBIDDEN, message)
        model = self._host.load(request)
        await asyncio.wait([model.loading])
        if model.loading.cancelled():
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, "A later load or unload took the place of this one.")
        if model.error:
            raise model.error.with_traceback(None)
        return JSONResponse("OK")


class TokenRoutes:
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
        engine, user = await self._engine(body.model), identity_of(request.scope).user
        prompt, _ = await render_prompt_of(self._services, body, engine, user)
        return JSONResponse({"prompt": with_marks_named(prompt)})

    async def stop_generation(self, request: Request) -> Response:
        self._services.host.stop_replies(identity_of(request.scope).user)
        return JSONResponse("OK")

    async def logits(self, body: LogitsBody, _: Request) -> Response:
        settings = body.settings(self._services.callers_data())
        if not body.use_samplers:
            settings = replace(settings, sampling=SamplingParams())
        constraint = body.constraint(self._services.callers_data()) if body.use_samplers else None
        score = await self._services.generator.score_next_token(
            lambda: self._engine(body.model), body.prompt, settings, constraint, body.top_logits
        )
        if score is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The constraint allows no next token. Leave it out.")
        if body.use_samplers:
            ranked = [(odds.piece, odds.weight) for odds in score.odds]
        else:
            ranked = [(token.piece, math.exp(token.logprob or 0)) for token in score.top]
        shares: dict[str, float] = {}
        for piece, share in ranked[: body.top_logits]:
            shares.setdefault(piece.decode(errors="backslashreplace"), share)  # Two tokens can have the same text.
        return JSONResponse({text: share for text, share in shares.items() if share})

    async def _tokens(self, body: TextBody) -> list[int]:
        return await (await self._engine(body.model)).tokenize(body.text, body.add_bos_token)

    async def _engine(self, name: str | None) -> Engine:
        return (await self._services.host.find(name))[1]
