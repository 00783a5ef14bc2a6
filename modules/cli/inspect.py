"""`inspect`: says what a model is and whether it can load."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from loaders.registry import Registry
from modules.catalog.downloads.hub import cached_copy
from modules.catalog.inspection.findings import size_text
from modules.catalog.inspection.inspector import inspect_model
from modules.catalog.inspection.report import ModelReport
from modules.catalog.locate import find_on_disk
from modules.cli.flags import load_settings, models_dir
from modules.contracts.errors import ErrorCode, GramaryeError


def run(flags: Namespace, registry: Registry) -> int:
    try:
        report = inspect_model(_find(flags), registry, flags.loader, load_settings(flags, registry))
    except GramaryeError as error:
        report = ModelReport(Path(flags.model), error=error)
    if flags.json:
        print(json.dumps(_as_json(report), indent=2))
    else:
        _print_report(report)
    return 1 if report.error else 0


def _find(flags: Namespace) -> Path:
    if path := find_on_disk(flags.model, models_dir(flags)) or cached_copy(flags.model):
        return path
    message = f"{flags.model} is not on this machine. To fetch it, run: python server.py download {flags.model}"
    raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)


def _as_json(report: ModelReport) -> dict[str, object]:
    error = report.error and {"code": report.error.code.value, "message": report.error.message}
    return {"ok": not error} | asdict(replace(report, error=None)) | {"path": str(report.path), "error": error}


def _print_report(report: ModelReport) -> None:
    footprint, memory = report.footprint, report.memory
    stops = [f"{stop.text} ({stop.id})" if stop.text else str(stop.id) for stop in report.stop_tokens]
    is_generator = footprint and report.purpose == "generation"
    rows = {
        "Path": report.path,
        "Format": report.format,
        "Purpose": report.purpose if footprint and not report.error else None,
        "Architecture": report.architecture,
        "Quantization": report.quantization or (footprint and "none"),
        "Weights": footprint and size_text(footprint.weight_bytes),
        "Context length": report.context_length,
        "Chat template": report.template_source or (is_generator and "none"),
        "Stop tokens": ", ".join(stops),
        "Loader": report.loader and f"{report.loader} ({'' if report.is_loader_installed else 'not '}installed)",
        "Memory needed": memory and f"{size_text(memory.needed_bytes)} with a context of {memory.context_length}",
        "Memory free": memory and f"{size_text(memory.free_bytes)} ({memory.device})",
    }
    lines = [f"{label + ':':<16}{value}" for label, value in rows.items() if value]
    lines += [f"Warning: {warning}" for warning in report.warnings]
    for line in lines if report.error else [*lines, "Nothing was found that keeps this model from loading."]:
        print(_printable(line), flush=True)
    if report.error:
        print(_printable(f"Error: {report.error}"), file=sys.stderr)


def _printable(line: str) -> str:
    """Tokens and names come from the model's files: they may hold escape codes, or what the terminal cannot show."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
