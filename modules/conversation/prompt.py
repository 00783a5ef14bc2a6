"""Turns a chat into the text that the model reads, and says what may follow it. Call this in a sandbox."""

import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from modules.contracts.constraints import SchemaDescription
from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import TAG, AnswerMarkup, ReasoningTags
from modules.conversation.chat import Chat, Message, Persona
from modules.conversation.history import fitted, merged_by_role
from modules.conversation.reasoning import USUAL_TAGS, ends_with
from modules.conversation.reply_formats import ReplyFormat, learn_format
from modules.conversation.roleplay import fill_placeholders, select_lore
from modules.conversation.templates import render_chat
from modules.conversation.tool_calls import as_functions, calls_as_text, with_instructions

_FALLBACK_WARNING = "This model has no chat template, so a plain transcript is used. An instruct model chats better."
_MUST_THINK_WARNING = "This model's chat template cannot switch thinking off."
_FALLBACK_STOPS = ("\nUser:", "\nAssistant:")
_TRANSCRIPT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}\n\n"
    "{% else %}{{ name1 if m.role == 'user' else name2 }}: {{ m.content }}\n{% endif %}{% endfor %}"
)

# How a property's name appears in JSON, Python, YAML, TypeScript or a list. A bare word could match by chance.
_AS_KEY = ('"{}"', "'{}'", "`{}`", '"{}\\"', "{}:", "{}?:", "{} (")


class RenderedChat(NamedTuple):
    text: str
    reply_format: ReplyFormat
    thought: ReasoningTags | None = None  # Set if the model may think now.
    markup: AnswerMarkup = AnswerMarkup()
    may_open_turn: bool = False  # The reply starts a turn, and the prompt has not ruled out reasoning.
    stops: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    messages: Sequence[Message] = ()  # For an outside engine, which has a template of its own. A transcript has none.


def render_prompt(
    chat_format: ChatFormat, chat: Chat, schema: SchemaDescription | None = None, marks: Collection[str] = ()
) -> RenderedChat:
    """`marks` are the markers of the chat's pictures, so the picture data need not be sent to the sandbox."""
    chat = _with_schema(chat, schema) if schema else chat
    own_template = (chat_format.tool_template if chat.tool_use else None) or chat_format.template
    chat_format = replace(chat_format, template=own_template)
    if chat.template:
        chat_format = replace(chat_format, template=chat.template, origin="request", response_template="")
    learnt = learn_format(ChatFormat()) if chat.persona else learn_format(chat_format, chat.variables)
    # Merged this late so that truncation can still drop a single message.
    messages = merged_by_role(chat.messages) if chat.merges_same_role and not chat.persona else list(chat.messages)
    given = tuple(messages)
    if learnt.text_calls:
        messages = calls_as_text(messages, learnt.text_calls, keeps_results=learnt.lists_tools)
    functions = as_functions(chat.tool_use.tools) if chat.tool_use else []
    if functions and not learnt.lists_tools:
        messages = with_instructions(messages, functions, learnt.example)
    if chat.persona:
        text, stops, wrapped = _as_transcript(chat_format, replace(chat, messages=messages), chat.persona, marks)
        return RenderedChat(text, learnt, may_open_turn=not chat.continues, stops=stops, messages=wrapped)
    variables = {**chat.variables, "tools": functions if functions and learnt.lists_tools else None}
    warnings = []
    if learnt.must_think and variables.get("enable_thinking") is False:
        variables["enable_thinking"], warnings = True, [_MUST_THINK_WARNING]

    tags = learnt.thought or USUAL_TAGS
    # A template would render unfinished reasoning as the answer, so it is appended to a fresh prompt instead.
    begun = messages.pop()["content"].lstrip() if chat.continues and _ends_in_thought(messages, tags) else ""

    def render(given: list[Message], marks: Collection[str] = ()) -> str:
        return render_chat(chat_format, given, variables, chat.continues and not begun, learnt.rules, marks)

    messages, losses = fitted(messages, render)
    rendered = RenderedChat(render(messages, marks), learnt, markup=learnt.markup, warnings=(*warnings, *losses))
    rendered = rendered._replace(messages=given)
    if not chat_format.template:
        rendered = rendered._replace(stops=_FALLBACK_STOPS, warnings=(_FALLBACK_WARNING,))
    if not begun:
        return _with_reply_state(rendered, chat.continues)
    if ends_with(rendered.text, tags.opening):
        begun = begun.removeprefix(tags.opening.strip()).lstrip()
    return rendered._replace(text=rendered.text + begun, thought=replace(tags, is_open=True))


def _ends_in_thought(messages: Sequence[Message], tags: ReasoningTags) -> bool:
    text = messages[-1]["content"].lstrip() if len(messages) > 1 and messages[-1]["role"] == "assistant" else ""
    return text.startswith(tags.opening.strip()) and tags.closing.strip() not in text


def _with_reply_state(rendered: RenderedChat, continues: bool) -> RenderedChat:
    """The prompt's end shows whether the reply begins before, inside or after a thought."""
    learnt, text = rendered.reply_format, rendered.text
    thought, markup = learnt.thought, learnt.markup
    if thought and ends_with(text, thought.opening):
        return rendered._replace(thought=replace(thought, is_open=True))
    if continues:
        return rendered._replace(markup=replace(markup, openings=()))
    closing = thought.closing if thought and not learnt.restarts_turn else ""
    # If the prompt ends partway through a closing of several tags, the model writes the rest.
    for end in (len(closing), *(tag.end() for tag in TAG.finditer(closing))):
        if end and ends_with(text, closing[:end]):
            openings = (closing[end:],) * bool(closing[end:].strip()) + markup.openings
            return rendered._replace(markup=replace(markup, openings=openings, follows_thought=not text[-1].isspace()))
    return rendered._replace(thought=thought, may_open_turn=True)


