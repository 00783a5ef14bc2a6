"""Who speaks in a chat, and what the model is told of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any, Self

from modules.contracts.errors import GramaryeError
from modules.conversation.casting import greetings, persona_for
from modules.conversation.chat import Chat, Message
from modules.conversation.placeholders import fill_placeholders
from modules.store.characters import Character, CharacterLibrary, PersonaLibrary, UserPersona
from modules.store.chat_records import ChatSetup, MessageBody
from modules.store.paths import UserData
from modules.webui.chat.messages import past_messages, step_messages, text_message


def without_missing(data: UserData, setup: ChatSetup) -> ChatSetup:
    """For a chat that has not begun: a character or a persona that is gone is left out."""
    return replace(
        setup,
        character=setup.character if setup.character in CharacterLibrary(data.characters).names() else "",
        persona=setup.persona if setup.persona in PersonaLibrary(data.personas).names() else "",
    )


@dataclass(frozen=True)
class Cast:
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
    def to_show(cls, data: UserData, setup: ChatSetup) -> Self:
        """A chat stays readable, and a speaker who is gone keeps a name. Writing in it says what is wrong."""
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

    def chat(self, said: Sequence[MessageBody], begun: MessageBody | None, variables: Mapping[str, Any]) -> Chat:
        """The model goes on from `begun`. Where that is a reply with no text, it begins one."""
        messages: list[Message] = [message for body in said for message in past_messages(body)]
        messages += step_messages(begun) if begun else []
        rest = [text_message(begun)] if begun and (begun.content or begun.role == "user") else []
        messages += rest
        persona = None
        if self.setup.mode == "instruct":
            # Many templates refuse a greeting.
            messages = list(dropwhile(lambda message: message["role"] != "user", messages)) or messages
        else:
            persona = persona_for(self.character, self.persona, messages, self.setup.mode == "chat-instruct")
        if self.setup.system_prompt.strip():
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        return Chat(messages, variables, continues=bool(rest), may_drop_turns=True, persona=persona, joins_runs=True)
