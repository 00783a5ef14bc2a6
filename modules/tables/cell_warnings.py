"""What a writer had to change, or what a spreadsheet will, counted by kind."""

from collections import Counter


class CellWarnings:
    """The writer keeps `row` and `column` at the cell in hand."""

    def __init__(self) -> None:
        self.row = 0
        self.column = ""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, warning: str) -> None:
        self._counts[warning] += 1
        if warning not in self._first:
            self._first[warning] = f"row {self.row}, column {self.column[:80]!r}"

    def sentences(self) -> list[str]:
        return [
            f"{warning} ({f'{count:,} cells, the first in ' * (count > 1)}{self._first[warning]})."
            for warning, count in self._counts.items()
        ]
