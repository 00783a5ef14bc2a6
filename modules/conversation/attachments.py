"""The text of a file that is attached to a message. A hostile file can be slow to parse: call it in a sandbox."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import anydoc
import pypdf
from lxml import etree

from modules.store.files import UnusableFileError, decode_text, detect_encoding, reporting_unusable

_MAX_STAMP_CHARACTERS = 80  # A scanner adds its name, a date or a number to the picture of a page.
_PUSH_BUTTON, _PASSWORD = 1 << 16, 1 << 13  # Among a field's flags.

MAX_UNPACKED_BYTES = 200 * 2**20
MAX_XML_BYTES = 80 * 2**20
_XML_ENDINGS = (".xml", ".rels")
_MARGINS = {"hdr": "Page header:", "ftr": "Page footer:"}
_DAMAGE = (anydoc.ConvertError, etree.XMLSyntaxError, zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError)

MAX_ATTACHMENT_BYTES = 50 * 2**20
MAX_ATTACHMENT_CHARACTERS = 2_000_000
_KINDS = "Attach text, PDF or DOCX."
_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*|....ftyp(hei|avi|mif)", re.S
)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # Also the wrapper of a DOCX with a password.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19]")
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")


# MERGED pdf_files: The text of a PDF, page by page, with what was filled in or written on each page.


class PdfPage(NamedTuple):
    text: str
    is_stamped_picture: bool = False


def read_pdf(data: bytes) -> Iterator[PdfPage]:
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):  # Many only forbid changes, and open with no password.
            raise UnusableFileError("it is encrypted. Save a copy without the password.")
        for number, page in enumerate(reader.pages, 1):
            text = page.extract_text().strip()
            marks = [each.get_object() for each in page.annotations or ()]
            distinct = {id(_field_of(mark)): mark for mark in marks if isinstance(mark, dict)}  # Of radio buttons.
            lines = [_written(mark) for mark in distinct.values()]
            if number == len(reader.pages) and not reader.get_fields():
                lines += _xfa_answers(reader)
            whole = "\n".join(filter(None, [text, *lines]))
            yield PdfPage(whole, bool(whole) and len(text) <= _MAX_STAMP_CHARACTERS and len(page.images) > 0)
    except UnusableFileError:
        raise
    except pypdf.errors.LimitReachedError as error:
        raise UnusableFileError("it unpacks to far more than a document needs. Print it to a new PDF.") from error
    except Exception as error:  # pypdf lets errors of any type escape from a damaged file.
        raise UnusableFileError(f"it is a damaged PDF ({str(error)[:200]}). Download or export it again.") from error


def _written(annotation: Any) -> str:
    """A form's answer, a comment, or text that was typed onto the page."""
    kind = annotation.get("/Subtype")
    if kind == "/Widget":
        return _pdf_field_value(annotation)
    text = "" if kind in ("/Link", "/Popup") else _as_text(annotation.get("/Contents"))
    return text and f"{'Written on the page' if kind == '/FreeText' else 'Comment'}: {text}"


def _pdf_field_value(widget: Any) -> str:
    kind, flags = widget.get_inherited("/FT"), int(widget.get_inherited("/Ff", 0))
    if kind == "/Sig" or flags & (_PUSH_BUTTON if kind == "/Btn" else _PASSWORD):
        return ""
    value, options = widget.get_inherited("/V"), widget.get_inherited("/Opt", ())
    if kind == "/Btn":
        state = _as_text(value).removeprefix("/")
        is_index = state.isdecimal() and int(state) < len(options)
        answer = "not ticked" if state in ("", "Off") else _as_text(options[int(state)]) if is_index else state
    else:  # A list keeps a code, and shows the words that go with it.
        pairs = (pair for option in options if isinstance(pair := option.get_object(), list))
        shown = {_as_text(pair[0]): _as_text(pair[-1]) for pair in pairs}
        answer = ", ".join(
            shown.get(code, code) for code in map(_as_text, value if isinstance(value, list) else [value])
        )
    field = _field_of(widget)
    return answer and f"{_as_text(field.get('/TU')) or _full_name(field) or 'Form field'}: {answer}"


