"""Streams the rows of an XLSX file, holding only its shared strings in memory, and refuses zip bombs.

The existing libraries read some cells wrongly, so only their helpers are used:

- calamine does not expose number formats, so the postal code 00501 would read 501 and 15% would read 0.15.
- openpyxl's read-only mode has no merged cells, deletes every "x005F_" from shared strings, replaces a large number in
  a date column by #VALUE!, and can grow by 100 MiB for 200,000 rows.
- Both give an empty cell for a formula that was never calculated.
"""

import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lxml import etree
from openpyxl.utils import column_index_from_string, get_column_letter
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601
from openpyxl.utils.escape import unescape

from modules.extraction.tables.sheet_cells import (
    Merge,
    built_in_format,
    date_text,
    number_text,
    sorted_merges,
    typed_number,
    with_merges,
)
from modules.extraction.tables.table import MAX_ROW_CHARACTERS, RawRow, TooLargeError, TypedCell, check_width, is_blank
from modules.store.files import UnusableFileError

MAX_SHEET_BYTES = 4096 * 2**20
_MAX_SHARED_STRING_BYTES = 1024 * 2**20
_SMALL_PART_BYTES = 64 * 2**20
_MAX_COMPRESSION_RATIO = 500  # Real sheets compress about 10 times, and a zip bomb 1,000 times.
_MAX_FORMAT_CHARACTERS = 255  # As in Excel.
_CHUNK_BYTES = 2**16

_TRUE = ("1", "true")
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})([0-9]{1,7}):([A-Z]{1,3})([0-9]{1,7})""")
_OTHER_ARCHIVES = {
    "word/document.xml": "a Word document",
    "index/document.iwa": "a Numbers or Pages file",
}
# zipfile raises RuntimeError for a password or an unknown method. The last two come from invalid cell values.
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, etree.LxmlError, RuntimeError, LookupError, ValueError)


@dataclass(frozen=True)
class Sheet:
    name: str
    part: str
    is_hidden: bool


class XlsxWorkbook:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._epoch = WINDOWS_EPOCH
        self._is_uncalculated = False
        self._merges: dict[Sheet, list[Merge]] = {}
        self.sheets: list[Sheet] = []
        with open_parts(path) as parts:
            main_part = parts.workbook_part()
            relationships = parts.relationships(main_part)
            for element in parts.elements(main_part, "sheet", "workbookPr", "calcPr"):
                self._read_workbook_element(element, relationships)
            by_kind = dict(relationships.values())
            self._formats = _read_formats(parts, by_kind["styles"]) if "styles" in by_kind else {}
            self._strings = _read_strings(parts, by_kind["sharedStrings"]) if "sharedStrings" in by_kind else []

    def raw_rows(self, sheet: Sheet) -> Iterator[RawRow]:
        if sheet not in self._merges:
            with open_parts(self._path) as parts:
                matches = parts.find_all(sheet.part, _MERGE, MAX_SHEET_BYTES)
                self._merges[sheet] = sorted_merges(map(_parse_merge, matches))
        return with_merges(self._stored_rows(sheet), self._merges[sheet])

    def _stored_rows(self, sheet: Sheet) -> Iterator[RawRow]:
        """Ignores the sheet's declared dimensions, which are often wrong."""
        number = 0
        with open_parts(self._path) as parts:
            for element in parts.elements(sheet.part, "row", "sheetData", max_bytes=MAX_SHEET_BYTES):
                if element.tag.endswith("sheetData"):
                    return
                number = int(element.get("r", number + 1))
                row = self._read_row(number, element)
                if row.problem or not is_blank(row.cells):
                    yield row

    def _read_workbook_element(self, element: Any, relationships: dict[str, tuple[str, str]]) -> None:
        if element.get("date1904") in _TRUE:
            self._epoch = MAC_EPOCH
        if element.get("fullCalcOnLoad") in _TRUE:
            self._is_uncalculated = True
        relationship_id = next((value for name, value in element.items() if name.endswith("}id")), "")
        kind, part = relationships.get(relationship_id, ("", ""))
        if kind == "worksheet":
            self.sheets.append(Sheet(element.get("name", ""), part, element.get("state", "visible") != "visible"))

    def _read_row(self, number: int, element: Any) -> RawRow:
        cells: list[str] = []
        typed = {}
        problem = None
        column = 0
        for cell in element.iterchildren("{*}c"):
            address = cell.get("r")
            column = column_index_from_string(address.rstrip("0123456789")) if address else column + 1
            check_width(column)
            text, typed_cell = self._read_cell(cell)
            if text is None:
                problem = (
                    f"The formula in {get_column_letter(column)}{number} has no stored value. "
                    "Open the file in a spreadsheet, and save it again."
                )
            elif text:
                cells += [""] * (column - len(cells))
                cells[column - 1] = text
                if typed_cell:
                    typed[column - 1] = typed_cell
        return RawRow(number, cells, problem, typed=typed)

    def _read_cell(self, cell: Any) -> tuple[str | None, TypedCell | None]:
        """Returns the text, which is None for a formula that was never calculated, and the typed value."""
        kind = cell.get("t", "n")
        children = {child.tag.rpartition("}")[2]: child for child in cell.iterchildren("*")}
        if "is" in children:
            return _rich_text(children["is"]), None
        value: str = children["v"].text or "" if "v" in children else ""
        if "f" in children:
            is_placeholder = self._is_uncalculated and value == "0"  # XlsxWriter stores 0 for every formula.
            if is_placeholder or not (value or (kind == "str" and "v" in children)):
                return None, None
        if not value:
            return "", None
        if kind == "s":
            return self._strings[int(value)], None
        if kind == "b":
            return "TRUE" if value in _TRUE else "FALSE", TypedCell(value in _TRUE, "General")
        code = self._formats.get(cell.get("s", "0"), "General")
        if kind == "d":
            return date_text(value, code), TypedCell(from_ISO8601(value), code)
        if kind == "n":
            return number_text(value, code, self._epoch), typed_number(value, code, self._epoch)
        return _unescape(value), None


