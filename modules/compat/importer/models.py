"""Links an installation's models and adapters into our folders. No weights are copied."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from loaders.registry import Registry
from modules.compat.flags import in_gibibytes
from modules.compat.importer.job import REMOVED, ImportJob, digest
from modules.compat.importer.user_files import with_start_token
from modules.contracts.errors import GramaryeError
from modules.models.locate import first_shard, models_in
from modules.models.settings import checked, declared_options, merged
from modules.store.files import UnusableFileError, as_named_values, parse_yaml, read_text
from modules.store.settings_files import ModelSettingsFile

_MAX_DEPTH = 4
_OWN_FILES = ("config.yaml", "config-user.yaml")

_KIND = "Model settings"
_MAX_BYTES = 4 * 2**20
_MAX_MATCH_SECONDS = 0.2
_FORM = "Each model's name or pattern has its settings indented below it."
_OWN_TEMPLATE = re.compile(r"None|Custom \(.*|Selected Automatically")


# MERGED models: Links an installation's models and adapters into our folders. No weights are copied.


class ImportedModel(NamedTuple):
    path: Path
    their_names: tuple[str, ...]  # Releases differ on whether a GGUF file in a folder goes by its path or the folder.
    name: str  # What loads it here.


def their_folders(job: ImportJob, name: str, flag: str) -> list[Path]:
    named = job.source.flag_paths(flag)
    for path in named:
        if not os.path.isdir(path):
            job.skip(
                path, f"CMD_FLAGS.txt names it as {flag}, but it is not a folder. Attach its disk and import again."
            )
    folders = [*filter(os.path.isdir, named), *job.source.every(name)]
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def link_models(job: ImportJob, kind: str, folders: Sequence[Path], ours: Path) -> list[ImportedModel]:
    models = []
    for folder in folders:
        for path in _find(job, folder, _MAX_DEPTH):
            relative = path.relative_to(folder)
            with job.trying(path):
                is_in_place = folder == ours.resolve()
                if is_in_place:
                    job.present(kind, relative.as_posix())
                name = _lasting_name(ours, relative) if is_in_place else _link(job, kind, path, relative, ours)
                models.append(
                    ImportedModel(
                        path, (relative.as_posix(), str(relative).replace("/", "\\"), relative.parts[0]), name
                    )
                )
    return models


def _find(job: ImportJob, folder: Path, depth: int) -> Iterator[Path]:
    """Model folders, and the first file of each GGUF model."""
    for path in job.children(folder):
        is_model = False
        with job.trying(path):
            if path.is_dir():
                is_model = models_in(path, lambda _: False, prefers_gguf=False) == [path]
                if not is_model:
                    yield from _search(job, path, depth)
            elif path.suffix.lower() != ".gguf" or not path.is_file():
                if depth == _MAX_DEPTH and path.name not in _OWN_FILES:
                    job.skip(path, "It is neither a model's folder nor a GGUF file that can be read.")
            elif "mmproj" in path.name.lower():
                job.skip(path, "It lets a model see images, which models here do not.")
            else:
                is_model = path == first_shard(path)
                if not first_shard(path).exists():
                    job.skip(path, "The first part of this model is missing. Download it.")
        if is_model:
            yield path


def _search(job: ImportJob, folder: Path, depth: int) -> list[Path]:
    found = list(_find(job, folder, depth - 1)) if depth else []
    if not found and depth == _MAX_DEPTH:
        job.skip(folder, "It holds no GGUF file, no adapter, and no config.json with weights.")
    return found


def _lasting_name(ours: Path, relative: Path) -> str:
    return relative.name if len(relative.parts) == 1 else str(ours / relative)


def _link(job: ImportJob, kind: str, path: Path, relative: Path, ours: Path) -> str:
    """Returns the name that loads it: its own path, where it has no link."""
    key, content = job.source.key(path), digest(str(path))
    earlier = job.ledger.earlier(key)
    if content in earlier and not os.path.lexists(ours / earlier[content]) and not job.restores:
        job.skip(path, REMOVED)
        return str(path)
    parts = [path] if path.is_dir() else [file for file in path.parent.iterdir() if first_shard(file) == path]
    for prefix in ("", f"{relative.parent.name or 'imported'}-"):
        links = {ours / f"{prefix}{part.name}": part for part in parts}
        name = prefix + path.name
        missing = {link: part for link, part in links.items() if not (link.exists() and link.samefile(part))}
        has_moved = name in earlier.values()  # Then a link that leads nowhere is from an earlier import.
        if any(link.exists() or (link.is_symlink() and not has_moved) for link in missing):
            continue
        if not job.is_dry and (refusal := _make_links(missing)):
            advice = (
                f"Load it by its path, or start with {'--lora-dir' if kind == 'LoRAs' else '--model-dir'} {path.parent}"
            )
            job.skip(path, f"No link to it could be made ({refusal}). {advice}")
            return path.name if prefix == "" else str(path)
        (job.brought if missing else job.present)(kind, name)
        job.ledger.note(key, content, name)
        return name
    job.skip(path, f"Another one has its name in {ours}. Load this one by its path.")
    return str(path)


def _make_links(links: dict[Path, Path]) -> str | None:
    """Returns the reason, if the system refuses."""
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(target, target_is_directory=target.is_dir())
        except OSError:  # Windows keeps these for administrators, but lets anyone make the other two kinds.
            try:
                _link_otherwise(link, target)
            except OSError as error:
                return error.strerror
    return None


def _link_otherwise(link: Path, target: Path) -> None:
    if sys.platform == "win32" and target.is_dir():
        import _winapi  # noqa: PLC0415

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.hardlink_to(target.resolve())


# MERGED model_config: Brings config-user.yaml into each model's saved settings.


def bring_model_settings(
    job: ImportJob, path: Path, models: Sequence[ImportedModel], templates: Mapping[str, str], registry: Registry
) -> None:
    document = parse_yaml(read_text(path, _MAX_BYTES), _FORM)
    if not isinstance(document, dict):
        raise UnusableFileError(f"it holds no named values. {_FORM}")
    gathered: dict[ImportedModel, dict[str, object]] = {}
    for key, given in document.items():
        with job.trying(path):
            if not isinstance(given, dict):
                raise UnusableFileError(f"{key} has no settings. {_FORM}")
            if not (matching := [model for model in models if _matches(str(key), model)]):
                job.skip(path, f"{key} matches none of the models.")
            for model in matching:
                gathered.setdefault(model, {}).update(as_named_values(given, _FORM))
    for model, given in gathered.items():
        with job.trying(path):
            _save(job, path, model, _translated(job, path, model, given, templates, registry))


def _matches(key: str, model: ImportedModel) -> bool:
    """A saved key is the name and a $, with nothing escaped."""
    if key.removesuffix("$").lower() in map(str.lower, model.their_names):
        return True
    try:
        return any(regex.match(key, name, regex.IGNORECASE, timeout=_MAX_MATCH_SECONDS) for name in model.their_names)
    except (regex.error, RecursionError):
        return False  # The name of another model, such as one with "++" or "[" in it.
    except TimeoutError as error:
        raise UnusableFileError(f"the pattern {key} takes too long to match. Simplify it.") from error


def _translated(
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
    for name, value in _respelled(given, is_gguf, templates).items():
        if value in (None, "", False) and name not in ("gpu_layers", "n_gpu_layers"):
            continue  # Every option of the loader is saved there, set or not.
        is_whole = re.fullmatch(r"-?[0-9]{1,10}(\.0)?", str(value))
        try:
            setting = checked({name: int(float(str(value))) if is_whole else value}, registry)
        except GramaryeError:
            unused.append(f"{name} ({str(value)[:40]})")
            continue
        if name == "loader" and ("gguf" in registry.named(str(value)).formats) != is_gguf:
            unused.append(f"loader ({value})")
        else:
            values |= {n: v for n, v in setting.items() if n not in options or v != options[n].default}
    if unused:
        job.skip(path, f"These settings of {model.name} are unknown here, or not valid: {', '.join(unused)}.")
    return merged(values)


def _respelled(given: dict[str, object], is_gguf: bool, templates: Mapping[str, str]) -> dict[str, object]:
    values = dict(given)
    lengths = [values.pop(name, None) for name in (("n_ctx", "max_seq_len") if is_gguf else ("max_seq_len", "n_ctx"))]
    values.setdefault("ctx_size", next(filter(None, lengths), None))
    for name, cache_type in (("cache_4bit", "q4"), ("cache_8bit", "q8")):
        if values.pop(name, None):
            values.setdefault("cache_type", cache_type)
    if sizes := [values.pop(name) for name in sorted(given) if re.fullmatch(r"gpu_memory_\d+", name)]:
        values["gpu_memory"] = ",".join(in_gibibytes(f"{size}MiB") for size in sizes) if any(sizes) else None
    if values.get("cpu_memory") and (sizes or "auto_devices" in given):  # The releases that had these counted MiB.
        values["cpu_memory"] = in_gibibytes(f"{values['cpu_memory']}MiB")
    if str(values.get("instruction_template")) in templates:
        values["chat_template"] = templates[str(values.pop("instruction_template"))]
    elif _OWN_TEMPLATE.fullmatch(str(values.get("instruction_template"))):
        values.pop("instruction_template", None)
    if isinstance(text := values.pop("instruction_template_str", None), str) and text.strip():
        values.setdefault("chat_template", with_start_token(text))
    return values


def _save(job: ImportJob, path: Path, model: ImportedModel, values: Mapping[str, Any]) -> None:
    file, key = ModelSettingsFile(job.data.model_settings), f"settings of {model.name}"
    existing = file.read(model.name)
    is_known = digest(values) in job.ledger.earlier(key) and not job.restores
    if differing := [name for name, value in values.items() if existing.get(name, value) != value]:
        job.skip(path, f"Your own settings of {model.name} are kept for: {', '.join(differing)}.")
    if values.keys() - existing.keys() and not is_known:
        if not job.is_dry:
            file.write(model.name, {**values, **existing})
        job.brought(_KIND, model.name)
    elif values:
        job.present(_KIND, model.name)
    job.ledger.note(key, digest(values), model.name)
