"""Has a model draft a field table from a description: the prompt, the constraint and the parsing of the reply.

The model writes a template of the record, such as {"tags": ["string"], "size": "small|large"}. Asked instead for a list
of fields with their attributes, a small model makes nearly every field a plain string.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from pydantic_core import from_json

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.field_table import CHOICES, GROUP, NUMBER, TEXT, WHOLE_NUMBER, FieldRow, write_values

# These limit the fields in each group, since a small model would keep inventing fields for a short description.
_FIELDS_ALWAYS_ALLOWED, _CHARACTERS_PER_FIELD, _MAX_FIELDS = 8, 4, 100
# The table's types, by names that models know from code.
_TYPES = MappingProxyType(
    {
        "string": TEXT,
        "integer": WHOLE_NUMBER,
        "number": NUMBER,
        "boolean": "yes/no",
        "date": "date",
        "time": "time",
        "datetime": "date and time",
        "email": "email address",
        "url": "web address",
        "uuid": "UUID",
    }
)
_RANGE = r"(-?[0-9]{1,9})-([0-9]{1,9})"
_CHOICE = r'[^|"\\\x00-\x1f]{1,30}'
_STATED_RANGE = r"[(:]?\s*(?:from |between )?(\d{1,9}) ?(?:to|and|-|–) ?(\d{1,9})(?![.,]?\d)"
_WORD = r"\w[\w-]*+"
# Matches (red, green or blue) and (red/green). A list with only commas could be a group's fields instead.
_STATED_CHOICES = rf"(?:\(((?:{_WORD}, )*{_WORD},? or {_WORD})\)|[(:]\s*({_WORD}(?:[/|]{_WORD})+)(?=[),.;\n]|$))"
# These words name a type or a format, so they are not choices.
_NO_CHOICES = frozenset({*_TYPES, "null", "text", "etc", "yyyy", "mm"})
_INSTRUCTION = (
    "Write a JSON template for the record that the user describes, with each field that they name, or else the most"
    f" useful ones. A value is a type ({', '.join(_TYPES)}), a range, or the user's choices with | between them."
    " Brackets make it a list. Put optional before the type of an optional field."
)
_EXAMPLES: tuple[tuple[str, dict[str, Any]], ...] = (
    (
        "A library book with its title, authors, number of pages, date of return and whether it is damaged",
        {"title": "string", "authors": ["string"], "pages": "integer", "return_date": "date", "is_damaged": "boolean"},
    ),
    (
        "houses for sale",
        {"address": "string", "price": "number", "bedrooms": "integer", "features": ["string"], "agent_email": "email"},
    ),
    (
        "From each repair report I need the mechanic, the vehicle (car, van or truck), urgency from 1 to 4,"
        " the parts, each with a code and a weight, and optionally a remark.",
        {
            "mechanic": "string",
            "vehicle": "car|van|truck",
            "urgency": "1-4",
            "parts": [{"code": "string", "weight": "number"}],
            "remark": "optional string",
        },
    ),
    (
        "Lesson: teacher, website (if any), length in minutes, level: beginner/advanced, topics, fee",
        {
            "teacher": "string",
            "website": "optional url",
            "length_minutes": "integer",
            "level": "beginner|advanced",
            "topics": ["string"],
            "fee": "number",
        },
    ),
    (
        "a plant for a garden planner",
        {"name": "string", "height_cm": "integer", "pests": ["string"], "is_edible": "boolean", "care": "string"},
    ),
    (
        "Hotel stay: room (single, double, suite), a score from 0 to 10, the guest's email, an optional coupon code,"
        " and whether they had breakfast",
        {
            "room": "single|double|suite",
            "score": "0-10",
            "guest_email": "email",
            "coupon_code": "optional string",
            "had_breakfast": "boolean",
        },
    ),
)


def draft_messages(description: str) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": _INSTRUCTION}]
    for asked, template in _EXAMPLES:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": json.dumps(template)}]
    return [*messages, {"role": "user", "content": description}]


def draft_constraint(description: str) -> Constraint:
    plain = {"type": "string", "pattern": rf"^(optional )?({'|'.join(_TYPES)}|{_RANGE}|{_CHOICE}(\|{_CHOICE})+)$"}
    max_fields = min(_MAX_FIELDS, max(_FIELDS_ALWAYS_ALLOWED, len(description) // _CHARACTERS_PER_FIELD))
    schema = _group_schema(max_fields, plain, _group_schema(max_fields, plain))
    return Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(schema))


def drafted_rows(reply: str, description: str) -> list[FieldRow]:
    """The valid rows in the model's reply, which may be unfinished."""
    return list(_rows(from_json(reply, allow_partial=True), description, "")) if reply.strip() else []


