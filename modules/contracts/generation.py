"""The engine interface: a frozen request in, a stream of typed events out."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from modules.contracts.constraints import CompiledConstraint, Verdict
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extension_code import ExtensionCode
from modules.contracts.parameters import SamplingParams
from modules.contracts.pictures import Picture
from modules.contracts.reply_format import AnswerMarkup, ReasoningTags
from modules.contracts.users import OWNER

FinishReason = Literal["stop", "length", "tool_calls"]
ConstraintStatus = Literal["complete", "incomplete"]
# Forced: the constraint left no choice. Overruled: it left one, but did not allow the model's likeliest token.
Origin = Literal["free", "forced", "overruled"]
# True closes open strings and brackets before max_tokens is reached. "fill" also makes up missing values.
FinishInBudget = bool | Literal["fill"]
# Which earlier reply at the end of the prompt is continued. "cut_replies": one that was cut off under the same
# constraint. "any_reply": any recent one, even if edited. "asked": the client asked to continue, so a chat's last
# message counts too.
Continuation = Literal["off", "cut_replies", "any_reply", "asked"]
# A value was made up, closed early to fit max_tokens, or cut by the schema's limit on a string, a number or a list.
AlterationCause = Literal["filled", "max_tokens", "length_limit", "number_limit", "item_limit"]

MAX_BEGUN_CHARACTERS = 200_000  # The limit on `begun_with`. The Earley parser needs a few seconds for this many.


@dataclass(frozen=True)
class Scoring:
    """Asks for log-probabilities: the model's own, before the constraint and the samplers."""

    num_top: int = 0
    with_prompt: bool = False
    with_odds: bool = False  # Also report the probabilities after the constraint and the samplers.
    # For speed: a forced token gets no log-probability, drafts stay on, and masked tokens may go unlisted.
    skips_forced: bool = False


