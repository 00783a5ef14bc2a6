"""Extracts the text of an attachment, or of a document for extraction: plain text, PDF, DOCX, HTML or e-mail.

A hostile file can be very slow to parse, so read it in a sandbox.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import PurePath
from typing import Any, NamedTuple

import anydoc
import pypdf
from lxml import etree

from modules.conversation.email_text import EmailReader, looks_like_email
from modules.conversation.html_text import html_text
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
_ISO_2022_SHIFT = "\x1b$"  # These encodings use only the bytes of ASCII.
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_EMAIL_SUFFIXES = (".eml", ".mht", ".mhtml")
_HEAD_BYTES = 8192
_MAX_EMAIL_DEPTH = 10
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")

_MAX_STAMP_CHARACTERS = 80  # A scanner adds its name, a date or a number to the picture of a page.
_PUSH_BUTTON = 1 << 16  # Bits in a PDF field's flags.
_PASSWORD = 1 << 13

_MAX_UNPACKED_BYTES = 200 * 2**20
_MAX_XML_BYTES = 80 * 2**20
_XML_SUFFIXES = (".xml", ".rels")
_HEADER_FOOTER_TITLES = {"hdr": "Page header:", "ftr": "Page footer:"}
_DOCX_ERRORS = (
    anydoc.ConvertError,
    etree.XMLSyntaxError,
    zipfile.BadZipFile,
    zlib.error,
    ValueError,
    LookupError,
    EOFError,
)


class AttachmentText(NamedTuple):
    text: str
    warning: str = ""  # Tells the user what was guessed or skipped. The text tells the model of each gap.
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
    """Saved chats hold it, as the place where the page's picture goes."""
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
        return AttachmentText(_joined([_read_docx(data)]))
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
    """Any other suffix, such as .txt or .php, says that the source itself is meant."""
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
    # A page in Unicode was often saved again with its old declaration.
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
        for number, page in enumerate(_pdf_pages(data), 1):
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


class _PdfPage(NamedTuple):
    text: str
    is_stamped_picture: bool = False  # Probably a scan, with no text but what the scanner added.


def _pdf_pages(data: bytes) -> Iterator[_PdfPage]:
    """Yields each page's text, followed by its form values and comments."""
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):  # Many PDFs only forbid changes, and need no password.
            raise UnusableFileError("it is encrypted. Save a copy without the password.")
        for number, page in enumerate(reader.pages, 1):
            text = page.extract_text().strip()
            annotations = [each.get_object() for each in page.annotations or ()]
            # The radio buttons of one field share a value, which is listed once.
            distinct = {id(_pdf_field(mark)): mark for mark in annotations if isinstance(mark, dict)}
            lines = [_annotation_text(mark) for mark in distinct.values()]
            if number == len(reader.pages) and not reader.get_fields():
                lines += _xfa_values(reader)
            whole = "\n".join(filter(None, [text, *lines]))
            yield _PdfPage(whole, bool(whole) and len(text) <= _MAX_STAMP_CHARACTERS and len(page.images) > 0)
    except UnusableFileError:
        raise
    except pypdf.errors.LimitReachedError as error:
        raise UnusableFileError("it unpacks to far more than a document needs. Print it to a new PDF.") from error
    except Exception as error:  # pypdf lets errors of any type escape from a damaged file.
        raise UnusableFileError(f"it is a damaged PDF ({str(error)[:200]}). Download or export it again.") from error


def _annotation_text(annotation: Any) -> str:
    """Returns a form field's value, a comment, or text that was typed onto the page."""
    kind = annotation.get("/Subtype")
    if kind == "/Widget":
        return _pdf_field_value(annotation)
    text = "" if kind in ("/Link", "/Popup") else _pdf_text(annotation.get("/Contents"))
    return text and f"{'Written on the page' if kind == '/FreeText' else 'Comment'}: {text}"


def _pdf_field_value(widget: Any) -> str:
    kind, flags = widget.get_inherited("/FT"), int(widget.get_inherited("/Ff", 0))
    if kind == "/Sig" or flags & (_PUSH_BUTTON if kind == "/Btn" else _PASSWORD):
        return ""
    value, options = widget.get_inherited("/V"), widget.get_inherited("/Opt", ())
    if kind == "/Btn":
        state = _pdf_text(value).removeprefix("/")
        is_index = state.isdecimal() and int(state) < len(options)
        answer = "not ticked" if state in ("", "Off") else _pdf_text(options[int(state)]) if is_index else state
    else:  # A list stores a code for each option, along with the label that it shows.
        pairs = (pair for option in options if isinstance(pair := option.get_object(), list))
        shown = {_pdf_text(pair[0]): _pdf_text(pair[-1]) for pair in pairs}
        answer = ", ".join(
            shown.get(code, code) for code in map(_pdf_text, value if isinstance(value, list) else [value])
        )
    field = _pdf_field(widget)
    return answer and f"{_pdf_text(field.get('/TU')) or _pdf_field_name(field) or 'Form field'}: {answer}"


def _pdf_field(widget: Any) -> Any:
    is_one_of_several = widget.get("/Subtype") == "/Widget" and "/T" not in widget and "/Parent" in widget
    return widget["/Parent"] if is_one_of_several else widget


def _pdf_field_name(field: Any) -> str:
    parent = _pdf_field_name(field["/Parent"]) if "/Parent" in field else ""
    return ".".join(filter(None, [parent, _pdf_text(field.get("/T"))]))


def _xfa_values(reader: pypdf.PdfReader) -> list[str]:
    """An XFA form, which only Adobe Reader draws, stores its values as XML."""
    if not (datasets := (reader.xfa or {}).get("datasets")):
        return []
    root = etree.fromstring(datasets, etree.XMLParser(resolve_entities=False))
    leaves = (each for each in root.iterfind("{*}data//*") if (each.text or "").strip())
    return [f"{etree.QName(each).localname}: {each.text.strip()}" for each in leaves]


