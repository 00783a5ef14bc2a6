"""The dialect of another Gramarye, which takes every constraint and setting as it is."""

from collections.abc import Sequence
from dataclasses import asdict

from modules.contracts.constraints import ConstraintKind, PortableConstraint
from modules.contracts.errors import ErrorCode
from modules.contracts.loader import Purpose
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat, ToolUse
from modules.conversation.tool_calls import as_functions
from modules.grammar.readers.json_text import read_json
from modules.serving.outside.dialect import DecodedTokens, Dialect, ListedModel, ModelList, ServedModel, TokenIds
from modules.serving.outside.request import Json, OutsideRequest

_LOAD_SECONDS = 3600


class GramaryeDialect(Dialect):
    kind = "Gramarye server"
    needs_max_tokens = False
    is_gramarye = True

    async def choose(self, listed: Sequence[ListedModel], purpose: Purpose) -> ListedModel:
        """Prefers the other server's main model, which it lists first."""
        if not (loaded := [each for each in listed if each.status != "unloaded"]):
            raise self.connection.error(ErrorCode.MODEL_UNLOADED, "has no model loaded. Load one there.")
        return min(loaded, key=lambda each: (each.purpose or "generation") != purpose)

    async def describe(self, listed: ListedModel) -> ServedModel:
        models = (await self._ask(ModelList, "/v1/models")).data
        # Detects a connection to ourselves: while connecting, we list the address as a model that is loading. A guest
        # sees only its last part, "v1".
        if any(each.status == "loading" and each.id.rstrip("/") in (self.connection.address, "v1") for each in models):
            raise self.connection.error(ErrorCode.MODEL_INVALID, "is this very server. Give another one's address.")
        if not listed.context_length:  # This call waits for the model to load.
            body = {"model": listed.id, "text": ""}
            await self.connection.ask(TokenIds, "/v1/internal/encode", body, seconds=_LOAD_SECONDS)
            listed = next(
                (each for each in (await self._ask(ModelList, "/v1/models")).data if each.id == listed.id), listed
            )
        width = listed.embedding_dimensions
        return ServedModel(listed.id, listed.context_length, 8, listed.purpose, listed.vision, embedding_width=width)

    async def tokenize(self, text: str, add_bos: bool) -> list[int]:
        body = {"model": self.model.name, "text": text, "add_bos_token": add_bos}
        return (await self._ask(TokenIds, "/v1/internal/encode", body)).tokens

    async def decode(self, token_ids: Sequence[int]) -> str:
        body = {"model": self.model.name, "tokens": token_ids}
        return (await self._ask(DecodedTokens, "/v1/internal/decode", body)).text

    def _infill_fields(self, suffix: str) -> Json:
        return {"suffix": suffix}

    def _template_fields(self, chat: Chat) -> Json:
        return {"chat_template_kwargs": dict(chat.variables), "chat_template": chat.template}

    def _continuation_fields(self, chat: Chat) -> Json:
        self._refuse_continuing_user(chat)
        return {"continue_": chat.continues}

    def _tool_fields(self, use: ToolUse) -> Json:
        choice: object = "required" if use.is_required else "auto"
        if use.allowed_names is not None:
            tools = [{"function": {"name": name}} for name in use.allowed_names]
            choice = {"allowed_tools": {"mode": choice, "tools": tools}}
        fields = {"tools": as_functions(use.tools), "tool_choice": choice, "parallel_tool_calls": use.is_parallel}
        return fields | {"json_extra_properties": use.extra_properties}

    def _sampling_fields(self, sampling: SamplingParams) -> Json:
        """Sends every parameter, so that none comes from the other server's own defaults."""
        return sampling.model_dump(mode="json")

    def _scoring_fields(self, request: OutsideRequest) -> Json:
        return {"token_scores": asdict(request.settings.scoring)} if request.settings.scoring else {}

    def _further_fields(self, request: OutsideRequest) -> Json:
        settings = request.settings
        return {
            "auto_max_new_tokens": settings.max_tokens is None,
            "stop_token_ids": settings.stop_token_ids,
            "add_bos_token": settings.add_bos,
            "finish_in_budget": settings.finish_in_budget,
            "reasoning_budget": -1 if settings.reasoning_budget is None else settings.reasoning_budget,
            "forced_tokens": settings.forced_tokens,
            "drafts": settings.drafts,
            "show_schema": False,  # The messages already have the schema's description.
            "quote_from": request.quotable or None,
            "answer_start": settings.begun_with,
        }

    def _refuse_our_features(self, request: OutsideRequest) -> None:
        """Refuses nothing, since another Gramarye has all our features."""

    def _stops(self, request: OutsideRequest) -> list[str]:
        return list(request.settings.stop)

    def _with_constraint(self, body: Json, constraint: PortableConstraint) -> Json:
        source = constraint.source
        body |= {"json_indent": source.indent_json, "json_extra_properties": source.extra_properties}
        if source.kind in (ConstraintKind.GBNF, ConstraintKind.LARK):
            return body | {"grammar": source.source, "grammar_format": source.kind}
        return body | {source.kind: read_json(source.source) if source.kind is ConstraintKind.CHOICE else source.source}
