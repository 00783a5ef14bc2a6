"""The dialects of vLLM, and of SGLang and TensorRT-LLM, which took most of their fields from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from modules.contracts.constraints import PortableConstraint
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat
from modules.serving.outside.chunks import ServerJson
from modules.serving.outside.dialect import DecodedTokens, Dialect, ListedModel, ServedModel, TokenIds
from modules.serving.outside.request import Json, OutsideRequest

_STRUCTURED_OUTPUTS_SINCE = (0, 11)  # Earlier versions of vLLM have guided_json and the like, which later ones ignore.


class _Version(ServerJson):
    version: str


class _SglangModel(ServerJson):
    is_generation: bool = True
    has_image_understanding: bool = True


class _GpuDialect(Dialect):
    samplers: ClassVar[Mapping[str, str]] = {
        name: name for name in (*Dialect.samplers, "top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos")
    }
    max_stops = 32
    _has_reasoning_budget = True

    async def describe(self, listed: ListedModel) -> ServedModel:
        return ServedModel(listed.id, listed.context_length, num_slots=32)

    async def tokenize(self, text: str, add_bos: bool) -> list[int]:
        body = {"model": self.model.name, "prompt": text, "add_special_tokens": add_bos}
        return (await self._ask(TokenIds, "/tokenize", body)).tokens

    async def decode(self, token_ids: Sequence[int]) -> str:
        return (await self._ask(DecodedTokens, "/detokenize", {"model": self.model.name, "tokens": token_ids})).text

    def _template_fields(self, chat: Chat) -> Json:
        variables = self._variables(chat)
        # These two go at the top level, since the server's own fields override the template's variables.
        fields = {
            name: variables.pop(name) for name in ("add_generation_prompt", "reasoning_effort") if name in variables
        }
        return fields | ({"chat_template_kwargs": variables} if variables else {})

    def _continuation_fields(self, chat: Chat) -> Json:
        return {"continue_final_message": True, "add_generation_prompt": False} if chat.continues else {}

    def _sampling_fields(self, sampling: SamplingParams) -> Json:
        # A range of 0 or less means all tokens, which is the only range that these servers support.
        if sampling.repetition_penalty_range <= 0:
            sampling = sampling.model_copy(
                update={"repetition_penalty_range": SamplingParams().repetition_penalty_range}
            )
        fields = super()._sampling_fields(sampling)
        return fields | {"top_k": fields["top_k"] or -1}

    def _further_fields(self, request: OutsideRequest) -> Json:
        settings, budget = request.settings, self._reasoning_budget(request)
        self._refuse_given(reasoning_budget=budget and not self._has_reasoning_budget)
        fields: Json = {"stop_token_ids": settings.stop_token_ids} if settings.stop_token_ids else {}
        fields |= {} if settings.add_bos or request.chat else {"add_special_tokens": False}
        return fields | ({"thinking_token_budget": budget} if budget else {})


class VllmDialect(_GpuDialect):
    kind = "vLLM server"

    async def describe(self, listed: ListedModel) -> ServedModel:
        found = await self.ask_if_served(_Version, "/version")
        match = found and re.match(r"0\.([2-9]|10)\.", found.version)  # A build from source calls itself 0.1.
        return replace(
            await super().describe(listed), version=(0, int(match[1])) if match else _STRUCTURED_OUTPUTS_SINCE
        )

    def _schema_fields(self, body: Json, schema: Mapping[str, Any]) -> Json:
        return self._structured_outputs("json", schema)

    def _grammar_fields(self, body: Json, constraint: PortableConstraint) -> Json:
        if constraint.choices:
            return self._structured_outputs("choice", constraint.choices)
        return self._structured_outputs(
            *("regex", constraint.regex) if constraint.regex else ("grammar", constraint.gbnf)
        )

    def _structured_outputs(self, kind: str, value: object) -> Json:
        is_old = self.model.version < _STRUCTURED_OUTPUTS_SINCE
        return {f"guided_{kind}": value} if is_old else {"structured_outputs": {kind: value}}


class SglangDialect(_GpuDialect):
    kind = "SGLang server"
    _has_reasoning_budget = False

    async def describe(self, listed: ListedModel) -> ServedModel:
        found = await self.ask_if_served(_SglangModel, "/model_info")
        found = found or await self.ask_if_served(_SglangModel, "/get_model_info") or _SglangModel()
        model = replace(await super().describe(listed), sees=found.has_image_understanding)
        return model if found.is_generation else replace(model, purpose="embedding")

    def _template_fields(self, chat: Chat) -> Json:
        fields = super()._template_fields(chat)
        self._refuse_given(add_generation_prompt="add_generation_prompt" in fields)
        return fields

    def _continuation_fields(self, chat: Chat) -> Json:
        self._refuse_reply_to_itself(chat)
        self._refuse_continuing_user(chat)
        return super()._continuation_fields(chat)

    def _further_fields(self, request: OutsideRequest) -> Json:
        self._refuse_given(add_bos_token=not (request.settings.add_bos or request.chat))
        return super()._further_fields(request)

    def _grammar_fields(self, body: Json, constraint: PortableConstraint) -> Json:
        return {"regex": constraint.regex} if constraint.regex else {"ebnf": constraint.gbnf}


class TensorRtDialect(_GpuDialect):
    """TensorRT-LLM refuses every field that it does not know."""

    kind = "TensorRT-LLM server"
    tokenize, decode = Dialect.tokenize, Dialect.decode
    _continuation_fields = Dialect._continuation_fields

    def _sampling_fields(self, sampling: SamplingParams) -> Json:
        fields = super()._sampling_fields(sampling)
        return fields | {"top_k": max(0, fields["top_k"])}

    def _schema_fields(self, body: Json, schema: Mapping[str, Any]) -> Json:
        return {"response_format": {"type": "json", "schema": schema}}

    def _grammar_fields(self, body: Json, constraint: PortableConstraint) -> Json:
        kind, text = ("regex", constraint.regex) if constraint.regex else ("ebnf", constraint.gbnf)
        return {"response_format": {"type": kind, kind: text}}
