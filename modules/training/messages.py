"""What passes between a training and its trainer's process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modules.contracts.loader import LoadPlan
from modules.training.samples import Sample
from modules.training.settings import DataKind, TrainingSettings
from modules.training.work_folder import WorkFolder


@dataclass(frozen=True)
class TrainerTask:
    """The trainer's input.

    Examples arrive in training order, while the trainer itself holds out, repeats and shuffles chats and text.
    """

    plan: LoadPlan
    base_name: str  # For the adapter's config.
    settings: TrainingSettings
    kind: DataKind
    samples: Sequence[Sample]
    folder: WorkFolder
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.
    snapshot_before: int | None = None  # A snapshot of the adapter is saved before training reaches this sample.


@dataclass(frozen=True)
class Encoded:
    """Every sample is usable. The trainer now waits for `Begin`, and has not loaded the weights."""

    notes: tuple[str, ...]
    num_steps: int


@dataclass(frozen=True)
class Begin:
    gradient_checkpointing: bool


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    seconds: float  # What the step took.


@dataclass(frozen=True)
class Trained:
    """The adapter is saved. The losses are per token, on the chats or the text that were held out."""

    num_held_out: int = 0
    loss_before: float = 0
    loss_after: float = 0
