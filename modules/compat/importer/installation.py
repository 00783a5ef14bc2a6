"""Brings over a whole text-generation-webui installation, each part after those that it refers to."""

import os
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from loaders.registry import Registry
from modules.compat.flags import by_flag, name_and_values, translate
from modules.compat.importer.job import FLAGS_FILE, ImportJob, ImportLog, ReportEntry, find_source, read_arguments
from modules.compat.importer.models import ImportedModel, bring_model_settings, link_models, their_folders
from modules.compat.importer.settings import ImportedNames, bring_settings
from modules.compat.importer.user_files import (
    bring_characters,
    bring_chats,
    bring_grammars,
    bring_personas,
    bring_presets,
    bring_prompts,
    bring_templates,
)
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.models.downloads.names import without_secrets
from modules.plugins.discovery import discover
from modules.store.database import Database, Preferences
from modules.store.paths import UserData

_BUILT_IN = ("openai", "api", "gallery")

_SECRETS = {"--api-key": "KEY", "--admin-key": "KEY", "--gradio-auth": "USER:PASSWORD", "--public-api-id": "ID"}
_FILES = ("--gradio-auth-path", "--ssl-keyfile", "--ssl-certfile", "--chat-template-file")
_LEFT_OUT = {
    "--trust-remote-code": "it lets a model run its own code. Add it yourself for models that you trust",
    "--user-data-dir": "Gramarye has a data folder of its own. Import the folder that it names as well",
}

_NOT_BROUGHT = {
    "tools": "Tools are code, and are not imported.",
    "mcp.json": "It names commands to run. To use it, copy it to the data folder and switch on chat_tools.",
    "training": "Training data is not imported.",
    "mmproj": "Models here do not see images.",
    "image_models": "Images are not made here.",
    "image_outputs": "Images are not made here.",
    "notification.mp3": "The page plays no sound.",
}


# MERGED extensions: Extensions are code, so an import copies none. It says what became of each.


def mention_extensions(job: ImportJob) -> None:
    here = discover(job.data.extensions)
    for folder in job.source.every("extensions"):
        names = [path.name for path in job.children(folder) if (path / "script.py").is_file()]
        if known := [name for name in names if name in here]:
            job.skip(folder, f"These are here under the same name; use the Extensions tab: {', '.join(known)}.")
        if others := [name for name in names if name not in (*here, *_BUILT_IN)]:
            job.skip(
                folder,
                f"Extensions are code, and are not imported: {', '.join(others)}. To try one that you trust, copy its "
                f"folder into {job.data.extensions} and switch it on in the Extensions tab.",
            )


def extensions_flag(job: ImportJob, path: Path, names: Sequence[str]) -> list[str]:
    """With those of the names that exist here."""
    here = discover(job.data.extensions)
    if missing := [name for name in names if name not in (*here, *_BUILT_IN)]:
        job.skip(path, f"--extensions leaves out those that are not installed here: {', '.join(missing)}.")
    kept = [name for name in names if name in here]
    return ["--extensions", *kept] if kept else []


# MERGED command: From CMD_FLAGS.txt to the flags that start Gramarye in the same way.


def equivalent_flags(
    job: ImportJob,
    path: Path,
    own_flags: Collection[str],
    models: Sequence[ImportedModel],
    loras: Sequence[ImportedModel],
) -> list[str]:
    """Only names are reported of what is left out, since an unknown flag's value may be a secret."""
    arguments, warnings = translate(job.source.arguments, own_flags)
    result: list[str] = []
    for flag, values in map(name_and_values, by_flag(arguments)):
        if flag in _SECRETS:  # Kept whatever happens: without them, the command would start an open server.
            result += [flag, _SECRETS[flag]]
            job.warn(path, f"The value of {flag} is not shown. Put it in place of {_SECRETS[flag]}.")
        elif flag in _FILES:
            result += [flag, *(str(job.source.path_of(value)) for value in values[:1])]
        elif flag in ("--model", "--lora"):
            result += [flag, *(_name_here(value, models if flag == "--model" else loras) for value in values)]
        elif flag == "--extensions":
            result += extensions_flag(job, path, values)
        elif flag in _LEFT_OUT:
            warnings.append(f"{flag} is left out: {_LEFT_OUT[flag]}.")
        elif flag not in own_flags:
            warnings.append(
                f"{flag if flag.startswith('--') else 'Its first word'} is left out: there is no such flag."
            )
        elif flag not in ("--model-dir", "--lora-dir"):  # What is in them has been linked.
            result += [flag, *values]
    for warning in warnings:
        job.skip(path, warning)
    return result


