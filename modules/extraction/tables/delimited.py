"""Reads CSV and TSV files, and detects their delimiter and quoting.

CleverCSV proposes a dialect, which is then checked against the header and the whole file. A file that can be read in
two ways is refused with the option that settles it. A broken quote costs one line, and not the rest of the file.
"""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, zip_longest
from typing import Self

from modules.extraction.tables.decoding import UNDECODED_PROBLEM, TextFile, has_undecoded, replace_undecoded
from modules.extraction.tables.grid import Grid, grid_table
from modules.extraction.tables.header import count_wanted, find_header, name_score
from modules.extraction.tables.table import MAX_ROW_CHARACTERS, RawRow, ReadOptions, Table, is_blank, take_sample
from modules.store.files import UnusableFileError

_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\uffff"  # A delimiter that occurs in no text, so that each line is one cell.
_DELIMITER_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
    "none": _ONE_COLUMN,
}
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's `sep=;` line.
_SAMPLE_CHARACTERS = 30_000
_MIN_TABLE_SCORE = 0.6

_MAX_REREAD_CHARACTERS = 8 * MAX_ROW_CHARACTERS
_GUARDED_DIGITS = re.compile(r'\A="([0-9]+)"\Z')  # How exporters make Excel keep leading zeros.
_QUOTE_PROBLEM = 'It has a quote that is not closed, or one inside a quoted cell that is not doubled ("").'
_QUOTE_ADVICE = "Mend it, or set --quotes."


def open_delimited(file: TextFile, wanted: Sequence[str], options: ReadOptions) -> Table:
    declared = _SEP_LINE.fullmatch(next(file.lines(), ""))
    num_skipped = 1 if declared else 0
    text = _DelimitedText(lambda: islice(file.lines(), num_skipped, None), num_skipped + 1)
    given = _check_delimiter(options.delimiter) if options.delimiter else declared[1] if declared else None
    dialect, notes = _find_dialect(text, wanted, replace(options, delimiter=given))
    grid = Grid(file.path.name, lambda: text.raw_rows(dialect), dialect.delimiter)
    return grid_table(grid, wanted, options, [*file.notes(), *notes])


def _check_delimiter(given: str) -> str:
    delimiter = _DELIMITER_NAMES.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UnusableFileError(f"--delimiter {given[:20]!r} is not usable. Give one character, `tab` or `none`.")
    return delimiter


@dataclass(frozen=True)
class _CsvDialect:
    delimiter: str
    is_spaced: bool = False  # Each delimiter is followed by a space that is not part of the cell.
    quotes: str = "doubled"


@dataclass(frozen=True)
class _DelimitedText:
    lines: Callable[[], Iterable[str]]
    first_number: int

    def raw_rows(self, dialect: _CsvDialect) -> Iterator[RawRow]:
        return _read_rows(self.lines(), dialect, self.first_number)


class _RewindableLines:
    """Remembers the lines of the current row, so that all but the first can be read again after an error."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._source = iter(lines)
        self._pushed_back: deque[str] = deque()
        self._size = self._num_reread = 0
        self.current: list[str] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._size > MAX_ROW_CHARACTERS:
            raise csv.Error("the quote stays open for too long")
        line = self._pushed_back.popleft() if self._pushed_back else next(self._source)
        self.current.append(line)
        self._size += len(line)
        return line

    def start_row(self) -> None:
        self.current = []
        self._size = 0

    def keep_first_only(self) -> None:
        self._num_reread += self._size - len(self.current[0])
        if self._num_reread > _MAX_REREAD_CHARACTERS:
            raise UnusableFileError("many of its quotes are not closed. Save it again, or set --delimiter.")
        self._pushed_back.extendleft(reversed(self.current[1:]))
        del self.current[1:]


def _read_rows(text: Iterable[str], dialect: _CsvDialect, first_number: int = 1) -> Iterator[RawRow]:
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)  # The csv module has this only as a setting of the process.
    is_escaped = dialect.quotes == "backslash"
    lines = _RewindableLines(text)
    reader = csv.reader(
        _escape_plain_backslashes(lines, dialect.delimiter) if is_escaped else lines,
        delimiter=dialect.delimiter,
        quotechar="'" if dialect.quotes == "single" else '"',
        escapechar="\\" if is_escaped else None,
        quoting=csv.QUOTE_NONE if dialect.quotes == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=dialect.is_spaced,
        strict=True,
    )
    number = first_number
    while True:
        lines.start_row()
        problem, is_loose = None, False
        try:
            cells = next(reader, None)
        except csv.Error:
            lines.keep_first_only()
            is_loose = True
            cells, problem = _read_loosely(lines.current[0].rstrip("\n"), dialect)
        if cells is None:
            return
        if any(map(has_undecoded, lines.current)):
            cells, problem = list(map(replace_undecoded, cells)), UNDECODED_PROBLEM
        if any('="' in line for line in lines.current):
            cells = [_GUARDED_DIGITS.sub(r"\1", cell) for cell in cells]
        if not is_blank(cells):
            yield RawRow(number, cells, problem, len(lines.current), is_loose)
        number += len(lines.current)


def _escape_plain_backslashes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Doubles backslashes that escape nothing, as in a Windows path. The csv module would drop them."""
    backslash = re.compile(rf'(\\[\\"\n{re.escape(delimiter)}])|\\')
    return map(partial(backslash.sub, lambda match: match[1] or "\\\\"), lines)


