"""What a training is asked to do, and its report. Both are stored as JSON."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.recipe import Example, digest
from modules.store.files import write_atomically
from modules.training.samples import Sample
from modules.training.settings import DataKind, TrainingSettings

_REPORT_FILE = "training-report.json"
_NEUTRAL_VALUES = ("threads", "device", "cpu")  # These may change when a training is resumed.


@dataclass(frozen=True)
class ExtractionTask:
    """An extraction job's question, with examples of the right answers."""

    prompt: str
    columns: tuple[str, ...]
    constraint: Constraint
    examples: tuple[Example, ...]
    system: str = ""
    quote: bool = False


@dataclass(frozen=True)
class TrainingJob:
    """A request to train. It has either `task` or `samples`."""

    model: str
    description: str  # Describes the data, such as "70 examples".
    task: ExtractionTask | None = None
    samples: tuple[Sample, ...] = ()
    settings: TrainingSettings = field(default_factory=TrainingSettings)
    values: dict[str, Any] = field(default_factory=dict)  # Loading settings, such as load_in_4bit.
    origin: str = ""  # A tag by which the requester recognizes the training. The report repeats it.
    format: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))
        except ValueError:
            message = f"{path} is damaged, or is from a later version of Gramarye. Start the training anew."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from None

    @property
    def kind(self) -> DataKind:
        return "examples" if self.task else "chats" if any(sample.messages for sample in self.samples) else "text"

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(TypeAdapter(TrainingJob).dump_python(self)).encode())

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part that a resumed training must share, by its name in messages."""
        task = self.task and replace(self.task, examples=tuple(each._replace(place="") for each in self.task.examples))
        unplaced = replace(self, task=task, samples=tuple(replace(sample, place="") for sample in self.samples))
        parts = TypeAdapter(TrainingJob).dump_python(unplaced)
        values = {name: value for name, value in self.values.items() if name not in _NEUTRAL_VALUES}
        return {
            "model": digest([self.model, values]),
            "data": digest([parts["task"], parts["samples"]]),
            "settings": digest({name: float(value) for name, value in parts["settings"].items()} | {"save_every": 0}),
        }


class Comparison(BaseModel):
    """The model without and with the adapter, on data that the adapter had not been shown."""

    measure: Literal["F1", "perplexity"]
    before: float
    after: float
    num_held_out: int
    rival: str = ""  # The baseline model that `before` was measured on, if that is not the base.

    @property
    def is_worse(self) -> bool:
        return self.after < self.before if self.measure == "F1" else not self.after <= self.before


class TrainingReport(BaseModel):
    format: Literal[1] = 1
    model: str
    kind: DataKind
    description: str
    settings: TrainingSettings
    losses: list[float]
    comparison: Comparison | None  # None if there was too little data to hold any out.
    notes: list[str]
    is_4bit: bool = False  # The base was quantized for the training, and may not fit in memory otherwise.
    origin: str = ""

    @classmethod
    def of(cls, adapter: Path) -> Self | None:
        """None for an adapter that was trained elsewhere."""
        if not (path := adapter / _REPORT_FILE).is_file():
            return None
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            message = f"{path} is damaged, or is from a later version of Gramarye. The adapter works without it."
            raise GramaryeError(ErrorCode.MODEL_INVALID, message) from None

    @property
    def is_worse(self) -> bool:
        return self.comparison is not None and self.comparison.is_worse

    def write(self, adapter: Path) -> None:
        write_atomically(adapter / _REPORT_FILE, self.model_dump_json(indent=1).encode())

    def verdict(self) -> str:
        if (found := self.comparison) is None:
            return "There was too little data to hold any out, so the adapter has not been measured."
        if found.measure == "F1":
            before = f"{found.rival or 'the model'} with the other examples in its prompt"
            sentence = (
                f"F1 on {found.num_held_out} held-out examples: {found.before:.0f} before ({before}), "
                f"and {found.after:.0f} after."
            )
        else:
            unit = "chat" if self.kind == "chats" else "passage"
            sentence = (
                f"Perplexity on {found.num_held_out} held-out {unit}{'s' * (found.num_held_out != 1)}: "
                f"{found.before:,.2f} before, and {found.after:,.2f} after. Lower is better."
            )
        return sentence + " The adapter makes the answers worse." * found.is_worse
