"""Extracts the text of an attachment, or of a document for extraction: plain text, PDF, DOCX, HTML or e-mail.

A hostile file can be very slow to parse, so read it in a sandbox.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from modules.conversation.docx_text import docx_text
from modules.conversation.email_text import EmailReader, looks_like_email
from modules.conversation.html_text import html_text
from modules.conversation.pdf_text import pdf_pages
from modules.store.files import UnusableFileError, decode_declared, decode_text, reporting_unusable

MAX_ATTACHMENT_BYTES = 50 * 2**20
MAX_ATTACHMENT_CHARACTERS = 2_000_000
_KINDS = "Use text, PDF, DOCX, HTML or e-mail."
_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp(hei|avi|mif)", re.S
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # Also the wrapper of a DOCX with a password.
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype\s+html|html[\s>])", re.I)
_HTML_CHARSET = re.compile(rb"<(?:meta\s[^>]*?charset|\?xml\s[^>]*?encoding)\s*=\s*[\"']?([\w-]+)", re.I)
_ISO_2022_SHIFT = "\x1b$"  # ISO-2022 text uses only ASCII bytes, so it looks like valid UTF-8.
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_EMAIL_SUFFIXES = (".eml", ".mht", ".mhtml")
_HEAD_BYTES = 8192
_MAX_EMAIL_DEPTH = 10
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")


class AttachmentText(NamedTuple):
    text: str
    warning: str = ""  # Tells the user what was guessed or skipped. For the model, each gap is noted in `text`.
    page_starts: tuple[int, ...] = ()  # Where each page of a PDF begins in the text.


def read_attachment(file_name: str, data: bytes) -> AttachmentText:
    with reporting_unusable(file_name):
        return read_document(file_name, data)


def read_attachment_and_scans(file_name: str, data: bytes, max_scans: int | None) -> tuple[AttachmentText, list[int]]:
    """Also returns the numbers of a PDF's first scanned pages. `max_scans` is None for a model that cannot see.

    The text has a `page_heading` for each of them, and is empty if there is nothing else.
    """
    if max_scans is None or not _is_pdf(file_name, data):
        return read_attachment(file_name, data), []
    with reporting_unusable(file_name):
        _check_size(data)
        return _read_pdf(file_name, data, max_scans)


def page_heading(number: int) -> str:
    """Marks where a scanned page's picture goes. Saved chats contain this text, so it must not change."""
    return f"[Page {number}]"


def read_document(file_name: str, data: bytes, depth: int = 0) -> AttachmentText:
    """Raises an UnusableFileError. `depth` counts the e-mails that the file is inside."""
    _check_size(data)
    attachment = _read_by_content(file_name, data, depth)
    if not attachment.text.strip():
        raise UnusableFileError("it has no text. Check that it is the right file.")
    return attachment


def is_document(file_name: str, head: bytes) -> bool:
    """Whether a file that begins with `head` is meant as a PDF, a DOCX, a web page or an e-mail."""
    is_known = _PDF.match(head) or _is_html(file_name, head) or _is_email(file_name, head)
    return bool(is_known) or _suffix(file_name) in (".pdf", ".docx")


def _check_size(data: bytes) -> None:
    if len(data) > MAX_ATTACHMENT_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB. Split it.")


def _read_by_content(file_name: str, data: bytes, depth: int) -> AttachmentText:
    if _PICTURE.match(data):
        raise UnusableFileError(f"it is a picture, where text is needed. {_KINDS}")
    if data.startswith(_OLD_OFFICE):
        raise UnusableFileError("it has a password or is in an old Office format. Save it as DOCX or PDF without one.")
    if data.startswith(b"PK\3\4"):
        return AttachmentText(_joined([docx_text(data)]))
    if _is_pdf(file_name, data):
        return _read_pdf(file_name, data)[0]
    if data and file_name.lower().endswith((".pdf", ".docx")):
        raise UnusableFileError("it is damaged, or not what its ending says. Download or export it again.")
    if _is_email(file_name, data[:_HEAD_BYTES]):
        return _read_email(file_name, data, depth)
    if _is_html(file_name, data[:_HEAD_BYTES]):
        return _read_html(file_name, data)
    text, warning = _decoded(file_name, data)
    return AttachmentText(_joined([text]), warning)


def _is_pdf(file_name: str, data: bytes) -> bool:
    return bool(_PDF.match(data)) or (file_name.lower().endswith(".pdf") and b"%PDF-" in data[:1024])


def _is_html(file_name: str, head: bytes) -> bool:
    """A file with any other suffix, such as .txt or .php, is read as source text even if it holds HTML."""
    suffix = _suffix(file_name)
    return suffix in _HTML_SUFFIXES or (not suffix and _HTML.match(head) is not None)