def _read_loosely(line: str, dialect: _CsvDialect) -> tuple[list[str], str | None]:
    """Splits a line that the csv module rejected. Quotes that pair up in a cell are text: `"Great" value`."""
    cells = [cell.lstrip(" ") if dialect.is_spaced else cell for cell in line.split(dialect.delimiter)]
    if any(cell.count('"') % 2 or '\\"' in cell for cell in cells if cell.startswith('"')):
        return cells, f"{_QUOTE_PROBLEM} {_QUOTE_ADVICE}"
    is_quoted = [cell.startswith('"') and cell.rstrip().endswith('"') and cell.count('"') == 2 for cell in cells]
    return [cell.rstrip()[1:-1] if quoted else cell for cell, quoted in zip(cells, is_quoted, strict=True)], None


def _find_dialect(text: _DelimitedText, wanted: Sequence[str], options: ReadOptions) -> tuple[_CsvDialect, list[str]]:
    """Returns the dialect and notes for the user. `options.delimiter`, if set, is a single character."""
    splits = {
        each: _DelimiterTrial(text, each, wanted, options) for each in options.delimiter or _DELIMITERS + _ONE_COLUMN
    }
    candidates = _candidates(list(splits.values()))
    sample, has_odd_quotes = _sample(text, options.header_row or 0)
    delimiter, proposed = _propose(sample, [split.delimiter for split in candidates])
    split = next((split for split in candidates if split.delimiter == delimiter), candidates[0])
    notes = []
    if not options.delimiter:
        _require_unambiguous(split, [other for other in candidates if other is not split])
        if options.no_header and split.has_equal_widths() and split.is_spaced():
            raise _ambiguous(
                f"each {split.delimiter!r} may end a cell or be part of a sentence", _delimiter_advice(split, None)
            )
        if split.delimiter == _ONE_COLUMN and any(other.splits_most_rows() for other in splits.values()):
            notes.append("Each line was read as one cell. If it holds several, set --delimiter.")
    dialect = _CsvDialect(split.delimiter, split.is_spaced(), options.quotes or "doubled")
    if not options.quotes and (has_odd_quotes or proposed != "doubled"):
        dialect = _choose_quotes(text, dialect, proposed, split.header.number)
        if dialect.quotes != "doubled":
            notes.append(f"It was read as with --quotes {dialect.quotes}. If cells look wrong, set --quotes.")
    return dialect, notes


