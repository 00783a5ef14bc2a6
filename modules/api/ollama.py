"""Ollama's API: the routes, and the encoders of its replies and embeddings."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, PlainTextResponse, Response

from modules.api.embeddings import MAX_INPUTS, Texts, embed_texts
from modules.api.endpoints import add_post
from modules.api.errors import error_body, no_such_route, to_ollama_error
from modules.api.ollama_bodies import OllamaBody, OllamaChatBody, OllamaGenerateBody, OllamaMessage, as_context
from modules.api.ollama_models import OllamaModels, ShowBody
from modules.api.openai import PendingScores, chat_logprobs
from modules.api.replies import Json, generate
from modules.api.translation import Block, BlockEncoder, WireModel, parse_arguments
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, Finished
from modules.serving.host import ModelHost
from modules.serving.metrics import RequestStats
from modules.serving.request_context import model_name, redact
from modules.serving.services import Services

NDJSON = "application/x-ndjson"
_VERSION = "0.24.0"  # Apps enable features by version. The routes were compared with this Ollama release.
_NO_THOUGHT = "think asked for a thought, but the model wrote none. Not every model can think."
_DOWNLOAD = "Use the Models tab or the download command. What Ollama itself has pulled is listed here too."
_REFUSED_ROUTES = {
    "pull": _DOWNLOAD,
    **dict.fromkeys(("push", "create", "copy", "delete", "blobs/{digest}"), "Do that with Ollama itself."),
}


class OllamaEmbedBody(WireModel):
    model: str | None = None
    input: Texts = Field(default_factory=list, max_length=MAX_INPUTS)
    truncate: bool = Field(True, description="Cut a text that is too long, instead of refusing it.")
    dimensions: int = Field(0, ge=0)


class OllamaEmbeddingsBody(WireModel):
    model: str | None = None
    prompt: str = ""


class _OllamaEncoder(BlockEncoder):
    """A stream has one JSON object per line. The last has the token counts and timings."""

    media_type = NDJSON

    def __init__(self, body: OllamaBody, name: str, load_seconds: float) -> None:
        super().__init__(())
        self._body, self._name, self._load_seconds = body, name, load_seconds
        self._stats = RequestStats("")
        self._scores = PendingScores()
        self._num_calls = self._num_dropped = 0

    def add(self, index: int, event: Event) -> None:
        self._stats.add(event)
        self._scores.add(event)
        super().add(index, self._with_own_warnings(event) if isinstance(event, Finished) else event)

    def response_body(self) -> Json:
        return self._part([(block, block.text) for block in self.usable_blocks]) | self._ending()

    def frames(self, index: int, event: Event) -> list[bytes]:
        """A call is sent whole, since its arguments are an object."""
        pieces = [
            (block, block.text if block.kind == "call" else text)
            for step, block, text in self.block_events
            if (step == "stop" and block.is_complete if block.kind == "call" else step == "delta")
        ]
        return [_line(self._part(pieces))] if pieces else []

    def closing_frames(self) -> list[bytes]:
        return [_line(self._part([]) | self._ending())]

    def failure_frames(self, error: GramaryeError) -> list[bytes]:
        return [_line(to_ollama_error(error_body(error)))]

    def _part(self, pieces: Sequence[tuple[Block, str]]) -> Json:
        text, thought = ("".join(t for block, t in pieces if block.kind == kind) for kind in ("text", "reasoning"))
        calls = [self._call(block) for block, _ in pieces if block.kind == "call"]
        reply = _reply(self._body, self._name, text, **_filled(thinking=thought, tool_calls=calls))
        return reply | _filled(logprobs=chat_logprobs(self._scores)["content"])

    def _call(self, block: Block) -> Json:
        function = {"index": self._num_calls, "name": block.name, "arguments": parse_arguments(block.text or "{}")}
        self._num_calls += 1
        return {"id": block.call_id, "function": function}

    def _with_own_warnings(self, finished: Finished) -> Finished:
        warnings = [_NO_THOUGHT] * (self._body.asks_for_thought and not self.choices[0].reasoning)
        if num_dropped := finished.num_dropped_messages:
            cause = f"The {num_dropped} oldest messages were left out to fit the context."
            warnings.append(redact(f"{cause} To keep more, raise --ctx-size."))
        self._num_dropped = num_dropped
        return replace(finished, warnings=(*finished.warnings, *warnings), num_dropped_messages=0)

    def _ending(self) -> Json:
        finished, stats = self.finished, self._stats
        # The official clients drop the `constraint` field, so done_reason must show that a reply is incomplete.
        is_cut = finished.reason == "length" or finished.constraint_status == "incomplete"
        started, first_token = stats.queue_seconds or 0, stats.first_token_seconds or stats.total_seconds
        return {
            "done": True,
            "done_reason": "length" if is_cut else "stop",
            **self._context(),
            "total_duration": _nanoseconds(self._load_seconds + stats.total_seconds),
            "load_duration": _nanoseconds(self._load_seconds + started),
            "prompt_eval_count": finished.usage.num_prompt_tokens,
            "prompt_eval_cached_count": finished.usage.num_cached_tokens,
            "prompt_eval_duration": _nanoseconds(first_token - started),
            "eval_count": finished.usage.num_completion_tokens,
            "eval_duration": _nanoseconds(stats.total_seconds - first_token),
            **self.extra_fields(),
        }

    def _context(self) -> Json:
        if not (isinstance(self._body, OllamaGenerateBody) and self._body.is_chat):
            return {}
        *earlier, prompt = self._body.turns()
        reply = OllamaMessage(role="assistant", content=self.choices[0].text)
        num_kept = sum(message.role == "system" for message in earlier[:1])
        return {"context": as_context([*earlier[:num_kept], *earlier[num_kept + self._num_dropped :], prompt, reply])}


def _reply(body: OllamaBody, name: str, text: str = "", **more: object) -> Json:
    is_chat = isinstance(body, OllamaChatBody)
    content = {"message": {"role": "assistant", "content": text, **more}} if is_chat else {"response": text, **more}
    return {"model": model_name(name), "created_at": datetime.now(UTC).isoformat(), **content, "done": False}


def _filled(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _line(data: Json) -> bytes:
    return json.dumps(data, allow_nan=False, separators=(",", ":")).encode() + b"\n"


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # Never 0, since apps divide by durations.


def ollama_routes(services: Services, has_page: bool) -> APIRouter:
    models = OllamaModels(services)

    async def answer(body: OllamaBody, _: Request) -> Response:
        if body.asks_to_unload:
            return _done(body, await models.unload(body.model), "unload")
        began = time.monotonic()
        name, modelfile = await models.load(body.model)
        if body.is_empty:
            return _done(body, name, "load")
        encoder = _OllamaEncoder(body, name, time.monotonic() - began)
        return await generate(services, body.translated(modelfile), encoder)

    async def version() -> Response:
        return JSONResponse({"version": _VERSION})

    router = APIRouter()
    add_post(router, "/api/chat", OllamaChatBody, answer, "Answer a chat")
    add_post(router, "/api/generate", OllamaGenerateBody, answer, "Answer a prompt, or continue a text")
    _add_embedding_routes(router, services.host)
    add_post(router, "/api/show", ShowBody, models.show, "One model, without loading it")
    for path, handle, summary in (
        ("/api/tags", models.tags, "The models that the caller can ask for"),
        ("/api/ps", models.running, "The models in memory"),
        ("/api/version", version, "The version of Ollama's API"),
    ):
        router.head(path, include_in_schema=False)(handle)
        router.get(path, summary=summary)(handle)
    for action in _REFUSED_ROUTES:
        router.api_route(f"/api/{action}", methods=["POST", "DELETE", "HEAD"], include_in_schema=False)(_refuse)
    if not has_page:
        router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)(_answer_probe)
    return router


def _add_embedding_routes(router: APIRouter, host: ModelHost) -> None:
    async def embed(body: OllamaEmbedBody, _: Request) -> Response:
        began = time.monotonic()
        name, engine = await host.find(body.model, "embedding")
        await engine.describe()
        reply: Json = {"model": model_name(name), "load_duration": _nanoseconds(time.monotonic() - began)}
        if body.input in ([], [""]):
            return JSONResponse(reply | {"embeddings": []})
        result = await embed_texts(name, engine, body.input, body.dimensions or None, body.truncate)
        reply |= {"total_duration": _nanoseconds(time.monotonic() - began), "prompt_eval_count": result.num_tokens}
        if result.num_truncated:
            reply["warnings"] = [f"{result.num_truncated} of the texts were too long, and only their start was read."]
        return await asyncio.to_thread(lambda: JSONResponse(reply | {"embeddings": result.vectors.tolist()}))

    async def embed_one(body: OllamaEmbeddingsBody, _: Request) -> Response:
        _name, engine = await host.find(body.model, "embedding")
        vector = (await engine.embed([body.prompt], truncates=True)).vectors[0].tolist() if body.prompt else []
        return JSONResponse({"embedding": vector})

    add_post(router, "/api/embed", OllamaEmbedBody, embed, "Turn texts into vectors")
    add_post(router, "/api/embeddings", OllamaEmbeddingsBody, embed_one, "Turn one text into a vector")


def _done(body: OllamaBody, name: str, reason: str) -> Response:
    """The body ends in a line break, so that it is also a valid NDJSON stream."""
    return Response(_line(_reply(body, name) | {"done": True, "done_reason": reason}), media_type="application/json")


async def _refuse(request: Request) -> Response:
    route = request.scope["route"].path
    message = f"{route} is not supported, since this server never changes Ollama's models."
    raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} {_REFUSED_ROUTES[route.removeprefix('/api/')]}")


async def _answer_probe(request: Request) -> Response:
    """Ollama's command line and many apps first request / as a health check, and some compare the text."""
    if "text/html" in request.headers.get("accept", ""):  # A person who is looking for the page.
        raise no_such_route(request.scope, None)
    return PlainTextResponse("Ollama is running")
