"""Runs the steps of an import in dependency order, and translates CMD_FLAGS.txt to Gramarye's flags."""

import os
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from loaders.registry import Registry
from modules.compat.flags import by_flag, name_and_values, translate
from modules.compat.importer.job import FLAGS_FILE, ImportJob, ImportLog, ReportEntry, find_installation, read_arguments
from modules.compat.importer.models import (
    ImportedModel,
    import_model_settings,
    imported_name,
    link_models,
    source_folders,
)
from modules.compat.importer.settings import ImportedNames, import_settings
from modules.compat.importer.user_files import (
    import_characters,
    import_chats,
    import_grammars,
    import_personas,
    import_presets,
    import_prompts,
    import_templates,
)
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.plugins.discovery import discover
from modules.store.database import Database, Preferences
from modules.store.paths import UserData

_BUILT_IN_EXTENSIONS = ("openai", "api", "gallery")
_NOT_IMPORTED = {
    "tools": "Tools are code, and are not imported.",
    "mcp.json": "It names commands to run. To use it, copy it to the data folder and switch on chat_tools.",
    "training": "Training data is not imported.",
    "mmproj": "Move each projector beside its model, or name it with --mmproj.",
    "image_models": "Images are not made here.",
    "image_outputs": "Images are not made here.",
    "notification.mp3": "The page plays no sound.",
}

_SECRET_FLAGS = {"--api-key": "KEY", "--admin-key": "KEY", "--gradio-auth": "USER:PASSWORD", "--public-api-id": "ID"}
_PATH_FLAGS = ("--gradio-auth-path", "--ssl-keyfile", "--ssl-certfile", "--chat-template-file")
_DROPPED_FLAGS = {
    "--trust-remote-code": "it lets a model run its own code. Add it yourself for models that you trust",
    "--user-data-dir": "Gramarye has a data folder of its own. Import the folder that it names as well",
}


@dataclass(frozen=True)
class Destination:
    """Where an import writes, and the loaders and flags that exist there."""

    data: UserData
    models: Path
    loras: Path
    registry: Registry
    flags: Collection[str]


class ImportReport(NamedTuple):
    entries: list[ReportEntry]
    flags: list[str]  # The flags of CMD_FLAGS.txt, translated.


def import_installation(
    folder: Path, destination: Destination, is_dry_run: bool = False, restores_removed: bool = False
) -> ImportReport:
    source, log = find_installation(folder), ImportLog(destination.data.import_log)
    _refuse_inside(folder, destination.data.root, "--user-data-dir")
    uses_memory = is_dry_run and not destination.data.database.exists()
    with closing(Database(Path(":memory:") if uses_memory else destination.data.database)) as database:
        Preferences(database, OWNER).read()  # An unusable database fails once here, instead of for every chat.
        job = ImportJob(source, destination.data, database, log, is_dry_run, restores_removed)
        try:
            return ImportReport(job.entries, _import_all(_with_arguments(job), destination))
        finally:
            if not is_dry_run:
                log.save()


def _import_all(job: ImportJob, destination: Destination) -> list[str]:
    model_folders, lora_folders = (
        source_folders(job, "models", "--model-dir"),
        source_folders(job, "loras", "--lora-dir"),
    )
    for target, sources, flag in (
        (destination.models, model_folders, "--model-dir"),
        (destination.loras, lora_folders, "--lora-dir"),
    ):
        for folder in () if target.resolve() in sources else (*job.source.folders, *sources):
            _refuse_inside(folder, target, flag)
    names = ImportedNames(import_presets(job), import_characters(job), import_personas(job))
    import_chats(job, names.characters, import_settings(job, names))
    import_prompts(job)
    import_grammars(job)
    templates = import_templates(job)
    models = link_models(job, "Models", model_folders, destination.models)
    loras = link_models(job, "LoRAs", lora_folders, destination.loras)
    for path in filter(os.path.isfile, (folder / "config-user.yaml" for folder in model_folders)):
        with job.skipping_on_error(path):
            import_model_settings(job, path, models, templates, destination.registry)
    _report_extensions(job)
    for path in job.source.existing(*_NOT_IMPORTED):
        if not os.path.isdir(path) or job.children(path):
            job.skip(path, _NOT_IMPORTED[path.name])
    flags_files = job.source.existing(FLAGS_FILE)
    return _equivalent_flags(job, flags_files[0], destination.flags, models, loras) if flags_files else []


