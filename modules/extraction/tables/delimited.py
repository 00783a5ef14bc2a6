"""Opens a CSV or TSV file."""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, zip_longest

from modules.extraction.tables.decoding import UNDECODED_PROBLEM, TextFile, has_undecoded, replace_undecoded
from modules.extraction.tables.grid import Grid, grid_table
from modules.extraction.tables.header import count_wanted, find_header, name_share
from modules.extraction.tables.table import MAX_ROW_CHARACTERS, RawRow, ReadOptions, Table, is_blank, take_sample
from modules.store.files import UnusableFileError

ONE_COLUMN = "\uffff"  # A delimiter that no text holds.
_MAX_REREAD_CHARACTERS = 8 * MAX_ROW_CHARACTERS
_GUARDED_DIGITS = re.compile(r'\A="([0-9]+)"\Z')  # How exporters make Excel keep leading zeros.
_QUOTE_PROBLEM = 'It has a quote that is not closed, or one inside a quoted cell that is not doubled ("").'
_QUOTE_ADVICE = "Mend it, or set --quotes."

_DELIMITERS = "\t;,|"
_SAMPLE_CHARACTERS = 30_000
_MIN_TABLE_SCORE = 0.6

_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ONE_COLUMN}
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's first line.


# MERGED csv_records: Splits text into records, so that a broken quote costs one line and not the rest of the file.


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    is_spaced: bool = False  # A space after each delimiter, which is no part of the cell.
    quotes: str = "doubled"


