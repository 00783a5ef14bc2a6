"""The request bodies of a completion and a chat completion, and how they become a prompt and its settings."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from modules.api.content import ContentPart, SentPicture, joined
from modules.api.fields import MAX_TOOLS, ConstraintFields, ToolFields, refuse_unsupported_fields, without_nulls
from modules.compat.chat_fields import PersonaFields
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Continuation, FinishInBudget, ReplySettings, Scoring
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat, Infill, Message, Prompt
from modules.store.paths import UserData
from modules.store.presets import PresetLibrary

MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1000
_MAX_CHOICES = 128  # Per request: the number of prompts times n.
MAX_TOP_LOGPROBS = 100
_MAX_TOP_SCORES = 1000
MAX_MESSAGES = 10_000
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default.

_Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOP_STRINGS)]
_ROOM_AFTER_TRUNCATION = 512
_STOP_SPELLINGS = ("stop", "stop_sequence", "stopping_strings")


def _as_list(value: object) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class GenerationBody(SamplingParams, ConstraintFields):
    """The fields that every request for text has."""

    model: str | None = None
    n: int = Field(1, ge=1, le=_MAX_CHOICES)
    max_tokens: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("max_tokens", "max_new_tokens", "max_length")
    )
    max_completion_tokens: int | None = Field(None, ge=1, description="Overrides max_tokens.")
    auto_max_new_tokens: bool = Field(False, description="Write until the context is full, whatever max_tokens says.")
    truncation_length: int = Field(
        0, ge=0, description="Cut the prompt's oldest part to fit this context; 0 never cuts."
    )
    stop: Annotated[list[_Stop], BeforeValidator(_as_list, json_schema_input_type=_Stop | _Stops)] = Field(
        default_factory=list,
        max_length=MAX_STOP_STRINGS,
    )
    stop_token_ids: list[int] = Field(default_factory=list, max_length=MAX_STOP_STRINGS)
    add_bos_token: bool = True
    preset: str = Field("", description="A preset's name. The request's own fields override its values.")
    finish_in_budget: FinishInBudget = Field(
        False, description='Close what is open before max_tokens. "fill" also makes up the values that are missing.'
    )
    show_schema: bool = Field(True, description="In a chat, tell the model the schema's names and descriptions.")
    forced_tokens: bool = Field(True, description="Write text that the constraint fixes without asking the model.")
    drafts: bool | None = Field(None, description="Speculative decoding. On, unless sampling with a seed.")
    reasoning_budget: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("reasoning_budget", "thinking_budget")
    )
    continue_: bool | None = Field(
        None,
        validation_alias=AliasChoices("continue_", "continue_final_message", "grammar_retain_state"),
        description="Go on from the reply that the prompt or the chat ends with, also under the constraint.",
    )
    answer_start: str | None = Field(None, description="The old text to go on from, which is then not searched for.")
    quote_from: list[str] | None = Field(
        None, max_length=MAX_MESSAGES, description="In a chat: the texts for x-quote, if not the user's messages."
    )
    token_scores: Scoring | None = Field(None, description="Each token's odds, for another Gramarye.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _read_wire_fields(cls, body: Any) -> Any:
        if not isinstance(body, Mapping):
            return body
        fields = without_nulls(body)
        refuse_unsupported_fields(fields, has_tools="tools" in cls.model_fields)
        stops = [_as_list(fields[name]) for name in _STOP_SPELLINGS if fields.get(name)]
        # Clients send the same stop strings under several field names.
        if stops and all(isinstance(spelling, list) for spelling in stops):
            fields["stop"] = list({repr(stop): stop for stop in chain(*stops)}.values())
        return fields

    @field_validator("finish_in_budget", mode="wrap")
    @classmethod
    def _name_the_modes(cls, value: object, read: ValidatorFunctionWrapHandler) -> Any:
        try:
            return read(value)
        except ValidationError as error:
            raise ValueError('Input should be true, false or "fill"') from error

    def preset_values(self, data: UserData) -> dict[str, Any]:
        return PresetLibrary(data.presets).read(self.preset) if self.preset not in ("", "None") else {}

    @field_validator("token_scores")
    @classmethod
    def _limit_top_tokens(cls, scoring: Scoring | None) -> Scoring | None:
        if scoring and not 0 <= scoring.num_top <= _MAX_TOP_SCORES:
            raise ValueError(f"num_top must be from 0 to {_MAX_TOP_SCORES}")
        return scoring

    def settings(self, data: UserData) -> ReplySettings:
        return ReplySettings(
            SamplingParams(**self.preset_values(data) | self.given_values()),
            None if self.auto_max_new_tokens else self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop),
            finish_in_budget=self.finish_in_budget,
            show_schema=self.show_schema,
            forced_tokens=self.forced_tokens,
            drafts=self.drafts,
            reasoning_budget=None if self.reasoning_budget == -1 else self.reasoning_budget,
            scoring=self.scoring() or self.token_scores,
            begun_with=self.answer_start or "",
            stop_token_ids=tuple(self.stop_token_ids),
            add_bos=self.add_bos_token,
            min_room=(self.max_tokens or _ROOM_AFTER_TRUNCATION) if self.truncation_length else 1,
            context_limit=self.truncation_length or None,
            continuation=self.continuation() if self.answer_start is None else "off",
        )

    def continuation(self) -> Continuation:
        return "asked" if self.continue_ else "off"

    def scoring(self) -> Scoring | None:
        return None

    def prompts(self, data: UserData) -> list[Prompt]:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    prompt: str | list[int] | list[str] | list[list[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    api_type: Any = Field(None, description="SillyTavern sends it. Its prompts end with a reply only to continue that.")

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _explain_prompt(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError as error:  # Pydantic would give one error for each member of the union.
            raise ValueError("give a string, a list of token ids, or a list of either") from error

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_false_as_off(cls, value: object) -> object:
        return None if value is False else value

    def settings(self, data: UserData) -> ReplySettings:
        settings = super().settings(data)
        # A constrained reply runs to the grammar's end.
        if settings.max_tokens is None and self.constraint(data) is None and not self.auto_max_new_tokens:
            return replace(settings, max_tokens=_DEFAULT_COMPLETION_TOKENS, shrink_to_fit=True)
        return settings

    def scoring(self) -> Scoring | None:
        return None if self.logprobs is None else Scoring(self.logprobs, with_prompt=self.echo)

    def continuation(self) -> Continuation:
        if self.continue_ is not None:
            return super().continuation()
        return "any_reply" if self.api_type else "cut_replies"

    def plain_prompts(self) -> list[str | tuple[int, ...]]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        batch: Any = self.prompt if is_batch else [self.prompt]
        if len(batch) * self.n > _MAX_CHOICES:
            message = (
                f"{len(batch)} prompts with n = {self.n} are more than {_MAX_CHOICES} replies. Send fewer at once."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "prompt")
        return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in batch]

    def prompts(self, data: UserData) -> list[Prompt]:
        prompts = self.plain_prompts()
        if not self.suffix:
            return list(prompts)
        if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "suffix needs a text prompt, and no echo.", "suffix")
        return [Infill(str(prompt), self.suffix) for prompt in prompts]


def _read_content(content: object) -> str | list[ContentPart]:
    """Returns a list only if the content has pictures, and otherwise a string."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError("give a string, or a list of content parts")
    parts = joined(list(map(_read_part, content)), "\n")
    return parts if any(isinstance(part, SentPicture) for part in parts) else "".join(map(str, parts))


