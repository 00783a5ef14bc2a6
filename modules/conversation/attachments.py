"""The text of a file that is attached to a message. A hostile file can be slow to parse: call it in a sandbox."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from modules.conversation.pdf_files import read_pdf
from modules.conversation.word_files import read_docx
from modules.store.text_files import UnusableFileError, decode_text, detect_encoding, reporting_unusable

MAX_ATTACHMENT_BYTES = 50 * 2**20
MAX_ATTACHMENT_CHARACTERS = 2_000_000
_KINDS = "Attach text, PDF or DOCX."
_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp(hei|avi|mif)", re.S
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # Also the wrapper of a DOCX with a password.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")


class Reading(NamedTuple):
    text: str
    warning: str = ""  # What was guessed or not read, for the user. The text tells the model of each gap.


def read_with_warning(file_name: str, data: bytes) -> Reading:
    """The content decides how it is read, not the ending."""
    with reporting_unusable(file_name):
        if len(data) > MAX_ATTACHMENT_BYTES:
            raise UnusableFileError(f"it is larger than the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB. Attach a part.")
        reading = _read(file_name, data)
        if not reading.text.strip():
            raise UnusableFileError("it has no text. Check that it is the right file.")
    return reading


def _read(file_name: str, data: bytes) -> Reading:
    if _PICTURE.match(data):
        raise UnusableFileError(f"it is a picture, and models here read only text. {_KINDS}")
    if data.startswith(_OLD_OFFICE):
        raise UnusableFileError("it has a password or is in an old Office format. Save it as DOCX or PDF without one.")
    if data.startswith(b"PK\3\4"):
        return Reading(_joined([read_docx(data)]))
    if _PDF.match(data) or (file_name.lower().endswith(".pdf") and b"%PDF-" in data[:1024]):
        return _read_pages(file_name, data)
    if data and file_name.lower().endswith((".pdf", ".docx")):
        raise UnusableFileError("it is damaged, or not what its ending says. Download or export it again.")
    return Reading(_joined([_read_text(data)]), _encoding_warning(file_name, data))


def _encoding_warning(file_name: str, data: bytes) -> str:
    if (encoding := detect_encoding(data)).startswith(("ascii", "utf")):
        return ""
    return f"The encoding of {file_name} was guessed to be {encoding}. If letters look wrong, save it as UTF-8."


def _read_text(data: bytes) -> str:
    try:
        text = decode_text(data)
    except UnusableFileError as error:
        raise UnusableFileError(f"it is a binary file, or its text is damaged. {_KINDS}") from error
    if "\0" in text or len(_CONTROL.findall(text)) > len(text) // 100:
        raise UnusableFileError(f"it is a binary file. {_KINDS}")
    return text


def _read_pages(file_name: str, data: bytes) -> Reading:
    empty: list[int] = []
    pictures: list[int] = []
    with_text: list[int] = []

    def pieces() -> Iterator[str]:
        for number, page in enumerate(read_pdf(data), 1):
            (with_text if page.text else empty).append(number)
            if number > 1:
                yield ""
            if page.is_stamped_picture:
                pictures.append(number)
                yield f"[Page {number} has little text beside a picture, which could not be read.]"
            yield page.text or f"[Page {number} has no text. It may be a scan, which could not be read.]"

    text = _joined(pieces())
    if not with_text:
        raise UnusableFileError("it has no text, so it is probably a scan. Run OCR on it first.")
    gaps = {"no text": empty, "little text beside a picture": pictures}
    found = ", and ".join(f"{what} on {_pages(numbers)}" for what, numbers in gaps.items() if numbers)
    return Reading(text, found and f"{file_name} has {found}. The model cannot read a scan: run OCR on it first.")


def _pages(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"page{'s' * (len(numbers) > 1)} {spans}"


def _joined(pieces: Iterable[str]) -> str:
    kept, length = [], -1
    for piece in pieces:
        kept.append(piece.replace("\r\n", "\n").replace("\r", "\n"))
        length += len(kept[-1]) + 1
        if length > MAX_ATTACHMENT_CHARACTERS:
            raise UnusableFileError(f"it has more than {MAX_ATTACHMENT_CHARACTERS:,} characters. Attach a part.")
    return "\n".join(kept).replace("\0", "").encode(errors="replace").decode()  # A PDF's fonts can map to anything.
