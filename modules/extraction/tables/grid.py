"""Makes a table of the records of a CSV file or a sheet: names the columns, and fits each record to them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from modules.extraction.tables.header import column_names, header_rows, name_share
from modules.extraction.tables.table import (
    RawRow,
    ReadOptions,
    Row,
    Table,
    check_width,
    column_key,
    is_blank,
    listed,
    take_sample,
    tidy_name,
    unique_names,
)
from modules.store.files import UnusableFileError

_MAX_DATA_NAME_SHARE = 0.5


@dataclass(frozen=True)
class Grid:
    name: str
    records: Callable[[], Iterable[RawRow]]
    delimiter: str | None  # None for a sheet, whose cells cannot slip into another column.
    surveyed_rows: int | None = None  # How many are read in advance, for the notes and for columns without a name.

    def place(self, record: RawRow) -> str:
        return f"{'row' if self.delimiter is None else 'line'} {record.number}"


def grid_table(grid: Grid, wanted: Sequence[str], options: ReadOptions, notes: Sequence[str]) -> Table:
    sample = take_sample(grid.records(), options.header_row)
    if options.header_row is not None and (not sample or sample[0].number != options.header_row):
        advice = "Count from 1, blank rows included."
        raise UnusableFileError(f"no row starts at --header-row {options.header_row}. {advice}")
    if not sample:
        raise UnusableFileError("it is empty. It needs a header and rows below it.")
    indices = header_rows(sample, wanted, options)
    header = [sample[index] for index in indices]
    for record in header:
        if record.problem:
            raise UnusableFileError(f"its header, {grid.place(record)}, cannot be read. {record.problem}")
    names = column_names(header, wanted) if header else _numbered(grid, sample)
    check_width(len(names))
    body = _Body(grid, header, names, sample[indices.stop :], wanted)
    notes = [*notes, *_header_notes(grid, sample, indices, options), *body.notes]
    return Table(grid.name, list(body.columns.values()), notes, body.rows, is_untyped=grid.delimiter is not None)


def _numbered(grid: Grid, sample: Sequence[RawRow]) -> list[str]:
    """Names for a table without a header. A delimiter in a sentence must not add a column."""
    if grid.delimiter is None:
        width = max(len(record.cells) for record in sample)
    else:
        width = Counter(len(record.cells) for record in sample).most_common(1)[0][0]
    used = {position for record in sample for position in record.filled()}
    return [f"column {position + 1}" if position in used else "" for position in range(width)]


def _header_notes(grid: Grid, sample: Sequence[RawRow], indices: range, options: ReadOptions) -> Iterator[str]:
    if not indices:
        return
    place = grid.place(sample[indices.start])
    if indices.start:
        title = listed([" ".join(" ".join(record.cells).split()) for record in sample[: indices.start]])
        where = f"The header was taken to be {place}; if it is not, set --header-row or --no-header."
        yield f"{where} Skipped above it: {title}."
    elif len(indices) == 1 and not options.header_row and name_share(sample[0]) <= _MAX_DATA_NAME_SHARE:
        yield f"{place.capitalize()} was taken for the header, but looks like data. If it is, set --no-header."
    if len(indices) > 1 and not options.header_rows:
        yield f"The header was taken to have {len(indices)} rows, from {place} on. If it has not, set --header-rows."


class _Body:
    """The records below the header."""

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
        widths = Counter(len(record.cells) for record in sample).most_common(1)
        # Some programs end every row but the header with a delimiter.
        self._padded_width = max(self._width, widths[0][0]) if widths else self._width
        self._named = {position for position, name in enumerate(names) if tidy_name(name)}
        self.notes: list[str] = []
        self.columns = self._name_columns(sorted(self._named | self._survey()))
        keys = set(map(column_key, wanted))
        self._wanted = {position: name for position, name in self.columns.items() if column_key(name) in keys}

    def rows(self) -> Iterator[Row]:
        for record in self._records():
            if not self._is_header_again(record):
                sources = self._sources(record)
                values = {name: record.cell(at) for name, at in sources.items()}
                typed = {name: record.typed[at] for name, at in sources.items() if at in record.typed}
                yield Row(self._grid.place(record), values, record.problem or self._misfit(record), typed)

    def _sources(self, record: RawRow) -> dict[str, int]:
        """Where each column's value is. A cell that is merged across serves all, unless it is a heading by itself."""
        spans = record.spans if record.spans and len(record.filled()) > 1 else {}
        starts = {at: start for start, last in spans.items() for at in range(start, last + 1)}
        return {name: starts.get(at, at) for at, name in self.columns.items()}

    def _records(self) -> Iterator[RawRow]:
        last = self._header[-1].number if self._header else 0
        return (record for record in self._grid.records() if record.number > last)

    def _survey(self) -> set[int]:
        """Takes the notes, and gives the positions that hold values."""
        used: set[int] = set()
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}
        for record in islice(self._records(), self._grid.surveyed_rows):
            if record.problem or self._overflows(record):
                continue
            if len(record.cells) > len(self._named) or len(self._named) < self._width:
                used.update(record.filled())
            if doubt := self._doubt(record):
                counts[doubt] += 1
                first.setdefault(doubt, self._grid.place(record))
        for doubt, count in counts.items():
            self.notes.append(f"{first[doubt].capitalize()}{f' (and {count - 1:,} more)' * (count > 1)} {doubt}")
        return used

    def _name_columns(self, positions: Sequence[int]) -> dict[int, str]:
        given = [tidy_name(self._names[at]) if at < self._width else "" for at in positions]
        if not self._header:
            return {at: f"column {at + 1}" for at in positions}
        names = unique_names(given)
        if made_up := [name for name, old in zip(names, given, strict=True) if name != old]:
            self.notes.append(f"Columns with a blank or repeated name are called {listed(made_up)}.")
        return dict(zip(positions, names, strict=True))

    def _is_header_again(self, record: RawRow) -> bool:
        return len(self._named) > 1 and any(record.cells == row.cells for row in self._header)

    def _doubt(self, record: RawRow) -> str | None:
        """What may be a fault, though the row can be read."""
        delimiter = self._grid.delimiter
        if self._is_header_again(record):
            return "repeats the header, and was skipped."
        if delimiter is None:
            return None
        if len(record.cells) <= max(self._named, default=0):
            return "has fewer cells than the header, so the last ones are empty. Check for a line break out of quotes."
        if len(record.cells) > self._padded_width:
            return "has more cells than the header. The last ones are empty, and were left out."
        if record.num_lines > 1 and self._width == 1:
            return "has a quoted cell of several lines. If they are rows with a stray quote, set --quotes none."
        if record.num_lines > 1:
            lines = delimiter.join(record.cells).split("\n")
            if all(line.count(delimiter) >= self._width - 1 for line in lines):
                return "has a quoted cell whose lines look like rows. If it is a stray quote, set --quotes none."
        return None

    def _overflows(self, record: RawRow) -> bool:
        if self._grid.delimiter is None or len(record.cells) <= self._width:
            return False
        # The comma of a sentence pushes the later cells along, and the last of them may well be empty.
        has_split_sentence = any(cell.startswith(" ") and cell.strip() for cell in record.cells[1:])
        return not is_blank(record.cells[self._width :]) or (
            len(record.cells) > self._padded_width and has_split_sentence
        )

    def _misfit(self, record: RawRow) -> str | None:
        if self._grid.delimiter is None:
            if all(position in self.columns for position in record.filled()):
                return None
            return "It has a value in a column without a name. Give that column a name in the header."
        if self._overflows(record):
            cause = f"It has {len(record.cells)} cells, but the header has {self._width}."
            advice = f"Put quotes around a cell that holds {self._grid.delimiter!r}, or set --delimiter."
        elif missing := [name for position, name in self._wanted.items() if position >= len(record.cells)]:
            cause = f"It has {len(record.cells)} of {self._width} cells, and none for {listed(missing)}."
            advice = "Complete it, or put quotes around a cell that holds a line break."
        else:
            return None
        if record.num_lines > 1:
            advice = f"It runs on to line {record.number + record.num_lines - 1}, so check for a stray quote."
        return f"{cause} {advice}"