def _pdf_text(value: Any) -> str:
    value = value if value is None else value.get_object()
    if isinstance(value, pypdf.generic.StreamObject):
        value = pypdf.generic.create_string_object(value.get_data())
    return value.strip() if isinstance(value, str) else str(value) if isinstance(value, int | float) else ""


def _read_docx(data: bytes) -> str:
    """Converts the document to Markdown with anydoc."""
    try:
        parts = _docx_xml_parts(data)
        _rewrite_as_text(list(parts.values()))
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, etree.tostring(part, encoding="utf-8"))
        return anydoc.to_markdown_bytes(output.getvalue(), "docx").strip()
    except anydoc.ResourceLimitError as error:
        raise UnusableFileError(f"it is too large to read ({error.limit}). Split it.") from error
    except (*_DOCX_ERRORS, RuntimeError) as error:  # zipfile raises RuntimeError for a password or an unknown method.
        raise UnusableFileError(f"it is a damaged DOCX ({str(error)[:200]}). Save it again.") from error


def _docx_xml_parts(data: bytes) -> dict[str, Any]:
    """Returns the parsed parts by name. Declared sizes can be trusted, since zipfile never unpacks more."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if not any(member.filename.startswith("word/") for member in members):
            raise UnusableFileError("it is an archive, a spreadsheet or the like. Export it as text, CSV, PDF or DOCX.")
        parts = [member for member in members if member.filename.endswith(_XML_SUFFIXES) and member.file_size]
        xml_bytes = sum(member.file_size for member in parts)
        if xml_bytes > _MAX_XML_BYTES or sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
            limits = f"{_MAX_UNPACKED_BYTES >> 20} MiB, or {_MAX_XML_BYTES >> 20} MiB of XML"
            raise UnusableFileError(f"it unpacks to more than the limit of {limits}. Split it.")
        parser = etree.XMLParser(resolve_entities=False)
        return {member.filename: etree.fromstring(archive.read(member), parser) for member in parts}


def _rewrite_as_text(parts: Sequence[Any]) -> None:
    """Rewrites as ordinary text what anydoc would silently drop.

    That is page headers and footers, comments, check boxes and drop-down lists, table rows in content controls, words
    with ruby, and non-breaking hyphens, without which 10-12 would read 1012.
    """
    comments = {_attribute(each, "id"): each for part in parts for each in part.iterfind("{*}comment")}
    for part in parts:
        # Content controls are unwrapped, since one may hold a table's row or cell. Ruby keeps its base text.
        etree.strip_elements(part, "{*}sdtPr", "{*}sdtEndPr", "{*}rubyPr", "{*}rt")
        for ruby in list(part.iter("{*}ruby")):
            _replace_with_text(ruby, _xml_text(ruby))
        etree.strip_tags(part, "{*}sdt", "{*}sdtContent")
        for hyphen in list(part.iter("{*}noBreakHyphen")):
            _replace_with_text(hyphen, "-")
        for field in part.findall(".//{*}fldChar/{*}ffData/*"):
            if answer := _word_field_value(field):
                field.getparent().getparent().addprevious(_new_text(field, answer))
        for mark in list(part.iter("{*}commentReference")):
            if (comment := comments.get(_attribute(mark, "id"))) is not None:
                words = " ".join(map(_xml_text, comment.iter("{*}p")))
                _replace_with_text(mark, f" (Comment by {_attribute(comment, 'author') or 'a reader'}: {words})")
    for body in (body for part in parts if _local_name(part) == "document" for body in part.iterfind("{*}body")):
        _append_headers_and_footers(body, parts)


def _append_headers_and_footers(body: Any, parts: Sequence[Any]) -> None:
    """Appends each distinct one once, since every section has its own and they mostly repeat."""
    for kind, title in _HEADER_FOOTER_TITLES.items():
        for words, header_or_footer in {_xml_text(part): part for part in parts if _local_name(part) == kind}.items():
            if words.strip():
                paragraph = etree.SubElement(body, _tag(body, "p"))
                etree.SubElement(paragraph, _tag(body, "r")).append(_new_text(body, title))
                # A link's target is an id, which would mean something else in the body.
                etree.strip_tags(header_or_footer, "{*}hyperlink")
                body.extend(header_or_footer)


def _word_field_value(field: Any) -> str:
    """Returns the value of a check box or a drop-down list."""
    chosen = field.find("{*}checked"), field.find("{*}result"), field.find("{*}default")
    value = next((_attribute(each, "val") or "1" for each in chosen if each is not None), "0")
    if _local_name(field) == "checkBox":
        return "☐" if value in ("0", "false", "off") else "☒"
    entries = field.findall("{*}listEntry")
    return _attribute(entries[int(value)], "val") if entries else ""


def _replace_with_text(element: Any, text: str) -> None:
    element.getparent().replace(element, _new_text(element, text))


def _new_text(beside: Any, text: str) -> Any:
    element = etree.Element(_tag(beside, "t"), {"{http://www.w3.org/XML/1998/namespace}space": "preserve"})
    element.text = text
    return element


def _xml_text(element: Any) -> str:
    return "".join(element.itertext("{*}t", with_tail=False))


def _attribute(element: Any, name: str) -> str:
    return str(element.get(_tag(element, name), ""))


def _local_name(element: Any) -> str:
    return str(etree.QName(element).localname)


def _tag(beside: Any, name: str) -> str:
    """Returns a tag in the namespace of `beside`, which differs in Strict DOCX."""
    return str(etree.QName(etree.QName(beside).namespace, name))
