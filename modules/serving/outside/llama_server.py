"""The dialect of llama.cpp's llama-server."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlencode

from modules.contracts.constraints import PortableConstraint
from modules.contracts.generation import Token
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat, ToolUse
from modules.serving.outside.chunks import ServerJson, at
from modules.serving.outside.dialect import DecodedTokens, Dialect, ListedModel, ServedModel, TokenIds
from modules.serving.outside.request import Json, OutsideRequest
from modules.serving.outside.samplers import sampler_order

_SAME_NAMES = (
    *("top_k", "min_p", "typical_p", "top_n_sigma", "ignore_eos", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_sequence_breakers", "mirostat_tau", "mirostat_eta"),
)
# Maps our sampler names to those in llama.cpp's `samplers` list.
_STAGES = {
    **{name: name for name in ("dry", "top_n_sigma", "temperature", "top_k", "top_p", "min_p", "xtc")},
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), "penalties"),
    "typical_p": "typ_p",
}


class _Properties(ServerJson):
    context_length: int = at("default_generation_settings", "n_ctx")
    total_slots: int = 4
    sees: bool = at("modalities", "vision", default=True)
    calls_tools: bool = at("chat_template_caps", "supports_tools", default=True)


class _TokenPiece(ServerJson):
    id: int
    piece: str | list[int]


class _TokenPieces(ServerJson):
    tokens: list[_TokenPiece]


class LlamaServerDialect(Dialect):
    kind = "llama-server"
    samplers: ClassVar[Mapping[str, str]] = {
        **{name: name for name in (*Dialect.samplers, *_SAME_NAMES)},
        "repetition_penalty": "repeat_penalty",
        "mirostat_mode": "mirostat",
        # These are supported, but `_sampling_fields` has to translate them.
        **dict.fromkeys(("repetition_penalty_range", "dry_range", "sampler_priority", "temperature_last"), ""),
    }
    max_stops = 256
    needs_max_tokens = False
    lists_models_without_key = True

    async def describe(self, listed: ListedModel) -> ServedModel:
        found = await self.ask_if_served(_Properties, f"/props?{urlencode({'model': listed.id})}") or _Properties()
        return ServedModel(listed.id, found.context_length, found.total_slots, None, found.sees, found.calls_tools)

    async def tokenize(self, text: str, add_bos: bool) -> list[int]:
        body = {"model": self.model.name, "content": text, "add_special": add_bos}
        return (await self._ask(TokenIds, "/tokenize", body)).tokens

    async def decode(self, token_ids: Sequence[int]) -> str:
        return (await self._ask(DecodedTokens, "/detokenize", {"model": self.model.name, "tokens": token_ids})).text

    async def split(self, text: str, add_bos: bool) -> list[Token]:
        body = {"model": self.model.name, "content": text, "add_special": add_bos, "with_pieces": True}
        return [
            Token(each.id, each.piece.encode() if isinstance(each.piece, str) else bytes(each.piece), False)
            for each in (await self._ask(_TokenPieces, "/tokenize", body)).tokens
        ]

    def _template_fields(self, chat: Chat) -> Json:
        variables = self._variables(chat)
        fields = {name: variables.pop(name) for name in ("add_generation_prompt",) if name in variables}
        return fields | ({"chat_template_kwargs": variables} if variables else {})

    def _continuation_fields(self, chat: Chat) -> Json:
        """llama-server always continues a final assistant message, unless it runs with --no-prefill-assistant."""
        self._refuse_reply_to_itself(chat)
        self._refuse_continuing_user(chat)
        return {"continue_final_message": True, "add_generation_prompt": False} if chat.continues else {}

    def _tool_fields(self, use: ToolUse) -> Json:
        """llama-server takes no tool's name in tool_choice. None is needed, since only the allowed tools are sent."""
        return super()._tool_fields(use) | {"tool_choice": "required" if use.is_required else "auto"}

    def _sampling_fields(self, sampling: SamplingParams) -> Json:
        fields = super()._sampling_fields(sampling)
        fields["samplers"] = list(
            dict.fromkeys(_STAGES[stage] for stage in sampler_order(sampling) if stage in _STAGES)
        )
        fields["repeat_last_n"] = window = sampling.repetition_penalty_range or -1
        # A ban is sent as a large negative bias. With llama-server's own `false`, it crashes if a grammar is left with
        # no token.
        if biases := fields.get("logit_bias"):
            fields["logit_bias"] = list(biases.items())
        return fields | ({"dry_penalty_last_n": sampling.dry_range or window} if sampling.dry_multiplier else {})

    def _further_fields(self, request: OutsideRequest) -> Json:
        settings, budget = request.settings, self._reasoning_budget(request)
        self._refuse_given(stop_token_ids=settings.stop_token_ids, add_bos_token=not (settings.add_bos or request.chat))
        return {"thinking_budget_tokens": budget} if budget else {}

    def _schema_fields(self, body: Json, schema: Mapping[str, Any]) -> Json:
        return super()._schema_fields(body, schema) if "messages" in body else {"json_schema": schema}

    def _grammar_fields(self, body: Json, constraint: PortableConstraint) -> Json:
        """Turns thinking off, since llama-server applies a grammar from the first token."""
        variables = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}
        return {"grammar": constraint.gbnf} | ({"chat_template_kwargs": variables} if "messages" in body else {})
