"""The rows of a CSV file or a sheet, before it is known which is the header."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from modules.tables.table import TypedCell

_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 2_000_000
_MIN_SAMPLE_RECORDS = 10


@dataclass(frozen=True)
class Record:
    """Readers leave the blank ones out."""

    number: int  # Of its first line, or of its row in the sheet.
    cells: list[str]
    problem: str | None = None
    num_lines: int = 1
    is_loose: bool = False  # Its quotes break the rules of the dialect.
    typed: Mapping[int, TypedCell] = field(default_factory=dict)
    spans: Mapping[int, int] = field(default_factory=dict)  # The last position of each cell that is merged across.
    from_above: frozenset[int] = frozenset()  # The positions of cells that are merged down into this row.

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def filled(self) -> list[int]:
        """The positions of the cells that hold something."""
        return [position for position, cell in enumerate(self.cells) if cell.strip()]

    def follows(self, other: "Record") -> bool:
        """With no blank row between them."""
        return self.number == other.number + other.num_lines


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def take_sample(records: Iterable[Record], header_row: int | None) -> list[Record]:
    """The first records, from the header on if that is given."""
    sample: list[Record] = []
    size = 0
    for record in records:
        if record.number < (header_row or 0):
            continue
        sample.append(record)
        size += sum(map(len, record.cells)) + len(record.cells)
        if len(sample) == _SAMPLE_RECORDS or (size > _SAMPLE_CHARACTERS and len(sample) >= _MIN_SAMPLE_RECORDS):
            break
    return sample
