"""What a saved chat consists of."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import time
from typing import Literal, Self

from modules.contracts.generation import ConstraintStatus

Role = Literal["user", "assistant"]
Mode = Literal["instruct", "chat", "chat-instruct"]
CallState = Literal["writing", "waiting", "running", "done", "failed", "refused", "stopped"]


@dataclass(frozen=True)
class ChatSetup:
    mode: Mode = "instruct"
    character: str = ""  # A name in the library, as is the persona.
    persona: str = ""
    system_prompt: str = ""


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


@dataclass(frozen=True)
class ChatDraft:
    """What waits to be sent in a chat."""

    text: str = ""  # Only while the chat is not open: the message box has it otherwise.
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class ReplyFacts:
    """How a reply came about. One that is still "writing" with nobody at work on it met a crash."""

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


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # A JSON object, unless the reply ended in the middle of it.
    state: CallState = "writing"
    result: str = ""  # What the model is told, also of a failure.

    def settled(self) -> Self:
        """As it stays when its reply has ended."""
        if self.state == "running":
            return replace(self, state="stopped", result="It was stopped while it ran, and may have had an effect.")
        if self.state in ("writing", "waiting"):
            return replace(self, state="stopped", result="The reply ended before it could run.")
        return self


@dataclass(frozen=True)
class ToolStep:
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
    facts: ReplyFacts | None = None
    created_at: float = field(default_factory=time)
    steps: tuple[ToolStep, ...] = ()  # They come before the content.
    visible_html: str = ""  # What extensions show in place of the content. It is trusted: sanitize it first.


@dataclass(frozen=True)
class SavedMessage:
    id: int
    parent_id: int | None
    body: MessageBody
    version_ids: tuple[int, ...]  # Its own and its siblings', oldest first.


@dataclass(frozen=True)
class ChatSummary:
    id: str
    title: str | None  # None until the user has done something in it; until then it is listed only if it has a draft.
    setup: ChatSetup
    updated_at: float
    revision: int  # Counts the changes to its tree.


@dataclass(frozen=True)
class SavedChat:
    summary: ChatSummary
    messages: Sequence[SavedMessage]  # The chosen version at each step, from the first message to the last.
    taken_back_id: int | None = None  # Of the message that would come next, had it not been taken back.

    @property
    def last_id(self) -> int | None:
        return self.messages[-1].id if self.messages else None
