"""Finds a text file's encoding, and reads its lines."""

import codecs
import re
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from modules.store.text_files import UnusableFileError
from modules.tables.code_pages import likeliest_code_page
from modules.tables.faults import MAX_ROW_CHARACTERS, TooLargeError

UNDECODED_PROBLEM = "It has bytes that are not valid in the file's encoding. Mend them, or set --encoding."
_SAMPLE_BYTES = 100_000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # It starts with the mark of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WORD = re.compile('[^ \t\n,;"]+')
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    is_guessed: bool = False

    def open(self) -> TextIO:
        """Every line end becomes LF, and a bad byte a surrogate, so that it spoils only its own row."""
        is_wide = self.encoding.startswith(("utf-16", "utf-32"))
        return self.path.open(encoding=self.encoding, errors="surrogatepass" if is_wide else "surrogateescape")

    def lines(self) -> Generator[str, None, None]:
        with self.open() as file:
            try:
                for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_ROW_CHARACTERS:
                        limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
                        raise TooLargeError(f"line {number} is longer than {limit}. Split it.")
                    # Files that were joined have a mark at each start, and DOS ends a file with Ctrl+Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a\0")
            except UnicodeError as error:
                raise UnusableFileError(
                    f"it is cut off, or it is not {self.encoding}. Save it again, or set --encoding."
                ) from error

    def notes(self) -> list[str]:
        note = f"The encoding was guessed to be {self.encoding}. If letters look wrong, set --encoding."
        return [note] if self.is_guessed else []


def check_encoding(name: str) -> str:
    """Python's own spelling of the name."""
    try:
        "a".encode(name)  # This also refuses codecs such as "hex".
    except (LookupError, ValueError) as error:
        raise UnusableFileError(f"--encoding {name[:40]!r} is unknown. Try utf-8, cp1252 or shift_jis.") from error
    return codecs.lookup(name).name


def as_text_file(path: Path, head: bytes, encoding: str | None) -> TextFile | None:
    """None for a binary file. A byte order mark is no guess, so it comes before the given `encoding`."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return TextFile(path, marked)
    if encoding in (None, "utf-16", "utf-32") and b"\0" in head and (wide := _guess_wide(head)):
        return TextFile(path, wide, is_guessed=True)
    if not _is_text(head.decode(encoding or "latin-1", "replace").rstrip("\0") or head.decode("latin-1")):
        return None
    if encoding is None and (code_page := _guess_code_page(path)):
        return TextFile(path, code_page, is_guessed=True)
    return TextFile(path, encoding or "utf-8")


def has_undecoded(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def replace_undecoded(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _is_text(head: str) -> bool:
    return len(_CONTROL.findall(head)) <= max(len(head) // 100, 2 if len(head) > 16 else 0)


def _guess_wide(head: bytes) -> str | None:
    found = chardet.detect(head, compat_names=False)["encoding"] or ""
    if not found.startswith(("utf-16", "utf-32")):
        # chardet needs many zero bytes, which Chinese or a short file lacks. The line ends tell as well.
        found = max(("utf-16-le", "utf-16-be"), key=lambda name: head.decode(name, "replace").count("\n"))
        if 2 * head.decode(found, "replace").count("\n") <= head.count(b"\n"):
            return None
    return found if _is_text(head.decode(found, "replace")) else None


def _guess_code_page(path: Path) -> str | None:
    """None for UTF-8, even with some damage. The first byte beyond ASCII may lie anywhere, so all lines are seen."""
    sample = bytearray()
    num_valid = num_invalid = 0
    with TextFile(path, "utf-8").open() as file:
        for line in iter(partial(file.readline, MAX_ROW_CHARACTERS), ""):
            if line.isascii():
                continue
            if not has_undecoded(line):
                num_valid += 1
                continue
            num_invalid += 1
            # English all around would drown a few foreign names.
            words = (word for word in _WORD.findall(line) if not word.isascii())
            sample += " ".join(words)[:_SAMPLE_BYTES].encode(errors="surrogateescape") + b"\n"
            if len(sample) >= _SAMPLE_BYTES:
                break
    if num_invalid <= 4 * num_valid:  # Text in a code page is seldom valid UTF-8 by chance.
        return None
    return likeliest_code_page(bytes(sample))