class _DelimiterTrial:
    """The first rows of the file, split by one candidate delimiter."""

    def __init__(self, text: _DelimitedText, delimiter: str, wanted: Sequence[str], options: ReadOptions) -> None:
        sample = take_sample(
            text.raw_rows(_CsvDialect(delimiter, quotes=options.quotes or "doubled")), options.header_row
        )
        index = find_header(sample, wanted) if sample and not (options.header_row or options.no_header) else 0
        self.delimiter = delimiter
        self.header = sample[index] if sample else RawRow(0, [])
        self.num_wanted = count_wanted(self.header, wanted)
        self._body = sample[index + 1 :]
        self._has_names = not options.no_header

    def is_table(self) -> bool:
        """Whether the split gives a real table, and not one column of sentences or of decimal numbers."""
        fit = (sum(map(self._fit, self._body)) + 0.5) / (len(self._body) + 0.5)
        if not self._has_names:
            return self.has_equal_widths() if self.is_spaced() else fit >= _MIN_TABLE_SCORE
        return fit * (1 + name_score(self.header)) / 2 * (0.5 if self.is_spaced() else 1) >= _MIN_TABLE_SCORE

    def may_be_one_column(self) -> bool:
        return not self._has_names or not set(_DELIMITERS).intersection("".join(self.header.cells))

    def has_equal_widths(self) -> bool:
        width = len(self.header.cells)
        return width > 1 and all(len(row.cells) == width and not row.is_loose for row in self._body)

    def is_spaced(self) -> bool:
        later_names = [name for name in self.header.cells[1:] if name]
        return bool(later_names) and all(name.startswith(" ") for name in later_names)

    def splits_most_rows(self) -> bool:
        return 2 * sum(len(row.cells) > 1 for row in self._body) > len(self._body)

    def _fit(self, row: RawRow) -> float:
        width = len(self.header.cells)
        if len(row.cells) >= width:
            return float(is_blank(row.cells[width:]))
        return 0.5 if len(row.cells) > 1 else 0


def _candidates(splits: Sequence[_DelimiterTrial]) -> list[_DelimiterTrial]:
    """Returns the splits that the header allows, which CleverCSV does not consider.

    The last of `splits` is the single column, or the delimiter that the user gave.
    """
    *others, whole = splits
    if empty := [split for split in others if not split.header.cells]:
        return empty  # The file holds nothing but this delimiter.
    most = max([whole.num_wanted, *(split.num_wanted for split in others if len(split.header.cells) > 1)])
    named = [split for split in others if split.num_wanted == most and len(split.header.cells) > 1]
    tables = [split for split in named if split.is_table()]
    if not tables and whole.num_wanted == most and whole.may_be_one_column():
        return [whole]
    # A line with as many cells as every later row is the header, not a title above one column of lists.
    first = min((split.header.number for split in tables if split.has_equal_widths()), default=math.inf)
    return [split for split in tables if split.header.number <= first] or named or [whole]


def _sample(text: _DelimitedText, first_number: int) -> tuple[str, bool]:
    """Returns the first lines plus later ones with unpaired or escaped quotes, and whether any line has such quotes."""
    sample, has_odd_quotes = "", False
    for number, line in enumerate(text.lines(), text.first_number):
        is_odd = '"' in line and (line.count('"') % 2 == 1 or '\\"' in line)
        has_odd_quotes |= is_odd
        if number >= first_number and (is_odd or len(sample) < _SAMPLE_CHARACTERS):
            sample += line[:_SAMPLE_CHARACTERS]
            if len(sample) >= 2 * _SAMPLE_CHARACTERS and has_odd_quotes:
                break
    return sample[: 3 * _SAMPLE_CHARACTERS].replace("\0", ""), has_odd_quotes


def _propose(sample: str, delimiters: Sequence[str]) -> tuple[str | None, str]:
    """Returns the delimiter and the quoting style that CleverCSV detects."""
    import clevercsv  # noqa: PLC0415  # It takes half a second, which the server's start need not wait for.

    # CleverCSV takes quadratic time in the length of a word, so long words are cut.
    plain = rf"""[^\s"'\\{re.escape("".join(delimiters))}]"""
    text = re.sub(f"({plain}{{30}}){plain}+", r"\1", sample).encode(errors="replace").decode()
    found = clevercsv.Detector().detect(text, delimiters=delimiters, method="consistency")
    if found is None:
        return None, "doubled"
    return (
        found.delimiter,
        "single" if found.quotechar == "'" else "backslash" if found.escapechar == "\\" else "doubled",
    )


def _require_unambiguous(split: _DelimiterTrial, others: Sequence[_DelimiterTrial]) -> None:
    if split.delimiter == "\t" or not split.has_equal_widths():
        return
    if alternative := next((other for other in others if other.has_equal_widths() and not other.is_spaced()), None):
        raise _ambiguous(
            f"both {split.delimiter!r} and {alternative.delimiter!r} fit every line",
            _delimiter_advice(split, alternative),
        )


