"""The `convert` subcommand: writes a model or an adapter as a GGUF file."""

from argparse import Namespace
from contextlib import closing
from functools import partial

from loaders.registry import Registry
from modules.cli.download import download_with_bar
from modules.cli.flags import models_dir
from modules.cli.terminal import ProgressBar
from modules.models.conversion.convert import convert_named
from modules.models.job_process import Conversion


def run(flags: Namespace, registry: Registry) -> int:
    folder = models_dir(flags)
    conversion = Conversion(flags.model, flags.quant, folder, folder, flags.out, flags.force, flags.merge)
    with closing(ProgressBar()) as bar:
        out = convert_named(conversion, registry, partial(download_with_bar, flags), bar.show)
    print(f"Wrote {out} ({out.stat().st_size / 2**20:,.1f} MiB).")
    return 0
