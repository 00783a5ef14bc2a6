"""Terminal helpers for the subcommands: escaping untrusted text, progress bars, and Ctrl+C."""

import asyncio
import signal
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from huggingface_hub.utils.tqdm import tqdm

    from modules.models.downloads.transfer import Progress
    from modules.serving.hosted_model import HostedModel

_DOWNLOAD_POLL_SECONDS = 0.5


def printable(line: str) -> str:
    """Escapes control codes and characters that the terminal cannot show, which a token or a name may hold."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def treat_sigterm_as_ctrl_c() -> None:
    """Makes SIGTERM act like Ctrl+C, so that a job saves its work and ends its child processes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job starts with SIGINT ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


class ProgressBar:
    """Shows a bar of bytes for each stage of a download or a conversion."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._stage = ""

    def show(self, progress: "Progress") -> None:
        # A bar starts at the first report, so that bytes from an earlier run do not count as speed.
        if self._bar is None or progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            in_bytes = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
            self._bar = _new_bar(progress.done_bytes, progress.total_bytes, desc=progress.stage, **in_bytes)
        self._bar.update(progress.done_bytes - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


async def wait_for_load(model: "HostedModel") -> None:
    """Shows a progress bar if the model has to be downloaded."""
    with closing(ProgressBar()) as bar:
        while model.is_pending:
            await asyncio.wait([model.loading], timeout=_DOWNLOAD_POLL_SECONDS)
            if model.progress:
                bar.show(model.progress)


def row_bar(num_done: int, num_rows: int) -> "tqdm":
    """Rows finish in bursts, so the time left is estimated from the average speed."""
    return _new_bar(num_done, num_rows, unit=" rows", smoothing=0)


def step_bar(num_done: int, num_steps: int) -> "tqdm":
    return _new_bar(num_done, num_steps, desc="Training", unit=" steps", smoothing=0)


def token_bar(num_tokens: int) -> "tqdm":
    return _new_bar(0, num_tokens, unit=" tokens")


def _new_bar(done: int, total: int, **options: Any) -> "tqdm":
    from huggingface_hub.utils.tqdm import tqdm  # noqa: PLC0415  # Imported late, so `grammar check` starts fast.

    redraw_seconds = 0.1 if sys.stderr.isatty() else 5
    return tqdm(initial=done, total=total, mininterval=redraw_seconds, **options)  # type: ignore[no-untyped-call]
