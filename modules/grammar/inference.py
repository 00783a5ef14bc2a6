"""Infers a JSON Schema from examples of JSON, as people paste them. Call `infer_schema` in a sandbox."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from genson import SchemaBuilder

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagnostics import SourceError, position_in, refuse, with_excerpt
from modules.grammar.field_table import format_schema
from modules.grammar.limits import MAX_SOURCE_CHARACTERS
from modules.grammar.readers.json_text import read_json_at

_MAX_NAMED_FIELDS = 10
# Finds the next example or stray piece of JSON. Anything else, such as a fence, a heading or a comma, is skipped. The
# slashes in a URL or in a path such as logs/*.json do not begin a comment.
_LANDMARK = re.compile(
    r"""(?<![:\w])//[^\n]*+ | (?<![\w.*])/\*.*?\*/
    | (?P<value> \{
      | (?<!\w) \[ (?= \s*+ (?:[\[{"/] | $) )
      | (?: ^ | (?<=[:`\]}]) ) [ \t,]*+ (?= \[ \s*+ (?:[\d\]'-] | true | false | null) )
      | ^ [ \t]*+ (?= (?: "(?>[^"\\\n]|\\.)*+" | -?\d+(?:\.\d+)?(?:[eE][+-]?\d+)? | true | false | null ) [ \t,]*+ $ ) )
    | \[ [^\]{\n]*+ \]
    | (?P<stray> "(?>[^"\\\n]|\\.)*+" [ \t]*+ : | [\]}] )""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)

_Schema = dict[str, Any]


class InferredSchema(NamedTuple):
    source: str
    num_examples: int
    notes: list[str]  # What the examples left open.


def infer_schema(text: str, splits_list: bool = True) -> InferredSchema:
    """With `splits_list`, a single list of objects counts as one example per object. Raises SourceError."""
    if len(text) > MAX_SOURCE_CHARACTERS:
        refuse(f"The examples have {len(text):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}. Paste fewer.")
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    builder, tidier = SchemaBuilder(schema_uri=None), _SchemaTidier()
    try:
        examples = list(_read_examples(text))
        if not examples:
            refuse('There is no JSON here. Paste one or more examples, such as {"city": "Oslo", "days": 3}.')
        if splits_list and len(examples) == 1 and _is_list_of_objects(examples[0]):
            examples = examples[0]
        for example in examples:
            builder.add_object(example)
        source = format_schema(tidier.tidy(builder.to_schema(), examples, ""))
    except SourceError as error:
        raise SourceError(with_excerpt(error.diagnostic, text.split("\n"))) from None
    except RecursionError:
        refuse("The examples nest too deeply. Paste an inner part of them.")
    _require_usable(source)
    return InferredSchema(source, len(examples), tidier.notes())


def _require_usable(source: str) -> None:
    try:
        compile_constraint(Constraint(ConstraintKind.JSON_SCHEMA, source))
    except SourceError as error:
        cause = error.diagnostic.message.partition(". ")[0].removesuffix(".")  # Its advice is for a schema's author.
        refuse(f"These examples give no usable schema. {cause}. Paste a smaller or an inner part of them.")


def _read_examples(text: str) -> Iterator[Any]:
    offset = 0
    while match := _LANDMARK.search(text, offset):
        offset = match.end()
        if match["stray"]:
            message = "This is outside any example. Check that each has its opening and its closing bracket."
            refuse(message, position_in(text, match.start()))
        if match["value"] is not None:
            example, offset, text = read_json_at(text, match.start() if match[0] in ("{", "[") else offset)
            yield example


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


class _SchemaTidier:
    """Turns GenSON's schema, which only has to validate, into one that a person edits and a model fills."""

    def __init__(self) -> None:
        self._always_null: list[str] = []
        self._always_empty: list[str] = []

    def tidy(self, inferred: _Schema, values: list[Any], path: str) -> _Schema:
        """`values` are those that the examples have at this place."""
        branches = inferred.get("anyOf", [inferred])  # There is one branch per type, so keywords never clash.
        keywords = {keyword: value for branch in branches for keyword, value in branch.items()}
        types = [name for branch in branches for name in _as_list(branch["type"])]
        if types == ["null"]:  # With only null allowed, a model could never fill this field.
            self._always_null.append(path)
            types.append("string")
        types.sort(key=lambda name: name == "null")
        schema: _Schema = {"type": types if len(types) > 1 else types[0]}
        if "properties" in keywords:
            schema |= self._members(keywords, [value for value in values if isinstance(value, dict)], path)
        if "items" in keywords:
            items = [item for value in values if isinstance(value, list) for item in value]
            schema["items"] = self.tidy(keywords["items"], items, path)
        if ("array" in types and "items" not in schema) or ("object" in types and "properties" not in schema):
            self._always_empty.append(path)
        return schema

    def notes(self) -> list[str]:
        findings = {
            "Always null, so taken for text or null": self._always_null,
            "Always empty, so it may hold anything": self._always_empty,
        }
        return [f"{finding}: {_listed(paths)}." for finding, paths in findings.items() if paths]

    def _members(self, inferred: _Schema, objects: list[dict[str, Any]], path: str) -> _Schema:
        values: dict[str, list[Any]] = {name: [] for name in _key_order(objects)}
        for each in objects:
            for name, value in each.items():
                values[name].append(value)
        required = set(inferred.get("required", ()))
        properties = {
            name: self.tidy(inferred["properties"][name], found, f"{path}.{name}" if path else name)
            for name, found in values.items()
        }
        return {"properties": properties, "required": [name for name in values if name in required]}


def _key_order(objects: list[dict[str, Any]]) -> list[str]:
    """Merges the objects' key orders. A new key goes before the known key that follows it, or else at the end."""
    order: list[str] = []
    for names in dict.fromkeys(map(tuple, objects)):
        known, new = set(order), []
        for name in names:
            if name not in known:
                new.append(name)
            elif new:
                index = order.index(name)
                order[index:index], new = new, []
        order += new
    return order


def _as_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - _MAX_NAMED_FIELDS:,} more" * (len(paths) > _MAX_NAMED_FIELDS)
    return ", ".join(path or "the reply" for path in paths[:_MAX_NAMED_FIELDS]) + more
