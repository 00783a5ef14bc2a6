"""A cell as each format must hold it, for a spreadsheet to show the value and to run nothing."""

import math
import re
from typing import Any

from openpyxl.cell import WriteOnlyCell

from modules.tables.cell_warnings import CellWarnings
from modules.tables.decoding import has_undecoded, replace_undecoded
from modules.tables.table import TypedCell

MAX_CELL_CHARACTERS = 32_767  # Excel counts in UTF-16.
_MAX_EXACT_INTEGER = 10**15 - 1
_FORMULA = re.compile(r" *[\t\r]|[\s\0-\x1f\ufeff\u200b]*[-=+@＝＋－＠]")
# Where Excel expects semicolons, it splits a comma file at them and at line breaks, whatever the quotes say.
_BEFORE_INNER_FORMULA = re.compile(r"[;\r\n](?=[=@]|[-+][^;\r\n]{0,200}[(|])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?")
_FRAGILE_NUMBER = re.compile(r"0[0-9]+|-?[0-9]{16,}")
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_LIKE_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4})")


def csv_cell(value: object, warnings: CellWarnings) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    text = _encodable(str(value), warnings)
    if _FRAGILE_NUMBER.fullmatch(text):
        warnings.add("Excel drops leading zeros and digits past the 15th when it opens a CSV file; XLSX keeps them")
    if len(text) > MAX_CELL_CHARACTERS:
        warnings.add(f"Text of over {MAX_CELL_CHARACTERS:,} characters is whole in the file, but too long for Excel")
    start = opening.end() if (opening := _FORMULA.match(text)) else 0
    rest, count = _BEFORE_INNER_FORMULA.subn(r"\g<0>'", text[start:])
    if count:
        text = text[:start] + rest
        warnings.add("Text like a formula after a semicolon or a line break has an apostrophe before it")
    if opening and not _NEGATIVE_NUMBER.fullmatch(text):
        warnings.add("Text that looks like a formula has an apostrophe before it; XLSX and JSON Lines need none")
        return f"'{text}"
    return text


def xlsx_cell(sheet: Any, value: object, warnings: CellWarnings) -> object:
    if isinstance(value, TypedCell):
        typed = WriteOnlyCell(sheet)
        typed.value, typed.number_format = value
        return typed
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER:
        return value
    if not isinstance(value, str):
        warnings.add("Numbers that a spreadsheet cannot hold exactly are stored as text")
    text = _shortened(_escaped(_encodable(str(value), warnings), warnings), warnings)
    if not (_FORMULA.match(text) or text.startswith("#")):
        return text
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl takes "=A1" for a formula, and "#N/A" for an error.
    cell.quotePrefix = True  # A style, which keeps it text even after it is edited.
    return cell


def _encodable(text: str, warnings: CellWarnings) -> str:
    if not has_undecoded(text):
        return text
    warnings.add("Halves of surrogate pairs, which no file can hold, became U+FFFD")
    return replace_undecoded(text)


def _escaped(text: str, warnings: CellWarnings) -> str:
    escaped, count = _NOT_XML.subn(lambda match: f"_x{ord(match[0]):04X}_", _LIKE_ESCAPE.sub("_x005F_", text))
    if count:
        warnings.add("Control characters are stored as Excel does, and some programs show them as _x001B_ or the like")
    return escaped


def _shortened(text: str, warnings: CellWarnings) -> str:
    if 2 * len(text) <= MAX_CELL_CHARACTERS or len(units := text.encode("utf-16-le")) <= 2 * MAX_CELL_CHARACTERS:
        return text
    warnings.add(f"Text was cut at Excel's limit of {MAX_CELL_CHARACTERS:,} characters; CSV and JSON Lines keep it")
    return units[: 2 * (MAX_CELL_CHARACTERS - 1)].decode("utf-16-le", "ignore") + "…"
