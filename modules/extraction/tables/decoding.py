"""Streams the lines of a text file, which may be too large to decode whole."""

import codecs
import re
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from modules.extraction.tables.table import MAX_ROW_CHARACTERS, TooLargeError
from modules.store.files import UnusableFileError, detect_encoding

UNDECODED_PROBLEM = "It has bytes that are not valid in the file's encoding. Mend them, or set --encoding."
_SAMPLE_BYTES = 200_000
_BLOCK_BYTES = 4096
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # First, since it starts with the BOM of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WIDE = ("utf-16", "utf-32")
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    is_guessed: bool = False

    @property
    def has_legacy_encoding(self) -> bool:
        return not self.encoding.startswith("utf-")

    def open(self) -> TextIO:
        """Line ends become LF. An invalid byte becomes a surrogate, so that it spoils only its own row."""
        is_wide = self.encoding.startswith(_WIDE)
        return self.path.open(encoding=self.encoding, errors="surrogatepass" if is_wide else "surrogateescape")

    def lines(self) -> Generator[str, None, None]:
        with self.open() as file:
            try:
                for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_ROW_CHARACTERS:
                        limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
                        raise TooLargeError(f"line {number} is longer than {limit}. Split it.")
                    # Concatenated files have a BOM at each start, and DOS ends a file with Ctrl+Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a\0")
            except UnicodeError as error:
                raise UnusableFileError(
                    f"it is cut off, or it is not {self.encoding}. Save it again, or set --encoding."
                ) from error

    def notes(self) -> list[str]:
        note = f"The encoding was guessed to be {self.encoding}. If letters look wrong, set --encoding."
        return [note] if self.is_guessed else []


def check_encoding(name: str) -> str:
    """Returns Python's canonical name for the encoding."""
    try:
        "a".encode(name)  # This also refuses codecs such as "hex".
    except (LookupError, ValueError) as error:
        raise UnusableFileError(f"--encoding {name[:40]!r} is unknown. Try utf-8, cp1252 or shift_jis.") from error
    return codecs.lookup(name).name


def as_text_file(path: Path, head: bytes, encoding: str | None) -> TextFile | None:
    """Returns None for a binary file. A byte order mark is certain, so it overrides the given `encoding`."""
    if from_bom := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return TextFile(path, from_bom)
    if encoding is None or encoding in _WIDE:  # These two names leave the byte order open.
        found = detect_encoding(head) if b"\0" in head else ""
        if not found.startswith(_WIDE):
            found = detect_encoding(_non_ascii_sample(path))
        file = TextFile(path, found, is_guessed=not found.startswith("utf-8"))
    else:
        file = TextFile(path, encoding)
    return file if _is_text(head.decode(file.encoding, "replace").rstrip("\0") or head.decode("latin-1")) else None


def has_undecoded(text: str) -> bool:
    """Whether the text has surrogates, which stand for bytes that could not be decoded."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def replace_undecoded(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _is_text(head: str) -> bool:
    return len(_CONTROL.findall(head)) <= max(len(head) // 100, 2 if len(head) > 16 else 0)


def _non_ascii_sample(path: Path) -> bytes:
    """Collects non-ASCII lines from anywhere in the file, since only those tell encodings apart."""
    sample = b"\n"  # Otherwise chardet would take a first column named BMI for the start of a bitmap.
    with path.open("rb") as file:
        while len(sample) < _SAMPLE_BYTES and (block := file.read(_BLOCK_BYTES) + file.readline(_SAMPLE_BYTES)):
            if not block.isascii():
                sample += block
    # One damaged line in a UTF-8 file should fail alone, and not change the guess for all the others.
    lines = [line for line in sample.splitlines() if not line.isascii()]
    intact = [line for line in lines if not has_undecoded(line.decode(errors="surrogateescape"))]
    return b"\n".join(intact) if 5 * len(intact) >= len(lines) else sample
