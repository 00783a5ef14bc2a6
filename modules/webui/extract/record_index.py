"""An index of a job's records by position, confidence and state. It takes about 30 bytes of memory per record."""

import secrets
from array import array
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.corrections import CORRECTIONS_FILE, Corrections, row_key, with_correction
from modules.extraction.evidence import doubtful_fields
from modules.extraction.journal import CannotResumeError, Journal, Record
from modules.extraction.record_schema import RecordSchema

Order = Literal["doubt", "input"]
Shown = Literal["all", "open", "doubtful", "failed", "reviewed"]


class State(IntEnum):
    PLAIN = 0
    DOUBTFUL = 1
    FAILED = 2
    CORRECTED = 3
    PARTLY_CORRECTED = 4  # Another of its fields is still doubtful.
    ACCEPTED = 5


_STATES: dict[Shown, list[State]] = {
    "all": list(State),
    "open": [state for state in State if state is not State.ACCEPTED],
    "doubtful": [State.DOUBTFUL, State.PARTLY_CORRECTED],
    "failed": [State.FAILED],
    "reviewed": [State.CORRECTED, State.PARTLY_CORRECTED, State.ACCEPTED],
}


@dataclass
class RecordListing:
    """A filtered list of record positions. It is sorted only once, so that no row moves; new records are appended."""

    shown: Shown
    order: Order
    positions: NDArray[np.uint32]
    num_seen: int
    num_sorted: int
    first_row: int
    revisions: tuple[Hashable, int]  # `RecordIndex.revisions` at the time the listing was made.
    token: str = field(default_factory=lambda: secrets.token_hex(8))


class RecordIndex:
    """`refresh` keeps the index in step with the files. Use it from one thread at a time."""

    def __init__(self, journal: Journal, folder: Path, schema: RecordSchema | None) -> None:
        self._journal, self._folder, self._schema = journal, folder, schema
        self._clear()

    def _clear(self) -> None:
        self._corrections_stamp = _stamp(self._folder / CORRECTIONS_FILE)
        self.corrections = Corrections(self._folder, self._schema)
        self._offsets = array("Q", [0])  # Where each record starts, and then the end.
        # The offsets and the total size of the retried records, which have their own file until the job merges them.
        self._retried_offsets, self._retried_size = array("q"), 0
        self._rows, self._states, self._confidences = array("q"), array("B"), array("f")
        self._journal_stamp: tuple[int, ...] = ()
        self._last_line, self._revision = 0, secrets.token_hex(4)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def revisions(self) -> tuple[Hashable, int]:
        """The first value changes when records are replaced, and the second with each correction."""
        return (self._revision, self._retried_size), self.corrections.size

    def refresh(self) -> None:
        """Reads only the new records, unless earlier ones have changed."""
        stamp = _stamp(self._journal.path)
        if self._corrections_stamp != _stamp(self.corrections.path) or not self._has_only_grown(stamp):
            self._clear()
        try:
            self._read_new_records()
        except CannotResumeError:  # The job may have replaced the file just now. Real damage raises again.
            self._clear()
            self._read_new_records()
        self._journal_stamp, self._last_line = stamp, self._last_line_digest()

    def record(self, position: int) -> Record:
        """Returns the record as the model wrote it, without corrections."""
        with suppress(CannotResumeError):  # The job may have just replaced the file.
            if record := self._stored_record(position):
                return record
        self.refresh()
        if record := self._stored_record(position):
            return record
        raise GramaryeError(ErrorCode.NOT_FOUND, "That row is no longer among the records.")

    def state(self, position: int) -> State:
        return State(self._states[position])

    def note_correction(self, record: Record) -> None:
        """Updates the state of every row with the same input as `record`, since such rows share one correction."""
        state, confidence = self._rating(record)
        for position in np.flatnonzero(np.array(self._rows) == _short_key(record)).tolist():
            self._states[position], self._confidences[position] = state, confidence
        self._corrections_stamp = _stamp(self.corrections.path)

    def counts(self) -> dict[Shown, int]:
        counts = np.bincount(np.array(self._states), minlength=len(State))
        return {shown: int(counts[states].sum()) for shown, states in _STATES.items()}

    def listing(self, shown: Shown, order: Order) -> RecordListing:
        positions = self._matching(shown, 0)
        if order == "doubt":
            positions = positions[np.argsort(np.array(self._confidences)[positions], kind="stable")]
        return RecordListing(
            shown, order, positions, len(self), len(self), self._rows[0] if self else 0, self.revisions
        )

    def extend(self, listing: RecordListing) -> bool:
        """Appends the new records to the listing. Returns False if the listing was made from other records."""
        if not 0 < listing.num_seen <= len(self) or listing.first_row != self._rows[0]:
            return False
        if listing.num_seen < len(self):
            listing.positions = np.concatenate([listing.positions, self._matching(listing.shown, listing.num_seen)])
            listing.num_seen = len(self)
        return True

    def _read_new_records(self) -> None:
        for end, record in self._journal.records_from(self._offsets[-1], len(self) + 1):
            state, confidence = self._rating(record)
            self._offsets.append(end)
            self._retried_offsets.append(-1)
            self._rows.append(_short_key(record))
            self._states.append(state)
            self._confidences.append(confidence)
        for end, position, record in self._journal.retried_from(self._retried_size):
            if position < len(self):
                self._retried_offsets[position] = self._retried_size
                self._rows[position] = _short_key(record)
                self._states[position], self._confidences[position] = self._rating(record)
            self._retried_size = end

    def _stored_record(self, position: int) -> Record | None:
        if not 0 <= position < len(self):
            return None
        if (offset := self._retried_offsets[position]) >= 0:
            records = (record for _, _, record in self._journal.retried_from(offset))
        else:
            records = (record for _, record in self._journal.records_from(self._offsets[position], position + 1))
        record = next(records, None)
        return record if record and _short_key(record) == self._rows[position] else None

    def _matching(self, shown: Shown, start: int) -> NDArray[np.uint32]:
        return (start + np.flatnonzero(np.isin(np.array(self._states[start:]), _STATES[shown]))).astype(np.uint32)

    def _rating(self, record: Record) -> tuple[State, float]:
        """Returns the row's state and its sort key, which is the lowest confidence among its fields.

        Failed rows sort first, and accepted rows last.
        """
        correction = self.corrections.of(record["input"])
        record = with_correction(record, correction)
        if record["error"]:
            return State.FAILED, -1
        if self.corrections.is_accepted(correction):
            return State.ACCEPTED, 2
        fields = record.get("fields", {})
        if doubtful_fields(fields):
            state = State.PARTLY_CORRECTED if correction else State.DOUBTFUL
        else:
            state = State.CORRECTED if correction else State.PLAIN
        return state, min((evidence["confidence"] for evidence in fields.values()), default=1)

    def _has_only_grown(self, stamp: tuple[int, ...]) -> bool:
        """A new file can reuse a deleted file's inode, so the last record is compared too."""
        if stamp == self._journal_stamp or not self:
            return True
        return stamp[:1] == self._journal_stamp[:1] and self._last_line == self._last_line_digest()

    def _last_line_digest(self) -> int:
        if not (self and self._journal.path.exists()):
            return 0
        with self._journal.path.open("rb") as file:
            file.seek(self._offsets[-2])
            return hash(file.read(self._offsets[-1] - self._offsets[-2]))


def _short_key(record: Record) -> int:
    return int(row_key(record["input"])[:15], 16)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