def _choose_quotes(text: _DelimitedText, standard: _CsvDialect, proposed: str, header_number: int) -> _CsvDialect:
    """A file that is valid standard CSV is never read in another way without asking."""
    errors = _DialectErrors(text, standard, header_number)
    first_cell = errors.header.cells[0] if errors.header else ""
    if proposed != "doubled" or errors.count:
        alternative = replace(standard, quotes="single" if proposed == "single" else "backslash")
        count = _DialectErrors(text, alternative, header_number).count
        if count < errors.count or (count == errors.count and proposed == "single" and first_cell.startswith("'")):
            return alternative
        if (
            count == errors.count
            and proposed == "backslash"
            and (line := _first_difference(text, standard, alternative))
        ):
            raise _ambiguous(f"a backslash in line {line} may be text or an escape", "--quotes to doubled or backslash")
    is_tabbed = standard.delimiter == "\t"
    if errors.merged_lines or (is_tabbed and errors.has_stray_quote):
        unquoted = replace(standard, quotes="none")
        unquoted_errors = _DialectErrors(text, unquoted, header_number)
        if (
            unquoted_errors.count <= errors.count
            and unquoted_errors.header
            and not unquoted_errors.header.cells[0].startswith('"')
        ):
            if is_tabbed or not errors.merged_lines:
                return unquoted
            first, last = errors.merged_lines.number, errors.merged_lines.number + errors.merged_lines.num_lines - 1
            cause = f"lines {first} to {last} may be one row with a quoted cell, or rows with stray quotation marks"
            raise _ambiguous(cause, "--quotes to doubled for one row, or to none for several")
    return standard


class _DialectErrors:
    """Counts the rows of the whole file that look wrong in one dialect."""

    def __init__(self, text: _DelimitedText, dialect: _CsvDialect, header_number: int) -> None:
        widths = Counter(len(row.cells) for row in take_sample(text.raw_rows(dialect), header_number))
        self.header: RawRow | None = None
        self.count = 0
        self.has_stray_quote = False
        self.merged_lines: RawRow | None = None  # The first row whose lines each look like a row.
        for row in text.raw_rows(dialect):
            if row.number < header_number:
                continue
            self.header = self.header or row
            has_wrong_width = len(row.cells) not in (len(self.header.cells), max(widths, key=widths.__getitem__))
            # Only a program that quotes cells would double the quotes in one.
            is_quoted = dialect.quotes == "none" and any(cell[:1] == '"' and '""' in cell for cell in row.cells)
            self.count += has_wrong_width or is_quoted or row.is_loose
            self.has_stray_quote |= row.is_loose or (has_wrong_width and row.num_lines > 1)
            if row.num_lines > 1 and _are_rows(row, dialect, len(self.header.cells)):
                self.merged_lines = self.merged_lines or row
                self.count += dialect.delimiter == "\t"  # Prose often has a comma in every line, but rarely a tab.


def _are_rows(row: RawRow, dialect: _CsvDialect, width: int) -> bool:
    delimiter = dialect.delimiter
    lines = [line for line in delimiter.join(row.cells).split("\n") if line]
    in_prose = "\n" if delimiter == "\t" or dialect.is_spaced else f"{delimiter} "
    counts = (line.count(delimiter) - line.count(in_prose) for line in lines)
    return width > 1 and len(lines) > 1 and all(count == width - 1 for count in counts)


def _first_difference(text: _DelimitedText, one: _CsvDialect, other: _CsvDialect) -> int | None:
    pairs = zip_longest(text.raw_rows(one), text.raw_rows(other), fillvalue=RawRow(0, []))
    return next((max(left.number, right.number) for left, right in pairs if left.cells != right.cells), None)


def _delimiter_advice(*splits: _DelimiterTrial | None) -> str:
    names = ["none" if not split else "tab" if split.delimiter == "\t" else f'"{split.delimiter}"' for split in splits]
    return f"--delimiter to {' or '.join(names)}"


def _ambiguous(cause: str, setting: str) -> UnusableFileError:
    return UnusableFileError(f"it can be read in two ways: {cause}. Set {setting}.")