def _is_email(file_name: str, head: bytes) -> bool:
    suffix = _suffix(file_name)
    return suffix in _EMAIL_SUFFIXES or (suffix not in (".txt", ".patch") and looks_like_email(head))


def _suffix(file_name: str) -> str:
    return PurePath(file_name).suffix.lower()


def _joined(pieces: Iterable[str]) -> str:
    kept, length = [], -1
    for piece in pieces:
        kept.append(piece.replace("\r\n", "\n").replace("\r", "\n"))
        length += len(kept[-1]) + 1
        if length > MAX_ATTACHMENT_CHARACTERS:
            raise UnusableFileError(f"it has more than {MAX_ATTACHMENT_CHARACTERS:,} characters. Split it.")
    return "\n".join(kept).replace("\0", "").encode(errors="replace").decode()  # A PDF's fonts can map to anything.


def _decoded(file_name: str, data: bytes) -> tuple[str, str]:
    """Returns the text, and a warning if its encoding was guessed."""
    try:
        text, encoding = decode_text(data)
    except UnusableFileError as error:
        raise UnusableFileError(f"it is a binary file, or its text is damaged. {_KINDS}") from error
    if "\0" in text or len(_CONTROL.findall(text)) > len(text) // 100:
        raise UnusableFileError(f"it is a binary file. {_KINDS}")
    warning = f"The encoding of {file_name} was guessed to be {encoding}. If letters look wrong, save it as UTF-8."
    return text, "" if encoding.startswith(("ascii", "utf")) else warning


def _read_html(file_name: str, data: bytes) -> AttachmentText:
    source, warning = _decoded(file_name, data)
    is_unicode = not warning and _ISO_2022_SHIFT not in source
    # The declared charset is ignored for Unicode text, since a re-saved page often keeps its old declaration.
    if not is_unicode and (declared := _HTML_CHARSET.search(data, 0, _HEAD_BYTES)):
        with suppress(LookupError, ValueError):
            source, warning = decode_declared(data, declared[1].decode()), ""
    return AttachmentText(_joined([html_text(source)]), warning)


def _read_email(file_name: str, data: bytes, depth: int) -> AttachmentText:
    too_deep = UnusableFileError("its messages are nested too deeply. Save the one that you need by itself.")
    if depth >= _MAX_EMAIL_DEPTH:
        raise too_deep
    warnings = []

    def read_file(name: str, content: bytes) -> str:
        attachment = read_document(name, content, depth + 1)
        warnings.append(attachment.warning)
        return attachment.text

    reader = EmailReader(read_file)
    try:
        text = _joined(f"{paragraph}\n" for paragraph in reader.read(data)).strip()
    except RecursionError as error:
        raise too_deep from error
    warnings.append(f"{file_name} was not read in full: {'; '.join(reader.gaps[:5])}." if reader.gaps else "")
    return AttachmentText(text, " ".join(filter(None, warnings)))


def _read_pdf(file_name: str, data: bytes, max_scans: int | None = None) -> tuple[AttachmentText, list[int]]:
    scans: list[int] = []
    empty: list[int] = []
    pictures: list[int] = []
    with_text: list[int] = []
    starts = [0]

    def pieces() -> Iterator[str]:
        for number, page in enumerate(pdf_pages(data), 1):
            lines = [page.text]
            if page.text:
                with_text.append(number)
            if (page.is_stamped_picture or not page.text) and len(scans) < (max_scans or 0):
                scans.append(number)
                lines.insert(0, page_heading(number))
            elif not page.text:
                empty.append(number)
                lines = [f"[Page {number} has no text. It may be a scan, which could not be read.]"]
            elif page.is_stamped_picture:
                pictures.append(number)
                lines.insert(0, f"[Page {number} has little text beside a picture, which could not be read.]")
            shown = "\n" * (number > 1) + _joined(filter(None, lines))
            starts.append(starts[-1] + len(shown) + 1)
            yield shown

    text = _joined(pieces())
    if not (with_text or scans):
        advice = "Send it in a message with fewer pictures." if max_scans == 0 else "Run OCR on it first."
        raise UnusableFileError(f"it has no text, so it is probably a scan. {advice}")
    gaps = {"no text": empty, "little text beside a picture": pictures}
    found = ", and ".join(f"{what} on {_page_ranges(numbers)}" for what, numbers in gaps.items() if numbers)
    advice = "The model cannot read a scan: run OCR on it first."
    if max_scans is not None:
        advice = "The message has no room for more pictures, so these are left out. Send them in another file."
    warning = found and f"{file_name} has {found}. {advice}"
    return AttachmentText(text if with_text or empty else "", warning, tuple(starts[:-1])), scans


def _page_ranges(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    spans = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"page{'s' * (len(numbers) > 1)} {spans}"
