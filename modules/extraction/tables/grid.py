"""Turns the raw rows of a CSV file or a sheet into a table: names the columns, and checks each row against them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from modules.extraction.tables.header import column_names, header_rows, name_score
from modules.extraction.tables.table import (
    RawRow,
    ReadOptions,
    Row,
    Table,
    check_width,
    clean_name,
    column_key,
    format_names,
    is_blank,
    take_sample,
    unique_names,
)
from modules.store.files import UnusableFileError

_MAX_DATA_NAME_SCORE = 0.5


@dataclass(frozen=True)
class Grid:
    """A source of raw rows, which can be read any number of times."""

    name: str
    raw_rows: Callable[[], Iterable[RawRow]]
    delimiter: str | None  # None for a spreadsheet, where a stray delimiter cannot shift cells into another column.
    max_scanned_rows: int | None = None  # How far to read ahead for the notes and for unnamed columns.

    def place(self, row: RawRow) -> str:
        return f"{'row' if self.delimiter is None else 'line'} {row.number}"


def grid_table(grid: Grid, wanted: Sequence[str], options: ReadOptions, notes: Sequence[str]) -> Table:
    sample = take_sample(grid.raw_rows(), options.header_row)
    if options.header_row is not None and (not sample or sample[0].number != options.header_row):
        advice = "Count from 1, blank rows included."
        raise UnusableFileError(f"no row starts at --header-row {options.header_row}. {advice}")
    if not sample:
        raise UnusableFileError("it is empty. It needs a header and rows below it.")
    indices = header_rows(sample, wanted, options)
    header = [sample[index] for index in indices]
    for row in header:
        if row.problem:
            raise UnusableFileError(f"its header, {grid.place(row)}, cannot be read. {row.problem}")
    names = column_names(header, wanted) if header else _numbered_names(grid, sample)
    check_width(len(names))
    body = _TableBody(grid, header, names, sample[indices.stop :], wanted)
    notes = [*notes, *_header_notes(grid, sample, indices, options), *body.notes]
    return Table(grid.name, list(body.columns.values()), notes, body.rows, is_untyped=grid.delimiter is not None)


def _numbered_names(grid: Grid, sample: Sequence[RawRow]) -> list[str]:
    """Names the columns of a table without a header. A delimiter in one sentence must not add a column."""
    if grid.delimiter is None:
        width = max(len(row.cells) for row in sample)
    else:
        width = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    used = {position for row in sample for position in row.filled()}
    return [f"column {position + 1}" if position in used else "" for position in range(width)]


def _header_notes(grid: Grid, sample: Sequence[RawRow], indices: range, options: ReadOptions) -> Iterator[str]:
    if not indices:
        return
    place = grid.place(sample[indices.start])
    if indices.start:
        title = format_names([" ".join(" ".join(row.cells).split()) for row in sample[: indices.start]])
        where = f"The header was taken to be {place}; if it is not, set --header-row or --no-header."
        yield f"{where} Skipped above it: {title}."
    elif len(indices) == 1 and not options.header_row and name_score(sample[0]) <= _MAX_DATA_NAME_SCORE:
        yield f"{place.capitalize()} was taken for the header, but looks like data. If it is, set --no-header."
    if len(indices) > 1 and not options.header_rows:
        yield f"The header was taken to have {len(indices)} rows, from {place} on. If it has not, set --header-rows."


class _TableBody:
    """The rows below the header."""

    def __init__(
        self,
        grid: Grid,
        header: Sequence[RawRow],
        names: Sequence[str],
        sample: Sequence[RawRow],
        wanted: Sequence[str],
    ) -> None:
        self._grid = grid
        self._header = header
        self._names = names
        self._width = len(names)
        widths = Counter(len(row.cells) for row in sample).most_common(1)
        # Some programs end every row but the header with a delimiter.
        self._padded_width = max(self._width, widths[0][0]) if widths else self._width
        self._named = {position for position, name in enumerate(names) if clean_name(name)}
        self.notes: list[str] = []
        self.columns = self._name_columns(sorted(self._named | self._scan()))
        keys = set(map(column_key, wanted))
        self._wanted = {position: name for position, name in self.columns.items() if column_key(name) in keys}

    def rows(self) -> Iterator[Row]:
        for row in self._raw_rows():
            if not self._repeats_header(row):
                sources = self._sources(row)
                values = {name: row.cell(at) for name, at in sources.items()}
                typed = {name: row.typed[at] for name, at in sources.items() if at in row.typed}
                yield Row(self._grid.place(row), values, row.problem or self._width_problem(row), typed)

    def _sources(self, row: RawRow) -> dict[str, int]:
        """Maps each column to the cell with its value. A merged cell fills all its columns, unless it is a heading."""
        spans = row.spans if row.spans and len(row.filled()) > 1 else {}
        starts = {at: start for start, last in spans.items() for at in range(start, last + 1)}
        return {name: starts.get(at, at) for at, name in self.columns.items()}

    def _raw_rows(self) -> Iterator[RawRow]:
        last = self._header[-1].number if self._header else 0
        return (row for row in self._grid.raw_rows() if row.number > last)

    def _scan(self) -> set[int]:
        """Reads ahead to collect the notes. Returns the positions that hold values."""
        used: set[int] = set()
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}
        for row in islice(self._raw_rows(), self._grid.max_scanned_rows):
            if row.problem or self._overflows(row):
                continue
            if len(row.cells) > len(self._named) or len(self._named) < self._width:
                used.update(row.filled())
            if warning := self._warning(row):
                counts[warning] += 1
                first.setdefault(warning, self._grid.place(row))
        for warning, count in counts.items():
            self.notes.append(f"{first[warning].capitalize()}{f' (and {count - 1:,} more)' * (count > 1)} {warning}")
        return used

    def _name_columns(self, positions: Sequence[int]) -> dict[int, str]:
        given = [clean_name(self._names[at]) if at < self._width else "" for at in positions]
        if not self._header:
            return {at: f"column {at + 1}" for at in positions}
        names = unique_names(given)
        if renamed := [name for name, old in zip(names, given, strict=True) if name != old]:
            self.notes.append(f"Columns with a blank or repeated name are called {format_names(renamed)}.")
        return dict(zip(positions, names, strict=True))

    def _repeats_header(self, row: RawRow) -> bool:
        return len(self._named) > 1 and any(row.cells == header_row.cells for header_row in self._header)

    def _warning(self, row: RawRow) -> str | None:
        """Describes what is suspicious about a row that can still be read."""
        delimiter = self._grid.delimiter
        if self._repeats_header(row):
            return "repeats the header, and was skipped."
        if delimiter is None:
            return None
        if len(row.cells) <= max(self._named, default=0):
            return "has fewer cells than the header, so the last ones are empty. Check for a line break out of quotes."
        if len(row.cells) > self._padded_width:
            return "has more cells than the header. The last ones are empty, and were left out."
        if row.num_lines > 1 and self._width == 1:
            return "has a quoted cell of several lines. If they are rows with a stray quote, set --quotes none."
        if row.num_lines > 1:
            lines = delimiter.join(row.cells).split("\n")
            if all(line.count(delimiter) >= self._width - 1 for line in lines):
                return "has a quoted cell whose lines look like rows. If it is a stray quote, set --quotes none."
        return None

    def _overflows(self, row: RawRow) -> bool:
        if self._grid.delimiter is None or len(row.cells) <= self._width:
            return False
        # An unquoted comma in a sentence shifts the later cells, and the last of them may be empty.
        has_split_sentence = any(cell.startswith(" ") and cell.strip() for cell in row.cells[1:])
        return not is_blank(row.cells[self._width :]) or (len(row.cells) > self._padded_width and has_split_sentence)

    def _width_problem(self, row: RawRow) -> str | None:
        if self._grid.delimiter is None:
            if all(position in self.columns for position in row.filled()):
                return None
            return "It has a value in a column without a name. Give that column a name in the header."
        if self._overflows(row):
            cause = f"It has {len(row.cells)} cells, but the header has {self._width}."
            advice = f"Put quotes around a cell that holds {self._grid.delimiter!r}, or set --delimiter."
        elif missing := [name for position, name in self._wanted.items() if position >= len(row.cells)]:
            cause = f"It has {len(row.cells)} of {self._width} cells, and none for {format_names(missing)}."
            advice = "Complete it, or put quotes around a cell that holds a line break."
        else:
            return None
        if row.num_lines > 1:
            advice = f"It runs on to line {row.number + row.num_lines - 1}, so check for a stray quote."
        return f"{cause} {advice}"
