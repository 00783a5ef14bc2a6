"""The limits of a table, and the faults that concern a whole file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.text_files import UnusableFileError, reporting_unusable

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 16_384  # As in Excel.
_NUM_LISTED = 5


class TooLargeError(Exception):
    """The limit and the next step, worded to follow "FILE is too large: "."""


@contextmanager
def reporting_faults(file_name: str) -> Iterator[None]:
    with reporting_unusable(file_name):
        try:
            yield
        except TooLargeError as error:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"{file_name} is too large: {error}") from error
        except OSError as error:
            raise UnusableFileError(f"{error.strerror or error}. Check the path, and that you may read it.") from error


def check_width(num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise TooLargeError(f"it has more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")


def listed(names: Sequence[str]) -> str:
    """The first few, for a message."""
    first = ", ".join(repr(name[:80]) for name in names[:_NUM_LISTED])
    return first if len(names) <= _NUM_LISTED else f"{first} and {len(names) - _NUM_LISTED:,} more"
