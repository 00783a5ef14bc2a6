"""Turns the arguments of `generate` into the body of an API request, and its result into a `Reply`."""

import base64
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, get_args, get_origin

from ..contracts.errors import ErrorCode, GramaryeError
from .results import IncompleteReplyError, Reply, ToolRequest
from .schemas import SchemaReader, tool_definition
from .values import invalid

_MAX_FILE_BYTES = 64 * 2**20
_FILE_NAME = re.compile(r"""[^"\n=]{1,200}\.(json|gbnf|lark)""")
_REGEX_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}


class PillowImage(Protocol):
    def getexif(self) -> Any: ...


FilePath: TypeAlias = str | os.PathLike[str]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]
Tools: TypeAlias = Iterable[Callable[..., Any] | Mapping[str, Any]]


class Constraints(TypedDict, total=False):
    """What a call may have in the place of `schema`."""

    grammar: FilePath | None  # GBNF or Lark. A str is the grammar itself, and a Path is its file.
    grammar_name: str | None  # A saved or bundled grammar, such as list.gbnf.
    regex: str | re.Pattern[str] | None
    choice: Iterable[str] | None


class ReplyOptions(Constraints, total=False):
    """The usual options of a reply. Any other field of the API goes in `options`."""

    system: str
    pictures: Sequence[FilePath | bytes | PillowImage]
    raw: bool  # Continue the text, with no chat template.
    tool_choice: str | Mapping[str, Any]
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    stop: str | Sequence[str]
    preset: str
    enable_thinking: bool
    finish_in_budget: bool | str
    options: Mapping[str, Any]


def constraint_fields(given: dict[str, Any], reader: SchemaReader | None) -> dict[str, Any]:
    """Pops the constraint from `given`. An empty one is an error, since the API would silently ignore it."""
    found: dict[str, Any] = {"schema": reader.json_schema if reader else None}
    found |= {name: given.pop(name, None) for name in Constraints.__annotations__}
    found = {name: value for name, value in found.items() if value is not None}
    if len(found) > 1:
        raise invalid(f"A call has one constraint, and this one has {' and '.join(found)}. Keep one.")
    for name, value in found.items():
        found[name] = _constraint_value(name, value)
        if isinstance(found[name], str) and not (found[name] if name == "regex" else found[name].strip()):
            raise invalid(f"{name} is empty. Write it out, or leave it out.", name)
    return {"json_schema" if name == "schema" else name: value for name, value in found.items()}


def reply_request(prompt: Messages, reader: SchemaReader | None, tools: Tools | None, given: Any) -> dict[str, Any]:
    fields = {**(given.get("options") or {}), **given}
    fields.pop("options", None)
    fields |= constraint_fields(fields, reader)
    is_raw, system, pictures = fields.pop("raw", False), fields.pop("system", ""), fields.pop("pictures", None)
    if tools is not None:
        fields["tools"] = list(
            map(tool_definition, [tools] if callable(tools) or isinstance(tools, Mapping) else tools)
        )
    if not is_raw:
        return {"is_raw": False, "fields": fields | {"messages": _messages(prompt, system, pictures)}}
    if system or pictures or not isinstance(prompt, str):
        raise invalid("raw continues one text, so it goes with no messages, system or pictures.", "raw")
    return {"is_raw": True, "fields": fields | {"prompt": prompt}}


def read_reply(reader: SchemaReader | None, result: Mapping[str, Any]) -> Reply:
    text = result["text"]
    if cut := result["cut"]:
        raise IncompleteReplyError(ErrorCode[cut["code"]], cut["message"], cut["text"])
    calls = [ToolRequest(call_id, name, json.loads(arguments)) for call_id, name, arguments in result["calls"]]
    value = text if reader is None else None if calls else reader.read(result["answer_start"] + text)
    return Reply(text, value, result["reasoning"], calls, result["finish_reason"], *result["num_tokens"])


def _constraint_value(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike) and name in ("schema", "grammar"):
        try:
            return _read_file(value, name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise invalid(f"{value} is not UTF-8. Save it in that encoding.", name) from error
    if isinstance(value, str) and name in ("schema", "grammar") and _FILE_NAME.fullmatch(value):
        raise invalid(f"A text is read as the {name} itself. For a file, give pathlib.Path({value!r}).", name)
    if isinstance(value, re.Pattern):
        flags = "".join(letter for flag, letter in _REGEX_FLAGS.items() if value.flags & flag)
        return f"(?{flags}){value.pattern}" if flags else value.pattern
    if name == "choice":
        if get_origin(value) is Literal:
            return list(get_args(value))
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise invalid('choice takes a list of texts, such as ["yes", "no"].', name)
        # A set's order differs between runs, which would keep an extraction from resuming.
        return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    if name == "regex" and not isinstance(value, str):
        raise invalid("regex takes a text or a compiled pattern.", name)
    return value


def _messages(prompt: Messages, system: str, pictures: Any) -> list[Any]:
    given: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not all(isinstance(each, Mapping) for each in given):
        raise invalid('A prompt is a text, or a list of messages like {"role": "user", "content": "Hi"}.', "prompt")
    messages: list[Any] = [*[{"role": "system", "content": system}] * bool(system), *given]
    if pictures is None or not (listed := pictures if isinstance(pictures, list | tuple) else [pictures]):
        return messages
    last = max((index for index, each in enumerate(messages) if each.get("role") == "user"), default=None)
    if last is None:
        raise invalid("Pictures go with the user's last message, and there is none. Add one.", "pictures")
    content = messages[last].get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    shown = [{"type": "image_url", "image_url": {"url": _picture_url(picture)}} for picture in listed]
    messages[last] = {**messages[last], "content": [*shown, *parts]}
    return messages


def _picture_url(picture: Any) -> str:
    if isinstance(picture, str) and picture.startswith(("data:", "http://", "https://")):
        return picture  # The child process decodes a data URL, and refuses a web URL with an explanation.
    if isinstance(picture, str | os.PathLike):
        data = _read_file(picture, "pictures")
    elif isinstance(picture, bytes | bytearray):
        data = bytes(picture)
    elif hasattr(picture, "getexif"):
        from PIL import ImageOps  # noqa: PLC0415

        upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
        fits_png = upright.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
        (upright if fits_png else upright.convert("RGBA")).save(file, "PNG", compress_level=1)
        data = file.getvalue()
    else:
        raise invalid(f"A picture is a path, bytes or a Pillow image, and not a {type(picture).__name__}.", "pictures")
    return f"data:image/*;base64,{base64.b64encode(data).decode()}"


def _read_file(path: FilePath, param: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise invalid(f"{str(path)[:200]} cannot be read ({error.strerror}). Check the path.", param) from error
    if len(data) > _MAX_FILE_BYTES:
        message = f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB. Give a smaller file."
        raise GramaryeError(ErrorCode.TOO_LARGE, message, param)
    return data