def _group_schema(max_fields: int, *values: dict[str, Any]) -> dict[str, Any]:
    as_list = {"type": "array", "items": {"anyOf": values}, "minItems": 1, "maxItems": 1}
    members = {"anyOf": [*values, as_list]}
    return {"type": "object", "additionalProperties": members, "minProperties": 1, "maxProperties": max_fields}


def _rows(template: dict[str, Any], description: str, prefix: str) -> Iterator[FieldRow]:
    seen = {""}
    for key, written in template.items():
        name = key.replace(".", "_").strip()
        if name in seen or not (value := written[0] if written and isinstance(written, list) else written):
            continue
        seen.add(name)
        is_optional = str(value).startswith("optional") or _is_called_optional(name, description)
        row = FieldRow(prefix + name, TEXT, isinstance(written, list), not is_optional)
        if isinstance(value, str):
            yield _as_described(_typed(row, re.sub(r"^optional[ |]", "", value), description), name, description)
        elif members := list(_rows(value, description, f"{row.name}.")):
            yield from (replace(row, type=GROUP), *members)


def _typed(row: FieldRow, value: str, description: str) -> FieldRow:
    """Sets the row's type. Ranges and choices count only if the user stated them, since small models invent them."""
    if bounds := re.fullmatch(_RANGE, value):
        is_stated = set(re.findall(r"\d+", value)) <= set(re.findall(r"\d+", description))
        low, high = sorted(map(int, bounds.groups()))
        return replace(row, type=WHOLE_NUMBER, allowed=f"{low} to {high}" if is_stated else "")
    choices = list(dict.fromkeys(filter(None, (" ".join(each.split()) for each in value.split("|")))))
    if {each.lower() for each in choices} in ({"yes", "no"}, {"true", "false"}):
        return replace(row, type=_TYPES["boolean"])
    num_stated = sum(_words(each) in _words(description) and _words(each) != _words(row.name) for each in choices)
    if num_stated >= 2 and num_stated > len(choices) / 2:
        return replace(row, type=CHOICES, allowed=write_values(choices))
    return replace(row, type=_TYPES.get(value.partition("|")[0], TEXT))


def _as_described(row: FieldRow, name: str, description: str) -> FieldRow:
    """Adds the range or the choices that follow the field's name in the description, which small models overlook."""
    after_name = r"\b" + r"[\s_-]+".join(map(re.escape, re.split(r"[\s_-]+", name))) + r"\b\s*+"
    if row.type in (WHOLE_NUMBER, NUMBER) and (found := re.search(after_name + _STATED_RANGE, description, re.I)):
        return replace(row, allowed="{} to {}".format(*sorted(map(int, found.groups()))))
    if row.type in (TEXT, CHOICES) and (found := re.search(after_name + _STATED_CHOICES, description, re.I)):
        choices = re.split(r"\s*(?:,? or |[,/|])\s*", found[1] or found[2], flags=re.I)
        if {each.lower() for each in choices}.isdisjoint(_NO_CHOICES):
            return replace(row, type=CHOICES, allowed=write_values(dict.fromkeys(choices)))
    return row


def _is_called_optional(name: str, description: str) -> bool:
    """Whether the description calls the field optional, which small models overlook even when it is explicit."""
    words = re.escape(_words(name))
    before = rf"\boptional(ly)? (an? |the )?{words}\b(?! (?!(and|or|for|of|in|with)\b)\w)"
    after = rf"\b{words} (\(optional|is optional|\(?if (any|given|known))\b"
    return re.search(f"{before}|{after}", _words(description)) is not None


def _words(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").replace("-", " ").split())
