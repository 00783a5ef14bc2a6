"""What an inspection found."""

from dataclasses import dataclass
from pathlib import Path

from modules.contracts.errors import GramaryeError
from modules.contracts.loader import Footprint, Purpose


@dataclass(frozen=True)
class StopToken:
    id: int
    text: str | None  # None where the tokenizer's files do not tell.


@dataclass(frozen=True)
class MemoryEstimate:
    needed_bytes: int  # The weights, and a cache of `context_length` tokens.
    free_bytes: int
    device: str  # "cpu" or "gpu".
    context_length: int


@dataclass(frozen=True)
class ModelReport:
    """Whatever could be read is filled in, also beside an error."""

    path: Path  # What the loader should open.
    format: str | None = None
    purpose: Purpose = "generation"
    architecture: str | None = None
    quantization: str | None = None
    context_length: int | None = None  # The trained length.
    template_source: str | None = None
    stop_tokens: tuple[StopToken, ...] = ()
    footprint: Footprint | None = None
    adapter_bytes: int = 0
    loader: str | None = None  # With an unfit --loader, the one that fits.
    is_loader_installed: bool = False
    memory: MemoryEstimate | None = None
    warnings: tuple[str, ...] = ()
    error: GramaryeError | None = None  # Set exactly when the model cannot load.
