"""Opens a CSV or TSV file. csv.Sniffer is misled by titles and by prose, so each delimiter is tried in turn."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from modules.store.text_files import UnusableFileError
from modules.tables.csv_records import ONE_COLUMN, Dialect, read_records
from modules.tables.decoding import TextFile
from modules.tables.grid import Grid, grid_table
from modules.tables.header import count_wanted, find_header, name_share
from modules.tables.records import Record, is_blank, take_sample
from modules.tables.table import ReadOptions, Table

_DELIMITERS = "\t;,|"  # The rarer in prose wins a tie.
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ONE_COLUMN}
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's first line.


def open_delimited(file: TextFile, wanted: Sequence[str], options: ReadOptions) -> Table:
    declared = _DECLARATION.fullmatch(next(file.lines(), ""))
    num_skipped = 1 if declared else 0

    def records(dialect: Dialect) -> Iterator[Record]:
        return read_records(islice(file.lines(), num_skipped, None), dialect, num_skipped + 1)

    given = _check_delimiter(options.delimiter) if options.delimiter else declared[1] if declared else None
    readings = [
        _Reading(delimiter, take_sample(records(Dialect(delimiter)), options.header_row), wanted, options.header_row)
        for delimiter in given or _DELIMITERS + ONE_COLUMN
    ]
    best = max(readings, key=_Reading.score)
    notes = file.notes()
    if not given and best.delimiter == ONE_COLUMN and any(reading.splits_most_rows() for reading in readings):
        notes.append("Each line was read as one cell, since the header has one name. If not, set --delimiter.")
    dialect = Dialect(best.delimiter, best.is_spaced())
    grid = Grid(file.path.name, lambda: records(dialect), best.delimiter)
    return grid_table(grid, wanted, options.header_row, notes)


def _check_delimiter(given: str) -> str:
    delimiter = _SPELLED.get(given.lower(), given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UnusableFileError(f"--delimiter {given[:20]!r} is not usable. Give one character, `tab` or `none`.")
    return delimiter


class _Reading:
    """The first records as one delimiter splits them."""

    def __init__(self, delimiter: str, sample: list[Record], wanted: Sequence[str], header_row: int | None) -> None:
        index = find_header(sample, wanted) if sample and header_row is None else 0
        self.delimiter = delimiter
        self._header = sample[index] if sample else Record(0, [])
        self._body = sample[index + 1 :]
        self._num_wanted = count_wanted(self._header, wanted)

    def score(self) -> tuple[int, float]:
        if not self._header.cells:
            return 0, 0.1  # The file holds nothing but this delimiter.
        if self.delimiter == ONE_COLUMN:
            # The header may be a title above a table, so a delimiter that fits well still wins.
            is_one_name = not set(_DELIMITERS).intersection("".join(self._header.cells))
            return self._num_wanted, 0.6 if is_one_name else 0.05
        if len(self._header.cells) < 2:
            return -1, 0
        fit = (sum(map(self._fit, self._body)) + 0.5) / (len(self._body) + 0.5)
        return self._num_wanted, fit * (1 + name_share(self._header)) / 2 * (0.5 if self.is_spaced() else 1)

    def is_spaced(self) -> bool:
        later_names = [name for name in self._header.cells[1:] if name]
        return bool(later_names) and all(name.startswith(" ") for name in later_names)

    def splits_most_rows(self) -> bool:
        return 2 * sum(len(record.cells) > 1 for record in self._body) > len(self._body)

    def _fit(self, record: Record) -> float:
        width = len(self._header.cells)
        if len(record.cells) >= width:
            return float(is_blank(record.cells[width:]))
        return 0.5 if len(record.cells) > 1 else 0
