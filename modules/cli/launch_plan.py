"""Tells scripts/start.py, as JSON, which flags to add (the models used last time) and which extras to install."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence

from loaders.registry import Registry
from modules.cli.flags import cluster_settings, models_dir, parse_arguments
from modules.cli.hosting import main_model_values, planner_for
from modules.contracts.errors import GramaryeError
from modules.models.downloads.names import is_server_address, parse_hub_name
from modules.models.hardware import has_gpu
from modules.models.inspection.inspector import inspect_model
from modules.models.locate import find_on_disk
from modules.models.planner import Planner
from modules.models.settings import KEY_VARIABLE, Values, draft_name
from modules.models.starters import DEFAULT_MODEL
from modules.store.paths import UserData
from modules.store.settings_files import last_main_model, last_other_models

_FORMATS_IN_NAMES = ("gguf", "exl2", "exl3", "gptq")
_SETTINGS_FOR_ANY_LOADER = {"ctx_size", "parallel", "threads", "device", "chat_template", "aliases"}


def plan_launch(arguments: Sequence[str]) -> dict[str, object]:
    registry = Registry()
    flags = parse_arguments(arguments, registry)
    for_cluster = ["ray"] * bool(cluster_settings(flags))
    if flags.command in ("extract", "train"):
        model = flags.model or last_main_model(UserData(flags.user_data_dir))
        needed = _extras_for(model, main_model_values(flags, registry), planner_for(flags, registry)) if model else []
        return {"flags": [], "extras": needed + for_cluster}
    if flags.command == "perplexity":
        planner, values = planner_for(flags, registry), main_model_values(flags, registry)
        extras = [extra for name in flags.models for extra in _extras_for(name, {**values, "lora": []}, planner)]
        return {"flags": [], "extras": sorted(set(extras))}
    if flags.command:
        needs_quantizer = flags.command == "convert" and flags.quant != "f16"
        return {
            "flags": [],
            "extras": ["llama-cpp"] * needs_quantizer + _download_extras(flags.model or "") + for_cluster,
        }
    planner, values = planner_for(flags, registry), main_model_values(flags, registry)
    model = flags.model or _last_existing_model(flags) or DEFAULT_MODEL
    embedding, others = (None, []) if flags.model else _last_existing_others(flags, model)
    extras = _extras_for(model, values, planner) + for_cluster
    for other in filter(None, [flags.embedding_model, *flags.also_load, embedding, *others]):
        extras += _extras_for(other, {}, planner)
    # Only transformers can load the default model. With another loader, the page asks for a model.
    is_wrong_loader = model == DEFAULT_MODEL and flags.loader and registry.named(flags.loader).extra != "transformers"
    added = [] if flags.model or is_wrong_loader else [f"--model={model}"]
    added += [f"--embedding-model={embedding}"] * bool(embedding) + [f"--also-load={name}" for name in others]
    plan: dict[str, object] = {"flags": added, "extras": sorted(set(extras))}
    if not flags.model and model == DEFAULT_MODEL and not for_cluster and _suits_llama_cpp(planner, values):
        plan["flags_with_llama_cpp"] = ["--gguf-copy"]
    # The API key in the environment may be for another server than the one remembered from last time.
    is_remembered = any(is_server_address(flag.partition("=")[2]) for flag in added)
    return plan | ({"unset": [KEY_VARIABLE]} if is_remembered else {})


def _suits_llama_cpp(planner: Planner, own: Values) -> bool:
    """Whether the default model would run on a CPU, and the user has not chosen how to run it."""
    try:
        return planner.values_for(DEFAULT_MODEL, own).keys() <= _SETTINGS_FOR_ANY_LOADER and not has_gpu(None)
    except GramaryeError:  # `_extras_for` has already printed the error.
        return False


def _last_existing_model(flags: Namespace) -> str | None:
    """If the main model is gone, one that was loaded beside it takes its place."""
    data = UserData(flags.user_data_dir)
    names = filter(None, [last_main_model(data), *last_other_models(data, "generation")])
    return next((name for name in names if _still_exists(name, flags)), None)


def _last_existing_others(flags: Namespace, main: str) -> tuple[str | None, list[str]]:
    """The values for --embedding-model and --also-load, unless the user gave that flag."""
    data = UserData(flags.user_data_dir)
    embedding = [] if flags.embedding_model else last_other_models(data, "embedding")
    embedding = [name for name in embedding if _still_exists(name, flags)]
    others = [] if flags.also_load else [*last_other_models(data, "generation"), *embedding[1:]]
    return next(iter(embedding), None), [name for name in others if name != main and _still_exists(name, flags)]


def _still_exists(name: str, flags: Namespace) -> bool:
    try:
        find_on_disk(name, models_dir(flags))
    except GramaryeError:
        print(f"{name}, which was loaded last time, is gone.", file=sys.stderr)
        return False
    return True


def _extras_for(name: str, own: Values, planner: Planner) -> list[str]:
    """The extras for a model and its draft model, which may be of another format and so need another loader."""
    extras, values = _model_extras(name, own, planner)
    draft_extras = _model_extras(draft, {}, planner)[0] if (draft := draft_name(values)) else []
    return [*extras, *(extra for extra in draft_extras if extra not in extras)]


def _model_extras(name: str, own: Values, planner: Planner) -> tuple[list[str], Values]:
    """Also returns the model's settings."""
    if is_server_address(name):
        return [], {}
    registry, loader, values = planner.registry, own.get("loader"), {**planner.flag_values, **own}
    is_quantized = False
    try:
        values = dict(planner.values_for(name, own))
        loader = values.get("loader")
        if path := planner.local_path(name, values):
            report = inspect_model(path, registry, loader, planner.settings_from(values))
            loader, is_quantized = loader or report.loader, "bitsandbytes" in (report.quantization or "")
        elif not loader:  # The model is not downloaded yet, so its format is guessed from its name.
            loader = next((registry.default_for(kind).name for kind in _FORMATS_IN_NAMES if kind in name.lower()), None)
    except GramaryeError as error:  # The server meets the same error, and shows it in the page.
        print(f"Warning: {error}", file=sys.stderr)
    extra = registry.named(loader).extra if loader else "transformers"
    if extra != "transformers":
        return [extra, *_download_extras(name)] if extra else [], values
    is_quantized = is_quantized or bool(values.get("load_in_4bit") or values.get("load_in_8bit"))
    extras = ["bitsandbytes"] * is_quantized + ["llama-cpp"] * bool(values.get("gguf_copy"))
    return extras + _download_extras(name), values


def _download_extras(name: str) -> list[str]:
    is_on_the_hub = parse_hub_name(name)
    return ["s3"] * (name.startswith(("s3://", "s3a://", "http://", "https://")) and not is_on_the_hub)


if __name__ == "__main__":
    try:
        print(json.dumps(plan_launch(sys.argv[1:])))
    except GramaryeError as error:
        sys.exit(f"Error: {error}")
