"""`.NAME.job`: what the saved records of a job were made from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError


class CannotResumeError(GramaryeError):
    """What is there would be lost. The front end adds how to start afresh."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_PARAMETER, message)


class Alignment(BaseModel):
    """The first `num_records` records stand for the first `num_rows` rows, less those that are `missed`."""

    num_records: int = 0
    num_rows: int = 0
    missed: list[int] = []  # Counted from 0.


class JobFile(BaseModel):
    format: Literal[1, 2] = 2  # In format 1, the input's digest is of what an older reader made of the file.
    made_from: dict[str, str]  # A digest for each part, under the name that an error gives it.
    rows: int
    table: str | None = None  # The digest of the table that was last written.
    reading: dict[str, Any] = {}  # The ReadOptions that were given.
    alignment: Alignment | None = None  # Of records from format 1, where the input now reads differently.

    def require(self, digests: Mapping[str, str], advice: str = "") -> None:
        """A part that was not recorded cannot be compared, and passes."""
        if changed := [part for part, digest in digests.items() if self.made_from.get(part, digest) != digest]:
            have = "has" if len(changed) == 1 else "have"
            parts = " and the ".join(changed)
            raise CannotResumeError(f"The {parts} {have} changed since the saved rows were made.{advice}")


def read_job_file(path: Path) -> JobFile | None:
    if not path.exists():
        return None
    try:
        return JobFile.model_validate_json(path.read_bytes())
    except ValidationError:
        raise CannotResumeError(f"{path.name} is damaged, or is from a later version of Gramarye.") from None
