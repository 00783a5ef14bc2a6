"""OpenAI's API as every compatible server speaks it. A subclass adds what one kind of server has beyond that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
from pydantic import AliasChoices, Field

from modules.contracts.constraints import ConstraintKind, PortableConstraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Embeddings, Token
from modules.contracts.loader import Purpose
from modules.contracts.parameters import BAN_BIAS, SamplingParams
from modules.conversation.chat import Chat, ToolUse
from modules.conversation.tool_calls import as_functions
from modules.serving.outside.chunks import ServerJson, StreamChunk, TokenCounts
from modules.serving.outside.connection import Connection
from modules.serving.outside.request import Json, OutsideRequest, openai_message
from modules.serving.outside.samplers import asks_for_greedy, parameters_in_effect

_Shape = TypeVar("_Shape", bound=ServerJson)

# A server's own defaults for these are often not neutral, so they are always sent.
_ALWAYS_SENT = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MAX_SEED = 2**31
_KIND_NAMES = {
    ConstraintKind.GBNF: "a GBNF grammar",
    ConstraintKind.LARK: "a Lark grammar",
    ConstraintKind.REGEX: "a regex",
    ConstraintKind.CHOICE: "a choice",
}


class ListedModel(ServerJson):
    """An entry of /v1/models."""

    id: str
    owned_by: str = ""
    context_length: int = Field(
        default=0, validation_alias=AliasChoices("max_model_len", "context_length", "context_window")
    )
    # Only a Gramarye server sends the fields below.
    status: str = ""
    purpose: Purpose | None = None
    vision: bool = True
    embedding_dimensions: int | None = None


class ModelList(ServerJson):
    data: list[ListedModel] = Field(default_factory=list)


@dataclass(frozen=True)
class ServedModel:
    """What is known of the server's model. An ability that is not reported is assumed, and the server may refuse it."""

    name: str
    context_length: int = 0  # 0 if the server does not report it.
    num_slots: int = 8
    purpose: Purpose | None = None
    sees: bool = True
    calls_tools: bool = True
    thinks: bool = True
    continues: bool = True  # Its template can continue a final assistant message (prefill).
    embedding_width: int | None = None
    version: tuple[int, ...] = ()  # Of the server.


class _Vector(ServerJson):
    index: int = 0
    embedding: list[float]


class _Vectors(ServerJson):
    data: list[_Vector]
    usage: TokenCounts = TokenCounts()


class TokenIds(ServerJson):
    tokens: list[int]


class DecodedTokens(ServerJson):
    text: str = Field(validation_alias=AliasChoices("text", "prompt", "content"))


