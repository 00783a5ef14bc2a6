"""Describes a schema to the model: its names, types, descriptions and choices, as a compact list.

The wording was chosen with benchmarks/slots.py. Measure any change to it.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from modules.contracts.constraints import SchemaDescription
from modules.grammar.diagnostics import pointer_to, value_at
from modules.grammar.readers.json_text import read_schema
from modules.grammar.schema.canonical import CanonicalSchema, canonicalize
from modules.grammar.schema.keywords import Schema, SchemaObject

_MAX_VALUE_CHARACTERS = 100
_MAX_CLUE_CHARACTERS = 60
_MAX_ENTRIES = 4000  # Values and choices. Through references, a small schema can have any number.
_MIN_OPTIONS = 8
_USE_NULL = "Use null for a field that is not mentioned."
_LEAVE_OUT = "Leave out an optional field that is not mentioned."


class _Detail(NamedTuple):
    description_characters: int
    num_choices: int
    depth: int


# From most to least detailed. The first that fits the length limit is used.
_DETAILS = (_Detail(2000, 1000, 16), _Detail(300, 20, 8), _Detail(80, 8, 4), _Detail(0, 8, 3), _Detail(0, 0, 1))


@dataclass
class _ValueSummary:
    """What is said about one value."""

    name: str
    kinds: list[str] = field(default_factory=list)  # Its alternatives, such as "integer" and "null".
    description: str = ""
    is_optional: bool = False
    members: list["_ValueSummary"] = field(
        default_factory=list
    )  # Its fields, those of its items, or a union's options.

    @property
    def facts(self) -> list[str]:
        """The notes on type and optionality. A model assumes a string, and recognizes an object by its fields."""
        is_evident = self.kinds == ["string"] or (self.kinds == ["object"] and self.members)
        return list(filter(None, ["" if is_evident else " or ".join(self.kinds), "optional" * self.is_optional]))

    def as_lines(self) -> list[str]:
        head = f"- {self.name}{_in_brackets(self.facts)}" + f": {self.description}" * bool(self.description)
        return [head, *(f"  {line}" for member in self.members for line in member.as_lines())]

    def as_phrase(self) -> str:
        members = ", ".join(member.as_phrase() for member in self.members)
        return self.name + _in_brackets([": ".join(filter(None, [*self.facts, members]))])


def describe_schema(source: str, max_characters: int) -> SchemaDescription | None:
    """None if the schema has no name, description or choice to show. The schema must compile."""
    document = read_schema(source)
    schema = canonicalize(document)
    for detail in _DETAILS:
        writer = _Writer(document, schema, detail)
        root = writer.value(schema.root, "the whole answer", 0)
        if not (writer.names or writer.has_choices or writer.has_descriptions):
            return None
        if len(text := _text(root, writer)) <= max_characters:
            return SchemaDescription(text, tuple(writer.names), tuple(writer.clues))
    while members := root.members[: len(root.members) * 9 // 10]:
        root.members = members
        if len(text := _text(replace(root, members=[*members, _ValueSummary("and more")]), writer)) <= max_characters:
            return SchemaDescription(text, tuple(writer.names)[: len(members)], tuple(writer.clues))
    return None


def _text(root: _ValueSummary, writer: "_Writer") -> str:
    if not root.members:
        lines = [f"Answer in JSON{_in_brackets([' or '.join(root.kinds)])}."]
    elif root.kinds == ["object"] and not (writer.has_descriptions or writer.advice):
        # The constraint writes these keys anyway, and every further word about them makes a small model worse.
        lines = [f"Keys: {', '.join(member.as_phrase() for member in root.members)}."]
    else:
        # Without the example, a model starts indented JSON, whose line breaks the masks then forbid.
        opening = 'Answer with compact JSON on one line, like {"key": "value"}. The fields are:'
        if root.facts:
            opening = f"Answer with compact JSON on one line{_in_brackets(root.facts)}. The fields are:"
        # The advice goes first, because as the last line it makes a small model leave every field empty.
        lines = [
            f"{writer.advice} {opening}".lstrip(),
            *(line for member in root.members for line in member.as_lines()),
        ]
    return "\n".join(filter(None, [root.description, *lines]))


def _in_brackets(facts: Sequence[str]) -> str:
    return f" ({', '.join(facts)})" if any(facts) else ""


class _Writer:
    def __init__(self, document: Any, schema: CanonicalSchema, detail: _Detail) -> None:
        self._document, self._schema, self._detail = document, schema, detail
        self._listed: dict[tuple[int, ...], str] = {}  # Where each object's fields were listed.
        self._open: set[int] = set()
        self._num_entries = 0
        self.names: dict[str, None] = {}
        self.clues: dict[str, None] = {}
        self.has_choices = self.has_descriptions = False
        self.advice = ""  # What to do with a field that has no value.

    def value(self, schema: Schema, name: str, depth: int, pointer: str = "") -> _ValueSummary:
        """`pointer` locates the schema in the source, since a schema that allows anything does not record that."""
        parts = self._parts(schema)
        value = _ValueSummary(name, description=self._description([pointer] * bool(pointer or not depth), parts))
        self._num_entries += 1
        unions = [part[key] for part in parts for key in ("anyOf", "oneOf") if key in part]
        if choices := next((part["enum"] for part in parts if "enum" in part), None):
            value.kinds = self._choices(choices)
        elif id(schema) in self._open:
            value.kinds = [f"like {name}"]
        elif self._num_entries <= _MAX_ENTRIES and len(self._open) <= 3 * self._detail.depth:
            self._open.add(id(schema))
            for kind in _types_of(parts):
                self._add_type(value, kind, parts, name, depth)
            for options in unions[:1]:
                self._add_options(value, options, name, depth)
            self._open.remove(id(schema))
        return value

    def _parts(self, schema: Schema) -> list[SchemaObject]:
        """The schema, and all that it includes through $ref and allOf."""
        parts: dict[int, SchemaObject] = {}
        waiting = [schema]
        while waiting:
            if isinstance(part := waiting.pop(), dict) and id(part) not in parts:
                parts[id(part)] = part
                waiting += reversed(part.get("allOf", []))
                waiting += [self._schema.target(part)] if "$ref" in part else []
        return list(parts.values())

    def _description(self, pointers: Sequence[str], parts: Sequence[SchemaObject]) -> str:
        written = (
            value_at(self._document, f"{at}/description") for at in (*pointers, *(part.pointer for part in parts))
        )
        text = next((text.strip() for text in written if isinstance(text, str) and text.strip()), "")
        if not (text and self._detail.description_characters):
            return ""
        self.has_descriptions = True
        self._note(text)
        return _shortened(" ".join(text.split()), self._detail.description_characters)

    def _choices(self, choices: Sequence[Any]) -> list[str]:
        shown = choices[: max(1, min(self._detail.num_choices, _MAX_ENTRIES - self._num_entries))]
        self._num_entries += len(shown)
        self.has_choices = True
        for choice in shown:
            self._note(choice if isinstance(choice, str) else "")
        kinds = [_shortened(json.dumps(choice, ensure_ascii=False), _MAX_VALUE_CHARACTERS) for choice in shown]
        if len(choices) > len(shown):
            return [f"one of {len(choices):,} choices, such as {', '.join(kinds)}"]
        return kinds if len(kinds) <= 2 else [f"{', '.join(kinds[:-1])} or {kinds[-1]}"]

    def _note(self, text: str) -> None:
        self.clues[text.partition("\n")[0][:_MAX_CLUE_CHARACTERS]] = None

    def _add_type(self, value: _ValueSummary, kind: str, parts: Sequence[SchemaObject], name: str, depth: int) -> None:
        if kind == "object":
            kind = self._object(value, parts, name, depth)
        elif kind == "array":
            kind = self._array(value, parts, name, depth)
        elif kind != "null":
            self.clues[kind] = None
            # Bounds are left to the masks: a small model copies their numbers into other fields.
            kind = next((part["format"] for part in parts if "format" in part and kind == "string"), kind)
        value.kinds.append(kind)

    def _object(self, value: _ValueSummary, parts: Sequence[SchemaObject], name: str, depth: int) -> str:
        conditional = [
            inner for part in parts for key in ("then", "else") for inner in self._parts(part.get(key, True))
        ]
        owners = [part for part in (*parts, *conditional) if part.get("properties") or part.get("required")]
        if not owners:
            values = next((part["additionalProperties"] for part in parts if part.get("additionalProperties")), True)
            return self._holding(value, "object", "object of", values, name, depth)
        if (key := tuple(map(id, owners))) in self._listed:
            return f"object like {self._listed[key]}"
        if depth < self._detail.depth:
            self._listed[key] = name
            value.members += self._fields(parts, owners, depth + 1)
        return "object"

    def _fields(
        self, parts: Sequence[SchemaObject], owners: Sequence[SchemaObject], depth: int
    ) -> Iterator[_ValueSummary]:
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        fields: dict[str, list[tuple[Schema, str]]] = {}
        for owner in owners:
            for name, schema in owner.get("properties", {}).items():
                fields.setdefault(name, []).append((schema, pointer_to(owner.pointer, "properties", name)))
        for name in dict.fromkeys([*fields, *required]):
            schemas, pointers = zip(*fields.get(name, [(True, "")]), strict=True)
            if any(schema is False for schema in schemas) or self._num_entries > _MAX_ENTRIES:
                continue
            self.names[name] = None
            label = _shortened(json.dumps(name, ensure_ascii=False)[1:-1], _MAX_VALUE_CHARACTERS)
            value = self.value(SchemaObject(pointers[0], allOf=schemas), label, depth, pointers[0])
            if "null" in value.kinds:
                self.advice = self.advice or _USE_NULL
            elif name not in required:  # Advising null here would make the mask force an invented value.
                self.advice = _LEAVE_OUT
            if name not in required and len(value.kinds) > 1:  # "optional" says enough.
                value.kinds = [kind for kind in value.kinds if kind != "null"]
            yield replace(value, is_optional=name not in required)

    def _array(self, value: _ValueSummary, parts: Sequence[SchemaObject], name: str, depth: int) -> str:
        if prefix := next((part["prefixItems"] for part in parts if part.get("prefixItems")), None):
            for index, schema in enumerate(prefix[:_MAX_ENTRIES] if depth < self._detail.depth else (), 1):
                value.members.append(self.value(schema, f"item {index}", depth + 1))
            return "list"
        items = next((part["items"] for part in parts if "items" in part), True)
        return self._holding(value, "list", "list of", items, f"each of {name}", depth)

    def _holding(self, value: _ValueSummary, alone: str, before: str, schema: Schema, name: str, depth: int) -> str:
        """The kind of a container whose members all follow `schema`."""
        if isinstance(schema, bool):
            return alone
        inner = self.value(schema, name, depth)
        value.members += inner.members
        value.description = " ".join(dict.fromkeys(filter(None, [value.description, inner.description])))
        return f"{before} {' or '.join(inner.kinds)}" if inner.kinds else alone

    def _add_options(self, value: _ValueSummary, options: Sequence[Schema], name: str, depth: int) -> None:
        shown = options[: max(self._detail.num_choices, _MIN_OPTIONS)]
        values = [self.value(option, name, depth) for option in shown]
        detailed = [option for option in values if option.members or option.description]
        if len(detailed) == 1 and not value.members:
            value.description, value.members = value.description or detailed[0].description, detailed[0].members
        else:
            value.members += [replace(option, name="or" if at else "either") for at, option in enumerate(detailed)]
        kinds = [kind for option in values for kind in option.kinds] + ["others"] * (len(options) > len(shown))
        value.kinds = list(dict.fromkeys(kinds or value.kinds))


def _types_of(parts: Sequence[SchemaObject]) -> list[str]:
    if stated := next((part["type"] for part in parts if "type" in part), None):
        return list(stated)
    implied = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
    return list(dict.fromkeys(kind for key, kind in implied.items() if any(key in part for part in parts)))


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
