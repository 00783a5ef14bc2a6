"""The server's log lines: each names its request, and none can be forged by text that it quotes."""

import logging
import traceback

from modules.operations.visits import current_visit


class ServerFormatter(logging.Formatter):
    def __init__(self, is_verbose: bool) -> None:
        super().__init__()
        self._is_verbose = is_verbose

    def format(self, record: logging.LogRecord) -> str:
        head = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname}"
        if visit := current_visit():
            head += f" [{visit.request_id}]"
        text = record.getMessage().rstrip("\n")
        if record.exc_info and (error := record.exc_info[1]):
            text += "\n" + self._trace(error).rstrip("\n")
        first, *further = map(_printable, text.split("\n"))
        return "\n".join([f"{head} {first}", *(f"{head} | {line}" for line in further)])

    def _trace(self, error: BaseException) -> str:
        if self._is_verbose:
            return "".join(traceback.format_exception(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        # An exception's message can quote a prompt.
        return f"Traceback (most recent call last):\n{frames}{type(error).__name__} (--verbose shows its message)"


def _printable(line: str) -> str:
    """Without what would move a terminal's cursor or pass for a line break."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