class Dialect:
    kind: ClassVar[str] = "OpenAI-compatible server"
    # Maps our name for each supported sampling parameter to the server's name.
    samplers: ClassVar[Mapping[str, str]] = {
        name: name for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed")
    }
    max_stops: ClassVar[int] = 4
    needs_max_tokens: ClassVar[bool] = True  # Without max_tokens, the server stops after 16 tokens.
    lists_models_without_key: ClassVar[bool] = False
    is_gramarye: ClassVar[bool] = False

    def __init__(self, connection: Connection, seconds: float, model: ServedModel) -> None:
        """`seconds` is how long a call other than a reply may take."""
        self.connection = connection
        self.model = model
        self._seconds = seconds

    async def choose(self, listed: Sequence[ListedModel], purpose: Purpose) -> ListedModel:
        """The model to use if the owner has named none."""
        return min(listed, key=lambda each: ("embed" in each.id.lower()) != (purpose == "embedding"))

    async def describe(self, listed: ListedModel) -> ServedModel:
        return ServedModel(listed.id, listed.context_length)

    def write(self, request: OutsideRequest, constraint: PortableConstraint | None) -> tuple[str, Json]:
        """Returns the path and the body to send. Raises for anything in the request that the server would ignore."""
        self._refuse_our_features(request)
        path, body = self._plain_request(request)
        return path, self._with_constraint(body, constraint) if constraint else body

    def read(self, data: str | bytes) -> StreamChunk:
        return self.connection.parse(StreamChunk, data)

    async def tokenize(self, text: str, add_bos: bool) -> list[int]:
        raise self.unsupported("token ids", "Use a model on this machine for that.")

    async def decode(self, token_ids: Sequence[int]) -> str:
        raise self.unsupported("token ids", "Send text.")

    async def split(self, text: str, add_bos: bool) -> list[Token]:
        raise self.unsupported("a text's tokens with their pieces", "Use a model on this machine for that.")

    async def embed(self, texts: Sequence[str], truncates: bool) -> Embeddings:
        found = await self._ask(_Vectors, "/v1/embeddings", {"model": self.model.name, "input": texts})
        rows = [each.embedding for each in sorted(found.data, key=lambda each: each.index)]
        return self._embeddings(rows, len(texts), found.usage.prompt_tokens)

    async def ask_if_served(self, shape: type[_Shape], path: str, body: object = None) -> _Shape | None:
        """None if the route fails. It is for routes outside /v1, which an old version or a proxy may not have."""
        try:
            return await self._ask(shape, path, body)
        except GramaryeError as error:
            is_wrong_key = error.param == "api_key" and self.lists_models_without_key
            if is_wrong_key or error.code in (ErrorCode.WORKER_STALLED, ErrorCode.RATE_LIMITED):
                raise
            return None

    def unsupported(self, what: str, advice: str = "Leave it out.", param: str | None = None) -> GramaryeError:
        return self.connection.error(ErrorCode.UNSUPPORTED, f"does not support {what}. {advice}", param)

    def _refuse_our_features(self, request: OutsideRequest) -> None:
        """Refuses the features that need our token masks or the logits."""
        settings, scoring = request.settings, request.settings.scoring
        if request.constraint or request.calls:
            self._refuse_given(finish_in_budget=settings.finish_in_budget)
            # With EOS banned, a complete text leaves the server no token to sample, which crashes llama-server.
            if name := next((name for name in ("ignore_eos", "min_tokens") if getattr(settings.sampling, name)), None):
                raise self.unsupported(f"{name} beside a constraint or tools", param=name)
        if request.calls and request.calls.constraint.quoted:
            raise self.unsupported("x-quote", "Take that out, or use a local model or another Gramarye.", "tools")
        if settings.begun_with and request.constraint and request.constraint.is_json:
            raise self.unsupported("continuing a reply under a JSON Schema", "Ask for a new reply.", "continue_")
        is_next_token = scoring and scoring.with_odds and not scoring.skips_forced and settings.max_tokens == 1
        if is_next_token and (request.constraint or parameters_in_effect(settings.sampling)):
            raise self.unsupported(
                "the odds after samplers and a constraint", "Ask for the model's own.", "use_samplers"
            )

    def _refuse_given(self, **values: object) -> None:
        if name := next((name for name, value in values.items() if value), None):
            raise self.unsupported(name, param=name)

    async def _ask(self, shape: type[_Shape], path: str, body: object = None) -> _Shape:
        return await self.connection.ask(shape, path, body, seconds=self._seconds)

    def _embeddings(self, rows: Sequence[Sequence[float]], num_texts: int, num_tokens: int) -> Embeddings:
        is_matrix = len(rows) == num_texts and len(set(map(len, rows))) == 1 and rows[0]
        if not is_matrix or not np.isfinite(vectors := np.array(rows, dtype=np.float32)).all():
            raise self.connection.error(ErrorCode.GENERATION_FAILED, "did not give one finite vector for each text.")
        return Embeddings(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12), num_tokens)

    def _plain_request(self, request: OutsideRequest) -> tuple[str, Json]:
        settings, chat = request.settings, request.chat
        body = {"model": self.model.name, "stream": True, "stream_options": {"include_usage": True}}
        body |= self._chat_fields(request, chat) if chat else self._completion_fields(request)
        body |= self._sampling_fields(settings.sampling) | self._scoring_fields(request) | self._further_fields(request)
        if settings.max_tokens is not None:
            body["max_tokens"] = settings.max_tokens
        if stops := self._stops(request):
            body["stop"] = stops
        return "/v1/chat/completions" if chat else "/v1/completions", body

    def _chat_fields(self, request: OutsideRequest, chat: Chat) -> Json:
        fields = {"messages": [openai_message(message, request.pictures) for message in chat.messages]}
        fields |= self._template_fields(chat) | self._continuation_fields(chat)
        return fields | (self._tool_fields(chat.tool_use) if chat.tool_use else {})

    def _completion_fields(self, request: OutsideRequest) -> Json:
        return {"prompt": request.prompt} | ({} if request.suffix is None else self._infill_fields(request.suffix))

    def _infill_fields(self, suffix: str) -> Json:
        raise self.unsupported("suffix", param="suffix")

    def _template_fields(self, chat: Chat) -> Json:
        """Only turning thinking off needs a field, since a model that can think does so by default."""
        variables = self._variables(chat)
        effort = "none" if variables.pop("enable_thinking", True) is False else None
        effort = variables.pop("reasoning_effort", effort)
        if variables:
            raise self.unsupported(f"the template variable {min(variables)[:100]}", param="chat_template_kwargs")
        return {"reasoning_effort": effort} if effort else {}

    def _variables(self, chat: Chat) -> Json:
        if chat.template:
            raise self.unsupported("a chat template from outside", "Use the model's own.", "instruction_template")
        return {
            name: value for name, value in chat.variables.items() if (name, value) != ("add_generation_prompt", True)
        }

    def _continuation_fields(self, chat: Chat) -> Json:
        if chat.continues:
            advice = "Ask for a new reply; for a character, use the mode chat."
            raise self.unsupported("continuing a message that has begun", advice, "continue_")
        return {}

    def _refuse_reply_to_itself(self, chat: Chat) -> None:
        """Refuses a new reply after an assistant message. Some servers would continue it, or read it as the user's."""
        if chat.messages[-1]["role"] == "assistant" and not chat.continues:
            advice = "End with a message of the user, or send continue_final_message to go on with that one."
            raise self.unsupported("a new reply right after a message of the assistant", advice, "messages")

    def _refuse_continuing_user(self, chat: Chat) -> None:
        if chat.continues and chat.messages[-1]["role"] != "assistant":
            raise self.unsupported("continuing a message of the user", "Write it yourself.")

    def _tool_fields(self, use: ToolUse) -> Json:
        tools = [tool for tool in use.tools if use.allowed_names is None or tool.name in use.allowed_names]
        if not self.model.calls_tools:
            raise self.unsupported(
                "tools with this model", "Leave them out, or serve a model that calls tools.", "tools"
            )
        choice: object = "required" if use.is_required else "auto"
        if use.is_required and len(tools) == 1:
            choice = {"type": "function", "function": {"name": tools[0].name}}
        parallel = {} if use.is_parallel is None else {"parallel_tool_calls": use.is_parallel}
        return {"tools": as_functions(tools), "tool_choice": choice, **parallel}

    def _sampling_fields(self, sampling: SamplingParams) -> Json:
        if sampling.banned_tokens and "logit_bias" in self.samplers:
            biases = sampling.logit_bias | dict.fromkeys(sampling.banned_tokens, BAN_BIAS)
            sampling = sampling.model_copy(update={"logit_bias": biases, "banned_tokens": ()})
        in_effect = parameters_in_effect(sampling)
        if missing := [name for name in in_effect if name not in self.samplers]:
            advice = "Leave that out, or choose a preset without it, such as Neutral."
            raise self.unsupported(", ".join(missing), advice, missing[0])
        values: dict[str, Any] = {name: SamplingParams.model_fields[name].default for name in _ALWAYS_SENT}
        values |= {name: getattr(sampling, name) for name in in_effect}
        values |= {"temperature": 0} if asks_for_greedy(sampling) else {}
        values |= {"seed": values["seed"] % _MAX_SEED} if "seed" in values else {}
        return {self.samplers[name]: value for name, value in values.items() if self.samplers.get(name)}

    def _scoring_fields(self, request: OutsideRequest) -> Json:
        if (scoring := request.settings.scoring) is None:
            return {}
        if scoring.with_prompt:
            raise self.unsupported("the log-probabilities of a prompt", "Leave echo out, or use a local model.", "echo")
        return (
            {"logprobs": True, "top_logprobs": scoring.num_top}
            if request.chat
            else {"logprobs": max(1, scoring.num_top)}
        )

    def _further_fields(self, request: OutsideRequest) -> Json:
        settings = request.settings
        self._refuse_given(stop_token_ids=settings.stop_token_ids, reasoning_budget=self._reasoning_budget(request))
        self._refuse_given(add_bos_token=not (settings.add_bos or request.chat))
        return {}

    def _reasoning_budget(self, request: OutsideRequest) -> int | None:
        """None unless the budget can cut the reasoning short. A budget of 0 is sent as enable_thinking=False."""
        settings = request.settings
        if not (settings.reasoning_budget and request.chat and self.model.thinks):
            return None
        return settings.reasoning_budget if settings.reasoning_budget < (settings.max_tokens or np.inf) else None

    def _stops(self, request: OutsideRequest) -> list[str]:
        """None are sent with a constraint: they count only once the text is complete, which OutsideReply checks."""
        return [] if request.source else list(filter(None, request.settings.stop))[: self.max_stops]

    def _with_constraint(self, body: Json, constraint: PortableConstraint) -> Json:
        if constraint.unsupported_feature:
            raise self.unsupported(
                constraint.unsupported_feature, "Take that out, or use a local model or another Gramarye."
            )
        if "tools" in body:
            raise self.unsupported("a constraint beside tools", "Send one or the other.", "tools")
        return body | (
            self._schema_fields(body, constraint.schema)
            if constraint.schema
            else self._grammar_fields(body, constraint)
        )

    def _schema_fields(self, body: Json, schema: Mapping[str, Any]) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}

    def _grammar_fields(self, body: Json, constraint: PortableConstraint) -> Json:
        kind = constraint.source.kind
        param = kind.value if kind in (ConstraintKind.REGEX, ConstraintKind.CHOICE) else "grammar"
        raise self.unsupported(_KIND_NAMES[kind], "Use a JSON Schema, or a server that takes grammars.", param)