def _read_part(part: object) -> ContentPart:
    if isinstance(part, SentPicture):  # From a request translated from another API.
        return part
    if not isinstance(part, dict):
        raise ValueError('a content part looks like {"type": "text", "text": "..."}')
    if part.get("type") == "image_url":
        image = part.get("image_url")
        if not isinstance(url := image.get("url") if isinstance(image, dict) else image, str):
            raise ValueError('a picture looks like {"type": "image_url", "image_url": {"url": "data:..."}}')
        return SentPicture("messages", url=url)
    if part.get("type") not in ("text", "refusal"):
        message = f"A content part of type {str(part.get('type'))[:100]} cannot be read. Send text or image_url."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "messages")
    if not isinstance(text := part.get(part["type"], ""), str):
        raise ValueError("a content part's text is a string")
    return text


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def for_template(self) -> dict[str, Any]:
        """Templates expect an object. Arguments that do not parse stay text, so that the model sees what was sent."""
        try:
            arguments = json.loads(self.arguments or "{}") if isinstance(self.arguments, str) else self.arguments
            json.dumps(arguments, ensure_ascii=False).encode()  # Raises if a JSON escape decoded to a lone surrogate.
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class MessageToolCall(BaseModel):
    id: str = ""
    function: FunctionCall


class WireMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[ContentPart], PlainValidator(_read_content, str | list[dict[str, Any]] | None)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, given: Any) -> Any:
        for name in ("images", "audio", "function_call") if isinstance(given, dict) else ():
            if given.get(name):
                advice = "Send each as a content part of type image_url." if name == "images" else "Leave it out."
                raise GramaryeError(ErrorCode.UNSUPPORTED, f"A message's {name} cannot be read. {advice}", "messages")
        return given

    def for_template(self) -> Message:
        """Templates test whether a key exists, so empty values are left out."""
        calls = [{"id": c.id, "type": "function", "function": c.function.for_template()} for c in self.tool_calls or ()]
        more = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role  # Templates know only the older name.
        return {"role": role, "content": self.content} | {key: value for key, value in more.items() if value}


class ChatBody(GenerationBody, ToolFields, PersonaFields):
    messages: list[WireMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    preserve_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict, max_length=100)

    def scoring(self) -> Scoring | None:
        return Scoring(self.top_logprobs) if self.logprobs or self.top_logprobs else None

    def chat(self, data: UserData) -> Chat:
        """For a body that may have pictures, use `read_chat`."""
        names = {"enable_thinking", "reasoning_effort", "preserve_thinking", "add_generation_prompt"}
        variables = self.chat_template_kwargs | self.model_dump(include=names, exclude_none=True)
        if self.reasoning_effort == "none":
            variables.setdefault("enable_thinking", False)
        messages = [message.for_template() for message in self.messages]
        tool_use = self.tool_use()
        return Chat(
            messages,
            variables,
            tool_use and replace(tool_use, extra_properties=self.json_extra_properties),
            self.template(data),
            continues=bool(self.continue_) and self.messages[-1].role == "assistant",
            may_drop_turns=self.truncation_length > 0,
            persona=self.persona(data, messages),
            quotable=self.quote_from,
        )

    def prompts(self, data: UserData) -> list[Prompt]:
        return [self.chat(data)]
