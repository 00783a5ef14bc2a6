"""Warns of likely mistakes that JSON Schema would ignore: a misspelled keyword, format or required name.

JSON Schema ignores what it does not know, and real schemas are full of annotations and vendors' keywords. So a name is
pointed out only if it is very like a keyword, and its value would suit that keyword.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import pointer_to
from modules.grammar.schema.keywords import (
    ANNOTATIONS,
    APPLICATORS,
    COUNTS,
    KNOWN_FORMATS,
    NUMBERS,
    RULE_KEYWORDS,
    Schema,
    SchemaObject,
)

_MIN_SIMILARITY = 0.8
_MAX_NAME_CHARACTERS = 40
_MAX_REQUIRED_WARNINGS = 50
# What Pydantic, Zod and form libraries call a keyword.
_SYNONYMS = {
    **dict.fromkeys(["min", "ge", "gte"], "minimum"),
    **dict.fromkeys(["max", "le", "lte"], "maximum"),
    **dict.fromkeys(["choices", "options", "allowedvalues"], "enum"),
    **dict.fromkeys(["regex", "regexp"], "pattern"),
    **dict.fromkeys(["fields", "props"], "properties"),
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "unique": "uniqueItems",
}
_VALUE_TYPES: dict[str, Any] = {
    **{keyword: shape or dict | bool for keyword, shape in APPLICATORS.items()},
    **dict.fromkeys(COUNTS | NUMBERS, int | float),
    **dict.fromkeys(["pattern", "format", "$ref"], str),
    **dict.fromkeys(["uniqueItems", "x-quote", "nullable"], bool),
    **dict.fromkeys(["enum", "required"], list),
    **dict.fromkeys(["dependencies", "dependentRequired"], dict),
    "items": dict | list,
    "additionalItems": dict | bool,
    "type": str | list,
    "const": object,
}
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")


def misspelled_keywords(raw: dict[str, Any], pointer: str) -> Iterator[Diagnostic]:
    """For one schema object as the user wrote it."""
    for name, value in raw.items():
        if name == "format" and isinstance(value, str) and (meant := _format_like(value)):
            yield _warning(f"{value} is not a format, so it has no effect. Did you mean {meant}?", pointer, name)
        elif name == "schema" and not pointer and isinstance(value, dict) and value.keys() & RULE_KEYWORDS:
            yield _warning("schema is not a keyword, so it has no effect. Send the inner schema alone.", pointer, name)
        elif (meant := _keyword_like(name)) and meant not in raw and isinstance(value, _VALUE_TYPES[meant]):
            yield _warning(f"{name} is not a keyword, so it has no effect. Did you mean {meant}?", pointer, name)


def why_anything_is_allowed(document: dict[str, Any]) -> Iterator[Diagnostic]:
    """For a schema with no rule at all, which is often an example of the reply, or its properties alone."""
    unknown = (name for name in document if name not in ANNOTATIONS | RULE_KEYWORDS and not name.startswith("$"))
    if name := next(unknown, None):
        advice = 'Put the fields under "properties", each with a type.'
        yield _warning(f"This schema allows any JSON value, since {name} is not a keyword. {advice}", "", name)


def undeclared_required(objects: list[SchemaObject], target: Callable[[SchemaObject], Schema]) -> list[Diagnostic]:
    """Finds the required names that no schema of the same value has among its properties."""
    if all(name in schema.get("properties", ()) for schema in objects for name in schema.get("required", ())):
        return []
    parts = {id(part) for schema in objects for part in _parts(schema, target)}
    missing: dict[tuple[int, str], tuple[SchemaObject, list[str]]] = {}
    declared_somewhere = set()
    for whole in (schema for schema in objects if id(schema) not in parts):
        group = _with_parts(whole, target)
        declared = {name: None for schema in group for name in schema.get("properties", ())}
        patterns = [pattern for schema in group for pattern in schema.get("patternProperties", ())]
        required = [(schema, name) for schema in group for name in schema.get("required", ())]
        for schema, name in required:
            if name in declared or any(re.search(pattern, name) for pattern in patterns):
                declared_somewhere.add((id(schema), name))
            elif declared:
                missing[id(schema), name] = (schema, list(declared))
    found = [(name, *missing[owner, name]) for owner, name in missing if (owner, name) not in declared_somewhere]
    return [_required_warning(*each) for each in found[:_MAX_REQUIRED_WARNINGS]]


def _required_warning(name: str, schema: SchemaObject, declared: list[str]) -> Diagnostic:
    others = {_simplified(each): each for each in declared if each not in schema["required"]}
    close = difflib.get_close_matches(_simplified(name), others, n=1)
    advice = f"Did you mean {others[close[0]]}?" if close else "Add it to them, or take it out of required."
    steps = [schema.spellings.get("required", "required"), schema["required"].index(name)]
    return _warning(f"{name} is required, but is not among the properties. {advice}", schema.pointer, *steps)


def _parts(schema: SchemaObject, target: Callable[[SchemaObject], Schema]) -> list[SchemaObject]:
    """The schemas directly under this one that describe the same value."""
    found = [target(schema)] if "$ref" in schema else []
    for keyword in _SAME_VALUE:
        if (inner := schema.get(keyword)) is not None:
            shape = APPLICATORS[keyword]
            found += [inner] if shape is None else inner.values() if shape is dict else inner
    return [part for part in found if isinstance(part, SchemaObject)]


def _with_parts(whole: SchemaObject, target: Callable[[SchemaObject], Schema]) -> list[SchemaObject]:
    group, seen = [whole], {id(whole)}
    for schema in group:  # The list grows.
        new = {id(part): part for part in _parts(schema, target) if id(part) not in seen}
        seen |= new.keys()
        group += new.values()
    return group


@lru_cache(maxsize=1024)
def _keyword_like(name: str) -> str | None:
    if (
        name in RULE_KEYWORDS or name in ANNOTATIONS or name.startswith(("_", "$$", "/", "#"))
    ):  # Such a prefix is how authors comment a keyword out.
        return None
    if name.lower().startswith(("x-", "x_")):  # A vendor's keyword.
        return _most_like(name, ["x-quote"])
    return _SYNONYMS.get(_simplified(name)) or _most_like(name, _VALUE_TYPES)


@lru_cache(maxsize=1024)
def _format_like(name: str) -> str | None:
    """The known format with the same letters. Matching is strict, as other tools have formats like uuid9 or url."""
    alike = (known for known in KNOWN_FORMATS if _simplified(known) == _simplified(name))
    return None if name in KNOWN_FORMATS else next(alike, None)


def _most_like(name: str, keywords: Iterable[str]) -> str | None:
    if len(name) > _MAX_NAME_CHARACTERS:
        return None
    wanted, known = _simplified(name), {_simplified(keyword): keyword for keyword in keywords}
    # A keyword with more letters before it, such as subtype or defaultProperties, is a word of its own.
    near = [each for each in known if -3 <= len(wanted) - len(each) <= 2 and not wanted[2:].endswith(each)]
    # Short keywords must match exactly, or "note" would suggest "not", and "href" "$ref".
    near = [each for each in near if each == wanted or len(each) > 3]
    close = difflib.get_close_matches(wanted, near, n=1, cutoff=_MIN_SIMILARITY)
    close = close or [each for each in near if sorted(each) == sorted(wanted) and each[0] == wanted[0]]
    return known[close[0]] if close else None


def _simplified(name: str) -> str:
    return re.sub(r"[\s_$:-]", "", name).lower()


def _warning(message: str, pointer: str, *steps: object) -> Diagnostic:
    return Diagnostic("warning", message, pointer=pointer_to(pointer, *steps))
