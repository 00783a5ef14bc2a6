"""Reads the text of a PDF's pages, with their form values and comments."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdf
from lxml import etree

from modules.contracts.pictures import MAX_STAMP_CHARACTERS
from modules.store.files import UnusableFileError

_PUSH_BUTTON = 1 << 16  # Bits in a PDF field's flags.
_PASSWORD = 1 << 13


class PdfPage(NamedTuple):
    text: str
    is_stamped_picture: bool = False  # Probably a scan, with no text but what the scanner added.


def pdf_pages(data: bytes) -> Iterator[PdfPage]:
    """Yields each page's text, followed by its form values and comments."""
    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        if reader.is_encrypted and not reader.decrypt(""):  # Many PDFs only forbid changes, and need no password.
            raise UnusableFileError("it is encrypted. Save a copy without the password.")
        for number, page in enumerate(reader.pages, 1):
            text = page.extract_text().strip()
            annotations = [each.get_object() for each in page.annotations or ()]
            # The radio buttons of one field share a value, which is listed once.
            distinct = {id(_field_of(mark)): mark for mark in annotations if isinstance(mark, dict)}
            lines = [_annotation_text(mark) for mark in distinct.values()]
            if number == len(reader.pages) and not reader.get_fields():
                lines += _xfa_values(reader)
            whole = "\n".join(filter(None, [text, *lines]))
            yield PdfPage(whole, bool(whole) and len(text) <= MAX_STAMP_CHARACTERS and len(page.images) > 0)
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
        return _field_value(annotation)
    text = "" if kind in ("/Link", "/Popup") else _text_of(annotation.get("/Contents"))
    return text and f"{'Written on the page' if kind == '/FreeText' else 'Comment'}: {text}"


def _field_value(widget: Any) -> str:
    kind, flags = widget.get_inherited("/FT"), int(widget.get_inherited("/Ff", 0))
    if kind == "/Sig" or flags & (_PUSH_BUTTON if kind == "/Btn" else _PASSWORD):
        return ""
    value, options = widget.get_inherited("/V"), widget.get_inherited("/Opt", ())
    if kind == "/Btn":
        state = _text_of(value).removeprefix("/")
        is_index = state.isdecimal() and int(state) < len(options)
        answer = "not ticked" if state in ("", "Off") else _text_of(options[int(state)]) if is_index else state
    else:  # A list stores a code for each option, along with the label that it shows.
        pairs = (pair for option in options if isinstance(pair := option.get_object(), list))
        shown = {_text_of(pair[0]): _text_of(pair[-1]) for pair in pairs}
        answer = ", ".join(
            shown.get(code, code) for code in map(_text_of, value if isinstance(value, list) else [value])
        )
    field = _field_of(widget)
    return answer and f"{_text_of(field.get('/TU')) or _field_name(field) or 'Form field'}: {answer}"


def _field_of(widget: Any) -> Any:
    is_one_of_several = widget.get("/Subtype") == "/Widget" and "/T" not in widget and "/Parent" in widget
    return widget["/Parent"] if is_one_of_several else widget


def _field_name(field: Any) -> str:
    parent = _field_name(field["/Parent"]) if "/Parent" in field else ""
    return ".".join(filter(None, [parent, _text_of(field.get("/T"))]))


def _xfa_values(reader: pypdf.PdfReader) -> list[str]:
    """An XFA form, which only Adobe Reader draws, stores its values as XML."""
    if not (datasets := (reader.xfa or {}).get("datasets")):
        return []
    root = etree.fromstring(datasets, etree.XMLParser(resolve_entities=False))
    leaves = (each for each in root.iterfind("{*}data//*") if (each.text or "").strip())
    return [f"{etree.QName(each).localname}: {each.text.strip()}" for each in leaves]


def _text_of(value: Any) -> str:
    value = value if value is None else value.get_object()
    if isinstance(value, pypdf.generic.StreamObject):
        value = pypdf.generic.create_string_object(value.get_data())
    return value.strip() if isinstance(value, str) else str(value) if isinstance(value, int | float) else ""
