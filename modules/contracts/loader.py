"""The loader contract. A loader turns tokens into logits; sampling and constraints are the engine's."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from modules.contracts.extension_code import ExtensionCode
from modules.contracts.pictures import Picture
from modules.contracts.vocabulary import Vocabulary

if TYPE_CHECKING:  # That module imports pydantic, which would slow the command line and inspection.
    from modules.contracts.generation import ChatFormat

# A float32 array of shape (rows, vocabulary width) that the caller owns: a torch tensor on any device, or numpy.
Logits = Any
OptionValue = bool | int | str
Purpose = Literal["generation", "embedding"]

DEFAULT_CONTEXT_LENGTH = 8192  # Used when no context length is set or known.


@dataclass(frozen=True)
class PictureSpan:
    """A run of tokens whose embeddings come from the picture encoder. A picture may have one for each tile or row."""

    start: int  # An index into its layout's tokens.
    num_tokens: int
    # How far it advances the position id. With several position axes, this is less than `num_tokens`.
    num_positions: int
    # No chunk or rewind may split it, even if it exceeds `max_batch_tokens`. Bidirectional attention needs this.
    is_indivisible: bool


@dataclass(frozen=True)
class PictureLayout:
    """What takes a picture's place in a prompt."""

    tokens: Sequence[int]  # The model's wrapper tokens, and any id below `num_embeddings` for each token of a span.
    spans: Sequence[PictureSpan]
    text_before: str = ""  # These two are tokenized together with the prompt's own text.
    text_after: str = ""


class PictureData(NamedTuple):
    """A loader's own object. The engine caches it, so it must not be changed, and must free itself when dropped."""

    value: Any
    num_bytes: int


@dataclass(frozen=True)
class PicturePart:
    """A span that lies in a ForwardItem's tokens, or overlaps them if it can be divided."""

    encoding: Any  # The value that `encode_picture` gave.
    index: int  # An index into its layout's spans.
    span: PictureSpan
    offset: int  # The index of the span's first token in the item's tokens. Negative if an earlier item began the span.


@dataclass(frozen=True)
class ForwardItem:
    """Tokens to append to a slot, and how many of the last ones need logits (0 during prefill)."""

    slot: int
    tokens: Sequence[int]
    num_logit_rows: int
    num_tokens_to_come: int = 0  # What is left of the prompt in a chunked prefill.
    pictures: Sequence[PicturePart] = ()  # In order. No logits are asked for at their tokens.
    # The sum of `num_positions - num_tokens` over all picture spans that end before the first token.
    position_shift: int = 0
    unread_rows: Collection[int] = ()  # Indexes of logit rows that may hold anything, since nothing reads them.
    # For reproducible output: the item runs alone, and its logits should not depend on what else the cache has held.
    must_be_reproducible: bool = False


@dataclass(frozen=True)
class Capacity:
    context_length: int  # Per sequence.
    num_slots: int
    max_batch_tokens: int  # Per forward call.
    max_cached_tokens: int  # Over all slots; at least context_length.
    rewinds_anywhere: bool = False  # `rewind` always reaches its target, so a wrong draft costs no replay.
    rewinds_last_pass: bool = False  # `rewind` can at least undo the latest `forward`, which drafts need.
    # Passes of up to this many tokens round alike, so each token gets the same logits in any of them. None means that
    # rounding is too fine to matter, as in float32.
    batch_invariant_tokens: int | None = None

    @property
    def can_undo_draft(self) -> bool:
        return self.rewinds_anywhere or self.rewinds_last_pass


@dataclass(frozen=True)
class Footprint:
    """A model's size, from its headers."""

    weight_bytes: int  # As stored.
    num_parameters: int
    num_layers: int
    cache_bytes_per_token: int  # At 16 bits, over all layers.
    trained_length: int | None
    is_quantized: bool = False
    window_length: int = 0  # The sliding window's length, if the loader caches only the window for such layers.
    window_bytes_per_token: int = 0  # Those layers' part of `cache_bytes_per_token`.
    state_bytes_per_slot: int = 0  # The size of the recurrent layers' state.
    dequantizable_method: str | None = None  # A quantization that the loader may expand, such as "mxfp4".
    num_quantized_parameters: int = 0  # That method's part of `num_parameters`.


@dataclass(frozen=True)
class LoadSettings:
    context_length: int = 0  # 0 is automatic.
    num_slots: int = 8
    num_threads: int = 0  # 0 is automatic.
    options: Mapping[str, OptionValue] = field(default_factory=dict)  # Values for LoaderSpec.options.
    # "auto", "cpu", "mps", "cuda" or "cuda:0,2". The worker hides all other GPUs, so a loader counts its own from 0.
    device: str = "auto"
    loras: tuple[Path, ...] = ()  # Adapters to apply, all at once.
    footprint: Footprint | None = None
    chat_template: str | None = None  # The worker puts it in place of the model's own.
    may_lower_slots: bool = False  # `num_slots` is only a default, so a loader may trade slots for context.
    projector: Path | None = None  # A GGUF model's mmproj file, which has passed inspection.
    why_blind: str = ""  # Why there is no projector, if the model could have one: the cause and the next step.
    draft_model: Path | None = None  # The worker loads it, through a loader of its own.

    def context_for(self, trained_length: int | None) -> int:
        """The context length to use. It never exceeds the trained length, past which a position table has no rows."""
        wanted = self.context_length or DEFAULT_CONTEXT_LENGTH
        return min(wanted, trained_length or wanted)


