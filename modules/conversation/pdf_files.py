"""The text of a PDF, page by page, with what was filled in or written on each page."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdf
from lxml import etree

from modules.store.text_files import UnusableFileError

_MAX_STAMP_CHARACTERS = 80  # A scanner adds its name, a date or a number to the picture of a page.
_PUSH_BUTTON, _PASSWORD = 1 << 16, 1 << 13  # Among a field's flags.


class Page(NamedTuple):
    text: str
    is_stamped_picture: bool = False


def read_pdf(data: bytes) -> Iterator[Page]:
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
            yield Page(whole, bool(whole) and len(text) <= _MAX_STAMP_CHARACTERS and len(page.images) > 0)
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
        return _answer(annotation)
    text = "" if kind in ("/Link", "/Popup") else _as_text(annotation.get("/Contents"))
    return text and f"{'Written on the page' if kind == '/FreeText' else 'Comment'}: {text}"


def _answer(widget: Any) -> str:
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
