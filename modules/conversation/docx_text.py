"""Turns a Word document into Markdown, with the parts that the converter would leave out."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import anydoc
from lxml import etree

from modules.store.files import UnusableFileError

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


def docx_text(data: bytes) -> str:
    """Converts the document to Markdown with anydoc."""
    try:
        parts = _xml_parts(data)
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


def _xml_parts(data: bytes) -> dict[str, Any]:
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
            if answer := _field_value(field):
                field.getparent().getparent().addprevious(_new_text(field, answer))
        for mark in list(part.iter("{*}commentReference")):
            if (comment := comments.get(_attribute(mark, "id"))) is not None:
                words = " ".join(map(_xml_text, comment.iter("{*}p")))
                _replace_with_text(mark, f" (Comment by {_attribute(comment, 'author') or 'a reader'}: {words})")
    for body in (body for part in parts if _local_name(part) == "document" for body in part.iterfind("{*}body")):
        _append_headers_and_footers(body, parts)


def _append_headers_and_footers(body: Any, parts: Sequence[Any]) -> None:
    """Appends each distinct header and footer once, since every section has its own and they mostly repeat."""
    for kind, title in _HEADER_FOOTER_TITLES.items():
        for words, header_or_footer in {_xml_text(part): part for part in parts if _local_name(part) == kind}.items():
            if words.strip():
                paragraph = etree.SubElement(body, _tag(body, "p"))
                etree.SubElement(paragraph, _tag(body, "r")).append(_new_text(body, title))
                # A link's target is a relationship id, which would mean something else in the body.
                etree.strip_tags(header_or_footer, "{*}hyperlink")
                body.extend(header_or_footer)


def _field_value(field: Any) -> str:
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