def without_oldest_turns(chat: Chat) -> Chat | None:
    """Drops about a third of the turns. None if only the last turn is left."""
    first_roles = ("user", "assistant") if chat.persona else ("user",)  # A transcript may begin with either.
    starts = [index for index, message in enumerate(chat.messages) if message["role"] in first_roles]
    if len(starts) < 2:
        return None
    cut = starts[max(1, (len(starts) + 1) // 3)]
    kept = [message for message in chat.messages[:cut] if message["role"] == "system"]
    return replace(chat, messages=[*kept, *chat.messages[cut:]])


async def without_surplus_turns(chat: Chat, context: int, count_tokens: Callable[[Chat], Awaitable[int]]) -> Chat:
    """Applies `without_oldest_turns` as often as is certainly needed. Each step would otherwise cost a failed request.

    The shortest chats are counted first, so turns that are far beyond the context are never rendered.
    """
    chats = [chat]
    while _likely_tokens(chats[-1]) > context and (shorter := without_oldest_turns(chats[-1])):
        chats.append(shorter)
    for index in reversed(range(1, len(chats) - 1)):
        if await count_tokens(chats[index]) > context:
            return chats[index + 1]
    return chat


def _likely_tokens(chat: Chat) -> int:
    """An estimate for English, with a few tokens of markup around each message."""
    return sum(len(message["content"]) // 4 + 4 for message in chat.messages)


def _as_transcript(
    chat_format: ChatFormat, chat: Chat, persona: Persona, marks: Collection[str]
) -> tuple[str, tuple[str, ...], list[Message]]:
    """Returns the text, its stop strings, and in chat-instruct mode the messages that wrap the transcript."""
    messages = list(chat.messages)
    last = messages.pop() if chat.continues and messages else {"role": "assistant", "content": ""}
    is_impersonating = last["role"] == "user"
    speaker = persona.user_name if is_impersonating else persona.bot_name
    # In chat-instruct mode only the model's template renders the pictures, so that they are wrapped just once.
    transcript = _transcript(chat_format, messages, persona, marks if persona.command is None else ())
    if persona.reminder.strip() and not is_impersonating:  # The reminder is for the character only.
        transcript += f"\n{_filled(persona.reminder, persona).strip()}\n\n"
    start = last["content"].lstrip(" ")
    reply_start = f"{speaker}: {start}" if start else f"{speaker}:"  # No trailing space: most tokens start with one.
    stops = (f"\n{persona.user_name}:", f"\n{persona.bot_name}:")
    if persona.command is None:
        bos = chat_format.special_tokens.get("bos_token", "") if chat_format.wants_bos else ""
        return bos + transcript + reply_start, stops, []
    command = _filled(persona.command, persona).replace("<|character|>", speaker).replace("<|prompt|>", transcript)
    wrapped: list[Message] = [{"role": "user", "content": command}, {"role": "assistant", "content": reply_start}]
    return render_chat(chat_format, wrapped, chat.variables, continues=True, marks=marks), stops, wrapped


def _transcript(chat_format: ChatFormat, given: Sequence[Message], persona: Persona, marks: Collection[str]) -> str:
    messages = [{**message, "content": message["content"].lstrip(" ")} for message in given]
    num_system = next((index for index, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if persona.greeting and [m["role"] for m in messages[num_system : num_system + 1]] != ["assistant"]:
        messages.insert(num_system, {"role": "assistant", "content": _filled(persona.greeting, persona)})
    if background := _background(persona):
        messages.insert(0, {"role": "system", "content": background})
    names = {"name1": persona.user_name, "name2": persona.bot_name, "user_bio": _filled(persona.user_bio, persona)}
    plain = replace(chat_format, template=persona.template or _TRANSCRIPT_TEMPLATE, origin="request")
    return render_chat(plain, messages, {**names, "add_generation_prompt": False}, marks=marks)


def _background(persona: Persona) -> str:
    lore = select_lore(persona.lorebook, persona.recent_texts, persona.user_name, persona.bot_name)
    bio = "" if persona.template else persona.user_bio  # A template places the bio itself.
    parts = (persona.instructions, lore.before, persona.context, lore.after, bio, persona.examples)
    return "\n\n".join(filter(None, (_filled(part, persona).strip() for part in parts)))


def _filled(text: str, persona: Persona) -> str:
    return fill_placeholders(text, persona.user_name, persona.bot_name)


def _with_schema(chat: Chat, schema: SchemaDescription) -> Chat:
    """Puts a schema's description into a chat, unless the messages already hold the schema.

    It goes before the user's text, so that requests with the same schema share a prefix in the cache.
    It makes no system message of its own, since not every template takes one.
    """
    messages = list(chat.messages)
    if _mentions_schema("\n".join(m["content"] for m in messages if m["role"] in ("system", "user")), schema):
        return chat
    role = messages[0]["role"] if messages else None
    if role == "system":
        messages[0] = {**messages[0], "content": f"{messages[0]['content']}\n\n{schema.text}".lstrip()}
    elif role == "user" and not chat.persona:
        messages[0] = {**messages[0], "content": f"{schema.text}\n\n{messages[0]['content']}"}
    else:  # In a transcript it is a system message, so that it gets no speaker's name.
        messages.insert(0, {"role": "system" if chat.persona else "user", "content": schema.text})
    return replace(chat, messages=messages)


def _mentions_schema(text: str, schema: SchemaDescription) -> bool:
    return all(
        any(form.format(spelling) in text for form in _AS_KEY for spelling in _spellings(name)) for name in schema.names
    ) and all(any(spelling in text for spelling in _spellings(clue)) for clue in schema.clues)


def _spellings(text: str) -> set[str]:
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]}
