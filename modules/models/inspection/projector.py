"""Finds the projector (mmproj file) that gives a GGUF model vision, and checks it against the model.

A faulty projector never fails the load. The model then loads for text only, and a warning gives the cause.
"""

import os
from dataclasses import replace
from pathlib import Path

from loaders.registry import MMPROJ, NO_PROJECTOR
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadSettings
from modules.models.downloads.hub_cache import CachedFile
from modules.models.downloads.names import PROJECTOR_FOLDER, is_projector_name
from modules.models.downloads.projector_names import (
    NameMatch,
    are_one_model,
    name_match,
    preference,
    projector_folders,
)
from modules.models.inspection.gguf_header import TOKENS_KEY, GgufHeader, read_gguf
from modules.models.inspection.libraries import projector_refusal
from modules.models.inspection.report import ModelReport, ReportBuilder, invalid, unsupported
from modules.models.locate import gguf_models_in, visible_entries

# Unrelated models often have the same width. A model of the right family has the token that marks a picture.
_PICTURE_TOKENS = {
    "gemma3": "<start_of_image>",
    "gemma4v": "<|image>",
    "idefics3": "<fake_token_around_image>",
    "pixtral": "[IMG_END]",
}
# These need M-RoPE. The picture token cannot identify their models, since Qwen's text models have it too.
_NEEDS_MROPE = ("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger")
# Unsupported: their output depends on position, but we encode each picture only once.
_DEPEND_ON_PLACE = ("deepseek4v",)
_ADVICE = "Name the model's own with --mmproj, or pass --mmproj none."


def check_projector(model: GgufHeader, settings: LoadSettings, builder: ReportBuilder) -> None:
    choice = str(settings.options.get(MMPROJ.name, ""))
    if choice.lower() == NO_PROJECTOR:
        builder.record(why_blind="It was loaded with --mmproj none. Load it again without that setting.")
        return
    try:
        if path := _require_fit(_named(model.path, choice), model) if choice else _find(model, builder):
            builder.record(sees=True, projector=path, projector_bytes=path.stat().st_size)
    except GramaryeError as error:
        builder.report = _without_vision(builder.report, error.message)


def with_projector_tried(report: ModelReport) -> ModelReport:
    """Has llama.cpp open the projector in a child process, since some faults would abort the model's worker."""
    if report.error or not report.projector or not (cause := projector_refusal(report.projector)):
        return report
    advice = "Download it again, update Gramarye, or name another with --mmproj."
    memory = report.memory and replace(report.memory, needed_bytes=report.memory.needed_bytes - report.projector_bytes)
    without = replace(report, sees=False, projector=None, projector_bytes=0, memory=memory)
    return _without_vision(without, f"llama.cpp cannot use {report.projector} ({cause}). {advice}")


def possible_projectors(model: Path, choice: str) -> list[Path]:
    """The files that the search may open."""
    if choice:
        return [folder / choice for folder in _folders(model)] + [Path(os.path.expanduser(choice)).absolute()]
    entries = (entry for folder in _folders(model) for entry in visible_entries(folder))
    return [entry for entry in entries if is_projector_name(entry.name)]


def _places(model: Path) -> list[Path]:
    """The model's path, plus its target if it is a symlink, such as an import makes."""
    return [model, *([model.parent / model.readlink()] if model.is_symlink() else [])]


def _folders(model: Path) -> list[Path]:
    folders = dict.fromkeys(folder for place in _places(model) for folder in projector_folders(place))
    return [folder for folder in folders if os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)]


def _named(model: Path, choice: str) -> Path:
    if path := next(filter(os.path.isfile, possible_projectors(model, choice)), None):
        return path
    raise invalid(f"There is no projector named {choice}. Give --mmproj a path, or a file's name in {model.parent}.")


