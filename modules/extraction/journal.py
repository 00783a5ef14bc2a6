"""The files that let an extraction job resume. They lie beside its output NAME.

- `.NAME.rows` holds the finished records as JSON Lines, unless the output is itself JSON Lines.
- `.NAME.sums` holds a checksum for each record, which reveals edits.
- `.NAME.retried` holds new records for failed rows, until they are merged into the others.
- `.NAME.job` says what the records were made from.
- `.NAME.lock` keeps out a second run.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Literal, NotRequired, TypedDict

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import FinishInBudget
from modules.extraction.evidence import FieldEvidence
from modules.store.files import open_atomically, write_atomically
from modules.store.quota import charge_file, exempt_from_quota

JSON_SUFFIXES = (".jsonl", ".ndjson")
_RECORD_START = b'{"input"'
_CHECKSUM_BYTES = 4
_RETRIED_ENTRY = re.compile(rb"([0-9]{1,18}) ([0-9a-f]{8}) (.*\n)")  # A position, a checksum and a record.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # Some readers split lines at these.


class CannotResumeError(GramaryeError):
    """The saved results do not match this job. The caller adds advice on how to start over."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_PARAMETER, message)


class Alignment(BaseModel):
    """The first `num_records` records cover the first `num_rows` rows, except the `missed` ones."""

    num_records: int = 0
    num_rows: int = 0
    missed: list[int] = []  # Counted from 0.


class TokenLimit(BaseModel):
    max_tokens: int | None
    finish_in_budget: FinishInBudget


class Estimate(BaseModel):
    """A job's F1 on examples that were held out, with its 95% interval."""

    f1: float
    low: float
    high: float
    num_examples: int
    num_failed: int
    limits: str = ""  # A digest of the sampling settings, schema and context length that were used.


class JobFile(BaseModel):
    """The content of `.NAME.job`."""

    format: Literal[1, 2] = 2  # In format 1, the input's digest covers the cells as an older reader parsed them.
    made_from: dict[str, str]  # A digest of each part, keyed by its name in error messages.
    rows: int
    table: str | None = None  # The digest of the table that was last written.
    reading: dict[str, Any] = {}  # The ReadOptions that were given.
    shows_schema: bool = False  # The model was shown the schema. Releases before this field never showed it.
    reads_pictures: bool = False  # Releases before this field skipped pictures and scanned pages.
    alignment: Alignment | None = None  # Set if the records are from format 1 and the input now reads differently.
    # Saved in full as well as digested, to tell a raised limit from another change. Version 0.1.0 saved neither.
    token_limit: TokenLimit | None = None
    json_schema: str | None = None
    estimate: Estimate | None = None

    def require_unchanged(self, digests: Mapping[str, str], advice: str = "") -> None:
        """Raises if a digest differs from the saved one. A part that was never saved passes."""
        if changed := [part for part, digest in digests.items() if self.made_from.get(part, digest) != digest]:
            have = "has" if len(changed) == 1 else "have"
            parts = " and the ".join(changed)
            raise CannotResumeError(f"The {parts} {have} changed since the saved rows were made.{advice}")


class Record(TypedDict):
    """The result for one row."""

    input: dict[str, Any]
    output: Any
    error: dict[str, str] | None
    fields: NotRequired[dict[str, FieldEvidence]]  # By JSON pointer. A failed row and one from version 0.1.0 have none.
    page_starts: NotRequired[dict[str, list[int]]]  # By column: where each page of a document begins in its cell.


