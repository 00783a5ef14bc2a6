"""Reads PDF, DOCX, HTML and e-mail files as rows, with the reader that chat attachments use.

A picture, and each scanned page of a PDF, is a row of its own.
"""

import asyncio
import json
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.attachments import MAX_ATTACHMENT_BYTES, AttachmentText, read_document
from modules.conversation.pictures import is_picture
from modules.extraction.tables.decoding import replace_undecoded
from modules.extraction.tables.picture_files import picture_row
from modules.extraction.tables.signatures import read_head
from modules.extraction.tables.table import PictureFile, Row
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.store.files import UnusableFileError, read_bytes

_SANDBOX_LIMITS = SandboxLimits(seconds=120, memory_bytes=2 * 2**30, num_processes=1)
_FIRST_BATCH = 6  # Enough for a preview. Each batch starts a process, so later ones are larger.
_BATCH_GROWTH = 8
_FIND_PICTURES = "modules.extraction.tables.scans:find_pictures"  # By name, so that the server does not load PDFium.


class FoundPictures(NamedTuple):
    digest: str = ""
    pages: list[int | None] | None = None  # The pages that are pictures. A single-picture file has [None].
    has_text: bool = False
    problem: str | None = None


class Documents:
    """Parses each file once. A job reads its rows several times, so the texts are cached in a temporary file."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        """`paths` are by name, in the order in which their rows are read."""
        self._paths, self._unread = paths, dict(paths)
        self._places: dict[str, tuple[int, int]] = {}  # The offset and the size in the temporary file.
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def rows(self, name: str) -> Iterator[Row]:
        """The file's text, if it has any, and then its pictures. The first pass must be outside the event loop."""
        row, found = self._parsed(name)
        if not found.pages:
            yield row
            return
        if found.has_text:
            count = "1 scanned page" if len(found.pages) == 1 else f"{len(found.pages):,} scanned pages"
            yield replace(
                row, warning=f"{row.place} has {count}. Each has a record of its own, after that of the text."
            )
        for page in found.pages:
            picture = picture_row(row.place, PictureFile(self._paths[name], found.digest, page))
            yield replace(picture, problem=found.problem and _sentence(found.problem))

    def text_row(self, name: str) -> Row:
        """The whole file as one text, with a note in place of each scanned page."""
        return self._parsed(name)[0]

    def _parsed(self, name: str) -> tuple[Row, FoundPictures]:
        with self._lock:
            while name in self._unread:
                asyncio.run(self._parse(_FIRST_BATCH + _BATCH_GROWTH * len(self._places)))
            offset, size = self._places[name]
            self._file.seek(offset)
            (text, warning, page_starts), problem, found = json.loads(zlib.decompress(self._file.read(size)))
        shown = replace_undecoded(name)
        row = Row(shown, {"file": shown, "text": text}, problem, page_starts={"text": page_starts}, warning=warning)
        return row, FoundPictures(*found)

    async def _parse(self, count: int) -> None:
        async with aclosing(Sandbox(_SANDBOX_LIMITS)) as sandbox:
            for name, path in list(islice(self._unread.items(), count)):
                outcome = await _read_in(sandbox, replace_undecoded(name), path.absolute())
                self._keep(name, zlib.compress(json.dumps(outcome).encode(), 1))

    def _keep(self, name: str, data: bytes) -> None:
        try:
            self._places[name] = self._file.seek(0, os.SEEK_END), self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"The documents' text cannot be kept in the temporary folder: {error.strerror}. Make room there."
            raise GramaryeError(ErrorCode.TOO_LARGE, message) from error
        del self._unread[name]


async def _read_in(sandbox: Sandbox, name: str, path: Path) -> tuple[AttachmentText, str | None, FoundPictures]:
    try:
        text, problem, kind = await sandbox.run(_read, name, path)
        found = await sandbox.run(_FIND_PICTURES, path) if kind else FoundPictures()
    except SandboxError as error:
        return AttachmentText(""), f"Reading it {error}. Split it, or export it again.", FoundPictures()
    # If a PDF cannot be rendered, the text's own problem or warning already says what is missing.
    return text, problem, FoundPictures() if found.problem and kind == "pdf" else found


def _read(name: str, path: Path) -> tuple[AttachmentText, str | None, Literal["picture", "pdf"] | None]:
    """Returns the text, the cause if there is none, and the kind of file if it may have pictures to show."""
    head = b""
    with suppress(OSError):  # The full read below reports the error.
        head = read_head(path)
    if is_picture(head):
        return AttachmentText(""), "It is a picture, where text is needed.", "picture"
    try:
        text, problem = read_document(name, read_bytes(path, MAX_ATTACHMENT_BYTES)), None
    except UnusableFileError as error:
        text, problem = AttachmentText(""), _sentence(str(error))
    has_gaps = b"%PDF-" in head[:1024] and (text.warning or problem)
    return text, problem, "pdf" if has_gaps else None


def _sentence(cause: str) -> str:
    return cause[0].upper() + cause[1:]
