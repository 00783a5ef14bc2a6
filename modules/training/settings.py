"""The settings of a training, and their defaults. It imports nothing heavy, since the flags are declared from it."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint

DataKind = Literal["examples", "chats", "text"]

_MAX_LENGTHS = {"examples": 4096, "chats": 2048, "text": 512}
_RATES = {"examples": 1e-3, "chats": 5e-4, "text": 3e-4}  # For a model of _SMALL_MODEL_PARAMETERS.
_SMALL_MODEL_PARAMETERS = 135e6


class TrainingSetting(NamedTuple):
    label: str
    kind: type[int | float]
    low: float
    high: float
    help: str


def _setting(default: float, *description: Any) -> Any:
    return field(default=default, metadata={"setting": TrainingSetting(*description)})


@dataclass(frozen=True)
class TrainingSettings:
    epochs: float = _setting(0, "Epochs", float, 0, 1000, "Passes over the data; 0 is automatic.")
    learning_rate: float = _setting(0, "Learning rate", float, 0, 1, "At its peak, such as 2e-4; 0 is automatic.")
    rank: int = _setting(16, "Rank", int, 1, 1024, "The adapter's size (default 16).")
    alpha: int = _setting(0, "Alpha", int, 0, 4096, "The adapter is scaled by alpha / rank; 0 is twice the rank.")
    batch_size: int = _setting(0, "Batch size", int, 0, 1024, "Sequences in each step; 0 is automatic.")
    max_length: int = _setting(0, "Maximum length", int, 0, 2**20, "Tokens in a sequence; 0 is automatic.")
    seed: int = _setting(0, "Seed", int, 0, 2**31 - 1, "The same seed repeats a training (default 0).")
    save_every: int = _setting(30, "Save every", int, 0, 86400, "Seconds between checkpoints (default 30).")

    def __post_init__(self) -> None:
        for name, setting in declared_settings().items():
            value = getattr(self, name)
            if not setting.low <= value <= setting.high or setting.kind(value) != value:
                number = "a whole number" if setting.kind is int else "a number"
                message = f"{setting.label} must be {number} from {setting.low:,} to {setting.high:,}."
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name)

    def completed(self, kind: DataKind, footprint: Footprint) -> "TrainingSettings":
        """Fills in the automatic settings that depend on the model. The others need the number of sequences."""
        slowdown = min(1, (_SMALL_MODEL_PARAMETERS / max(1, footprint.num_parameters)) ** 0.25)
        max_length = self.max_length or _MAX_LENGTHS[kind]
        return replace(
            self,
            learning_rate=self.learning_rate or _RATES[kind] * slowdown,
            alpha=self.alpha or min(2 * self.rank, 4096),
            max_length=min(max_length, footprint.trained_length or max_length),
        )

    def num_to_show(self, kind: DataKind, num_sequences: int) -> int:
        """How many sequences to train on, over all epochs. A small data set needs many epochs, and a large one few."""
        if self.epochs:
            return math.ceil(self.epochs * num_sequences)
        if kind == "examples":
            return max(2 * num_sequences, round(110 * math.sqrt(num_sequences)))
        return max(num_sequences, round(30 * math.sqrt(num_sequences)))

    def batch_size_for(self, num_shown: int) -> int:
        """A short training needs many small steps."""
        return self.batch_size or (2 if num_shown < 200 else 4 if num_shown < 3000 else 8)


def declared_settings() -> dict[str, TrainingSetting]:
    return {each.name: each.metadata["setting"] for each in fields(TrainingSettings)}
