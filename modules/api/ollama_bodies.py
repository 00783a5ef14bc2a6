"""The bodies of Ollama's /api/chat and /api/generate, and how they become those of a chat or a plain completion."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from modules.api.bodies import MAX_MESSAGES, MAX_TOP_LOGPROBS, ChatBody, CompletionBody, GenerationBody
from modules.api.content import ContentPart, SentPicture
from modules.api.errors import invalid_body
from modules.api.fields import MAX_TOOLS, unsupported, without_nulls
from modules.api.translation import MAX_PARTS, Name, Transcript, TranslatedBody, WireModel
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.conversation.chat import Chat
from modules.models.ollama_store import Modelfile
from modules.store.paths import UserData
from modules.store.presets import OLLAMA_SAMPLING

_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_ROOM_FOR_REPLY = 256  # Old turns are dropped until this many tokens are free.
_PROMPT_ALONE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_NO_TIME = re.compile(r"[+-]?[0.]+(ns|us|µs|ms|s|m|h)?")
_GO_TEMPLATE = (
    'Fill it in yourself and send the text to /api/generate with "raw": true, or send Jinja as chat_template.'
)

_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


class OllamaFunctionCall(WireModel):
    name: Name
    arguments: dict[str, Any] | str = Field(default_factory=dict)


class OllamaToolCall(WireModel):
    id: Name = ""
    function: OllamaFunctionCall


class OllamaMessage(WireModel):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list, max_length=MAX_PARTS, description="In base64.")
    tool_calls: list[OllamaToolCall] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_name: Name = ""
    tool_call_id: Name = ""


_MESSAGES = TypeAdapter(Annotated[list[OllamaMessage], Field(max_length=MAX_MESSAGES)])


def _read_messages(given: object) -> list[OllamaMessage]:
    return _MESSAGES.validate_python(given)


def _chat_messages(messages: Sequence[OllamaMessage], picture_field: str) -> list[dict[str, object]]:
    """Gives each tool call an id and pairs it with its result. Many templates need ids, and Ollama apps send none."""
    transcript = Transcript()
    names: dict[object, str] = {}  # The tool's name for each call id.
    unanswered: list[str] = []
    for message in messages:
        parts: list[ContentPart] = [*(SentPicture(picture_field, image) for image in message.images), message.content]
        if message.role == "tool":
            fitting = (each for each in unanswered if message.tool_name in ("", names[each]))
            call_id = message.tool_call_id or next(fitting, f"r{len(names):08d}")
            unanswered = [each for each in unanswered if each != call_id]
            names.setdefault(call_id, message.tool_name)
            transcript.add_tool_result(call_id, *parts)
            continue
        transcript.add(message.role, *parts)
        if message.role == "assistant":
            transcript.add_reasoning(message.thinking)
            unanswered = []
        for call in message.tool_calls:
            unanswered.append(call.id or f"c{len(names):08d}")  # Mistral's template insists on nine characters.
            names[unanswered[-1]] = call.function.name
            transcript.add_call(unanswered[-1], call.function.name, call.function.arguments)
    return [turn | {"name": names.get(turn["tool_call_id"])} for turn in transcript.messages()]


def as_context(messages: Sequence[OllamaMessage]) -> list[int]:
    """Ollama's `context` holds token ids. Ours holds the messages as JSON bytes, so the chat template still applies."""
    return list(_MESSAGES.dump_json(list(messages), include={"__all__": {"role", "content"}}))


def _from_context(context: Sequence[int]) -> list[OllamaMessage]:
    try:
        return _MESSAGES.validate_json(bytes(context) or b"[]")
    except ValueError as error:
        message = "context is not one that this server returned. Send the last reply's unchanged, or use /api/chat."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "context") from error


def _chat_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama never checks a tool's schema, so its clients write some that are not JSON Schema."""
    function = tool.get("function")
    if isinstance(function, dict) and isinstance(function.get("parameters"), dict):
        schema = dict(function["parameters"])
        if "defs" in schema:  # The Python client's name for $defs.
            schema.setdefault("$defs", schema.pop("defs"))
        function = function | {"parameters": _repaired(schema)}
    return without_nulls({**tool, "type": tool.get("type") or None, "function": function})


