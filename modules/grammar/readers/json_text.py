"""Reads the constraints that are written as JSON, and finds the line and column of a JSON pointer in them."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from modules.contracts.constraints import Constraint, Diagnostic, Position
from modules.grammar.compiler import normalized_source
from modules.grammar.diagnostics import position_in, refuse, steps_of, with_excerpt
from modules.grammar.ir import Grammar, Text, choice
from modules.grammar.schema.keywords import RULE_KEYWORDS, TYPES

_BETWEEN = re.compile(r"[\s,:]*")
_CAUSES = {
    r"['‘’“”]": 'JSON takes straight double quotes, as in "name".',
    r"(True|False|None)\b": "This is Python's spelling. Write true, false or null.",
    r"\.\.\.|…": "Write out what these dots stand for, or remove them.",
    r"`": "A Markdown fence needs a line of its own.",
    r"#": "A comment begins with //.",
}

_WRAPPER_TYPES = ("json_schema", "json_object", "function", "custom")
# The keys under which a wrapper holds its schema, by priority. A tool's input schema comes before its result's.
_INNER = ("response_format", "output_format", "json_schema", "function", "parameters", "input_schema", "inputSchema")
_RESULTS = ("outputSchema", "output_schema", "response", "returns")


def read_schema(source: str) -> Any:
    """Reads a schema from text as people paste it. All schemas are read through here. Raises SourceError."""
    return unwrap(read_json(source), read_json)[0]


def read_json(source: str) -> Any:
    """Also takes a Markdown fence, comments and trailing commas."""
    return _parse(source)[0]


def read_json_at(text: str, start: int) -> tuple[Any, int, str]:
    """The value at `start`, its end offset, and the text to continue with, whose comments may now be blanked."""
    decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
    with _refusing_bad_json():
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError:
            text = text[:start] + _without_comments(text[start:])
            value, end = decoder.raw_decode(text, start)
        return _encodable(value), end, text


def end_of_json(text: str, start: int) -> int | None:
    """The end of the JSON object that follows `start`. None if it is not closed, or no object follows."""
    depth, end = 0, start
    for kind, piece in _tokens(text[start:]):
        end += len(piece)
        if kind == "comment" or piece.isspace():
            continue
        depth += (piece == "{") - (piece == "}")
        if depth <= 0:
            return end if piece == "}" and not depth else None
    return None


def blanked(text: str) -> str:
    """Spaces in place of the text, so that what follows it keeps its line and column."""
    return re.sub(r"[^\n]", " ", text)


def read_choice(source: str) -> Grammar:
    options = read_json(source)
    if not isinstance(options, list) or not options or not all(isinstance(option, str) for option in options):
        refuse('A choice is a list of at least one string, such as ["yes", "no"].')
    return Grammar(choice(Text(option) for option in dict.fromkeys(options)))


def with_positions(constraint: Constraint, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Adds a line, column and excerpt to each diagnostic that has a JSON pointer, for an editor."""
    source = normalized_source(constraint)
    lines = source.split("\n")
    document, strict = _parse(source)
    root = unwrap(document, read_json)[1]
    return [
        with_excerpt(
            replace(each, position=position_in(source, _offset_of_pointer(strict, root + each.pointer))), lines
        )
        if each.pointer is not None
        else each
        for each in diagnostics
    ]


def _parse(source: str) -> tuple[Any, str]:
    """The value, and the text converted to strict JSON with all positions unchanged."""
    with _refusing_bad_json():
        try:
            return _parse_strict(source), source
        except json.JSONDecodeError:
            source = _without_comments(_without_fence(source.removeprefix("\ufeff")))
            return _parse_strict(source), source


@contextmanager
def _refusing_bad_json() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = next((cause for start, cause in _CAUSES.items() if re.match(start, error.doc[error.pos :])), "")
        refuse(f"This is not valid JSON: {error.msg}. {cause}".rstrip(), Position(error.lineno, error.colno))
    except ValueError as error:
        refuse(f"This JSON cannot be read: {error}.")


def _parse_strict(source: str) -> Any:
    return _encodable(json.loads(source, parse_float=_finite, parse_constant=_finite))


def _encodable(value: Any) -> Any:
    json.dumps(value, ensure_ascii=False).encode()  # Raises on a lone surrogate, which an escape can produce.
    return value


