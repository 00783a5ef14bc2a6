"""How a row refers to a picture: its `file` cell names the file and the page, and its `text` cell has a digest.

So a record holds no pixels, and a changed file is a changed row.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from modules.contracts.pictures import Picture
from modules.conversation.picture_reader import PictureFileReader
from modules.extraction.tables.table import PictureFile, Row
from modules.store.files import reporting_unusable

PICTURE_COLUMN = "text"
_REFERENCE = re.compile(r"\[picture(?: of page ([1-9][0-9]{0,8}))? #([0-9a-f]{16})\]")
_READ = "modules.extraction.tables.scans:read_picture"  # By name, so that the server does not load PDFium.


def file_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def picture_row(name: str, file: PictureFile) -> Row:
    shown = f"{name}#page={file.page}" if file.page else name
    reference = f"[picture of page {file.page} #{file.digest}]" if file.page else f"[picture #{file.digest}]"
    return Row(shown, {"file": shown, PICTURE_COLUMN: reference}, picture=file)


def is_reference(cell: object) -> bool:
    return isinstance(cell, str) and _REFERENCE.fullmatch(cell) is not None


def shows_picture(values: Mapping[str, Any]) -> bool:
    """Whether a record's input, or an example's, stands for a picture."""
    return is_reference(values.get(PICTURE_COLUMN))


async def picture_of(values: Mapping[str, Any], source: Path, reader: PictureFileReader, user: str) -> Picture | None:
    """The picture that a record's input stands for, if any. `source` is the job's input, a folder or a file.

    Raises a GramaryeError if the file is gone or has changed.
    """
    if not (found := _REFERENCE.fullmatch(str(values.get(PICTURE_COLUMN)))):
        return None
    name = str(values.get("file")).removesuffix(f"#page={found[1]}")
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:  # A folder scan never gives such a name, so a user wrote it.
        return None
    file = PictureFile(source / relative if source.is_dir() else source, found[2], int(found[1] or 0) or None)
    return await read_picture(file, name, reader, user)


async def read_picture(file: PictureFile, name: str, reader: PictureFileReader, user: str) -> Picture:
    with reporting_unusable(name):
        return await reader.decode(_READ, file._replace(path=file.path.absolute()), name, user=user)
