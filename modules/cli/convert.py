"""The convert subcommand."""

from argparse import Namespace
from pathlib import Path

from loaders.registry import Registry
from modules.catalog.downloads import hub
from modules.catalog.conversion.convert import convert
from modules.catalog.locate import find_on_disk
from modules.cli.flags import models_dir
from modules.contracts.errors import ErrorCode, GramaryeError


def run(flags: Namespace, _: Registry) -> int:
    folder = find_on_disk(flags.model, models_dir(flags))
    out: Path = flags.out or models_dir(flags) / f"{(folder or Path(flags.model)).name}-{flags.quant}.gguf"
    if out.is_dir() or (out.exists() and not flags.force):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{out} exists. Name another file, or add --force.")
    print(f"Converting {flags.model} to {flags.quant}...", flush=True)
    convert(folder or hub.fetch(flags.model), flags.quant, out)
    print(f"Wrote {out} ({out.stat().st_size / 2**20:,.0f} MiB).")
    return 0