def _repaired(schema: Any) -> Any:
    """The Go client writes null and "" for what is not set, and the Python client "integer, string" for a union.

    A tool with a faulty schema would be left out, with a warning that these clients do not show.
    """
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if value is not None or key in ("const", "default")}
    if not (kinds := schema.get("type")):
        schema.pop("type", None)
    elif isinstance(kinds, str):
        names = [_PYTHON_TYPES.get(kind, kind) for kind in map(str.strip, kinds.lower().split(","))]
        schema["type"] = names if len(names) > 1 else names[0]
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: _repaired(each) for key, each in properties.items()}
    return schema | ({"items": _repaired(schema["items"])} if "items" in schema else {})


def _read_format(given: object) -> object:
    if given not in ("", "json") and not isinstance(given, dict):
        raise ValueError('give "json", or a JSON schema as an object')
    return given


def _read_think(given: object) -> object:
    if not isinstance(given, bool) and given not in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        raise ValueError('give true, false, or a level such as "low", "medium" or "high"')
    return given


class OllamaOptions(WireModel):
    """The sampler and constraint fields of a chat completion work here too. Options for loading are ignored."""

    model_config = ConfigDict(extra="allow")
    unsupported_fields: ClassVar[Mapping[str, str]] = {"format": "Send it beside options, not in them."}

    num_predict: int | None = Field(default=None, description="The most tokens to write. 0 or less is no limit.")
    repeat_last_n: int | None = Field(default=None, ge=-1)
    mirostat: int | None = Field(default=None, ge=0, le=2)
    tfs_z: float | None = Field(default=None, description="1 or more is off.")

    def for_chat(self) -> dict[str, object]:
        if self.mirostat == 1:
            raise unsupported("Mirostat 1", "Set mirostat to 2, or to 0 for none.", "options")
        renamed = {
            "max_tokens": self.num_predict if self.num_predict and self.num_predict > 0 else None,
            "repetition_penalty_range": self.repeat_last_n,
            "mirostat_mode": self.mirostat,
            "tfs": self.tfs_z and min(self.tfs_z, 1),
        }
        fields = (self.model_extra or {}) | {name: value for name, value in renamed.items() if value is not None}
        return fields | _NO_PENALTIES if self.repeat_last_n == 0 else fields


def _with_ollama_defaults(settings: ReplySettings) -> ReplySettings:
    sampling = SamplingParams.model_validate(OLLAMA_SAMPLING | settings.sampling.given_values())
    return replace(settings, sampling=sampling, shrink_to_fit=True)


class OllamaChat(ChatBody):
    """A chat completion with Ollama's defaults."""

    truncate: bool = True

    def settings(self, data: UserData) -> ReplySettings:
        settings = _with_ollama_defaults(super().settings(data))
        has_old_turns = sum(message.role == "user" for message in self.messages) > 1
        min_room = _ROOM_FOR_REPLY if self.truncate and has_old_turns else 1
        return replace(settings, min_room=max(settings.min_room, min_room))

    def chat(self, data: UserData) -> Chat:
        chat = super().chat(data)
        return replace(chat, may_drop_turns=chat.may_drop_turns or self.truncate)


class OllamaCompletion(CompletionBody):
    """A completion with Ollama's defaults."""

    def settings(self, data: UserData) -> ReplySettings:
        settings = _with_ollama_defaults(super().settings(data))
        return settings if self.max_tokens or self.max_completion_tokens else replace(settings, max_tokens=None)