@dataclass(frozen=True)
class ReplySettings:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # None writes until the context is full.
    shrink_to_fit: bool = False  # Lower max_tokens to the context that is left, instead of refusing.
    stop: tuple[str, ...] = ()
    finish_in_budget: FinishInBudget = False
    reasoning_budget: int | None = None  # Reasoning tokens; None is no limit.
    scoring: Scoring | None = None
    stop_token_ids: tuple[int, ...] = ()  # In addition to the model's own.
    add_bos: bool = True  # If the model wants one. A chat template writes its own.
    min_room: int = 1  # Unless max_tokens is fixed, the prompt must leave this many tokens, or half of the context.
    context_limit: int | None = None  # A shorter context than the model's. A plain prompt is truncated on the left.
    may_lose_start: bool = False  # Truncate a plain prompt to leave `min_room`, even with no context_limit.
    begun_with: str = ""  # The start of the answer, which ends the prompt. The constraint applies to it too.
    forced_tokens: bool = True  # Text that the constraint fixes is written without asking the model.
    drafts: bool | None = None  # Speculative decoding. None is on unless there is a seed: drafts change rounding.
    user: str = OWNER  # Users are scheduled in turn, share no prefix cache, and cannot stop each other.
    show_schema: bool = True  # In a chat, tell the model a schema's names, descriptions and choices.
    continuation: Continuation = "off"  # If not "off", the generator sets `begun_with` from the prompt.

    def context_within(self, context_length: int) -> int:
        """How much of a model's context the request may use."""
        return min(context_length, self.context_limit or context_length)

    def min_reply_tokens(self, context: int) -> int:
        """The room that a prompt must leave in a context of this length."""
        minimum = max(1, min(self.min_room, context // 2))
        return minimum if self.max_tokens is None else min(minimum if self.shrink_to_fit else 1, self.max_tokens)


@dataclass(frozen=True)
class CallGate:
    """Once the start of a call is written, the rest of the reply follows this constraint."""

    constraint: CompiledConstraint
    is_required: bool


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str | tuple[int, ...]
    settings: ReplySettings = field(default_factory=ReplySettings)
    constraint: CompiledConstraint | None = None
    is_chat: bool = False  # The prompt is a rendered chat, to be taken as it is.
    reasoning: ReasoningTags | None = None
    markup: AnswerMarkup = field(default_factory=AnswerMarkup)
    calls: CallGate | None = None
    suffix: str | None = None  # The reply fills in the middle, between the prompt and this.
    extensions: tuple[ExtensionCode, ...] = ()  # The extensions that have hooks in the worker.
    state: Mapping[str, Any] = field(default_factory=dict)  # The state that those hooks get.
    pictures: tuple[Picture, ...] = ()  # The pictures whose marks are in the prompt.


@dataclass(frozen=True)
class Started:
    """The request has left the queue."""


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class Rewritten:
    """An extension's text, in place of all the deltas so far. Only the page is sent this."""

    text: str


@dataclass(frozen=True)
class ExtensionFailed:
    """An extension's hook failed in the worker. The reply goes on without it."""

    name: str
    problem: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class CallText:
    """The raw text of tool calls. The generator parses it into CallBegan and ArgumentsDelta events."""

    text: str


@dataclass(frozen=True)
class CallBegan:
    call_id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """Part of the latest call's JSON."""

    text: str
    is_last: bool


class Candidate(NamedTuple):
    """A token with its log-probability."""

    token_id: int
    piece: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts.


class Odds(NamedTuple):
    """A token's probability of coming next."""

    token_id: int
    piece: bytes
    before: float  # The model's own.
    after: float  # After the constraint and the samplers.
    weight: float  # Like `after`, but before greedy decoding gives all probability to the best token.
    fits: bool  # The constraint allows it.


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probabilities. This event comes before the text that the token is part of."""

    token: Candidate
    top: tuple[Candidate, ...]
    role: Literal["prompt", "text", "stop", "other"]  # "other" is reasoning and tool calls.
    origin: Origin = "free"
    odds: tuple[Odds, ...] = ()  # The tokens of highest weight in order, then the rest of `top`.


@dataclass
class Usage:
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_completion_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_forced_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    num_rejected_draft_tokens: int = 0
    num_repaired_logits: int = 0


@dataclass(frozen=True)
class AlteredValue:
    """A value that is not what the model would have written."""

    path: str  # A JSON pointer. The empty one is the whole reply, or all of a call's arguments.
    cause: AlterationCause
    call_index: int | None = None  # Which of the reply's tool calls it is an argument of.


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    constraint_status: ConstraintStatus | None
    usage: Usage
    warnings: tuple[str, ...] = ()
    was_steered: bool = False
    stop_string: str | None = None
    num_dropped_messages: int = 0
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # From each extension's hooks in the worker.
    altered_values: tuple[AlteredValue, ...] = ()


Event = (
    Started
    | TokenScore
    | ReasoningDelta
    | TextDelta
    | CallText
    | CallBegan
    | ArgumentsDelta
    | Finished
    | Rewritten
    | ExtensionFailed
)
EventStream = AsyncGenerator[Event, None]


TemplateOrigin = Literal["model", "override", "request"]


@dataclass(frozen=True)
class ChatFormat:
    template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # Template variables, such as bos_token.
    wants_bos: bool = False
    tool_template: str | None = None  # A second template that some models have for chats with tools.
    origin: TemplateOrigin = "model"  # Where the template came from, for error messages.
    response_template: str = ""  # The tokenizer's `response_template`, as JSON. It describes a reply's parts.
    tool_tokens: tuple[str, ...] = ()  # The vocabulary's tags for tool use, which the worker fills in.
    # The token that the template writes for a picture, and that the picture's layout replaces. Without one, the
    # template is not told of pictures, and the layout must have all the model's wrapper tokens.
    picture_placeholder: str = ""
    # The model's own template. It shows how to write a picture if the template in use does not.
    picture_template: str | None = None

    def overridden_by(self, template: str | None) -> "ChatFormat":
        """An override also replaces the template for tools and the response template."""
        if not template:
            return self
        return replace(self, template=template, tool_template=None, response_template="", origin="override")


@dataclass(frozen=True)
class ModelInfo:
    loader: str
    device: str
    context_length: int
    chat_format: ChatFormat
    warnings: tuple[str, ...] = ()
    embedding_width: int | None = None  # None if it gives no embeddings.
    num_slots: int = 1  # Replies that are written at once; for a deployment, over all replicas.
    sees: bool = False  # It takes pictures.
    why_blind: str = ""  # The loader's reason, if the model supports pictures but they are unavailable here.
    served_model: str = ""  # For an outside engine: its own name for the model.
    can_quote: bool = True  # It enforces `x-quote`.

    def require_vision(self) -> None:
        if not self.sees:
            raise no_vision_error(self.why_blind)


def no_vision_error(why_blind: str) -> GramaryeError:
    advice = why_blind or (
        "Leave them out, or load a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct. "
        "The Models tab marks the models that see."
    )
    return GramaryeError(ErrorCode.UNSUPPORTED, f"This model cannot see pictures. {advice}", "messages")


class Token(NamedTuple):
    token_id: int
    piece: bytes  # Its name, if it is special.
    is_special: bool


@dataclass(frozen=True)
class Embeddings:
    vectors: Any  # A float32 numpy array with one normalized row for each text.
    num_tokens: int
    num_truncated: int = 0  # How many of the texts were truncated.


class Engine(Protocol):
    """Every call waits while the model loads, and raises GramaryeError when it cannot be served."""

    async def describe(self) -> ModelInfo: ...

    async def tokenize(
        self, text: str, add_bos: bool = False, pictures: Sequence[Picture] = (), user: str = OWNER
    ) -> list[int]:
        """The marks of these pictures become the pictures' tokens. `user` is the owner of the pictures."""

    async def split(self, text: str, add_bos: bool = False) -> list[Token]:
        """The tokens of `tokenize`, each with its piece."""

    async def decode(self, token_ids: Sequence[int]) -> str: ...

    async def judge(self, constraint: CompiledConstraint, texts: Sequence[str]) -> list[Verdict]:
        """Matches each text against the constraint, with the model's vocabulary, which token terminals need."""

    async def embed(self, texts: Sequence[str], truncates: bool = False) -> Embeddings:
        """A text that is too long is refused or, with `truncates`, cut at the end."""

    def generate(self, request: GenerationRequest) -> EventStream:
        """Yields Started, the deltas, then Finished. Closing the stream cancels the request."""
