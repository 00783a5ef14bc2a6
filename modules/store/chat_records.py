"""The data classes of a saved chat. Their field names are stored in the database and in exported files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import time
from typing import Literal, Self

from modules.contracts.chat_tools import ToolSource
from modules.contracts.generation import ConstraintStatus

Role = Literal["user", "assistant"]
Mode = Literal["instruct", "chat", "chat-instruct"]
CallState = Literal["writing", "waiting", "running", "done", "failed", "refused", "stopped"]


@dataclass(frozen=True)
class ChatSetup:
    """The settings of one chat."""

    mode: Mode = "instruct"
    character: str = ""  # A name in the character library.
    persona: str = ""
    system_prompt: str = ""
    model: str = ""  # Empty until one is chosen or has replied. Meanwhile the server's main model answers.


@dataclass(frozen=True)
class SavedPicture:
    """Refers to a picture in the user's PictureStore."""

    digest: str
    name: str
    width: int
    height: int
    page: int | None = None  # Set for a scanned page of a PDF.

    @property
    def title(self) -> str:
        return self.name if self.page is None else f"{self.name}, page {self.page}"


@dataclass(frozen=True)
class Attachment:
    """A document's text, with its scanned pages if it has any, or a picture with no text."""

    name: str
    text: str
    pictures: tuple[SavedPicture, ...] = ()

    @property
    def is_picture(self) -> bool:
        return not self.text and len(self.pictures) == 1 and self.pictures[0].page is None


@dataclass(frozen=True)
class ChatDraft:
    """The unsent message of a chat."""

    text: str = ""  # Set only while the chat is closed. Otherwise the text is in the message box.
    attachments: tuple[Attachment, ...] = ()

    @property
    def pictures(self) -> list[SavedPicture]:
        return [picture for file in self.attachments for picture in file.pictures]


@dataclass(frozen=True)
class ReplyMetadata:
    """How a reply was generated. A state of "writing" with no generation running means that the server crashed."""

    state: Literal["writing", "finished", "stopped", "failed"] = "finished"
    model: str = ""
    constraint: ConstraintStatus | None = None
    reached_limit: bool = False
    was_steered: bool = False
    num_prompt_tokens: int = 0
    num_tokens: int = 0
    seconds: float = 0
    warnings: tuple[str, ...] = ()
    error: str = ""
    # Requested from a model other than the chat's. That model also continues or retries the reply.
    has_own_model: bool = False
    earlier_models: tuple[str, ...] = ()  # The models that wrote a part of the reply before `model` continued it.

    @property
    def models(self) -> list[str]:
        return list(filter(None, [*self.earlier_models, self.model]))


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # A JSON object, unless the reply ended in the middle of it.
    state: CallState = "writing"
    result: str = ""  # The tool's output or error, as the model sees it.
    pictures: tuple[SavedPicture, ...] = ()  # The pictures in the tool's output.
    sources: tuple[ToolSource, ...] = ()

    def settled(self) -> Self:
        """Returns the call in its final state, for when its reply has ended."""
        if self.state == "running":
            return replace(self, state="stopped", result="It was stopped while it ran, and may have had an effect.")
        if self.state in ("writing", "waiting"):
            return replace(self, state="stopped", result="The reply ended before it could run.")
        return self


@dataclass(frozen=True)
class ToolStep:
    """One round of tool calls within a reply."""

    text: str  # What the model wrote before these calls.
    calls: tuple[ToolCall, ...]

    def settled(self) -> Self:
        return replace(self, calls=tuple(call.settled() for call in self.calls))


@dataclass(frozen=True)
class MessageBody:
    role: Role
    content: str
    reasoning: str = ""
    attachments: tuple[Attachment, ...] = ()
    facts: ReplyMetadata | None = None
    created_at: float = field(default_factory=time)
    steps: tuple[ToolStep, ...] = ()  # Rounds of tool calls, which precede the content.
    visible_html: str = ""  # Extensions show this in place of the content. Sanitize it before storing it.

    @property
    def pictures(self) -> list[SavedPicture]:
        """The pictures of the tool results and the attachments, in the order in which the model reads them."""
        calls = [call for step in self.steps for call in step.calls]
        return [p for call in calls for p in call.pictures] + [p for file in self.attachments for p in file.pictures]

    @property
    def sources(self) -> list[ToolSource]:
        """The sources of the tool results, without duplicates."""
        return list({each.url: each for step in self.steps for call in step.calls for each in call.sources}.values())

    def with_each_picture(self, change: Callable[[SavedPicture], SavedPicture]) -> Self:
        steps = tuple(
            replace(step, calls=tuple(replace(c, pictures=tuple(map(change, c.pictures))) for c in step.calls))
            for step in self.steps
        )
        files = tuple(replace(file, pictures=tuple(map(change, file.pictures))) for file in self.attachments)
        return replace(self, steps=steps, attachments=files)


@dataclass(frozen=True)
class SavedMessage:
    id: int
    parent_id: int | None
    body: MessageBody
    version_ids: tuple[int, ...]  # The ids of this message and its siblings, oldest first.


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str | None  # None until the chat is used. Until then it is listed only if it has a draft.
    setup: ChatSetup
    updated_at: float
    revision: int  # Goes up with every change to the messages.
    is_pinned: bool = False


@dataclass(frozen=True)
class SavedChat:
    summary: ChatSummary
    messages: Sequence[SavedMessage]  # The chosen version at each step, from the first message to the last.
    taken_back_id: int | None = None  # The message that would come next if it had not been taken back.

    @property
    def last_id(self) -> int | None:
        return self.messages[-1].id if self.messages else None
