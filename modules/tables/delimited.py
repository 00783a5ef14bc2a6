"""Opens a CSV or TSV file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from modules.store.text_files import UnusableFileError
from modules.tables.csv_records import ONE_COLUMN
from modules.tables.decoding import TextFile
from modules.tables.dialects import DelimitedText, find_dialect
from modules.tables.grid import Grid, grid_table
from modules.tables.table import ReadOptions, Table

_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " ", "none": ONE_COLUMN}
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[\t;,]*\s*', re.IGNORECASE)  # Excel's first line.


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
