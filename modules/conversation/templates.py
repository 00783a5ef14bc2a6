"""Renders a chat as the text that the model reads, with the model's Jinja template or as a character's transcript.

Templates come with models and may be hostile, so render them in a sandbox, which can stop an endless loop.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modules.contracts.constraints import SchemaDescription
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, TemplateOrigin
from modules.conversation.chat import Chat, Message, Persona
from modules.conversation.roleplay import fill_placeholders, select_lore
from modules.conversation.schema_prompt import with_schema
from modules.conversation.tool_calls import CallFormat, choose_format, with_tools

_MAX_PROMPT_CHARACTERS = 20_000_000
_FALLBACK_WARNING = "This model has no chat template, so a plain transcript is used. An instruct model chats better."
_FALLBACK_STOPS = ("\nUser:", "\nAssistant:")
_FALLBACK_TEMPLATE = (
    "{{ bos_token if wants_bos else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}Assistant:"
)
_TEMPLATE_NAMES = {
    "model": "The model's chat template",
    "override": "The template override",
    "request": "The template given with this chat",
}
_ADVICE = {
    "model": "Give it a template override in the Models tab or with --chat-template-file, or use /v1/completions.",
    "override": "Correct or remove it: in the Models tab, --chat-template-file, or the model's chat_template setting.",
    "request": "Correct it, or leave it out.",
}
_END_MARK = "\ue000end\ue000"  # Shows where the last message ends, and keeps a template from trimming it.
_TRANSCRIPT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}\n\n"
    "{% else %}{{ name1 if m.role == 'user' else name2 }}: {{ m.content }}\n{% endif %}{% endfor %}"
)


class RenderedChat(NamedTuple):
    text: str
    template: str  # Empty if the model may not start reasoning by itself.
    call_format: CallFormat | None = None
    stops: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def render_prompt(
    chat_format: ChatFormat, chat: Chat, has_constraint: bool, schema: SchemaDescription | None = None
) -> RenderedChat:
    chat = with_schema(chat, schema) if schema else chat
    own_template = (chat_format.tool_template if chat.tool_use else None) or chat_format.template
    chat_format = replace(chat_format, template=own_template)
    if chat.template:
        chat_format = replace(chat_format, template=chat.template, origin="request")
    template = chat_format.template or ""
    must_call = bool(chat.tool_use and chat.tool_use.is_required)  # Then there is no text to constrain.
    call_format = choose_format("" if chat.persona else template, has_constraint and not must_call)
    given = _merged_by_role(chat.messages) if chat.merges_same_role and not chat.persona else chat.messages
    messages, tools = with_tools(call_format, given, chat.tool_use.tools if chat.tool_use else ())
    if chat.persona:
        return _as_transcript(chat_format, replace(chat, messages=messages), chat.persona)._replace(
            call_format=call_format
        )
    text = render_chat(chat_format, messages, {**chat.variables, "tools": tools}, chat.continues)
    if not template:
        return RenderedChat(text, "", call_format, _FALLBACK_STOPS, (_FALLBACK_WARNING,))
    may_think = chat.variables.get("enable_thinking") is not False and not chat.continues
    return RenderedChat(text, template if may_think else "", call_format)


def render_chat(
    chat_format: ChatFormat,
    messages: Sequence[Message],
    variables: Mapping[str, Any] = MappingProxyType({}),
    continues: bool = False,
) -> str:
    """With `continues`, the text ends where the last message's content does."""
    if not continues:
        return _render(chat_format, messages, {"add_generation_prompt": True, **variables})
    marked = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _END_MARK}]
    text, mark, _ = _render(chat_format, marked, {**variables, "add_generation_prompt": False}).rpartition(_END_MARK)
    if not mark:
        raise broken_template("leaves the last message out, so it cannot be continued", chat_format.origin)
    return text


def check_override(template: str) -> None:
    """Checks only that the template compiles. Whether it runs depends on the messages and the model's tokens."""
    try:
        _compile(template)
    except jinja2.TemplateSyntaxError as error:
        raise broken_template(f"is not valid Jinja, at line {error.lineno}: {error.message}", "override") from error
    except (RecursionError, SyntaxError, MemoryError) as error:  # From Python, which compiles what Jinja writes.
        raise broken_template(f"cannot be compiled ({type(error).__name__}: {error})", "override") from error


def broken_template(what_happened: str, origin: TemplateOrigin) -> GramaryeError:
    message = f"{_TEMPLATE_NAMES[origin]} {what_happened.removesuffix('.')}. {_ADVICE[origin]}"
    return GramaryeError(ErrorCode.MODEL_INVALID, message)


