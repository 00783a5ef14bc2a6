"""The convert subcommand."""

import re
from argparse import Namespace
from pathlib import Path

from loaders.registry import Registry
from modules.catalog.conversion.adapter import convert_adapter
from modules.catalog.conversion.architectures import read_architecture, unsupported
from modules.catalog.conversion.convert import convert
from modules.catalog.conversion.hyperparameters import require_convertible
from modules.catalog.downloads import hub
from modules.catalog.downloads.names import parse_hub_name, without_secrets
from modules.catalog.inspection.inspector import inspect_model
from modules.catalog.inspection.layout import is_adapter_folder
from modules.catalog.locate import find_on_disk
from modules.cli.download import download_with_bar
from modules.cli.flags import models_dir
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoadSettings


def run(flags: Namespace, registry: Registry) -> int:
    if flags.out:
        _require_free(flags.out, flags.force)
    on_disk = find_on_disk(flags.model, models_dir(flags))
    folder = _inspected(on_disk or _download(flags), registry)
    is_adapter = is_adapter_folder(folder)
    kind = "lora" if is_adapter else flags.quant
    out: Path = flags.out or models_dir(flags) / f"{_short_name(flags.model, on_disk, folder)}-{kind}.gguf"
    _require_free(out, flags.force)
    print(f"Converting {without_secrets(flags.model)} to {'a GGUF adapter' if is_adapter else kind}...", flush=True)
    if is_adapter:
        convert_adapter(folder, out, models_dir(flags))
    else:
        convert(folder, flags.quant, out)
    print(f"Wrote {out} ({out.stat().st_size / 2**20:,.1f} MiB).")
    return 0


def _download(flags: Namespace) -> Path:
    """Refuses what it can before the weights are fetched."""
    if parse_hub_name(flags.model):
        path = hub.preview(flags.model)
        if path.suffix.lower() == ".gguf":
            raise _already_gguf(without_secrets(flags.model))
        if (path / "config.json").is_file():
            require_convertible(read_architecture(path))
    return download_with_bar(flags)


def _inspected(path: Path, registry: Registry) -> Path:
    """Only damage stops a conversion, not what this machine lacks to load the model."""
    report = inspect_model(path, registry, None, LoadSettings())
    if report.format == "gguf":
        raise _already_gguf(report.path)
    if report.format == "pytorch":
        raise unsupported(f"{report.path} has pickled weights.", "convert reads safetensors; use that version.")
    if report.path.is_dir() and is_adapter_folder(report.path):
        return report.path
    if report.error and (report.format is None or report.error.code == ErrorCode.MODEL_INVALID):
        raise report.error
    return report.path


def _short_name(name: str, on_disk: Path | None, folder: Path) -> str:
    if on_disk or not (wanted := parse_hub_name(name)):
        return (on_disk if on_disk and on_disk.is_dir() else folder).resolve().name
    parts = (wanted.repo_id.partition("/")[2], wanted.tag or wanted.revision)
    return re.sub(r"[^\w.-]", "-", "-".join(part for part in parts if part != "main"))


def _require_free(out: Path, force: bool) -> None:
    if out.is_dir() or (out.exists() and not force):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{out} exists. Name another file, or add --force.")


def _already_gguf(name: object) -> GramaryeError:
    return unsupported(f"{name} is a GGUF model already.", "Load it as it is, or convert its safetensors version.")
