"""Reads PDF, DOCX, HTML and e-mail files as rows, with the reader that chat attachments use."""

import asyncio
import json
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Mapping
from contextlib import aclosing
from itertools import islice
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.attachments import MAX_ATTACHMENT_BYTES, AttachmentText, read_document
from modules.extraction.tables.decoding import replace_undecoded
from modules.extraction.tables.table import Row
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from modules.store.files import UnusableFileError, read_bytes

_SANDBOX_LIMITS = SandboxLimits(seconds=120, memory_bytes=2 * 2**30, num_processes=1)
_FIRST_BATCH = 6  # Enough for a preview. Each batch starts a process, so later ones are larger.
_BATCH_GROWTH = 8


class Documents:
    """Parses each file once. A job reads its rows several times, so the texts wait in a nameless temporary file."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        """`paths` are by name, in the order in which their rows are read."""
        self._unread = dict(paths)
        self._places: dict[str, tuple[int, int]] = {}  # The offset and the size in the temporary file.
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def row(self, name: str) -> Row:
        """The first pass over the rows must be outside the event loop."""
        with self._lock:
            while name in self._unread:
                asyncio.run(self._parse(_FIRST_BATCH + _BATCH_GROWTH * len(self._places)))
            offset, size = self._places[name]
            self._file.seek(offset)
            (text, warning, page_starts), problem = json.loads(zlib.decompress(self._file.read(size)))
        shown = replace_undecoded(name)
        return Row(shown, {"file": shown, "text": text}, problem, page_starts={"text": page_starts}, warning=warning)

    async def _parse(self, count: int) -> None:
        async with aclosing(Sandbox(_SANDBOX_LIMITS)) as sandbox:
            for name, path in list(islice(self._unread.items(), count)):
                try:
                    outcome = await sandbox.run(_read, replace_undecoded(name), path.absolute())
                except SandboxError as error:
                    outcome = AttachmentText(""), f"Reading it {error}. Split it, or export it again."
                self._keep(name, zlib.compress(json.dumps(outcome).encode(), 1))

    def _keep(self, name: str, data: bytes) -> None:
        try:
            self._places[name] = self._file.seek(0, os.SEEK_END), self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"The documents' text cannot be kept in the temporary folder: {error.strerror}. Make room there."
            raise GramaryeError(ErrorCode.TOO_LARGE, message) from error
        del self._unread[name]


def _read(name: str, path: Path) -> tuple[AttachmentText, str | None]:
    """Returns the text, and the cause if there is none."""
    try:
        return read_document(name, read_bytes(path, MAX_ATTACHMENT_BYTES)), None
    except UnusableFileError as error:
        cause = str(error)
        return AttachmentText(""), cause[0].upper() + cause[1:]
