"""File access for the whole store: atomic writes, size-limited reads, text decoding and safe YAML parsing."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import chardet
import yaml

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.paths import SCRATCH_SUFFIX
from modules.store.quota import charge_file, stored_size

SafeLoader = type[yaml.SafeLoader] | type[yaml.CSafeLoader]

_MAX_YAML_DEPTH = 10
# The encodings that editors and spreadsheets save. Rarer ones would only add wrong guesses.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "mac-roman"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
)


class UnusableFileError(Exception):
    """A file cannot be read. The message completes "FILE cannot be used: " with the cause and the fix."""


@contextmanager
def reporting_unusable(file_name: str, code: ErrorCode = ErrorCode.INVALID_PARAMETER) -> Iterator[None]:
    """Turns an UnusableFileError into a GramaryeError that names the file."""
    try:
        yield
    except UnusableFileError as error:
        raise GramaryeError(code, f"{file_name[:250]} cannot be used: {error}") from error


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with open_atomically(path, mode) as file:
        file.write(data)


@contextmanager
def open_atomically(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a file for writing so that a crash leaves either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(8)}{SCRATCH_SUFFIX}")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        charge_file(path, stored_size(scratch) - stored_size(path))
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class DecodedText(NamedTuple):
    text: str
    encoding: str


def read_text(path: Path, max_bytes: int) -> str:
    return decode_text(read_bytes(path, max_bytes)).text


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UnusableFileError(f"{error.strerror}. Check that it is a file that you may read.") from error
    if len(data) > max_bytes:
        raise UnusableFileError(f"it is larger than the limit of {max_bytes:,} bytes. Shorten it.")
    return data


def decode_text(data: bytes) -> DecodedText:
    encoding = detect_encoding(data)
    try:
        return DecodedText(data.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        raise UnusableFileError("it is not text, or its text is damaged. Save it as UTF-8.") from error


def decode_declared(data: bytes, charset: str) -> str:
    """Raises as `bytes.decode` does. Mail and web pages say Latin-1 for Windows-1252, which has the euro sign."""
    return data.decode("cp1252" if charset.lower() in ("iso-8859-1", "latin1") else charset)


def detect_encoding(data: bytes) -> str:
    """Returns the name of a Python codec.

    chardet finds none for text that has control characters or starts like a binary format, as "BMW" does.
    """
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def parse_yaml_map(text: str, format_hint: str) -> dict[str, object]:
    """Parses a YAML mapping and normalizes its keys. `format_hint` ends each error message."""
    return as_mapping(parse_yaml(text, format_hint), format_hint)


def parse_yaml(
    text: str, format_hint: str, max_depth: int = _MAX_YAML_DEPTH, loader: SafeLoader = yaml.SafeLoader
) -> object:
    try:
        _check_structure(text, format_hint, max_depth, loader)
        document = yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise UnusableFileError(f"{place} is not valid YAML ({error.problem}). {format_hint}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # Bad tags raise all these.
        raise UnusableFileError(f"it is not valid YAML. {format_hint}") from error
    return {} if document is None else document


def as_mapping(document: object, format_hint: str) -> dict[str, object]:
    if not isinstance(document, dict):
        raise UnusableFileError(f"it holds no named values. {format_hint}")
    return {normalize_key(name): value for name, value in document.items()}


def normalize_key(name: object) -> str:
    """Turns "Top K" or "top-k" into "top_k"."""
    return "_".join(str(name).lower().replace("-", " ").split())


def _check_structure(text: str, format_hint: str, max_depth: int, loader: SafeLoader) -> None:
    """Refuses aliases, which can expand to gigabytes, and deep nesting, which is slow to parse."""
    depth = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > max_depth:
            raise UnusableFileError(f"it is nested more than {max_depth} levels deep. {format_hint}")
        if isinstance(event, yaml.AliasEvent):
            raise UnusableFileError("it has a YAML alias (a value that starts with *). Write it out, or quote the *.")
