"""Finds a model's chat template and stop tokens, and checks that its tokenizer fits its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modules.contracts.generation import ChatFormat
from modules.models.inspection.files import (
    first_bytes,
    is_present,
    read_json,
    read_object,
    read_whole,
    require_plain_utf8,
)
from modules.models.inspection.hf_config import HfConfig
from modules.models.inspection.report import ModelReport, ReportBuilder, StopToken, invalid

# Many chat models end a turn with one of these, yet list only the end of a document as their stop token.
END_OF_TURN_NAMES = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>")
TOOL_TOKEN_START = "<|tool"
_NO_TEMPLATE = "The model has no chat template, so chats use a plain fallback. An instruct model chats better."

_NAMED_TEMPLATES = "additional_chat_templates"
_MAX_PADDING_ROWS = 2048


def inspect_hf_tokenizer(folder: Path, config: HfConfig, num_embeddings: int | None, builder: ReportBuilder) -> None:
    settings = read_object(folder / "tokenizer_config.json")
    template = _find_template(folder, settings)
    builder.record(template_source=template.source if template else None)
    generation = read_object(folder / "generation_config.json")
    in_vocabulary = _token_ids(folder)
    added, named = _added_and_named(folder, settings)
    ids = in_vocabulary | added
    end_token = named.get("eos_token") or settings.get("eos_token")
    declared = [ids.get(_content(end_token))] if end_token else []
    declared += [part.get("eos_token_id") for part in (config.values, config.text_part, generation)]
    declared += [ids.get(name) for name in END_OF_TURN_NAMES if template and name in template.text]
    flat = (token_id for entry in declared for token_id in (entry if isinstance(entry, list) else [entry]))
    texts: dict[int, str | None] = dict.fromkeys(i for i in flat if type(i) is int and i >= 0)
    texts |= {token_id: text for text, token_id in ids.items() if token_id in texts}
    if in_vocabulary and num_embeddings:
        _compare_sizes(max(ids.values()) + 1, num_embeddings, builder)
    stops = [StopToken(*item) for item in texts.items()]
    special_tokens = _special_tokens(settings | named, ids, config.number("bos_token_id"), next(iter(texts), None))
    chat_format = ChatFormat(
        template.text if template else None,
        special_tokens,
        tool_template=_find_tool_template(folder, settings),
        response_template=json.dumps(fields) if (fields := settings.get("response_template")) else "",
        tool_tokens=tuple(text for text in ids if text.startswith(TOOL_TOKEN_START)),
    )
    record_vocabulary(builder, template.source if template else None, chat_format, stops, num_embeddings)


def record_vocabulary(
    builder: ReportBuilder,
    template_source: str | None,
    chat_format: ChatFormat,
    stops: Sequence[StopToken],
    num_embeddings: int | None,
) -> None:
    """Records the template and the stop tokens of a model of any format."""
    if builder.report.purpose != "generation":
        return
    usable = tuple(stop for stop in stops if not num_embeddings or stop.id < num_embeddings)
    builder.record(template_source=template_source, chat_format=chat_format, stop_tokens=usable)
    for stop in stops:
        if stop not in usable:
            builder.warn(f"The stop token id {stop.id} is past the model's {num_embeddings} ids and is ignored.")
    if not usable:
        builder.warn("The model has no usable stop token, so a reply ends only at a limit or the grammar's end.")
    if not template_source:
        builder.warn(_NO_TEMPLATE)


def with_template_override(report: ModelReport, template: str | None) -> ModelReport:
    if not template or report.purpose != "generation":
        return report
    warnings = tuple(warning for warning in report.warnings if warning != _NO_TEMPLATE)
    chat_format = report.chat_format and report.chat_format.overridden_by(template)
    return replace(report, template_source="override", chat_format=chat_format, warnings=warnings)


def _special_tokens(
    settings: dict[str, Any], ids: dict[str, int], bos_id: int | None, eos_id: int | None
) -> dict[str, str]:
    """The template's token variables, such as bos_token. The ids are a fallback if the tokenizer names none."""
    texts = {token_id: text for text, token_id in ids.items() if token_id in (bos_id, eos_id)}
    found = {name: texts[i] for name, i in (("bos_token", bos_id), ("eos_token", eos_id)) if i in texts}
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    return found | {name: _content(token) for name, token in named.items() if isinstance(token, str | dict)}


