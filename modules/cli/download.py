"""The download subcommand."""

import asyncio
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from huggingface_hub.utils.tqdm import tqdm

from loaders.registry import Registry
from modules.catalog.downloads.downloader import Progress, download
from modules.cli.flags import models_dir


def run(flags: Namespace, _: Registry) -> int:
    print(download_with_bar(flags))
    return 0


def download_with_bar(flags: Namespace) -> Path:
    trust_remote_code = getattr(flags, "trust_remote_code", False)
    try:
        with closing(_Bar()) as bar:
            return asyncio.run(download(flags.model, models_dir(flags), bar.show, trust_remote_code))
    except KeyboardInterrupt:
        print("Stopped. The same command will resume the download.", file=sys.stderr)
        raise


class _Bar:
    """Appears with the first report, so that bytes from an earlier run do not count towards the speed."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, progress: Progress) -> None:
        if self._bar is None:
            self._bar = tqdm(  # type: ignore[no-untyped-call]
                desc="Downloading",
                total=progress.total_bytes,
                initial=progress.done_bytes,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                mininterval=0.1 if sys.stderr.isatty() else 5,
            )
        self._bar.update(progress.done_bytes - self._bar.n)