def without_oldest_turns(chat: Chat) -> Chat | None:
    """Drops about a third of the turns. None if only the last turn is left."""
    first_roles = ("user", "assistant") if chat.persona else ("user",)  # A transcript may begin with either.
    starts = [index for index, message in enumerate(chat.messages) if message["role"] in first_roles]
    if len(starts) < 2:
        return None
    cut = starts[max(1, (len(starts) + 1) // 3)]
    kept = [message for message in chat.messages[:cut] if message["role"] == "system"]
    return replace(chat, messages=[*kept, *chat.messages[cut:]])


def _merged_by_role(messages: Sequence[Message]) -> list[Message]:
    """Done this late so that truncation can still drop a single message."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool":
            merged[-1] = {**message, "content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged


def _as_transcript(chat_format: ChatFormat, chat: Chat, persona: Persona) -> RenderedChat:
    messages = list(chat.messages)
    last = messages.pop() if chat.continues and messages else {"role": "assistant", "content": ""}
    is_impersonating = last["role"] == "user"
    speaker = persona.user_name if is_impersonating else persona.bot_name
    transcript = _transcript(chat_format, messages, persona)
    if persona.reminder.strip() and not is_impersonating:  # The reminder is for the character only.
        transcript += f"\n{_filled(persona.reminder, persona).strip()}\n\n"
    start = last["content"].lstrip(" ")
    reply_start = f"{speaker}: {start}" if start else f"{speaker}:"  # No trailing space: most tokens start with one.
    stops = (f"\n{persona.user_name}:", f"\n{persona.bot_name}:")
    if persona.command is None:
        bos = chat_format.special_tokens.get("bos_token", "") if chat_format.wants_bos else ""
        return RenderedChat(bos + transcript + reply_start, "", stops=stops)
    command = _filled(persona.command, persona).replace("<|character|>", speaker).replace("<|prompt|>", transcript)
    wrapped: list[Message] = [{"role": "user", "content": command}, {"role": "assistant", "content": reply_start}]
    return RenderedChat(render_chat(chat_format, wrapped, chat.variables, continues=True), "", stops=stops)


def _transcript(chat_format: ChatFormat, given: Sequence[Message], persona: Persona) -> str:
    messages = [{**message, "content": message["content"].lstrip(" ")} for message in given]
    num_system = next((index for index, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if persona.greeting and [m["role"] for m in messages[num_system : num_system + 1]] != ["assistant"]:
        messages.insert(num_system, {"role": "assistant", "content": _filled(persona.greeting, persona)})
    if background := _background(persona):
        messages.insert(0, {"role": "system", "content": background})
    names = {"name1": persona.user_name, "name2": persona.bot_name, "user_bio": _filled(persona.user_bio, persona)}
    plain = replace(chat_format, template=persona.template or _TRANSCRIPT_TEMPLATE, origin="request")
    return render_chat(plain, messages, {**names, "add_generation_prompt": False})


def _background(persona: Persona) -> str:
    lore = select_lore(persona.lorebook, persona.recent_texts, persona.user_name, persona.bot_name)
    bio = "" if persona.template else persona.user_bio  # A template places the bio itself.
    parts = (persona.instructions, lore.before, persona.context, lore.after, bio, persona.examples)
    return "\n\n".join(filter(None, (_filled(part, persona).strip() for part in parts)))


def _filled(text: str, persona: Persona) -> str:
    return fill_placeholders(text, persona.user_name, persona.bot_name)


def _render(chat_format: ChatFormat, messages: Sequence[Message], given: Mapping[str, Any]) -> str:
    variables = {"tools": None, "documents": None, **given, **chat_format.special_tokens}
    origin = chat_format.origin
    try:
        template = _compile(chat_format.template or _FALLBACK_TEMPLATE)
        pieces, length = [], 0
        for piece in template.generate(variables, messages=list(messages), wants_bos=chat_format.wants_bos):
            pieces.append(piece)
            length += len(piece)
            if length > _MAX_PROMPT_CHARACTERS:
                raise broken_template(f"wrote more than the limit of {_MAX_PROMPT_CHARACTERS:,} characters", origin)
    except _RefusalError as refusal:
        message = f"{_TEMPLATE_NAMES[origin]} refuses these messages: {refusal}"
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages") from refusal
    except GramaryeError:
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise broken_template(f"failed with {type(error).__name__}: {error}", origin) from error
    return "".join(pieces)


class _RefusalError(Exception):
    """The template called raise_exception."""


class _GenerationTag(Extension):
    """Marks a reply's span for training tools; here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute.

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it may not read the attribute {attribute}")  # Jinja's default is an empty string.


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, globals={"raise_exception": _refuse_messages, "strftime_now": _now})


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape HTML.


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse_messages(reason: str) -> NoReturn:
    raise _RefusalError(reason)
