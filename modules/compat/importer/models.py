"""Links an installation's models and adapters into our folders, and imports their settings. No weights are copied."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from loaders.registry import Registry
from modules.compat.flags import in_gibibytes
from modules.compat.importer.job import REMOVED_REASON, ImportJob, digest
from modules.compat.importer.user_files import with_bos_token
from modules.contracts.errors import GramaryeError
from modules.models.downloads.names import without_secrets
from modules.models.locate import first_shard, models_in
from modules.models.settings import MODEL_DRAFT, declared_options, draft_name, merge_settings, validate_settings
from modules.store.files import UnusableFileError, as_mapping, parse_yaml, read_text
from modules.store.settings_files import ModelSettingsFile

_MAX_DEPTH = 4
_CONFIG_FILES = ("config.yaml", "config-user.yaml")

_KIND = "Model settings"
_MAX_BYTES = 4 * 2**20
_MAX_MATCH_SECONDS = 0.2
_FORMAT_HINT = "Each model's name or pattern has its settings indented below it."
_MODELS_OWN_TEMPLATE = re.compile(r"None|Custom \(.*|Selected Automatically")


class ImportedModel(NamedTuple):
    path: Path
    # Its names in the installation. Depending on the release, a GGUF file in a subfolder goes by its path or by the
    # folder's name.
    source_names: tuple[str, ...]
    name: str  # The name that loads it here.


def source_folders(job: ImportJob, name: str, flag: str) -> list[Path]:
    named = job.source.flag_paths(flag)
    for path in named:
        if not os.path.isdir(path):
            reason = f"CMD_FLAGS.txt names it as {flag}, but it is not a folder. Attach its disk and import again."
            job.skip(path, reason)
    folders = [*filter(os.path.isdir, named), *job.source.existing(name)]
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def link_models(job: ImportJob, kind: str, folders: Sequence[Path], target_folder: Path) -> list[ImportedModel]:
    models = []
    for folder in folders:
        for path in _find_models(job, folder, _MAX_DEPTH):
            relative = path.relative_to(folder)
            with job.skipping_on_error(path):
                is_in_place = folder == target_folder.resolve()
                if is_in_place:
                    job.present(kind, relative.as_posix())
                name = (
                    _load_name(target_folder, relative)
                    if is_in_place
                    else _link(job, kind, path, relative, target_folder)
                )
                source_names = (relative.as_posix(), str(relative).replace("/", "\\"), relative.parts[0])
                models.append(ImportedModel(path, source_names, name))
    return models


def _find_models(job: ImportJob, folder: Path, depth: int) -> Iterator[Path]:
    """Yields model folders, and the first shard of each GGUF model."""
    for path in job.children(folder):
        is_model = False
        with job.skipping_on_error(path):
            if path.is_dir():
                is_model = models_in(path, lambda _: False, prefers_gguf=False) == [path]
                if not is_model:
                    yield from _search_subfolder(job, path, depth)
            elif path.suffix.lower() != ".gguf" or not path.is_file():
                if depth == _MAX_DEPTH and path.name not in _CONFIG_FILES:
                    job.skip(path, "It is neither a model's folder nor a GGUF file that can be read.")
            elif "mmproj" in path.name.lower():
                job.skip(path, "It is a projector, which stays where it is. The model beside it uses it.")
            else:
                is_model = path == first_shard(path)
                if not first_shard(path).exists():
                    job.skip(path, "The first part of this model is missing. Download it.")
        if is_model:
            yield path


def _search_subfolder(job: ImportJob, folder: Path, depth: int) -> list[Path]:
    found = list(_find_models(job, folder, depth - 1)) if depth else []
    if not found and depth == _MAX_DEPTH:
        job.skip(folder, "It holds no GGUF file, no adapter, and no config.json with weights.")
    return found


def _load_name(target_folder: Path, relative: Path) -> str:
    return relative.name if len(relative.parts) == 1 else str(target_folder / relative)


def _link(job: ImportJob, kind: str, path: Path, relative: Path, target_folder: Path) -> str:
    """Returns the name that loads the model, which is its path if no link was made."""
    key, content = job.source.key(path), digest(str(path))
    previous = job.log.previous(key)
    if content in previous and not os.path.lexists(target_folder / previous[content]) and not job.restores_removed:
        job.skip(path, REMOVED_REASON)
        return str(path)
    parts = [path] if path.is_dir() else [file for file in path.parent.iterdir() if first_shard(file) == path]
    for prefix in ("", f"{relative.parent.name or 'imported'}-"):
        links = {target_folder / f"{prefix}{part.name}": part for part in parts}
        name = prefix + path.name
        missing = {link: part for link, part in links.items() if not (link.exists() and link.samefile(part))}
        has_moved = name in previous.values()  # If so, a broken link is from an earlier import.
        if any(link.exists() or (link.is_symlink() and not has_moved) for link in missing):
            continue
        if not job.is_dry_run and (refusal := _make_links(missing)):
            flag = "--lora-dir" if kind == "LoRAs" else "--model-dir"
            advice = f"Load it by its path, or start with {flag} {path.parent}"
            job.skip(path, f"No link to it could be made ({refusal}). {advice}")
            return path.name if prefix == "" else str(path)
        (job.imported if missing else job.present)(kind, name)
        job.log.record(key, content, name)
        return name
    job.skip(path, f"Another one has its name in {target_folder}. Load this one by its path.")
    return str(path)


def _make_links(links: dict[Path, Path]) -> str | None:
    """Returns the reason if the system refuses, and otherwise None."""
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(target, target_is_directory=target.is_dir())
        except OSError:  # Windows allows symbolic links only to administrators.
            try:
                _junction_or_hard_link(link, target)
            except OSError as error:
                return error.strerror
    return None


def _junction_or_hard_link(link: Path, target: Path) -> None:
    if sys.platform == "win32" and target.is_dir():
        import _winapi  # noqa: PLC0415

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.hardlink_to(target.resolve())


def import_model_settings(
    job: ImportJob, path: Path, models: Sequence[ImportedModel], templates: Mapping[str, str], registry: Registry
) -> None:
    """Imports config-user.yaml, which maps model names or patterns to settings."""
    document = parse_yaml(read_text(path, _MAX_BYTES), _FORMAT_HINT)
    if not isinstance(document, dict):
        raise UnusableFileError(f"it holds no named values. {_FORMAT_HINT}")
    by_model: dict[ImportedModel, dict[str, object]] = {}
    for key, given in document.items():
        with job.skipping_on_error(path):
            if not isinstance(given, dict):
                raise UnusableFileError(f"{key} has no settings. {_FORMAT_HINT}")
            if not (matching := [model for model in models if _matches(str(key), model)]):
                job.skip(path, f"{key} matches none of the models.")
            for model in matching:
                by_model.setdefault(model, {}).update(as_mapping(given, _FORMAT_HINT))
    for model, given in by_model.items():
        with job.skipping_on_error(path):
            draft = draft_name(given)
            given[MODEL_DRAFT.name] = draft and imported_name(draft, models)
            _save_settings(job, path, model, _translate_settings(job, path, model, given, templates, registry))


def imported_name(name: str, models: Sequence[ImportedModel]) -> str:
    """Maps a model's name in the installation to its name here. A draft model's often starts with "models/"."""
    short = re.sub(r"^(\./)?(user_data/)?models/", "", name.replace("\\", "/"))
    return next((model.name for model in models if {name, short} & set(model.source_names)), without_secrets(name))


def _matches(key: str, model: ImportedModel) -> bool:
    """text-generation-webui saves a key as the unescaped name and a $, but people also write real patterns."""
    if key.removesuffix("$").lower() in map(str.lower, model.source_names):
        return True
    try:
        return any(regex.match(key, name, regex.IGNORECASE, timeout=_MAX_MATCH_SECONDS) for name in model.source_names)
    except (regex.error, RecursionError):
        return False  # The key is not a pattern but another model's name, with "++" or "[" in it.
    except TimeoutError as error:
        raise UnusableFileError(f"the pattern {key} takes too long to match. Simplify it.") from error


def _translate_settings(
    job: ImportJob,
    path: Path,
    model: ImportedModel,
    given: dict[str, object],
    templates: Mapping[str, str],
    registry: Registry,
) -> dict[str, Any]:
    is_gguf = model.path.suffix.lower() == ".gguf"
    if given.pop("trust_remote_code", None):
        job.warn(path, f"{model.name} was trusted to run its own code. If you still trust it, use --trust-remote-code.")
    options, values, unused = declared_options(registry), dict[str, Any](), []
    for name, value in _rename_settings(given, is_gguf, templates).items():
        if value in (None, "", False) and name not in ("gpu_layers", "n_gpu_layers"):
            continue  # The file lists every option of the loader, even unset ones.
        if name == "mmproj" and not os.path.isabs(str(value)):
            continue  # "None" means no projector, and a relative name is in a folder that is not imported.
        is_whole = re.fullmatch(r"-?[0-9]{1,10}(\.0)?", str(value))
        try:
            setting = validate_settings({name: int(float(str(value))) if is_whole else value}, registry)
        except GramaryeError:
            unused.append(f"{name} ({str(value)[:40]})")
            continue
        if name == "loader" and ("gguf" in registry.named(str(value)).formats) != is_gguf:
            unused.append(f"loader ({value})")
        else:
            values |= {n: v for n, v in setting.items() if n not in options or v != options[n].default}
    if unused:
        job.skip(path, f"These settings of {model.name} are unknown here, or not valid: {', '.join(unused)}.")
    return merge_settings(values)


def _rename_settings(given: dict[str, object], is_gguf: bool, templates: Mapping[str, str]) -> dict[str, object]:
    values = dict(given)
    lengths = [values.pop(name, None) for name in (("n_ctx", "max_seq_len") if is_gguf else ("max_seq_len", "n_ctx"))]
    values.setdefault("ctx_size", next(filter(None, lengths), None))
    for name, cache_type in (("cache_4bit", "q4"), ("cache_8bit", "q8")):
        if values.pop(name, None):
            values.setdefault("cache_type", cache_type)
    if sizes := [values.pop(name) for name in sorted(given) if re.fullmatch(r"gpu_memory_\d+", name)]:
        values["gpu_memory"] = ",".join(in_gibibytes(f"{size}MiB") for size in sizes) if any(sizes) else None
    if values.get("cpu_memory") and (sizes or "auto_devices" in given):  # Releases with these keys gave it in MiB.
        values["cpu_memory"] = in_gibibytes(f"{values['cpu_memory']}MiB")
    if str(values.get("instruction_template")) in templates:
        values["chat_template"] = templates[str(values.pop("instruction_template"))]
    elif _MODELS_OWN_TEMPLATE.fullmatch(str(values.get("instruction_template"))):
        values.pop("instruction_template", None)
    if isinstance(text := values.pop("instruction_template_str", None), str) and text.strip():
        values.setdefault("chat_template", with_bos_token(text))
    return values


def _save_settings(job: ImportJob, path: Path, model: ImportedModel, values: Mapping[str, Any]) -> None:
    file, key = ModelSettingsFile(job.data.model_settings), f"settings of {model.name}"
    existing = file.read(model.name)
    is_known = digest(values) in job.log.previous(key) and not job.restores_removed
    if differing := [name for name, value in values.items() if existing.get(name, value) != value]:
        job.skip(path, f"Your own settings of {model.name} are kept for: {', '.join(differing)}.")
    if values.keys() - existing.keys() and not is_known:
        if not job.is_dry_run:
            file.write(model.name, {**values, **existing})
        job.imported(_KIND, model.name)
    elif values:
        job.present(_KIND, model.name)
    job.log.record(key, digest(values), model.name)
