"""The `download` subcommand: fetches a model and prints its path."""

import asyncio
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from loaders.registry import Registry
from modules.cli.flags import models_dir
from modules.cli.terminal import ProgressBar
from modules.models.job_process import download


def run(flags: Namespace, _: Registry) -> int:
    print(download_with_bar(flags))
    return 0


def download_with_bar(flags: Namespace) -> Path:
    trust_remote_code = getattr(flags, "trust_remote_code", False)
    try:
        with closing(ProgressBar()) as bar:
            return asyncio.run(download(flags.model, models_dir(flags), bar.show, trust_remote_code))
    except KeyboardInterrupt:
        print("Stopped. The same command will resume the download.", file=sys.stderr)
        raise
