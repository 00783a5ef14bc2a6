"""Builds the prompt for a chat's next message from its history, its participants and the extensions' hooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from modules.compat.hooks import RequestHooks
from modules.contracts.constraints import Constraint
from modules.contracts.extensions import ChatFile, ChatMessage
from modules.contracts.generation import ReplySettings, TokenScore
from modules.conversation.chat import ToolUse
from modules.conversation.participants import Participants
from modules.isolation.sandbox import Sandbox
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, Role
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.chat.model import ChatModel
from modules.webui.chat.pictures import ChatPictures, ShownPictures
from modules.webui.generation import GenerationInput
from modules.webui.markdown import sanitize_in_sandbox


@dataclass(frozen=True)
class ChatRequest:
    """Everything that a chat's next message is generated from."""

    participants: Participants
    history: Sequence[MessageBody]
    variables: Mapping[str, Any]
    settings: ReplySettings
    constraint: Constraint | None
    sandbox: Sandbox  # Sanitizes the HTML that hooks return.
    pictures: ChatPictures
    hooks: RequestHooks | None = None  # None while no extension is on.
    warnings: tuple[str, ...] = ()

    @property
    def model(self) -> ChatModel:
        return self.pictures.model

    def generation_input(
        self,
        prefix: MessageBody,
        shown: ShownPictures | None = None,
        tool_use: ToolUse | None = None,
        thoughts: Sequence[str] = (),
    ) -> GenerationInput:
        """`shown` comes from `shown_pictures`. Without it, a note stands for each picture."""
        shown = shown or ShownPictures()
        *history, begun = shown.written_into([*self.history, prefix])
        chat = self.participants.chat(history, begun, self.variables, thoughts)
        chat = replace(chat, tool_use=tool_use, pictures=tuple({each.digest: each for each in shown.pictures}.values()))
        settings = replace(self.settings, begun_with=prefix.content)
        return GenerationInput(chat, settings, self.constraint, self.hooks, self.model)

    async def shown_pictures(self, prefix: MessageBody) -> ShownPictures:
        return await self.pictures.shown_of([*self.history, prefix])

    async def with_input_hooks(self) -> Self:
        """Runs the input hooks on the last message, which is new. Their changes are saved with it."""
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
        history = list(map(_from_hook_message, messages))
        before, after = (
            {picture for body in bodies for picture in body.pictures} for bodies in (self.history, history)
        )
        warnings = ("An extension left some of this chat's pictures out of the prompt.",) * bool(before - after)
        return replace(self, history=history, warnings=warnings)


def without_missing(data: UserData, setup: ChatSetup) -> ChatSetup:
    """Clears a character or a persona whose file is gone. This is for a chat that has not begun."""
    return replace(
        setup,
        character=setup.character if setup.character in CharacterLibrary(data.characters).names() else "",
        persona=setup.persona if setup.persona in PersonaLibrary(data.personas).names() else "",
    )


def _to_hook_message(body: MessageBody) -> ChatMessage:
    """Hooks get only text. The pictures stay in `original`."""
    files = tuple(ChatFile(file.name, file.text) for file in body.attachments if file.text or not file.pictures)
    return ChatMessage(body.role, body.content, files, body)


def _from_hook_message(message: ChatMessage) -> MessageBody:
    original = message.original if isinstance(message.original, MessageBody) else MessageBody("user", "")
    unchanged = {ChatFile(file.name, file.text): file for file in original.attachments}
    files = [unchanged.get(file) or Attachment(file.name, file.text) for file in message.files]
    files += [replace(file, text="") for file in original.attachments if file.pictures and file not in files]
    role: Role = "assistant" if message.role == "assistant" else "user"
    return MessageBody(role, message.content, "", tuple(files), steps=original.steps)
