"""The bodies of completion requests."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from modules.api.constraint_fields import ConstraintFields, without_nulls
from modules.api.unsupported import refuse_unsupported_fields
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.conversation.responder import Chat, Prompt

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1000
MAX_MESSAGES = 10_000
OPENAI_COMPLETION_TOKENS = 16


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _token_ids(value: object) -> object:
    """text-generation-webui's clients send them as comma-separated text."""
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _text_of(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text", ""), str):
            raise ValueError('a content part looks like {"type": "text", "text": "..."}')
        if part.get("type") != "text":
            message = f"A content part of type {part.get('type')} cannot be read. Send text only."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "messages")
    return "".join(part.get("text", "") for part in content)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(SamplingParams, ConstraintFields):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    stop: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], BeforeValidator(_listed)] = Field(
        default_factory=list, max_length=MAX_STOP_STRINGS
    )
    finish_in_budget: bool = False
    reasoning_budget: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("reasoning_budget", "thinking_budget")
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _read_wire_fields(cls, body: Any) -> Any:
        if not isinstance(body, Mapping):
            return body
        fields = without_nulls(body)
        refuse_unsupported_fields(fields)
        if bans := fields.get("banned_tokens") or fields.get("custom_token_bans"):
            fields["banned_tokens"] = _token_ids(bans)
        if fields.get("ban_eos_token"):
            fields["ignore_eos"] = fields["ban_eos_token"]
        return fields

    def settings(self) -> ReplySettings:
        sampling = SamplingParams(**{name: getattr(self, name) for name in SamplingParams.model_fields})
        return ReplySettings(
            sampling,
            self.max_tokens,
            stop=tuple(self.stop),
            finish_in_budget=self.finish_in_budget,
            reasoning_budget=None if self.reasoning_budget == -1 else self.reasoning_budget,
        )

    def to_prompt(self) -> Prompt:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    prompt: str | list[int] | list[str] | list[list[int]]

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_prompt(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError as error:  # It would list a complaint for each form.
            raise ValueError("give a string or a list of token ids") from error

    def settings(self) -> ReplySettings:
        if self.max_tokens is None and self.constraint() is None:  # A constrained reply runs to the grammar's end.
            return replace(super().settings(), max_tokens=OPENAI_COMPLETION_TOKENS, shrink_to_fit=True)
        return super().settings()

    def to_prompt(self) -> Prompt:
        if isinstance(self.prompt, str):
            return self.prompt
        batch = [item for item in self.prompt if not isinstance(item, int)]
        if len(batch) > 1:
            raise GramaryeError(ErrorCode.UNSUPPORTED, "Send one prompt per request.", "prompt")
        prompt: Any = batch[0] if batch else self.prompt
        return prompt if isinstance(prompt, str) else tuple(prompt)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text_of)] = ""


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    enable_thinking: bool | None = Field(
        None, validation_alias=AliasChoices("enable_thinking", AliasPath("chat_template_kwargs", "enable_thinking"))
    )

    def to_prompt(self) -> Prompt:
        roles = {"developer": "system"}  # Templates know only the older name.
        messages = [{"role": roles.get(item.role, item.role), "content": item.content} for item in self.messages]
        return Chat(messages, self.enable_thinking)
