"""The `inspect` subcommand: says what a model is and whether it can load."""

import asyncio
import json
import sys
from argparse import Namespace
from contextlib import aclosing
from dataclasses import asdict, replace
from pathlib import Path

from loaders.registry import Registry
from modules.cli.hosting import main_model_values, planner_for
from modules.cli.terminal import printable
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.isolation.sandbox import Sandbox
from modules.models.downloads.names import without_secrets
from modules.models.inspection.inspector import inspect_model
from modules.models.inspection.projector import with_projector_tried
from modules.models.inspection.report import ModelReport, report_rows
from modules.serving.reply_summary import TEMPLATE_LIMITS, ReplySummarizer


def run(flags: Namespace, registry: Registry) -> int:
    try:
        report = asyncio.run(_with_reply_format(_inspect(flags, registry)))
    except GramaryeError as error:
        report = ModelReport(Path(without_secrets(flags.model)), error=error)
    if flags.json:
        print(json.dumps(_as_json(report), indent=2))
    else:
        _print_report(report)
    return 1 if report.error else 0


def _inspect(flags: Namespace, registry: Registry) -> ModelReport:
    """Uses the settings that a load would use, including the saved ones."""
    planner = planner_for(flags, registry)
    values = planner.values_for(flags.model, main_model_values(flags, registry))
    # No settings are passed, so that a cached model that needs --trust-remote-code is still found and reported.
    if (path := planner.local_path(flags.model, {})) is None:
        name = without_secrets(flags.model)
        message = f"There is no whole copy of {name} on this machine. Run: python3 scripts/start.py download {name}"
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
    settings = planner.settings_for(flags.model, values)
    return with_projector_tried(inspect_model(path, registry, values.get("loader"), settings))


async def _with_reply_format(report: ModelReport) -> ModelReport:
    async with aclosing(Sandbox(TEMPLATE_LIMITS)) as sandbox:
        return await ReplySummarizer(sandbox).add_to(report)


def _as_json(report: ModelReport) -> dict[str, object]:
    error = report.error and {"code": report.error.code.value, "message": report.error.message}
    fields = {name: value for name, value in asdict(replace(report, error=None)).items() if name != "chat_format"}
    paths = {"path": str(report.path), "projector": report.projector and str(report.projector)}
    draft = report.draft and asdict(report.draft) | {"path": str(report.draft.path)}
    return {"ok": not error} | fields | paths | {"draft": draft, "error": error}


def _print_report(report: ModelReport) -> None:
    lines = [f"{label + ':':<16}{value}" for label, value in report_rows(report).items()]
    lines += [f"Warning: {warning}" for warning in report.warnings]
    for line in lines if report.error else [*lines, "Nothing was found that keeps this model from loading."]:
        print(printable(line), flush=True)
    if report.error:
        print(printable(f"Error: {report.error}"), file=sys.stderr)
