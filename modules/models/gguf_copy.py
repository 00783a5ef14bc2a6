"""Runs a safetensors model as a Q8_0 copy on llama.cpp, under its own name. The copy is kept in the cache folder."""

import asyncio
import hashlib
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from platformdirs import user_cache_path

from loaders.registry import GGUF_COPY, LLAMA_CPP, TRANSFORMERS, require_installed
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadPlan
from modules.models.inspection.report import ModelReport, size_text
from modules.models.job_process import Conversion, convert_in_child
from modules.models.planner import Planner
from modules.models.settings import Values

logger = logging.getLogger(__name__)

_FOR_TRANSFORMERS = ("loader", "lora", "bf16", "load_in_4bit", "load_in_8bit", "cpu_memory", "gpu_memory")
_CONVERTER = Path(__file__).with_name("conversion")
_DISK_BYTES_PER_WEIGHT = 3.2  # The copy, and the 16-bit file that it is made from.


def asks_for_copy(plan: LoadPlan, values: Values) -> bool:
    return bool(values.get(GGUF_COPY.name)) and plan.spec is TRANSFORMERS and plan.purpose == "generation"


async def plan_copy(planner: Planner, original: LoadPlan, values: Values) -> tuple[LoadPlan, ModelReport]:
    """Plans the copy. It plans the original instead if a setting needs transformers, or if no copy can be made."""
    warnings = []
    if not any(map(values.get, _FOR_TRANSFORMERS)) and values.get("dtype", "auto") == "auto":
        try:
            return await _plan_made_copy(planner, original, values)
        except (GramaryeError, OSError) as error:
            warnings.append(f"It runs on transformers, since no Q8_0 copy could be made: {error}")
    try:  # The original's fit in memory matters only if it is the one to be loaded.
        plan, report = await planner.plan(str(original.path), {**values, GGUF_COPY.name: False}, lambda _: None)
    except GramaryeError as error:
        raise GramaryeError(error.code, " ".join([*warnings, error.message]), error.param) from error
    return plan, replace(report, warnings=(*report.warnings, *warnings))


async def _plan_made_copy(planner: Planner, original: LoadPlan, values: Values) -> tuple[LoadPlan, ModelReport]:
    require_installed(LLAMA_CPP)
    path = await asyncio.to_thread(_path_of_copy, original.path)
    if await asyncio.to_thread(path.exists):
        try:
            return await planner.plan(str(path), values, lambda _: None)
        except GramaryeError as error:
            if error.code is not ErrorCode.MODEL_INVALID:
                raise
            logger.warning("The Q8_0 copy is made again. %s", error)
    footprint = original.settings.footprint
    await asyncio.to_thread(_make_room, path, footprint.num_parameters if footprint else 0)
    logger.info("Writing a Q8_0 copy for llama.cpp into %s. This happens once.", path.parent)
    conversion = Conversion(str(original.path), "q8_0", planner.models_dir, planner.lora_dir, path, may_replace=True)
    await convert_in_child(conversion, lambda _: None)
    return await planner.plan(str(path), values, lambda _: None)


def _path_of_copy(source: Path) -> Path:
    """The copy's path: a folder per model, and a file name that changes with the model's files or the converter."""
    files = (path for path in source.iterdir() if path.is_file() and not path.name.startswith("."))
    stamps = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files)
    converter = [path.read_bytes() for path in sorted(_CONVERTER.glob("*.py"))]
    identities = (source.resolve(), (stamps, converter))
    model, version = (hashlib.sha256(os.fsencode(str(each))).hexdigest()[:16] for each in identities)
    return user_cache_path("gramarye", appauthor=False) / "copies" / model / f"{version}.gguf"


def _make_room(copy: Path, num_weights: int) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    for outdated in set(copy.parent.glob("*.gguf")) - {copy}:  # `copy` stays: another server may have just made it.
        outdated.unlink(missing_ok=True)
    needed, free = int(num_weights * _DISK_BYTES_PER_WEIGHT), shutil.disk_usage(copy.parent).free
    if needed > free:
        message = f"Writing it takes {size_text(needed)} in {copy.parent}, where {size_text(free)} is free."
        raise GramaryeError(ErrorCode.UNSUPPORTED, f"{message} Make room there.")