def _without_fence(source: str) -> str:
    """Keeps only what is inside a Markdown code block, if there is one."""
    from markdown_it import MarkdownIt  # noqa: PLC0415  # Strict JSON should not wait for the import.

    blocks = [token for token in MarkdownIt("zero").enable("fence").parse(source) if token.type == "fence"]
    if not blocks:
        return source
    starts = [token.map[0] + 1 for token in blocks if token.map]
    if len(blocks) > 1:
        refuse("This is a second Markdown code block. Keep only the one that you mean.", Position(starts[1], 1))
    inside = range(starts[0], starts[0] + len(blocks[0].content.removesuffix("\n").split("\n")))
    return "\n".join(line if index in inside else blanked(line) for index, line in enumerate(source.split("\n")))


def _without_comments(source: str) -> str:
    """Blanks the comments, and each comma between a value and a closing bracket."""
    pieces: list[str] = []
    last = before_last = -1  # Indexes of the latest pieces that are not blank.
    for kind, text in _tokens(source):
        if kind == "comment":
            pieces.append(blanked(text))
            continue
        if text in ("]", "}") and before_last >= 0 and pieces[last] == "," and pieces[before_last] not in ("[", "{"):
            pieces[last] = " "
        if not text.isspace():
            before_last, last = last, len(pieces)
        pieces.append(text)
    return "".join(pieces)


def _tokens(source: str) -> Iterator[tuple[Literal["comment", "punctuation", "other"], str]]:
    """Splits JSON with comments. The pieces add up to the source, even if it is not valid."""
    from pygments.lexers.data import JsonLexer  # noqa: PLC0415
    from pygments.token import Comment, Punctuation  # noqa: PLC0415

    for _, kind, text in JsonLexer().get_tokens_unprocessed(source):
        if kind in Punctuation:
            yield from (("punctuation", sign) for sign in text)
        else:
            yield "comment" if kind in Comment else "other", text


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _offset_of_pointer(source: str, pointer: str) -> int:
    """The source is valid JSON. A pointer that leads nowhere stops at the last part that exists."""
    offset = value = _skip_separators(source, 0)
    for step in steps_of(pointer):
        members = {name: offsets for name, *offsets in _members(source, value)}
        if step not in members:
            break
        offset, value = members[step]
    return offset


def _members(source: str, start: int) -> Iterator[tuple[str, int, int]]:
    """Each member's name, its offset and the offset of its value."""
    decoder = json.JSONDecoder()
    offset, index = _skip_separators(source, start + 1), 0
    while source[start] in "{[" and source[offset] not in "}]":
        name, value = str(index), offset
        if source[start] == "{":
            name, end = decoder.raw_decode(source, offset)
            value = _skip_separators(source, end)
        yield name, offset, value
        offset, index = _skip_separators(source, decoder.raw_decode(source, value)[1]), index + 1


def _skip_separators(source: str, offset: int) -> int:
    match = _BETWEEN.match(source, offset)
    return match.end() if match else offset


def unwrap(document: Any, parse: Callable[[str], Any]) -> tuple[Any, str]:
    """Returns the schema inside a named schema, a response format or a tool definition, and its JSON pointer.

    An object with any keyword that constrains a value is a schema, whatever else it has. So an object counts as a
    wrapper only if, as a schema, it would allow every value or be refused for its `type`.
    """
    pointer = ""
    while _may_be_wrapper(document):
        name = next((name for name in (*_INNER, "schema", "format", "text") if _leads_on(name, document)), None)
        if name is None:
            return _without_inner(document, pointer), pointer
        document, pointer = document[name], f"{pointer}/{name}"
        if isinstance(document, str):  # Some clients send the schema as text.
            document = parse(document)
    return document, pointer


def _may_be_wrapper(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("name", ""), str):
        return False
    fields = (value for name, value in document.items() if name not in (*_INNER, *_RESULTS, "schema", "format"))
    if any(isinstance(value, dict) and value.get("type") in TYPES for value in fields):
        return False  # These are properties that lack the "properties" around them.
    own = {"type"} if document.get("type") in _WRAPPER_TYPES else set()
    own |= {"format"} if isinstance(document.get("format"), dict) else set()
    return not document.keys() & RULE_KEYWORDS - own


def _leads_on(name: str, document: dict[str, Any]) -> bool:
    inner = document.get(name)
    if name == "schema":
        return isinstance(inner, dict | bool) or (isinstance(inner, str) and inner.lstrip().startswith("{"))
    if name == "text":  # The Responses API's text.format.
        return isinstance(inner, dict) and isinstance(inner.get("format"), dict)
    return isinstance(inner, dict)


def _without_inner(document: dict[str, Any], pointer: str) -> Any:
    if document.get("type") == "json_object":
        return {"type": "object"}
    if document.get("type") in _WRAPPER_TYPES or (
        pointer.endswith(("/function", "/json_schema")) and "name" in document
    ):
        refuse('This is a response format or a tool with no schema in it. Add its "schema" or "parameters".')
    return document
