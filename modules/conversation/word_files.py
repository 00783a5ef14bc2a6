"""A DOCX file as Markdown. anydoc reads it, once the parts that anydoc skips have been rewritten as ordinary text."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import anydoc
from lxml import etree

from modules.store.text_files import UnusableFileError

MAX_UNPACKED_BYTES = 200 * 2**20
MAX_XML_BYTES = 80 * 2**20
_XML_ENDINGS = (".xml", ".rels")
_MARGINS = {"hdr": "Page header:", "ftr": "Page footer:"}
_DAMAGE = (anydoc.ConvertError, etree.XMLSyntaxError, zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError)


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
            if answer := _answer(field):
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


def _answer(field: Any) -> str:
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