def _name_here(name: str, models: Sequence[ImportedModel]) -> str:
    return next((model.name for model in models if name in model.their_names), None) or without_secrets(name)


# MERGED installation: Brings over a whole text-generation-webui installation, each part after those that it refers to.


@dataclass(frozen=True)
class Destination:
    data: UserData
    models: Path
    loras: Path
    registry: Registry
    flags: Collection[str]


class ImportReport(NamedTuple):
    entries: list[ReportEntry]
    flags: list[str]  # Those of CMD_FLAGS.txt, as they are here.


def import_installation(folder: Path, to: Destination, is_dry: bool = False, restores: bool = False) -> ImportReport:
    source, ledger = find_source(folder), ImportLog(to.data.import_log)
    _refuse_inside(folder, to.data.root, "--user-data-dir")
    is_left_unmade = is_dry and not to.data.database.exists()
    with closing(Database(Path(":memory:") if is_left_unmade else to.data.database)) as database:
        Preferences(database, OWNER).read()  # A fault of our own database is said once, and not for every chat.
        job = ImportJob(source, to.data, database, ledger, is_dry, restores)
        try:
            return ImportReport(job.entries, _bring_all(_with_arguments(job), to))
        finally:
            if not is_dry:
                ledger.save()


def _bring_all(job: ImportJob, to: Destination) -> list[str]:
    model_folders, lora_folders = their_folders(job, "models", "--model-dir"), their_folders(job, "loras", "--lora-dir")
    for ours, theirs, flag in ((to.models, model_folders, "--model-dir"), (to.loras, lora_folders, "--lora-dir")):
        for folder in () if ours.resolve() in theirs else (*job.source.folders, *theirs):
            _refuse_inside(folder, ours, flag)
    brought = ImportedNames(bring_presets(job), bring_characters(job), bring_personas(job))
    bring_chats(job, brought.characters, bring_settings(job, brought))
    bring_prompts(job)
    bring_grammars(job)
    templates = bring_templates(job)
    models = link_models(job, "Models", model_folders, to.models)
    loras = link_models(job, "LoRAs", lora_folders, to.loras)
    for path in filter(os.path.isfile, (folder / "config-user.yaml" for folder in model_folders)):
        with job.trying(path):
            bring_model_settings(job, path, models, templates, to.registry)
    mention_extensions(job)
    for path in job.source.every(*_NOT_BROUGHT):
        if not os.path.isdir(path) or job.children(path):
            job.skip(path, _NOT_BROUGHT[path.name])
    flags_files = job.source.every(FLAGS_FILE)
    return equivalent_flags(job, flags_files[0], to.flags, models, loras) if flags_files else []


def _with_arguments(job: ImportJob) -> ImportJob:
    paths = job.source.every(FLAGS_FILE)
    for path in paths[1:]:
        job.skip(path, f"{job.source.shown(paths[0])} is used in its place.")
    for path in paths[:1]:
        with job.trying(path):
            return replace(job, source=replace(job.source, arguments=read_arguments(path)))
    return job


def _refuse_inside(folder: Path, ours: Path, flag: str) -> None:
    if ours.resolve().is_relative_to(folder.resolve()):
        message = f"{ours} is inside {folder}, which an import never changes. Give another {flag}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
