"""Notes which models are being worked with, so that none of them is deleted meanwhile."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelUse:
    name: str  # Any name that a load takes.
    activity: str  # Continues the sentence "The model is ...", and gives the next step.
    files: tuple[Path, ...] = ()  # If empty, the files are looked up by `name`.


class ModelUses:
    def __init__(self) -> None:
        self.current: list[ModelUse] = []

    @contextmanager
    def marking(self, names: Iterable[str], activity: str) -> Iterator[None]:
        uses = [ModelUse(name, activity) for name in names]
        self.current += uses
        try:
            yield
        finally:
            for use in uses:
                self.current.remove(use)