def _compare_sizes(num_ids: int, num_embeddings: int, builder: ReportBuilder) -> None:
    if num_ids > num_embeddings:
        builder.warn(
            f"The tokenizer has {num_ids} ids but the model has only {num_embeddings} embeddings, so they may "
            "come from different models. A prompt that holds one of the extra tokens will be refused."
        )
    elif num_embeddings - num_ids > max(_MAX_PADDING_ROWS, num_embeddings // 10):
        builder.warn(
            f"The tokenizer has only {num_ids} ids for the model's {num_embeddings} embeddings, so they may "
            "come from different models. If replies are nonsense, take the tokenizer of the base model."
        )


def _token_ids(folder: Path) -> dict[str, int]:
    """The id of each token. Empty for a tokenizer that is not stored as JSON."""
    path = folder / "tokenizer.json"
    if not is_present(path):
        for other in folder.glob("*.model"):
            first_bytes(other, 1)  # Raises for a Git LFS pointer or the like.
        return {text: i for text, i in read_object(folder / "vocab.json").items() if type(i) is int}
    tokenizer = _read_tokenizer(path)
    vocab = tokenizer.model.vocab
    ids = vocab if isinstance(vocab, dict) else {text: index for index, (text, _) in enumerate(vocab)}
    return ids | {token.content: token.id for token in tokenizer.added_tokens}


class _AddedToken(BaseModel):
    id: int
    content: str


class _TokenizerModel(BaseModel):
    vocab: dict[str, int] | list[tuple[str, float]] = Field(min_length=1)


class _TokenizerFile(BaseModel):
    model: _TokenizerModel
    added_tokens: list[_AddedToken] = []


def _read_tokenizer(path: Path) -> _TokenizerFile:
    """pydantic is three times as fast as json here, since the merges never become Python objects."""
    try:
        return _TokenizerFile.model_validate_json(read_whole(path))
    except ValidationError:
        definition = read_json(path)  # This accepts other encodings, and says where the JSON is broken.
    try:
        return _TokenizerFile.model_validate(definition)
    except ValidationError as error:
        raise invalid(f"{path} is JSON, but holds no tokenizer's vocabulary. Download it again.") from error


def _added_and_named(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """The added tokens and the named special tokens. As in transformers, the two older files are only a fallback."""
    added = settings.get("added_tokens_decoder")
    if isinstance(added, dict):
        return {_content(token): int(token_id) for token_id, token in added.items() if token_id.isdecimal()}, {}
    paths = [folder / "added_tokens.json", folder / "special_tokens_map.json"]
    for path in paths:
        require_plain_utf8(path)
    added, named = map(read_object, paths)
    return {text: token_id for text, token_id in added.items() if type(token_id) is int}, named


def _content(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


@dataclass(frozen=True)
class _Template:
    source: str
    text: str


def _find_template(folder: Path, settings: dict[str, Any]) -> _Template | None:
    for name in ("chat_template.jinja", f"{_NAMED_TEMPLATES}/default.jinja"):
        if is_present(folder / name):  # Even an empty file overrides the templates in the JSON files.
            return _Template(name, text) if (text := _read_template(folder / name)) else None
    if not _has_template_files(folder) and (inline := _named_template(settings, "default")):
        return _Template("tokenizer_config.json", inline)
    separate = _named_template(read_object(folder / "chat_template.json"), "default")
    return _Template("chat_template.json", separate) if separate else None


def _find_tool_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if is_present(path := folder / _NAMED_TEMPLATES / "tool_use.jinja"):
        return _read_template(path) or None
    return None if _has_template_files(folder) else _named_template(settings, "tool_use")


def _has_template_files(folder: Path) -> bool:
    """With any of them, transformers ignores all the templates in tokenizer_config.json."""
    return is_present(folder / "chat_template.jinja") or any((folder / _NAMED_TEMPLATES).glob("*.jinja"))


def _read_template(path: Path) -> str:
    if path.is_file() and not path.stat().st_size:
        return ""
    try:
        text = read_whole(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise invalid(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from error
    return text if text.strip() else ""


def _named_template(settings: dict[str, Any], name: str) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    template = (template if isinstance(template, dict) else {"default": template}).get(name)
    return template if isinstance(template, str) and template.strip() else None