def _field_of(widget: Any) -> Any:
    is_one_of_several = widget.get("/Subtype") == "/Widget" and "/T" not in widget and "/Parent" in widget
    return widget["/Parent"] if is_one_of_several else widget


def _full_name(field: Any) -> str:
    parent = _full_name(field["/Parent"]) if "/Parent" in field else ""
    return ".".join(filter(None, [parent, _as_text(field.get("/T"))]))


def _xfa_answers(reader: pypdf.PdfReader) -> list[str]:
    """A form that only Adobe Reader draws keeps its answers as XML."""
    if not (datasets := (reader.xfa or {}).get("datasets")):
        return []
    root = etree.fromstring(datasets, etree.XMLParser(resolve_entities=False))
    leaves = (each for each in root.iterfind("{*}data//*") if (each.text or "").strip())
    return [f"{etree.QName(each).localname}: {each.text.strip()}" for each in leaves]


def _as_text(value: Any) -> str:
    value = value if value is None else value.get_object()
    if isinstance(value, pypdf.generic.StreamObject):
        value = pypdf.generic.create_string_object(value.get_data())
    return value.strip() if isinstance(value, str) else str(value) if isinstance(value, int | float) else ""


# MERGED word_files: A DOCX file as Markdown. anydoc reads it, once the parts that anydoc skips have been rewritten as ordinary text.  # noqa: E501


def read_docx(data: bytes) -> str:
    try:
        parts = _read_parts(data)
        _rewrite(list(parts.values()))
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, etree.tostring(part, encoding="utf-8"))
        return anydoc.to_markdown_bytes(output.getvalue(), "docx").strip()
    except anydoc.ResourceLimitError as error:
        raise UnusableFileError(f"it is too large to read ({error.limit}). Attach a part.") from error
    except (*_DAMAGE, RuntimeError) as error:  # The last is zipfile's word for a password or an unknown packing.
        raise UnusableFileError(f"it is a damaged DOCX ({str(error)[:200]}). Save it again.") from error