def _with_arguments(job: ImportJob) -> ImportJob:
    paths = job.source.existing(FLAGS_FILE)
    for path in paths[1:]:
        job.skip(path, f"{job.source.display_path(paths[0])} is used in its place.")
    for path in paths[:1]:
        with job.skipping_on_error(path):
            return replace(job, source=replace(job.source, arguments=read_arguments(path)))
    return job


def _refuse_inside(folder: Path, target: Path, flag: str) -> None:
    if target.resolve().is_relative_to(folder.resolve()):
        message = f"{target} is inside {folder}, which an import never changes. Give another {flag}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)


def _report_extensions(job: ImportJob) -> None:
    """Extensions are code, so none is copied. The report says what to do about each."""
    installed = discover(job.data.extensions)
    for folder in job.source.existing("extensions"):
        names = [path.name for path in job.children(folder) if (path / "script.py").is_file()]
        if known := [name for name in names if name in installed]:
            job.skip(folder, f"These are here under the same name; use the Extensions tab: {', '.join(known)}.")
        if others := [name for name in names if name not in (*installed, *_BUILT_IN_EXTENSIONS)]:
            job.skip(
                folder,
                f"Extensions are code, and are not imported: {', '.join(others)}. To try one that you trust, copy its "
                f"folder into {job.data.extensions} and switch it on in the Extensions tab.",
            )


def _equivalent_flags(
    job: ImportJob,
    path: Path,
    own_flags: Collection[str],
    models: Sequence[ImportedModel],
    loras: Sequence[ImportedModel],
) -> list[str]:
    """A dropped flag is reported by name only, since its value may be a secret."""
    arguments, warnings = translate(job.source.arguments, own_flags)
    result: list[str] = []
    for flag, values in map(name_and_values, by_flag(arguments)):
        if flag in _SECRET_FLAGS:  # Always kept, or the command would start a server with no login.
            result += [flag, _SECRET_FLAGS[flag]]
            job.warn(path, f"The value of {flag} is not shown. Put it in place of {_SECRET_FLAGS[flag]}.")
        elif flag in _PATH_FLAGS:
            result += [flag, *(str(job.source.resolve(value)) for value in values[:1])]
        elif flag in ("--model", "--model-draft", "--lora"):
            result += [flag, *(imported_name(value, loras if flag == "--lora" else models) for value in values)]
        elif flag == "--extensions":
            result += _extensions_flag(job, path, values)
        elif flag in _DROPPED_FLAGS:
            warnings.append(f"{flag} is left out: {_DROPPED_FLAGS[flag]}.")
        elif flag not in own_flags:
            warnings.append(
                f"{flag if flag.startswith('--') else 'Its first word'} is left out: there is no such flag."
            )
        elif flag not in ("--model-dir", "--lora-dir"):  # Their contents have been linked.
            result += [flag, *values]
    for warning in warnings:
        job.skip(path, warning)
    return result


def _extensions_flag(job: ImportJob, path: Path, names: Sequence[str]) -> list[str]:
    """Keeps only the extensions that are installed here."""
    installed = discover(job.data.extensions)
    if missing := [name for name in names if name not in (*installed, *_BUILT_IN_EXTENSIONS)]:
        job.skip(path, f"--extensions leaves out those that are not installed here: {', '.join(missing)}.")
    kept = [name for name in names if name in installed]
    return ["--extensions", *kept] if kept else []
