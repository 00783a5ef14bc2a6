"""Tells binary formats apart by their first bytes."""

from pathlib import Path

_HEAD_BYTES = 8192
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PAR1\x15": "a Parquet file",
    b"SQLite format 3\0": "an SQLite database",
    b"\x1f\x8b": "packed with gzip",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
    b"\xfd7zXZ": "packed with xz",
    b"7z\xbc\xaf": "packed with 7-Zip",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
}


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_old_office(head: bytes) -> bool:
    """True for XLS files, and for any Office file with a password."""
    return head.startswith(b"\xd0\xcf\x11\xe0")


def other_format(head: bytes) -> str | None:
    """Names a format that is known but is no table, in words that follow "it is"."""
    return next((name for start, name in _OTHER_FORMATS.items() if head.startswith(start)), None)
