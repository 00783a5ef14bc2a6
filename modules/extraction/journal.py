"""The finished records of a job, as JSON Lines in input order, and a note of what they were made from."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

from filelock import FileLock, Timeout

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.atomic import write_atomically

FORMAT_VERSION = 1
JSON_SUFFIXES = (".jsonl", ".ndjson")
_RECORD_START = b'{"input"'
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # Some readers split lines at these.


class Record(TypedDict):
    input: dict[str, Any]
    output: Any
    error: dict[str, str] | None


class CannotResumeError(GramaryeError):
    """What is there would be lost. The front end adds how to start afresh."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorCode.INVALID_PARAMETER, message)


class Journal:
    """For an output in JSON Lines, it is the output itself."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.path = out if out.suffix.lower() in JSON_SUFFIXES else out.with_name(f".{out.name}.rows")
        self._note = out.with_name(f".{out.name}.job")
        self._lock_path = out.with_name(f".{out.name}.lock")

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
            message = f"Nothing can be written in {self.out.parent} ({error.strerror}). Choose another folder."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
        with lock:
            yield

    def records(self) -> Iterator[Record]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):  # A kill can leave half a line.
                    yield self._parsed(line, number)

    def num_rows(self) -> int | None:
        """Of the input that the job began with."""
        return (self._read_note() or {}).get("rows")

    def discard(self) -> None:
        for path in (self.path, self.out, self._note):
            path.unlink(missing_ok=True)

    def claim(self, fingerprint: Mapping[str, str], num_rows: int) -> None:
        """Raises unless what is there, if anything, was made from the same."""
        note = self._read_note()
        if self.out.exists() and self.out.stat().st_size and not (note and self._is_own_output(note)):
            raise CannotResumeError(
                f"{self.out.name} exists already, and is not as an earlier run left it. Move it away to keep it."
            )
        if note and next(self.records(), None):
            if changed := [part for part, digest in fingerprint.items() if note["made_from"].get(part) != digest]:
                have = "has" if len(changed) == 1 else "have"
                raise CannotResumeError(
                    f"The {' and the '.join(changed)} {have} changed since the saved rows were made."
                )
            return
        self.path.write_bytes(b"")
        self._write_note({"format": FORMAT_VERSION, "made_from": fingerprint, "rows": num_rows})

    def note_table_written(self) -> None:
        self._write_note({**(self._read_note() or {}), "table": self._digest_of_output()})

    def cut_torn_end(self) -> None:
        with self.path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def _is_own_output(self, note: Mapping[str, Any]) -> bool:
        if self.out != self.path:
            return bool(note.get("table") == self._digest_of_output())
        with self.out.open("rb") as file:  # Its lines are checked as the job resumes.
            return _RECORD_START.startswith(file.read(len(_RECORD_START)))

    def _digest_of_output(self) -> str:
        with self.out.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _write_note(self, note: Mapping[str, Any]) -> None:
        write_atomically(self._note, json.dumps(note, indent=1).encode())

    def _parsed(self, line: bytes, number: int) -> Record:
        try:
            fields = json.loads(line)
            return Record(input=fields["input"], output=fields["output"], error=fields["error"])
        except (ValueError, TypeError, KeyError):
            raise CannotResumeError(f"Line {number:,} of {self.path.name} is not as it was written.") from None

    def _read_note(self) -> dict[str, Any] | None:
        if not self._note.exists():
            return None
        try:
            note: dict[str, Any] = json.loads(self._note.read_bytes())
            is_known = note["format"] == FORMAT_VERSION and isinstance(note["made_from"], dict)
        except (ValueError, TypeError, KeyError):
            is_known = False
        if not is_known:
            raise CannotResumeError(f"{self._note.name} is damaged, or is from a later version of Gramarye.")
        return note


def write_record(file: BinaryIO, record: Record) -> None:
    line = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS)
    file.write(line.encode(errors="backslashreplace") + b"\n")  # Half a surrogate pair becomes JSON's own escape.
    file.flush()
