"""Tells scripts/start.py, as JSON, which flags to add and which extra the model needs."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Sequence

from loaders.registry import Registry
from modules.catalog.locate import find_on_disk, identify
from modules.cli.flags import models_dir, parse_arguments
from modules.contracts.errors import GramaryeError
from modules.store.last_model import recall_model
from modules.store.paths import UserData

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_EXTRA_BY_FORMAT = {"gguf": "llama-cpp", "exl2": "exllamav2", "exl3": "exllamav3"}


def plan_launch(arguments: Sequence[str]) -> dict[str, object]:
    registry = Registry()
    flags = parse_arguments(arguments, registry)
    if flags.command:
        return {"flags": [], "extra": "llama-cpp" if flags.command == "convert" and flags.quant != "f16" else None}
    model = flags.model or _remembered(flags) or DEFAULT_MODEL
    extra = _extra_for_loader(flags.loader, registry) if flags.loader else _extra_for_model(model, flags)
    is_unfit = model == DEFAULT_MODEL and extra in _EXTRA_BY_FORMAT.values()  # The page then asks for a model.
    return {"flags": [] if flags.model or is_unfit else [f"--model={model}"], "extra": extra}


def _remembered(flags: Namespace) -> str | None:
    name = recall_model(UserData(flags.user_data_dir))
    try:
        if name:
            find_on_disk(name, models_dir(flags))
    except GramaryeError:
        print(f"The last model, {name}, is gone. Using the default one.", file=sys.stderr)
        return None
    return name


def _extra_for_loader(name: str, registry: Registry) -> str | None:
    if exllama := re.match(r"ex_?l+ama[-_]?v?([23])", name.lower()):
        return f"exllamav{exllama[1]}"
    return registry.named(name).extra


def _extra_for_model(name: str, flags: Namespace) -> str | None:
    try:
        path = find_on_disk(name, models_dir(flags))
        return _EXTRA_BY_FORMAT.get(identify(path).format) if path else None
    except GramaryeError:
        return None  # The server meets the same error, and shows it in the page.


if __name__ == "__main__":
    try:
        print(json.dumps(plan_launch(sys.argv[1:])))
    except GramaryeError as error:
        sys.exit(f"Error: {error}")