class OllamaBody(TranslatedBody):
    """The fields that the two routes share."""

    system: str = ""
    template: str = Field("", description="Refused, unless it is only {{ .Prompt }} in /api/generate.")
    format: Annotated[Literal["", "json"] | dict[str, Any], BeforeValidator(_read_format)] = ""
    think: Annotated[bool | str, BeforeValidator(_read_think)] | None = None
    options: OllamaOptions = OllamaOptions()
    stream: bool = True
    truncate: bool = Field(True, description="Drop the oldest turns of a chat that is longer than the context.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    keep_alive: float | str | None = Field(None, description="0 in a request with no text unloads the model.")

    @property
    def is_empty(self) -> bool:
        """A request with no input only loads or unloads its model."""
        raise NotImplementedError

    @property
    def asks_to_unload(self) -> bool:
        return self.is_empty and _NO_TIME.fullmatch(str(self.keep_alive)) is not None

    @property
    def asks_for_thought(self) -> bool:
        return self.think not in (None, False, "none")

    def translated(self, modelfile: Modelfile) -> GenerationBody:
        raise NotImplementedError

    def _chat(
        self, modelfile: Modelfile, messages: Sequence[OllamaMessage], field: str, **more: object
    ) -> GenerationBody:
        if self.template:
            raise unsupported("A Go template", _GO_TEMPLATE, "template")
        try:
            examples = _read_messages(modelfile.messages)
        except ValidationError as error:
            raise _faulty_modelfile(error) from error
        if messages[0].role == "system":
            messages = [messages[0], *examples, *messages[1:]]
        else:
            system = self.system or modelfile.system
            messages = [*[OllamaMessage(role="system", content=system)] * bool(system), *examples, *messages]
        fields = {
            "messages": _chat_messages(messages, field),
            "enable_thinking": None if self.think is None else self.asks_for_thought,
            "reasoning_effort": self.think if isinstance(self.think, str) else None,
            "truncate": self.truncate,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }
        return self._with_options(modelfile)._as_body(OllamaChat, fields | more)

    def _with_options(self, modelfile: Modelfile) -> "OllamaBody":
        """A copy with `options` as top-level fields. The priority is: options, the body's fields, the Modelfile."""
        defaults = {name: value for name, value in modelfile.parameters.items() if name not in (self.model_extra or {})}
        try:
            options = OllamaOptions.model_validate(defaults | self.options.model_dump(exclude_unset=True))
        except ValidationError as error:
            raise _faulty_modelfile(error) from error
        own = type(self).model_fields
        return self.model_copy(update={name: value for name, value in options.for_chat().items() if name not in own})

    def _as_body(self, target: type[GenerationBody], fields: Mapping[str, object]) -> GenerationBody:
        schema = {"type": "object"} if self.format == "json" else self.format
        form = {"json_schema": None if schema == "" else schema}
        return self._as_chat_body(target, {"stream": self.stream, **form, **fields})


def _faulty_modelfile(error: ValidationError) -> GramaryeError:
    message = f"This model's Modelfile is faulty. {invalid_body(error).message} Create the model again with Ollama."
    return GramaryeError(ErrorCode.MODEL_INVALID, message, "model")


class OllamaChatBody(OllamaBody):
    """The sampler and constraint fields of a chat completion work here too."""

    unsupported_fields: ClassVar[Mapping[str, str]] = {
        "prompt": "Send it as a message, or to /api/generate.",
        "images": "Put them in the message that they belong to.",
        "_debug_render_only": "Use /v1/internal/chat-prompt.",
    }

    messages: list[OllamaMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translated(self, modelfile: Modelfile) -> GenerationBody:
        *earlier, last = self.messages
        is_begun = last.role == "assistant" and not last.tool_calls
        # An empty last message of the assistant is an app's placeholder for the reply.
        messages = earlier if is_begun and earlier and not last.content else self.messages
        continues = is_begun and bool(last.content)
        tools = list(map(_chat_tool, self.tools))
        return self._chat(modelfile, messages, "messages", tools=tools, continue_=continues or None)


class OllamaGenerateBody(OllamaBody):
    """The sampler and constraint fields of a chat completion work here too."""

    unsupported_fields: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("messages", "tools"), "Use /api/chat."),
        "echo": "Use /v1/completions.",
        "_debug_render_only": "Use /v1/internal/chat-prompt.",
    }

    prompt: str = ""
    suffix: str = Field("", description="Fill in the middle, between the prompt and this.")
    images: list[str] = Field(default_factory=list, max_length=MAX_PARTS, description="In base64.")
    raw: bool = Field(False, description="Use no chat template.")
    context: list[int] = Field(default_factory=list, description="From the last reply, to go on with that chat.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix or _PROMPT_ALONE.fullmatch(self.template))

    def turns(self) -> list[OllamaMessage]:
        """As in Ollama, `context` keeps the system message, so a client has to send it only once."""
        earlier = _from_context(self.context)
        if self.system:
            earlier = [OllamaMessage(role="system", content=self.system), *(m for m in earlier if m.role != "system")]
        return [*earlier, OllamaMessage(role="user", content=self.prompt, images=self.images)]

    def translated(self, modelfile: Modelfile) -> GenerationBody:
        if self.is_chat:
            return self._chat(modelfile, self.turns(), "images")
        if self.template and not _PROMPT_ALONE.fullmatch(self.template):
            raise unsupported("A Go template", _GO_TEMPLATE, "template")
        if name := next((name for name in ("system", "context", "images") if getattr(self, name)), None):
            raise unsupported(f"{name} beside raw, suffix or template", "Leave out one of the two.", name)
        scores = self.top_logprobs if self.logprobs or self.top_logprobs else None
        fields = {"prompt": self.prompt, "suffix": self.suffix, "logprobs": scores}
        return self._with_options(modelfile)._as_body(OllamaCompletion, fields)