def _read_parts(data: bytes) -> dict[str, Any]:
    """The XML, by name. zipfile never unpacks more than a member declares."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if not any(member.filename.startswith("word/") for member in members):
            raise UnusableFileError("it is an archive, a spreadsheet or the like. Export it as text, CSV, PDF or DOCX.")
        parts = [member for member in members if member.filename.endswith(_XML_ENDINGS) and member.file_size]
        xml_bytes = sum(member.file_size for member in parts)
        if xml_bytes > MAX_XML_BYTES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            limits = f"{MAX_UNPACKED_BYTES >> 20} MiB, or {MAX_XML_BYTES >> 20} MiB of XML"
            raise UnusableFileError(f"it unpacks to more than the limit of {limits}. Attach a part.")
        parser = etree.XMLParser(resolve_entities=False)
        return {member.filename: etree.fromstring(archive.read(member), parser) for member in parts}


def _rewrite(parts: Sequence[Any]) -> None:
    comments = {_value(each, "id"): each for part in parts for each in part.iterfind("{*}comment")}
    for part in parts:
        # A content control may hold a table's row or cell, and ruby holds a word with its reading aid.
        etree.strip_elements(part, "{*}sdtPr", "{*}sdtEndPr", "{*}rubyPr", "{*}rt")
        for ruby in list(part.iter("{*}ruby")):
            _replace(ruby, _text(ruby))
        etree.strip_tags(part, "{*}sdt", "{*}sdtContent")
        for hyphen in list(part.iter("{*}noBreakHyphen")):
            _replace(hyphen, "-")
        for field in part.findall(".//{*}fldChar/{*}ffData/*"):
            if answer := _word_field_value(field):
                field.getparent().getparent().addprevious(_new_text(field, answer))
        for mark in list(part.iter("{*}commentReference")):
            if (comment := comments.get(_value(mark, "id"))) is not None:
                words = " ".join(map(_text, comment.iter("{*}p")))
                _replace(mark, f" (Comment by {_value(comment, 'author') or 'a reader'}: {words})")
    for body in (body for part in parts if _name(part) == "document" for body in part.iterfind("{*}body")):
        _append_margins(body, parts)


def _append_margins(body: Any, parts: Sequence[Any]) -> None:
    """Each section has its own header and footer, mostly with the same words."""
    for kind, title in _MARGINS.items():
        for words, margin in {_text(part): part for part in parts if _name(part) == kind}.items():
            if words.strip():
                paragraph = etree.SubElement(body, _tag(body, "p"))
                etree.SubElement(paragraph, _tag(body, "r")).append(_new_text(body, title))
                etree.strip_tags(margin, "{*}hyperlink")  # Its address is an id that means another one in the body.
                body.extend(margin)


def _word_field_value(field: Any) -> str:
    """That of a check box or a drop-down list in a form."""
    chosen = field.find("{*}checked"), field.find("{*}result"), field.find("{*}default")
    value = next((_value(each, "val") or "1" for each in chosen if each is not None), "0")
    if _name(field) == "checkBox":
        return "☐" if value in ("0", "false", "off") else "☒"
    entries = field.findall("{*}listEntry")
    return _value(entries[int(value)], "val") if entries else ""


def _replace(element: Any, text: str) -> None:
    element.getparent().replace(element, _new_text(element, text))


def _new_text(beside: Any, text: str) -> Any:
    element = etree.Element(_tag(beside, "t"), {"{http://www.w3.org/XML/1998/namespace}space": "preserve"})
    element.text = text
    return element


def _text(element: Any) -> str:
    return "".join(element.itertext("{*}t", with_tail=False))


def _value(element: Any, name: str) -> str:
    return str(element.get(_tag(element, name), ""))


def _name(element: Any) -> str:
    return str(etree.QName(element).localname)


def _tag(beside: Any, name: str) -> str:
    """Strict DOCX has another namespace."""
    return str(etree.QName(etree.QName(beside).namespace, name))


# MERGED attachments: The text of a file that is attached to a message. A hostile file can be slow to parse: call it in a sandbox.  # noqa: E501


class AttachmentText(NamedTuple):
    text: str
    warning: str = ""  # What was guessed or not read, for the user. The text tells the model of each gap.


def read_attachment(file_name: str, data: bytes) -> AttachmentText:
    """The content decides how it is read, not the ending."""
    with reporting_unusable(file_name):
        if len(data) > MAX_ATTACHMENT_BYTES:
            raise UnusableFileError(f"it is larger than the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB. Attach a part.")
        reading = _read(file_name, data)
        if not reading.text.strip():
            raise UnusableFileError("it has no text. Check that it is the right file.")
    return reading


def _read(file_name: str, data: bytes) -> AttachmentText:
    if _PICTURE.match(data):
        raise UnusableFileError(f"it is a picture, and models here read only text. {_KINDS}")
    if data.startswith(_OLD_OFFICE):
        raise UnusableFileError("it has a password or is in an old Office format. Save it as DOCX or PDF without one.")
    if data.startswith(b"PK\3\4"):
        return AttachmentText(_joined([read_docx(data)]))
    if _PDF.match(data) or (file_name.lower().endswith(".pdf") and b"%PDF-" in data[:1024]):
        return _read_pages(file_name, data)
    if data and file_name.lower().endswith((".pdf", ".docx")):
        raise UnusableFileError("it is damaged, or not what its ending says. Download or export it again.")
    return AttachmentText(_joined([_read_text(data)]), _encoding_warning(file_name, data))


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


def _read_pages(file_name: str, data: bytes) -> AttachmentText:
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
    return AttachmentText(
        text, found and f"{file_name} has {found}. The model cannot read a scan: run OCR on it first."
    )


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
