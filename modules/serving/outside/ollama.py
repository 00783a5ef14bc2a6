"""The dialect of Ollama. It uses Ollama's own API, since its /v1 drops most samplers and cuts long prompts silently."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import Field

from modules.contracts.generation import Embeddings
from modules.contracts.loader import DEFAULT_CONTEXT_LENGTH, Purpose
from modules.contracts.pictures import Picture, split_at_marks
from modules.conversation.chat import Chat, Message
from modules.serving.outside.chunks import (
    ChoicePart,
    Logprobs,
    MessagePart,
    ServerJson,
    StreamChunk,
    TokenCounts,
    TokenLogprob,
)
from modules.serving.outside.dialect import Dialect, ListedModel, ServedModel
from modules.serving.outside.request import Json, OutsideRequest, as_base64

_MAX_MODELS_ASKED = 20


class _Shown(ServerJson):
    capabilities: list[str] = Field(default_factory=list)
    parameters: str = ""
    template: str = ""
    model_info: dict[str, Any] = Field(default_factory=dict)

    @property
    def purpose(self) -> Purpose:
        return "embedding" if "embedding" in self.capabilities else "generation"


class _Running(ServerJson):
    name: str
    context_length: int = 0


class RunningModels(ServerJson):
    models: list[_Running]


class _OllamaLine(ServerJson):
    message: MessagePart = MessagePart()
    response: str = ""
    thinking: str = ""
    logprobs: list[TokenLogprob] = Field(default_factory=list)
    done: bool = False
    done_reason: str = "abort"
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


class _OllamaVectors(ServerJson):
    embeddings: list[list[float]]
    prompt_eval_count: int = 0


class OllamaDialect(Dialect):
    kind = "Ollama server"
    samplers: ClassVar[Mapping[str, str]] = {
        **{name: name for name in (*Dialect.samplers, "top_k", "min_p") if name != "logit_bias"},
        "repetition_penalty": "repeat_penalty",
        "repetition_penalty_range": "repeat_last_n",
    }
    max_stops = 0  # Stop strings in a request would replace the model's own.
    needs_max_tokens = False

    async def choose(self, listed: Sequence[ListedModel], purpose: Purpose) -> ListedModel:
        """Prefers a model that is in memory, and then the newest."""
        running = await self._running()
        ranked = sorted(listed, key=lambda each: each.id not in running)
        for each in ranked[:_MAX_MODELS_ASKED]:
            if (await self._ask(_Shown, "/api/show", {"model": each.id})).purpose == purpose:
                return each
        return ranked[0]

    async def describe(self, listed: ListedModel) -> ServedModel:
        """Prefers a running model's context length. Each request sets num_ctx, and a change makes Ollama reload."""
        shown = await self._ask(_Shown, "/api/show", {"model": listed.id})
        trained = shown.model_info.get(f"{shown.model_info.get('general.architecture')}.context_length")
        own = re.search(r"^num_ctx\s+([0-9]{1,9})$", shown.parameters, re.MULTILINE)
        wanted = self.model.context_length or (await self._running()).get(listed.id) or (own and int(own[1]))
        context = wanted or DEFAULT_CONTEXT_LENGTH
        sees, calls_tools, thinks = (name in shown.capabilities for name in ("vision", "tools", "thinking"))
        context = min(context, trained) if isinstance(trained, int) and trained > 0 else context
        continues = ".Messages" not in shown.template or any(name in shown.template for name in ("$last", ".Response"))
        return ServedModel(listed.id, context, 2, shown.purpose, sees, calls_tools, thinks, continues)

    def read(self, data: str | bytes) -> StreamChunk:
        line = self.connection.parse(_OllamaLine, data)
        choice = ChoicePart(delta=line.message, text=line.response, reasoning_content=line.thinking)
        choice.logprobs, choice.finish_reason = Logprobs(content=line.logprobs), line.done_reason * line.done
        counts = TokenCounts(prompt_tokens=line.prompt_eval_count, completion_tokens=line.eval_count)
        return StreamChunk(choices=[choice], usage=counts if line.done else None, error=line.error)

    async def embed(self, texts: Sequence[str], truncates: bool) -> Embeddings:
        body = {"model": self.model.name, "input": texts, "truncate": truncates}
        found = await self._ask(
            _OllamaVectors, "/api/embed", body | {"options": {"num_ctx": self.model.context_length}}
        )
        return self._embeddings(found.embeddings, len(texts), found.prompt_eval_count)

    async def _running(self) -> dict[str, int]:
        return {each.name: each.context_length for each in (await self._ask(RunningModels, "/api/ps")).models}

    def _plain_request(self, request: OutsideRequest) -> tuple[str, Json]:
        settings, chat = request.settings, request.chat
        options = self._sampling_fields(settings.sampling) | self._further_fields(request)
        options |= {"num_ctx": self.model.context_length, "num_predict": settings.max_tokens or -1}
        options["repeat_last_n"] = settings.sampling.repetition_penalty_range or -1
        body = {"model": self.model.name, "options": options, "truncate": False, "shift": False}
        body |= self._chat_fields(request, chat) if chat else self._completion_fields(request)
        if self._scoring_fields(request) and settings.scoring:
            body |= {"logprobs": True, "top_logprobs": settings.scoring.num_top}
        return "/api/chat" if chat else "/api/generate", body

    def _chat_fields(self, request: OutsideRequest, chat: Chat) -> Json:
        fields: Json = {"messages": [_message(message, request.pictures) for message in chat.messages]}
        if self.model.continues:  # Ollama then always continues a final assistant message.
            self._refuse_reply_to_itself(chat)
            self._refuse_continuing_user(chat)
        else:
            self._continuation_fields(chat)
        if use := chat.tool_use:
            if use.is_required:
                raise self.unsupported("a tool_choice that requires a call", 'Use "auto".', "tool_choice")
            fields["tools"] = self._tool_fields(use)["tools"]
        effort = self._template_fields(chat).get("reasoning_effort")
        return fields | ({"think": effort != "none" and effort} if effort and self.model.thinks else {})

    def _completion_fields(self, request: OutsideRequest) -> Json:
        if not isinstance(request.prompt, str) or not request.prompt:
            raise self.unsupported("token ids or an empty prompt", "Send text.", "prompt")
        return {"prompt": request.prompt} | ({"suffix": request.suffix} if request.suffix else {"raw": True})

    def _schema_fields(self, body: Json, schema: Mapping[str, Any]) -> Json:
        return {"format": schema}


def _message(message: Message, pictures: Sequence[Picture]) -> Json:
    parts = split_at_marks(message["content"], pictures)
    more = {
        "images": [as_base64(part) for part in parts if isinstance(part, Picture)],
        "thinking": message.get("reasoning_content"),
        "tool_calls": message.get("tool_calls"),
        "tool_call_id": message.get("tool_call_id"),
    }
    text = "".join(part for part in parts if isinstance(part, str))
    return {"role": message["role"], "content": text} | {name: value for name, value in more.items() if value}
