"""The engine interface: a frozen request in, a stream of typed events out."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from modules.contracts.constraints import CompiledConstraint, Verdict
from modules.contracts.parameters import SamplingParams

FinishReason = Literal["stop", "length"]
ConstraintStatus = Literal["complete", "incomplete"]


@dataclass(frozen=True)
class ReplySettings:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # None writes until the context is full.
    shrink_to_fit: bool = False  # Lower max_tokens to the room that is left instead of refusing.
    stop: tuple[str, ...] = ()
    finish_in_budget: bool = False  # Steer to a short valid ending before max_tokens is reached.
    reasoning_budget: int | None = None  # Tokens of thought; None is no limit.


@dataclass(frozen=True)
class ReasoningTags:
    """The model may think between these before it answers; the constraint applies to the answer alone."""

    opening: str
    closing: str
    is_open: bool  # The prompt has already written the opening tag.


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str | tuple[int, ...]
    settings: ReplySettings = field(default_factory=ReplySettings)
    constraint: CompiledConstraint | None = None
    add_bos: bool = True  # Off for a rendered chat, whose template writes its own.
    reasoning: ReasoningTags | None = None


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass
class Usage:
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_completion_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_forced_tokens: int = 0
    num_repaired_logits: int = 0


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    constraint_status: ConstraintStatus | None
    usage: Usage
    warnings: tuple[str, ...] = ()
    was_steered: bool = False


Event = Started | ReasoningDelta | TextDelta | Finished
EventStream = AsyncGenerator[Event, None]


@dataclass(frozen=True)
class ChatFormat:
    template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # Template variables, such as bos_token.
    wants_bos: bool = False


@dataclass(frozen=True)
class ModelInfo:
    loader: str
    device: str
    context_length: int
    chat_format: ChatFormat
    warnings: tuple[str, ...] = ()
    embedding_width: int | None = None  # None if it gives no embeddings.


@dataclass(frozen=True)
class Embeddings:
    vectors: Any  # A float32 numpy array with one row of length 1 for each text.
    num_tokens: int


class Engine(Protocol):
    """Every call waits while the model loads, and raises GramaryeError when it cannot be served."""

    async def describe(self) -> ModelInfo: ...

    async def tokenize(self, text: str) -> list[int]: ...

    async def decode(self, token_ids: Sequence[int]) -> str: ...

    async def judge(self, constraint: CompiledConstraint, texts: Sequence[str]) -> list[Verdict]:
        """With the model's vocabulary, which token terminals need."""

    async def embed(self, texts: Sequence[str]) -> Embeddings: ...

    def generate(self, request: GenerationRequest) -> EventStream:
        """Yields Started, the deltas, then Finished. Closing the stream cancels the request."""