def _find(model: GgufHeader, builder: ReportBuilder) -> Path | None:
    """Finds a usable projector, or raises the error of the likeliest one. None if the model seems to have none."""
    matches = {path: _match(path, model) for path in possible_projectors(model.path, "")}
    ranked = sorted(matches, key=lambda path: ([-match for match in matches[path]], preference(path.name)))
    faults, unmatched = list[GramaryeError](), list[Path]()
    for path in ranked:
        is_alone = any(are_one_model(place.name, _models_near(path)) for place in _places(model.path))
        is_meant = is_alone or any(matches[path])
        try:
            _require_fit(path, model)
        except GramaryeError as error:
            faults += [error] * is_meant
            continue
        if is_meant:
            return path
        unmatched.append(path)
    if (cached := CachedFile.at(model.path)) and cached.missing_projector():
        builder.record(can_download_projector=True)
        command = f"python3 scripts/start.py download {cached.link}"
        raise invalid(f"Its projector is not downloaded. Download it in the Models tab or with: {command}")
    if faults:
        raise faults[0]
    if unmatched:
        raise invalid(
            f"{unmatched[0]} would fit it, but nothing shows which of the models there it belongs to. "
            "If it is this one's, name it with --mmproj. If not, pass --mmproj none."
        )
    return None


def _match(path: Path, model: GgufHeader) -> tuple[NameMatch, NameMatch]:
    """How well the projector's names match the model: first the better of file and header name, then file name."""
    by_file = max(name_match(path.name, place.name) for place in _places(model.path))
    try:
        own_name = _read(path).text("general.name") or ""
    except GramaryeError:  # `_find` reports the error if the file is meant for this model.
        own_name = ""
    names = (model.text("general.name") or "", model.path.name)
    return max(by_file, *(name_match(own_name, name) for name in names)), by_file


def _models_near(projector: Path) -> list[str]:
    folder = projector.parent
    return [model.name for model in gguf_models_in(folder.parent if folder.name == PROJECTOR_FOLDER else folder)]


def _read(path: Path) -> GgufHeader:
    try:
        return read_gguf(path)
    except OSError as error:
        raise invalid(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error


def _require_fit(path: Path, model: GgufHeader) -> Path:
    header = _read(path)
    header.require_complete()
    if header.architecture != "clip":
        raise invalid(f"{path} is not a projector: its architecture is {header.architecture}. {_ADVICE}")
    if not header.number("clip.has_vision_encoder"):
        only = ", but only one for sound, which Gramarye does not take" * bool(header.number("clip.has_audio_encoder"))
        raise unsupported(f"{path} has no encoder for pictures{only}. {_ADVICE}")
    kind = header.text("clip.projector_type") or header.text("clip.vision.projector_type")
    if kind in _DEPEND_ON_PLACE:
        raise unsupported(f"{path} is a projector of the type {kind}, which Gramarye cannot use. Pass --mmproj none.")
    if mismatch := _mismatch(header, kind or "", model):
        raise invalid(f"{path} is the projector of another model: {mismatch}. {_ADVICE}")
    return path


def _mismatch(projector: GgufHeader, kind: str, model: GgufHeader) -> str | None:
    width, declared = model.number("{arch}.embedding_length"), projector.number("clip.vision.projection_dim")
    if declared and projector.text("general.type") in ("mmproj", "clip-vision"):
        if declared != width:
            return f"its embeddings are {declared} wide, and this model's {width}"
    # Older files declare the encoder's width instead, so the model's width is looked for in the projection tensors.
    elif not any(width in tensor.shape for name, tensor in projector.tensors.items() if not name.startswith("v.")):
        return f"this model's embeddings are {width} wide, and its own are not"
    if (token := _PICTURE_TOKENS.get(kind)) and token.encode() not in (model.metadata.get(TOKENS_KEY) or ()):
        return f"this model lacks the token {token}"
    if kind in _NEEDS_MROPE and f"{model.architecture}.rope.dimension_sections" not in model.metadata:
        return "it needs several position axes, and this model has one"
    return None


def _without_vision(report: ModelReport, cause: str) -> ModelReport:
    return replace(report, why_blind=cause, warnings=(*report.warnings, f"The model cannot see pictures. {cause}"))
