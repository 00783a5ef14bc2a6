"""Runs a subcommand, and turns its failure into a message and an exit status."""

import gc
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from loaders.registry import Registry
from modules.cli.flags import parse_arguments
from modules.contracts.errors import GramaryeError
from modules.isolation.channel import GC_THRESHOLD

# A command is imported only when run, so that it loads only its own libraries and the server never imports torch.
_COMMANDS = {
    None: "modules.cli.serve:run",
    "convert": "modules.cli.convert:run",
    "download": "modules.cli.download:run",
    "extension": "modules.cli.extension:run",
    "extract": "modules.cli.extract:run",
    "import": "modules.cli.import_:run",
    "inspect": "modules.cli.inspect:run",
    "train": "modules.cli.train:run",
    "grammar": "modules.cli.grammar:run",
    "perplexity": "modules.cli.perplexity:run",
}
_INTERRUPTED = 130


def prepare_process() -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["MPLBACKEND"] = "agg"  # Jupyter exports a matplotlib back end that works only inside its kernel.
    if "OMP_WAIT_POLICY" not in os.environ:
        # An idle OpenMP thread spins 300,000 times by default, on a core that a trainer or another model needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    gc.set_threshold(GC_THRESHOLD)
    logging.basicConfig(format="%(message)s")


def main(arguments: Sequence[str]) -> int:
    prepare_process()
    registry = Registry()
    flags = parse_arguments(arguments, registry)
    for warning in flags.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    logging.getLogger("modules").setLevel(logging.INFO)
    try:
        return int(pkgutil.resolve_name(_COMMANDS[flags.command])(flags, registry))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if flags.verbose:
            raise
        is_explained = isinstance(error, GramaryeError)
        message = error if is_explained else f"{type(error).__name__}: {error} (--verbose shows the traceback)"
        print(f"Error: {message}", file=sys.stderr)
        return 1
