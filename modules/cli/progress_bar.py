"""Shows the progress of a download, a conversion or an extraction in the terminal."""

import sys

from huggingface_hub.utils.tqdm import tqdm

from modules.models.job_process import Progress


class ProgressBar:
    """One for each stage. It appears with the first report, so that bytes from an earlier run do not count as speed."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._stage = ""

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, progress: Progress) -> None:
        if self._bar is None or progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            self._bar = tqdm(  # type: ignore[no-untyped-call]
                desc=progress.stage,
                total=progress.total_bytes,
                initial=progress.done_bytes,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                mininterval=_redraw_seconds(),
            )
        self._bar.update(progress.done_bytes - self._bar.n)


def row_bar(num_done: int, num_rows: int) -> tqdm:
    """Rows finish in bursts, so the time left goes by the average."""
    options = {"unit": " rows", "smoothing": 0, "mininterval": _redraw_seconds()}
    return tqdm(total=num_rows, initial=num_done, **options)  # type: ignore[no-untyped-call]


def _redraw_seconds() -> float:
    return 0.1 if sys.stderr.isatty() else 5