class Journal:
    """The append-only log of a job's records, at `path`. If the output is JSON Lines, that is the output itself."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.path = out if out.suffix.lower() in JSON_SUFFIXES else out.with_name(f".{out.name}.rows")
        self._job_path = out.with_name(f".{out.name}.job")
        self._sums_path = out.with_name(f".{out.name}.sums")
        self._retried_path = out.with_name(f".{out.name}.retried")
        self._lock_path = out.with_name(f".{out.name}.lock")

    @property
    def files(self) -> list[Path]:
        """The job's files that exist, except the lock."""
        paths = dict.fromkeys([self.path, self.out, self._sums_path, self._retried_path, self._job_path])
        return [path for path in paths if path.exists()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.out.parent.mkdir(parents=True, exist_ok=True)
            self._lock_path.touch()
            lock = FileLock(self._lock_path, blocking=False).acquire()
        except Timeout:
            message = f"Another run is writing {self.out.name}. Wait for it, or choose another file."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from None
        except OSError as error:
            message = f"Nothing can be written beside {self.out.name} ({error.strerror}). Choose another folder."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
        with lock:
            yield

    def records(self, start: int = 0) -> Iterator[Record]:
        if not self.path.exists():
            return
        with self._retried_lines() as latest, self.path.open("rb") as file:
            for position, line in islice(enumerate(file), start, None):
                if line.endswith(b"\n"):  # A kill can leave half a line.
                    yield self._parsed(latest(position, line), position + 1)

    def records_from(self, offset: int, first_number: int) -> Iterator[tuple[int, Record]]:
        """Yields each record from a byte offset on, with its end offset. Retries are ignored. Lines count from 1."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for number, line in enumerate(file, first_number):
                if line.endswith(b"\n"):
                    yield (offset := offset + len(line)), self._parsed(line, number)

    def retried_from(self, offset: int) -> Iterator[tuple[int, int, Record]]:
        """Yields the end offset, row position and record of each entry of `.NAME.retried`, from a byte offset on."""
        with self._open_retried() as file:
            file.seek(offset)
            for position, line in _whole_entries(file):
                yield file.tell(), position, self._parsed(line, position + 1)

    def read_job(self) -> JobFile | None:
        if not self._job_path.exists():
            return None
        try:
            return JobFile.model_validate_json(self._job_path.read_bytes())
        except ValidationError:
            message = f"{self._job_path.name} is damaged, or is from a later version of Gramarye."
            raise CannotResumeError(message) from None

    def write_job(self, job: JobFile) -> None:
        with reporting_unwritable(self.out.name):
            write_atomically(self._job_path, job.model_dump_json(indent=1, exclude_none=True).encode())

    def discard(self) -> None:
        for path in self.files:
            path.unlink()

    def require_own_output(self, job: JobFile | None) -> None:
        if not self._may_overwrite(job):
            raise CannotResumeError(
                f"{self.out.name} exists already, and is not as an earlier run left it. Move it away to keep it."
            )

    def verify(self) -> int:
        """Raises if a line has been edited. Returns the size of the complete lines."""
        return sum(map(len, self._verified_lines()))

    def clear(self) -> None:
        with reporting_unwritable(self.out.name):
            self._retried_path.unlink(missing_ok=True)
            self._sums_path.unlink(missing_ok=True)
            self.path.write_bytes(b"")

    def repair(self) -> int:
        """Merges retried records, truncates a partial last line and rewrites the checksums. Returns the new size."""
        with reporting_unwritable(self.out.name):
            if self._retried_path.exists():
                self._merge_retried()
            size = 0
            with open_atomically(self._sums_path) as sums:
                for line in self._verified_lines():
                    sums.write(_checksum(line))
                    size += len(line)
            os.truncate(self.path, size)
        return size

    @contextmanager
    def appending(self, size: int) -> Iterator[Callable[[Record], None]]:
        """Yields a function that appends a record. It raises if another writer changes the file, now `size` bytes."""

        def require_untouched() -> None:
            now = self.path.stat() if self.path.exists() else None
            if not (now and now.st_size == size and os.path.samestat(now, os.fstat(file.fileno()))):
                raise self._changed_during_run()

        def append(record: Record) -> None:
            nonlocal size
            require_untouched()
            line = _line(record)
            charge_file(self.path, len(line) + _CHECKSUM_BYTES)
            with reporting_unwritable(self.out.name):
                _write_all(sums, _checksum(line))
                _write_all(file, line)
            size += len(line)

        if not self.path.exists():
            raise self._changed_during_run()
        with ExitStack() as stack:
            with reporting_unwritable(self.out.name):
                # Unbuffered, so that closing cannot fail again after a write has.
                file = stack.enter_context(self.path.open("ab", buffering=0))
                sums = stack.enter_context(self._sums_path.open("ab", buffering=0))
            yield append
            require_untouched()

    @contextmanager
    def replacing(self) -> Iterator[Callable[[int, Record], None]]:
        """Yields a function that saves a new record for a position. Positions must rise. Call `repair` afterwards."""

        def replace(position: int, record: Record) -> None:
            if not self.path.exists() or self.path.stat().st_size != size:
                raise self._changed_during_run()
            line = _line(record)
            entry = b"%d %s %s" % (position, _checksum(line).hex().encode(), line)
            charge_file(self._retried_path, len(entry))
            with reporting_unwritable(self.out.name):
                _write_all(file, entry)

        with reporting_unwritable(self.out.name):
            size = self.path.stat().st_size
            file = self._retried_path.open("xb", buffering=0)
        with file:
            yield replace

    @contextmanager
    def publishing(self, job: JobFile) -> Iterator[Path]:
        """Yields a temporary path for the table, and then moves it to the output, unless that has changed."""
        with reporting_unwritable(self.out.name), TemporaryDirectory(prefix=".", dir=self.out.parent) as folder:
            yield (table := Path(folder, self.out.name))
            digest = _file_digest(table)
            if not self._may_overwrite(job):
                raise GramaryeError(
                    ErrorCode.INVALID_PARAMETER,
                    f"{self.out.name} was made or changed during the run, and is left as it is. Move it away.",
                )
            table.replace(self.out)
        job.table = digest
        self.write_job(job)

    @contextmanager
    def _retried_lines(self) -> Iterator[Callable[[int, bytes], bytes]]:
        """Yields a function that gives the latest line for a position and its old line. Positions must rise."""
        entry: tuple[int, bytes] | None = None

        def latest(position: int, line: bytes) -> bytes:
            nonlocal entry
            while entry and entry[0] < position:
                entry = next(entries, None)
            return entry[1] if entry and entry[0] == position else line

        with self._open_retried() as file:
            entries = _whole_entries(file)
            entry = next(entries, None)
            yield latest

    def _open_retried(self) -> BinaryIO:
        try:
            return self._retried_path.open("rb")
        except FileNotFoundError:  # Not checked first, since a running job may remove it at any time.
            return open(os.devnull, "rb")

    def _merge_retried(self) -> None:
        """A kill at any point leaves the retried records to be merged again."""
        # These bytes already count against the quota, and a full quota must not keep the job from resuming.
        with exempt_from_quota(), self._retried_lines() as latest, open_atomically(self.path) as file:
            for position, line in enumerate(self._verified_lines()):
                file.write(latest(position, line))
            self._sums_path.unlink(missing_ok=True)  # A kill must not leave the old checksums with the new lines.
        self._retried_path.unlink()

    def _verified_lines(self) -> Iterator[bytes]:
        """Lines beyond the last checksum pass, since format 1 has none and a power cut may shorten either file."""
        if not self.path.exists():
            raise self._changed_during_run()
        sums_path = self._sums_path if self._sums_path.exists() else Path(os.devnull)
        with self.path.open("rb") as file, sums_path.open("rb") as sums:
            checksums = iter(partial(sums.read, _CHECKSUM_BYTES), b"")
            for number, line in enumerate(file, 1):
                is_complete, checksum = line.endswith(b"\n"), next(checksums, b"")
                if not is_complete and _is_partial_record(line):
                    return
                if not _checksum(line if is_complete else line + b"\n").startswith(checksum):
                    raise self._edited(number)
                if is_complete:
                    yield line
                else:
                    self._parsed(line, number)

    def _may_overwrite(self, job: JobFile | None) -> bool:
        """Whether the output is absent, empty or this job's own."""
        if not (self.out.exists() and self.out.stat().st_size):
            return True
        if job is None:
            return False
        if self.out != self.path:
            return job.table == _file_digest(self.out)
        with self.out.open("rb") as file:  # Its lines are checked as the job resumes.
            return _RECORD_START.startswith(file.read(len(_RECORD_START)))

    def _parsed(self, line: bytes, number: int) -> Record:
        try:
            fields = json.loads(line)
            record = Record(input=fields["input"], output=fields["output"], error=fields["error"])
            for key in ("fields", "page_starts"):
                if key in fields:
                    record[key] = fields[key]
            return record
        except (ValueError, TypeError, KeyError):
            raise self._edited(number) from None

    def _edited(self, number: int) -> CannotResumeError:
        return CannotResumeError(f"Line {number:,} of {self.path.name} has been edited since it was written.")

    def _changed_during_run(self) -> CannotResumeError:
        happened = "changed by another program" if self.path.exists() else "deleted or moved"
        return CannotResumeError(
            f"{self.path.name} was {happened} during the run, so the job has stopped. "
            "A later run goes on from what is there, unless it has been edited."
        )


@contextmanager
def reporting_unwritable(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Check that the disk has room and that you may write there."
        message = f"{name} cannot be written: {error.strerror or error}. {advice}"
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error


def write_record(file: BinaryIO, record: Record) -> None:
    file.write(_line(record))


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:  # A nearly full disk writes a part, and fails only the next write.
        data = data[file.write(data) :]


def _line(record: Record) -> bytes:
    line = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS)
    return line.encode(errors="backslashreplace") + b"\n"  # A lone surrogate becomes a JSON escape.


def _checksum(line: bytes) -> bytes:
    return zlib.crc32(line).to_bytes(_CHECKSUM_BYTES)


def _whole_entries(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields the positions and lines in `.NAME.retried`. An entry torn by a crash is skipped, so its row is rerun."""
    for entry in file:
        if (parts := _RETRIED_ENTRY.fullmatch(entry)) and _checksum(parts[3]).hex().encode() == parts[2]:
            yield int(parts[1]), parts[3]


def _is_partial_record(end: bytes) -> bool:
    """Whether the last line is a record that was cut off, and not text that someone typed."""
    try:
        json.loads(end)
    except ValueError:
        return _RECORD_START.startswith(end.rstrip(b"\0")[: len(_RECORD_START)])  # A power cut can leave zeros.
    return False


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
