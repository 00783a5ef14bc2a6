"""text-generation-webui's fields for chat modes, characters and templates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from modules.conversation.chat import Message, Persona
from modules.conversation.roleplay import persona_for
from modules.store.character import UserPersona
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary
from modules.store.prompts import read_instruction_template


class PersonaFields(BaseModel):
    mode: Literal["instruct", "chat", "chat-instruct"] = "instruct"
    instruction_template: str = Field("", description="A file in instruction-templates, in place of the model's.")
    instruction_template_str: str = Field(
        "", validation_alias=AliasChoices("instruction_template_str", "chat_template")
    )
    character: str = Field("", description="A file in characters. It and the fields below count outside instruct mode.")
    name1: str = Field("", max_length=1000, validation_alias=AliasChoices("name1", "user_name"))
    name2: str = Field("", max_length=1000, validation_alias=AliasChoices("name2", "bot_name"))
    context: str = ""
    greeting: str = ""
    user_bio: str = ""
    chat_template_str: str = ""
    chat_instruct_command: str = Field(
        "", validation_alias=AliasChoices("chat_instruct_command", "chat-instruct_command")
    )

    def template(self, data: UserData) -> str | None:
        if self.instruction_template_str or not self.instruction_template:
            return self.instruction_template_str or None
        return read_instruction_template(data, self.instruction_template)

    def persona(self, data: UserData, messages: Sequence[Message]) -> Persona | None:
        if self.mode == "instruct":
            return None
        saved = CharacterLibrary(data.characters).read(self.character) if self.character else None
        persona = persona_for(saved, UserPersona(self.name1, self.user_bio), messages, self.mode == "chat-instruct")
        return replace(
            persona,
            bot_name=self.name2 or persona.bot_name,
            context=self.context or persona.context,
            greeting=self.greeting or (saved.greeting if saved else ""),
            template=self.chat_template_str or None,
            command=persona.command and (self.chat_instruct_command or persona.command),
        )
