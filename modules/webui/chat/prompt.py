"""Builds the prompt for a chat's next message from its history, its participants and the extensions' hooks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, repeat
from typing import Any, Self

from modules.compat.hooks import RequestHooks
from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.extensions import ChatFile, ChatMessage
from modules.contracts.generation import ReplySettings, TokenScore
from modules.conversation.chat import Chat, Message, ToolUse
from modules.conversation.roleplay import fill_placeholders, greetings, persona_for
from modules.isolation.sandbox import Sandbox
from modules.store.character import Character, UserPersona
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ToolCall, ToolStep
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.generation import GenerationInput
from modules.webui.markdown import sanitize_in_sandbox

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

        `thoughts` are those of `prefix`: one for each step, and a last one for its content.
        """
        messages: list[Message] = [message for body in history for message in _past_messages(body)]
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


@dataclass(frozen=True)
class ChatRequest:
    """Everything that a chat's next message is generated from."""

    participants: Participants
    history: Sequence[MessageBody]
    variables: Mapping[str, Any]
    settings: ReplySettings
    constraint: Constraint | None
    sandbox: Sandbox  # Sanitizes the HTML that hooks return.
    hooks: RequestHooks | None = None  # None while no extension is on.

    def generation_input(
        self, prefix: MessageBody, tool_use: ToolUse | None = None, thoughts: Sequence[str] = ()
    ) -> GenerationInput:
        chat = replace(self.participants.chat(self.history, prefix, self.variables, thoughts), tool_use=tool_use)
        return GenerationInput(chat, replace(self.settings, begun_with=prefix.content), self.constraint, self.hooks)

    async def with_input_hooks(self) -> Self:
        """Runs the input hooks on the last message, which is new and is saved as they leave it."""
        if self.hooks is None:
            return self
        *before, new = self.history
        text, visible = await self.hooks.modify_chat_input(new.content)
        is_verbatim = self.participants.setup.mode == "instruct"
        html = "" if visible is None else await sanitize_in_sandbox(self.sandbox, visible, is_verbatim)
        return replace(self, history=[*before, replace(new, content=text, visible_html=html)])

    async def display_html(self, text: str, scores: Sequence[TokenScore]) -> str:
        """The HTML that the output hooks show in place of the reply, or "" if they leave it alone."""
        if not (self.hooks and text) or (html := await self.hooks.display(text, scores)) is None:
            return ""
        return await sanitize_in_sandbox(self.sandbox, html, self.hooks.is_html or bool(self.hooks.constraint))

    async def with_prompt_hooks(self) -> Self:
        """Runs the history hooks. Their changes reach the prompt, but not the saved chat."""
        if self.hooks is None:
            return self
        messages = await self.hooks.prepare_chat(list(map(_to_hook_message, self.history)))
        return replace(self, history=list(map(_from_hook_message, messages)))


def without_missing(data: UserData, setup: ChatSetup) -> ChatSetup:
    """Clears a character or a persona whose file is gone. This is for a chat that has not begun."""
    return replace(
        setup,
        character=setup.character if setup.character in CharacterLibrary(data.characters).names() else "",
        persona=setup.persona if setup.persona in PersonaLibrary(data.personas).names() else "",
    )


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    """None if the arguments were cut off. Lone surrogates, which JSON allows but UTF-8 cannot store, are replaced."""
    try:
        parsed = json.loads(json.dumps(json.loads(call.arguments), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _past_messages(body: MessageBody) -> list[Message]:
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


def _to_hook_message(body: MessageBody) -> ChatMessage:
    return ChatMessage(body.role, body.content, tuple(ChatFile(f.name, f.text) for f in body.attachments), body)


def _from_hook_message(message: ChatMessage) -> MessageBody:
    steps = message.original.steps if isinstance(message.original, MessageBody) else ()
    files = tuple(Attachment(file.name, file.text) for file in message.files)
    return MessageBody("assistant" if message.role == "assistant" else "user", message.content, "", files, steps=steps)
