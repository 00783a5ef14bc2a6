"""Builds a saved chat's messages for the model, from its history and its participants."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, repeat
from typing import Any, Self

from modules.contracts.errors import GramaryeError
from modules.conversation.chat import Chat, Message
from modules.conversation.roleplay import fill_placeholders, greetings, persona_for
from modules.store.character import Character, UserPersona
from modules.store.chat_records import ChatSetup, MessageBody, ToolCall, ToolStep
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary, PersonaLibrary

_NO_ANSWER = "(The reply ended here.)"  # Many templates refuse a user message right after a tool result.


@dataclass(frozen=True)
class Participants:
    """A chat's setup, with its character and the user's persona read from their files."""

    setup: ChatSetup
    character: Character | None = None
    persona: UserPersona | None = None

    @classmethod
    def read(cls, data: UserData, setup: ChatSetup) -> Self:
        if setup.mode == "instruct":
            return cls(setup)
        character = CharacterLibrary(data.characters).read(setup.character) if setup.character else None
        return cls(setup, character, PersonaLibrary(data.personas).read(setup.persona) if setup.persona else None)

    @classmethod
    def for_display(cls, data: UserData, setup: ChatSetup) -> Self:
        """Like `read`, but a missing or damaged profile is replaced by its name, so that the chat stays readable."""
        try:
            character = cls.read(data, replace(setup, persona="")).character
        except GramaryeError:
            character = Character(setup.character)
        try:
            persona = cls.read(data, replace(setup, character="")).persona
        except GramaryeError:
            persona = UserPersona(setup.persona)
        return cls(setup, character, persona)

    @property
    def names(self) -> dict[str, str]:
        speakers = persona_for(self.character, self.persona, (), is_instructed=False)
        return {"user": speakers.user_name, "assistant": speakers.bot_name}

    @property
    def _system_prompt(self) -> str:
        text = self.setup.system_prompt
        return text if self.setup.mode == "instruct" else fill_placeholders(text, *self.names.values())

    @property
    def greetings(self) -> list[str]:
        return greetings(self.character, self.persona)

    def chat(
        self,
        history: Sequence[MessageBody],
        prefix: MessageBody | None,
        variables: Mapping[str, Any],
        thoughts: Sequence[str] = (),
    ) -> Chat:
        """The model continues `prefix`, or begins a new reply if `prefix` is an empty assistant message.

        `thoughts` is the reasoning of `prefix`: one text for each tool step, and a last one for its content.
        """
        messages: list[Message] = [message for body in history for message in past_messages(body)]
        messages += _tool_messages(prefix, thoughts[:-1]) if prefix else []
        partial_message = [_text_message(prefix)] if prefix and (prefix.content or prefix.role == "user") else []
        messages += [_with_thought(message, thoughts[-1] if thoughts else "") for message in partial_message]
        persona = None
        if self.setup.mode == "instruct":
            # Many templates refuse a chat that begins with the assistant, so a greeting is dropped.
            messages = list(dropwhile(lambda message: message["role"] != "user", messages)) or messages
        else:
            persona = persona_for(self.character, self.persona, messages, self.setup.mode == "chat-instruct")
        if self.setup.system_prompt.strip():
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        return Chat(
            messages,
            variables,
            continues=bool(partial_message),
            may_drop_turns=True,
            persona=persona,
            merges_same_role=True,
        )


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    """None if the arguments were cut off. Lone surrogates, which JSON allows but UTF-8 cannot store, are replaced."""
    try:
        parsed = json.loads(json.dumps(json.loads(call.arguments), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def past_messages(body: MessageBody) -> list[Message]:
    steps = _tool_messages(body)
    if body.content or body.attachments:
        return [*steps, _text_message(body)]
    return [*steps, {"role": body.role, "content": _NO_ANSWER}] if steps else []


def _text_message(body: MessageBody) -> Message:
    files = [f'<file name="{file.name}">\n{file.text}\n</file>' for file in body.attachments]
    return {"role": body.role, "content": "\n\n".join([*files, body.content])}


def _with_thought(message: Message, thought: str) -> Message:
    return {**message, "reasoning_content": thought.strip()} if thought.strip() else message


def _tool_messages(body: MessageBody, thoughts: Sequence[str] = ()) -> list[Message]:
    pairs = zip(body.steps, chain(thoughts, repeat("")), strict=False)
    return [message for step, thought in pairs for message in _step_messages(step.settled(), thought)]


def _step_messages(step: ToolStep, thought: str) -> list[Message]:
    complete = [(call, arguments) for call in step.calls if (arguments := arguments_of(call)) is not None]
    if not complete:
        return [{"role": "assistant", "content": step.text}] if step.text else []
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": arguments}}
        for c, arguments in complete
    ]
    results = [{"role": "tool", "name": c.name, "tool_call_id": c.id, "content": c.result} for c, _ in complete]
    return [_with_thought({"role": "assistant", "content": step.text, "tool_calls": calls}, thought), *results]