@runtime_checkable
class Loader(Protocol):
    """A loaded model. `tokenize` may be called from any thread; the rest are called from one."""

    vocabulary: Vocabulary
    capacity: Capacity
    chat_format: "ChatFormat"
    device: str
    warnings: Sequence[str]

    def forward(self, batch: Sequence[ForwardItem]) -> list[Logits]:
        """Appends each item's tokens to its slot and returns each item's logits."""

    def rewind(self, slot: int, num_tokens: int) -> int:
        """Keeps at most `num_tokens` of the slot and returns how many it kept. Rewinding to 0 always works."""

    def tokenize(self, text: str) -> list[int]:
        """Parses special tokens in the text, and adds none of its own."""

    def close(self) -> None: ...


@runtime_checkable
class PrefixCopier(Protocol):
    """A Loader that can copy a prefix of one slot's KV cache to another slot.

    Used only if the loader has `rewinds_anywhere` or is a StateSaver. A StateSaver may copy fewer tokens than were
    asked for, and the `rewind` that follows returns how many.
    """

    def copy_prefix(self, source: int, target: int, num_tokens: int) -> None:
        """Fills the empty slot `target` with the first tokens of `source`, which does not change."""


@runtime_checkable
class StateSaver(Protocol):
    """A Loader that can rewind to a state that it has saved. Used only if `rewinds_anywhere` is false."""

    def save_state(self, slot: int) -> None:
        """Lets a later `rewind` reach the slot's present length. A loader keeps only a few states for each slot."""


@runtime_checkable
class Recomputer(Protocol):
    """A Loader whose `forward` sometimes recomputes cached tokens.

    The engine asks how many beforehand, so that it does not mistake the longer pass for a stall.
    """

    def num_tokens_to_recompute(self, batch: Sequence[ForwardItem]) -> int: ...


@runtime_checkable
class ThreadSetter(Protocol):
    """A Loader or Embedder that can change its number of CPU threads between passes. Used only without --threads."""

    def set_threads(self, num_threads: int) -> None: ...


@runtime_checkable
class PictureReader(Protocol):
    """A Loader whose models may take pictures. `rewind` and `copy_prefix` still count tokens, not positions."""

    sees: bool
    # If the model supports pictures but they are unavailable here: the cause and the next step. Otherwise empty.
    why_blind: str

    def prepare_picture(self, picture: Picture) -> tuple[PictureLayout, PictureData]:
        """The quick part: resizes the picture and cuts it into tiles. It may be called from any thread."""

    def encode_picture(self, prepared: Any) -> Generator[None, None, PictureData]:
        """The slow part: runs the encoder on the value that `prepare_picture` gave. No slot's cache may change.

        It yields wherever it can pause, and other requests' passes run there. One picture is encoded at a time.
        """


@dataclass(frozen=True)
class EmbeddingCapacity:
    width: int
    max_tokens: int  # Per text.
    max_batch_tokens: int  # Per call, counting each text as long as the longest. One text is always taken.


@runtime_checkable
class Embedder(Protocol):
    """A model that turns texts into vectors. A Loader may be one as well."""

    embedding_capacity: EmbeddingCapacity
    device: str
    warnings: Sequence[str]

    def embedding_tokens(self, text: str) -> list[int]:
        """With the special tokens that the model expects. It may be called from any thread."""

    def embed(self, batch: Sequence[Sequence[int]]) -> Logits:
        """One pooled float32 row for each text; the engine normalizes it. No slot's cache may change."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class LoaderOption:
    """Becomes the flag `--name`; its type is the default's."""

    name: str
    default: OptionValue
    help: str
    choices: tuple[str, ...] = ()
    flag_aliases: tuple[str, ...] = ()
    limits: tuple[int, int] = (-1, 2**31 - 1)  # For a number.


@dataclass(frozen=True)
class LoaderSpec:
    """What the server knows of a loader without importing its back end."""

    name: str
    factory: str  # "module:callable", called in the worker as factory(path, settings) -> Loader.
    formats: frozenset[str]  # Model formats that it opens, such as "gguf".
    packages: tuple[str, ...] = ()  # Distributions that it needs; their versions appear in errors.
    extra: str | None = None  # The extra of this project that installs them.
    aliases: tuple[str, ...] = ()
    options: tuple[LoaderOption, ...] = ()
    embedder_factory: str | None = None  # Like `factory`, for models that only embed -> Embedder.
    takes_loras: bool = False
    needs_cuda: bool = False
    wants_huge_pages: bool = False  # For its worker's allocations, on Linux.
    # Globs for the files of a format of its own. Such a model is left to the loader, with no further inspection.
    file_patterns: tuple[str, ...] = ()
    # The memory that loaded weights take, where that is not their stored size. The flag says whether a GPU is used.
    weight_bytes: Callable[[Footprint, LoadSettings, bool], int] | None = None
    extension: ExtensionCode | None = None  # The extension that registered this loader. The worker imports it first.


@dataclass(frozen=True)
class LoadPlan:
    spec: LoaderSpec
    path: Path
    settings: LoadSettings = field(default_factory=LoadSettings)
    purpose: Purpose = "generation"
    draft: "LoadPlan | None" = None  # A small model that proposes tokens for this one.