class _Lines:
    """Keeps the lines of the current record, so that all but the first can be read again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._source = iter(lines)
        self._again: deque[str] = deque()
        self._size = self._num_reread = 0
        self.current: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self._size > MAX_ROW_CHARACTERS:
            raise csv.Error("the quote stays open for too long")
        line = self._again.popleft() if self._again else next(self._source)
        self.current.append(line)
        self._size += len(line)
        return line

    def start_record(self) -> None:
        self.current = []
        self._size = 0

    def keep_first_only(self) -> None:
        self._num_reread += self._size - len(self.current[0])
        if self._num_reread > _MAX_REREAD_CHARACTERS:
            raise UnusableFileError("many of its quotes are not closed. Save it again, or set --delimiter.")
        self._again.extendleft(reversed(self.current[1:]))
        del self.current[1:]


def read_records(text: Iterable[str], dialect: Dialect, first_number: int = 1) -> Iterator[RawRow]:
    csv.field_size_limit(2 * MAX_ROW_CHARACTERS)  # The csv module has this only as a setting of the process.
    is_escaped = dialect.quotes == "backslash"
    lines = _Lines(text)
    reader = csv.reader(
        _keeping_plain_backslashes(lines, dialect.delimiter) if is_escaped else lines,
        delimiter=dialect.delimiter,
        quotechar="'" if dialect.quotes == "single" else '"',
        escapechar="\\" if is_escaped else None,
        quoting=csv.QUOTE_NONE if dialect.quotes == "none" else csv.QUOTE_MINIMAL,
        skipinitialspace=dialect.is_spaced,
        strict=True,
    )
    number = first_number
    while True:
        lines.start_record()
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


def _keeping_plain_backslashes(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """The csv module would drop those of C:\\new, which escape nothing."""
    backslash = re.compile(rf'(\\[\\"\n{re.escape(delimiter)}])|\\')
    return map(partial(backslash.sub, lambda match: match[1] or "\\\\"), lines)


def _read_loosely(line: str, dialect: Dialect) -> tuple[list[str], str | None]:
    """Quotes that pair up within each cell are text, as in `"Great" value`, from a program that quotes nothing."""
    cells = [cell.lstrip(" ") if dialect.is_spaced else cell for cell in line.split(dialect.delimiter)]
    if any(cell.count('"') % 2 or '\\"' in cell for cell in cells if cell.startswith('"')):
        return cells, f"{_QUOTE_PROBLEM} {_QUOTE_ADVICE}"
    is_quoted = [cell.startswith('"') and cell.rstrip().endswith('"') and cell.count('"') == 2 for cell in cells]
    return [cell.rstrip()[1:-1] if quoted else cell for cell, quoted in zip(cells, is_quoted, strict=True)], None


# MERGED dialects: Decides how a CSV file is written. CleverCSV proposes the dialect, and the whole file must bear it out.  # noqa: E501


@dataclass(frozen=True)
class DelimitedText:
    lines: Callable[[], Iterable[str]]
    first_number: int

    def records(self, dialect: Dialect) -> Iterator[RawRow]:
        return read_records(self.lines(), dialect, self.first_number)


def find_dialect(text: DelimitedText, wanted: Sequence[str], options: ReadOptions) -> tuple[Dialect, list[str]]:
    """With notes. `options.delimiter` is one character, if it is given."""
    splits = {each: _Split(text, each, wanted, options) for each in options.delimiter or _DELIMITERS + ONE_COLUMN}
    candidates = _candidates(list(splits.values()))
    sample, has_odd_quotes = _sample(text, options.header_row or 0)
    delimiter, proposed = _propose(sample, [split.delimiter for split in candidates])
    split = next((split for split in candidates if split.delimiter == delimiter), candidates[0])
    notes = []
    if not options.delimiter:
        _require_one_way(split, [other for other in candidates if other is not split])
        if options.no_header and split.is_even() and split.is_spaced():
            raise _two_ways(f"each {split.delimiter!r} may end a cell or be part of a sentence", _setting(split, None))
        if split.delimiter == ONE_COLUMN and any(other.splits_most_rows() for other in splits.values()):
            notes.append("Each line was read as one cell. If it holds several, set --delimiter.")
    dialect = Dialect(split.delimiter, split.is_spaced(), options.quotes or "doubled")
    if not options.quotes and (has_odd_quotes or proposed != "doubled"):
        dialect = _settle_quotes(text, dialect, proposed, split.header.number)
        if dialect.quotes != "doubled":
            notes.append(f"It was read as with --quotes {dialect.quotes}. If cells look wrong, set --quotes.")
    return dialect, notes


class _Split:
    """The first records as one delimiter splits them."""

    def __init__(self, text: DelimitedText, delimiter: str, wanted: Sequence[str], options: ReadOptions) -> None:
        sample = take_sample(text.records(Dialect(delimiter, quotes=options.quotes or "doubled")), options.header_row)
        index = find_header(sample, wanted) if sample and not (options.header_row or options.no_header) else 0
        self.delimiter = delimiter
        self.header = sample[index] if sample else RawRow(0, [])
        self.num_wanted = count_wanted(self.header, wanted)
        self._body = sample[index + 1 :]
        self._has_names = not options.no_header

    def is_table(self) -> bool:
        """Rather than one column of sentences or of decimal numbers."""
        fit = (sum(map(self._fit, self._body)) + 0.5) / (len(self._body) + 0.5)
        if not self._has_names:
            return self.is_even() if self.is_spaced() else fit >= _MIN_TABLE_SCORE
        return fit * (1 + name_share(self.header)) / 2 * (0.5 if self.is_spaced() else 1) >= _MIN_TABLE_SCORE

    def may_be_one_column(self) -> bool:
        return not self._has_names or not set(_DELIMITERS).intersection("".join(self.header.cells))

    def is_even(self) -> bool:
        width = len(self.header.cells)
        return width > 1 and all(len(record.cells) == width and not record.is_loose for record in self._body)

    def is_spaced(self) -> bool:
        later_names = [name for name in self.header.cells[1:] if name]
        return bool(later_names) and all(name.startswith(" ") for name in later_names)

    def splits_most_rows(self) -> bool:
        return 2 * sum(len(record.cells) > 1 for record in self._body) > len(self._body)

    def _fit(self, record: RawRow) -> float:
        width = len(self.header.cells)
        if len(record.cells) >= width:
            return float(is_blank(record.cells[width:]))
        return 0.5 if len(record.cells) > 1 else 0


def _candidates(splits: Sequence[_Split]) -> list[_Split]:
    """What the header allows, which CleverCSV does not look at. The last of `splits` is one column, or was given."""
    *others, whole = splits
    if empty := [split for split in others if not split.header.cells]:
        return empty  # The file holds nothing but this delimiter.
    most = max([whole.num_wanted, *(split.num_wanted for split in others if len(split.header.cells) > 1)])
    named = [split for split in others if split.num_wanted == most and len(split.header.cells) > 1]
    tables = [split for split in named if split.is_table()]
    if not tables and whole.num_wanted == most and whole.may_be_one_column():
        return [whole]
    # A first line that fits every row is the header, and no title above a column of lists.
    first = min((split.header.number for split in tables if split.is_even()), default=math.inf)
    return [split for split in tables if split.header.number <= first] or named or [whole]


def _sample(text: DelimitedText, first_number: int) -> tuple[str, bool]:
    """The first lines, and the later ones that tell how quotes are written. Also whether there are any of those."""
    sample, has_odd_quotes = "", False
    for number, line in enumerate(text.lines(), text.first_number):
        is_telling = '"' in line and (line.count('"') % 2 == 1 or '\\"' in line)
        has_odd_quotes |= is_telling
        if number >= first_number and (is_telling or len(sample) < _SAMPLE_CHARACTERS):
            sample += line[:_SAMPLE_CHARACTERS]
            if len(sample) >= 2 * _SAMPLE_CHARACTERS and has_odd_quotes:
                break
    return sample[: 3 * _SAMPLE_CHARACTERS].replace("\0", ""), has_odd_quotes


def _propose(sample: str, delimiters: Sequence[str]) -> tuple[str | None, str]:
    """The delimiter and the quotes."""
    import clevercsv  # noqa: PLC0415  # It takes half a second, which the server's start need not wait for.

    # Its patterns take quadratic time in the length of a word, and the rest of a long one tells nothing.
    plain = rf"""[^\s"'\\{re.escape("".join(delimiters))}]"""
    text = re.sub(f"({plain}{{30}}){plain}+", r"\1", sample).encode(errors="replace").decode()
    found = clevercsv.Detector().detect(text, delimiters=delimiters, method="consistency")
    if found is None:
        return None, "doubled"
    return (
        found.delimiter,
        "single" if found.quotechar == "'" else "backslash" if found.escapechar == "\\" else "doubled",
    )


def _require_one_way(split: _Split, others: Sequence[_Split]) -> None:
    if split.delimiter == "\t" or not split.is_even():
        return
    if rival := next((other for other in others if other.is_even() and not other.is_spaced()), None):
        raise _two_ways(f"both {split.delimiter!r} and {rival.delimiter!r} fit every line", _setting(split, rival))


def _setting(*splits: _Split | None) -> str:
    names = ["none" if not split else "tab" if split.delimiter == "\t" else f'"{split.delimiter}"' for split in splits]
    return f"--delimiter to {' or '.join(names)}"


def _two_ways(cause: str, setting: str) -> UnusableFileError:
    return UnusableFileError(f"it can be read in two ways: {cause}. Set {setting}.")


class _Faults:
    """What is wrong with the whole file under one dialect."""

    def __init__(self, text: DelimitedText, dialect: Dialect, header_number: int) -> None:
        widths = Counter(len(record.cells) for record in take_sample(text.records(dialect), header_number))
        self.header: RawRow | None = None
        self.count = 0
        self.has_stray_quote = False
        self.swallowing: RawRow | None = None  # The first whose quoted lines would each do as a row.
        for record in text.records(dialect):
            if record.number < header_number:
                continue
            self.header = self.header or record
            is_misfit = len(record.cells) not in (len(self.header.cells), max(widths, key=widths.__getitem__))
            # Only a program that quotes cells would double the quotes in one.
            is_quoted = dialect.quotes == "none" and any(cell[:1] == '"' and '""' in cell for cell in record.cells)
            self.count += is_misfit or is_quoted or record.is_loose
            self.has_stray_quote |= record.is_loose or (is_misfit and record.num_lines > 1)
            if record.num_lines > 1 and _are_rows(record, dialect, len(self.header.cells)):
                self.swallowing = self.swallowing or record
                self.count += dialect.delimiter == "\t"  # Prose has commas, but hardly a tab in every line.


def _are_rows(record: RawRow, dialect: Dialect, width: int) -> bool:
    delimiter = dialect.delimiter
    lines = [line for line in delimiter.join(record.cells).split("\n") if line]
    in_prose = "\n" if delimiter == "\t" or dialect.is_spaced else f"{delimiter} "
    counts = (line.count(delimiter) - line.count(in_prose) for line in lines)
    return width > 1 and len(lines) > 1 and all(count == width - 1 for count in counts)


def _settle_quotes(text: DelimitedText, standard: Dialect, proposed: str, header_number: int) -> Dialect:
    """A file that is sound by the standard is never read otherwise without asking."""
    faults = _Faults(text, standard, header_number)
    first_cell = faults.header.cells[0] if faults.header else ""
    if proposed != "doubled" or faults.count:
        rival = replace(standard, quotes="single" if proposed == "single" else "backslash")
        count = _Faults(text, rival, header_number).count
        if count < faults.count or (count == faults.count and proposed == "single" and first_cell.startswith("'")):
            return rival
        if count == faults.count and proposed == "backslash" and (line := _first_difference(text, standard, rival)):
            raise _two_ways(f"a backslash in line {line} may be text or an escape", "--quotes to doubled or backslash")
    is_tabbed = standard.delimiter == "\t"
    if faults.swallowing or (is_tabbed and faults.has_stray_quote):
        unquoted = replace(standard, quotes="none")
        rivals = _Faults(text, unquoted, header_number)
        if rivals.count <= faults.count and rivals.header and not rivals.header.cells[0].startswith('"'):
            if is_tabbed or not faults.swallowing:
                return unquoted
            first, last = faults.swallowing.number, faults.swallowing.number + faults.swallowing.num_lines - 1
            cause = f"lines {first} to {last} may be one row with a quoted cell, or rows with stray quotation marks"
            raise _two_ways(cause, "--quotes to doubled for one row, or to none for several")
    return standard


def _first_difference(text: DelimitedText, one: Dialect, other: Dialect) -> int | None:
    pairs = zip_longest(text.records(one), text.records(other), fillvalue=RawRow(0, []))
    return next((max(left.number, right.number) for left, right in pairs if left.cells != right.cells), None)


# MERGED delimited: Opens a CSV or TSV file.


def open_delimited(file: TextFile, wanted: Sequence[str], options: ReadOptions) -> Table:
    declared = _DECLARATION.fullmatch(next(file.lines(), ""))
    num_skipped = 1 if declared else 0
    text = DelimitedText(lambda: islice(file.lines(), num_skipped, None), num_skipped + 1)
    given = _check_delimiter(options.delimiter) if options.delimiter else declared[1] if declared else None
    dialect, notes = find_dialect(text, wanted, replace(options, delimiter=given))
    grid = Grid(file.path.name, lambda: text.records(dialect), dialect.delimiter)
    return grid_table(grid, wanted, options, [*file.notes(), *notes])


def _check_delimiter(given: str) -> str:
    delimiter = _SPELLED.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UnusableFileError(f"--delimiter {given[:20]!r} is not usable. Give one character, `tab` or `none`.")
    return delimiter