class ArchiveParts:
    """Streams the XML parts of an XLSX or ODS file."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {member.filename.replace("\\", "/").lower(): member for member in archive.infolist()}

    def has(self, part: str) -> bool:
        return part in self._members

    def workbook_part(self) -> str:
        for name, kind in _OTHER_ARCHIVES.items():
            if name in self._members:
                raise UnusableFileError(f"it is {kind}. Save it as XLSX or CSV.")
        for kind, part in self.relationships("").values():
            if kind == "officeDocument":
                return part
        raise UnusableFileError("it is a ZIP archive and no workbook. Unpack it, and give the file or the folder.")

    def relationships(self, source: str) -> dict[str, tuple[str, str]]:
        """Returns the type and the name of each part that `source` refers to, by relationship id."""
        folder, name = posixpath.split(source)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        relationships = {}
        for relationship in self.elements(listing, "Relationship") if listing in self._members else ():
            part = posixpath.normpath(posixpath.join(folder, relationship.attrib["Target"])).lstrip("/").lower()
            if part in self._members:
                relationships[relationship.attrib["Id"]] = (posixpath.basename(relationship.attrib["Type"]), part)
        return relationships

    def elements(self, part: str, *tags: str, max_bytes: int = _SMALL_PART_BYTES) -> Iterator[Any]:
        """Yields the elements with one of `tags`, in any namespace. Each is cleared when the next is read."""
        member = self._checked(part, max_bytes)
        parser = etree.XMLPullParser(tag=[f"{{*}}{tag}" for tag in tags], resolve_entities=False)
        num_held_bytes = 0
        with self._archive.open(member) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                parser.feed(chunk)
                num_held_bytes += len(chunk)
                for _, element in parser.read_events():
                    yield element
                    num_held_bytes = 0
                    element.clear()
                    while element.getprevious() is not None:
                        del element.getparent()[0]
                if num_held_bytes > MAX_ROW_CHARACTERS:
                    raise TooLargeError(f"one entry of {part} is over {MAX_ROW_CHARACTERS:,} bytes. Save it as CSV.")
        parser.close()

    def find_all(self, part: str, tag: re.Pattern[bytes], max_bytes: int) -> Iterator[re.Match[bytes]]:
        """Finds tags by regex. For a few at the end of a large part, that is ten times as fast as parsing it."""
        rest = b""
        with self._archive.open(self._checked(part, max_bytes)) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                whole_tags, _, rest = (rest[-_CHUNK_BYTES:] + chunk).rpartition(b">")
                yield from tag.finditer(whole_tags)

    def _checked(self, part: str, max_bytes: int) -> zipfile.ZipInfo:
        member = self._members[part]
        if member.file_size > max_bytes:  # zipfile never unpacks more than a member declares.
            raise TooLargeError(f"{part} unpacks to more than the limit of {max_bytes >> 20:,} MiB. Save it as CSV.")
        if member.file_size > max(_SMALL_PART_BYTES, _MAX_COMPRESSION_RATIO * member.compress_size):
            raise TooLargeError(f"{part} unpacks to over {_MAX_COMPRESSION_RATIO} times its size. Save it as CSV.")
        return member


@contextmanager
def open_parts(path: Path) -> Iterator[ArchiveParts]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield ArchiveParts(archive)
    except _DAMAGE_ERRORS as error:
        raise UnusableFileError(f"it is a damaged workbook ({str(error)[:200]}). Save it again.") from error


def _parse_merge(found: re.Match[bytes]) -> Merge:
    first, last = (column_index_from_string(letters.decode()) - 1 for letters in found.group(1, 3))
    return Merge(int(found[2]), int(found[4]), first, last)


def _read_formats(parts: ArchiveParts, part: str) -> dict[str, str]:
    """Returns the number format of each style, by the style's index."""
    custom: dict[str, str] = {}
    ids = []
    # The last three tags are asked for only so that their elements are freed.
    for element in parts.elements(part, "numFmt", "xf", "dxf", "font", "cellStyle"):
        parent = element.getparent().tag
        if parent.endswith("numFmts"):
            custom[element.get("numFmtId")] = element.get("formatCode", "")[:_MAX_FORMAT_CHARACTERS]
        elif parent.endswith("cellXfs"):
            ids.append(element.get("numFmtId", "0"))
    return {str(index): custom.get(id_) or built_in_format(int(id_)) for index, id_ in enumerate(ids)}


def _read_strings(parts: ArchiveParts, part: str) -> list[str]:
    return [_rich_text(item) for item in parts.elements(part, "si", max_bytes=_MAX_SHARED_STRING_BYTES)]


def _rich_text(element: Any) -> str:
    """Joins the runs of text, without the phonetic guides that Japanese text has."""
    runs = (run.text or "" for run in element.iter("{*}t") if not run.getparent().tag.endswith("rPh"))
    return _unescape("".join(runs))


def _unescape(text: str) -> str:
    if "_x" in text:
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Joins surrogate pairs.
    return text.replace("\r\n", "\n").replace("\r", "\n")
