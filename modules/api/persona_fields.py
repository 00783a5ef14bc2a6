"""text-generation-webui's fields for chat modes, characters and templates."""

from typing import Literal

from pydantic import AliasChoices, BaseModel, Field

from modules.conversation.chat import Persona
from modules.store.paths import UserData
from modules.store.prompt_files import read_character, read_instruction_template

_COMMAND = "Below is a conversation. Write the next message of <|character|>, and nothing else.\n\n<|prompt|>"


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

    def persona(self, data: UserData) -> Persona | None:
        if self.mode == "instruct":
            return None
        saved = read_character(data, self.character) if self.character else {}
        return Persona(
            user_name=self.name1 or saved.get("user_name", "You"),
            bot_name=self.name2 or saved.get("bot_name", "Assistant"),
            context=self.context or saved.get("context", ""),
            user_bio=self.user_bio,
            greeting=self.greeting or saved.get("greeting", ""),
            template=self.chat_template_str or None,
            command=self.chat_instruct_command or _COMMAND if self.mode == "chat-instruct" else None,
        )
