"""Turns a Lark grammar or a JSON Schema into the rules to draw: the grammar IR, plus three nodes for diagrams only."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from lark.grammar import Symbol

from modules.grammar.ir import Choice, Concat, Node, Repeat, Rule, Text, choice, concat
from modules.grammar.readers.gbnf import position_of
from modules.grammar.readers.json_text import read_schema
from modules.grammar.readers.lark import LarkSource, read_literal
from modules.grammar.readers.regex import read_pattern
from modules.grammar.schema.canonical import canonicalize
from modules.grammar.schema.keywords import NUMBERS, Schema, SchemaObject
from modules.grammar.wording import describe_count, visible

_GENERATED_NAME_MARK = "__"  # In the names that lark makes up, for %ignore and for the parts of an import.

_ROOT_NAME = "the reply"
_KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": NUMBERS,
}
_DRAWN = {"type", "enum", "$ref", "anyOf", "oneOf", "allOf"}.union(*_KEYWORDS_OF_TYPE.values())
_FORMATS = {"date-time": "date and time", "email": "email address", "uri": "web address"}
_BOUNDS = {"exclusiveMinimum": "above", "exclusiveMaximum": "below", "multipleOf": "in steps of"}

_Merged = dict[str, Any]


@dataclass(eq=False, repr=False)
class Words(Text):
    """A description, such as "whole number", rather than literal text."""


@dataclass(eq=False, repr=False)
class Lines(Concat):
    """A sequence with each item on a line of its own."""


@dataclass(eq=False, repr=False)
class Separated(Repeat):
    """A repeat with a separator between its items."""

    separator: Node


@dataclass
class Sketch:
    """The rules to draw, and notes to show beside them."""

    rules: list[Rule]  # Each gets a diagram, and is a named box inside the others.
    notes: list[str] = field(default_factory=list)


def sketch_lark(text: str) -> Sketch:
    """The grammar as it is written. The reader's IR would not do: it inlines terminals, templates and %ignore."""
    source = LarkSource(text)
    loaded = source.load()
    definitions = {name: (params, tree) for name, params, tree, _ in loaded.rule_defs}
    definitions |= {name: ((), tree) for name, (tree, _) in loaded.term_defs if tree is not None}
    rules = {
        name: Rule(f"{name}{{{', '.join(params)}}}" if params else str(name), source.definitions.get(name))
        for name, (params, _) in definitions.items()
        if _GENERATED_NAME_MARK not in name or name in source.definitions
    }
    # lark puts a terminal's own tree wherever another terminal names it.
    sketcher = _LarkSketcher(source, rules, {id(definitions[name][1]): rule for name, rule in rules.items()})
    for name, rule in rules.items():
        rule.body = sketcher.body(definitions[name][1])
    ordered = sorted(rules.values(), key=lambda rule: (rule.position is None, rule.position))
    ordered += [rule for schema in sketcher.schemas for rule in schema.rules]
    notes = list(dict.fromkeys(note for schema in sketcher.schemas for note in schema.notes))
    if not loaded.ignore:
        return Sketch(ordered, notes)
    ignored = Rule("%ignore", None, choice(sketcher.node(definitions[name][1]) for name in loaded.ignore))
    return Sketch(
        [*ordered, ignored], [*notes, "What %ignore shows may stand before, between and after the terminals."]
    )


def sketch_schema(source: str) -> Sketch:
    """The schema as a person would describe it: one field to a line, and values in plain words."""
    return _SchemaSketcher(source).sketch()


class _LarkSketcher:
    def __init__(self, source: LarkSource, rules: dict[str, Rule], rules_by_tree: dict[int, Rule]) -> None:
        self._source = source
        self.schemas: list[Sketch] = []  # One for each %json.
        self._rules = rules
        self._rules_by_tree = rules_by_tree
        self._parameters: dict[str, Words] = {}  # Template parameters.

    def node(self, tree: Any) -> Node:
        if isinstance(tree, Symbol):
            return self._rules.get(tree.name) or self._parameters.setdefault(tree.name, Words(tree.name))
        return self._rules_by_tree.get(id(tree)) or self.body(tree)

    def body(self, tree: Any) -> Node:
        if tree.data == "template_usage":
            return Rule(_spelling(tree), None)
        if (schema := self._source.schema_at(tree)) is not None:
            self.schemas.append(sketch_schema(schema))
            root = self.schemas[-1].rules[0]
            root.name, root.position = f"JSON value {len(self.schemas)}", position_of(tree.children[0])
            return root
        if tree.data == "literal" and tree.children[0].startswith('"') and tree.children[0].endswith("i"):
            return Words(f"{visible(tree.children[0][:-1])} in any case")
        if tree.data in ("literal", "range"):
            return read_literal(tree, [])
        if tree.data == "expr":
            return Repeat(self.node(tree.children[0]), *self._source.counts(tree.children[1:]))
        nodes = [self.node(child) for child in tree.children[: 1 if tree.data == "alias" else None]]
        if tree.data == "maybe":
            return Repeat(nodes[0], 0, 1)
        return choice(nodes) if tree.data == "expansions" else concat(nodes)


def _spelling(tree: Any) -> str:
    if isinstance(tree, Symbol | str):
        return str(tree.name if isinstance(tree, Symbol) else tree)
    first, *rest = map(_spelling, tree.children)
    return f"{first}{{{', '.join(rest)}}}" if tree.data == "template_usage" else "..".join([first, *rest])


class _SchemaSketcher:
    def __init__(self, source: str) -> None:
        self._schema = canonicalize(read_schema(source))
        self._rules = [Rule(_ROOT_NAME, None)]
        self._rules_by_target: dict[object, Rule] = {id(self._schema.root): self._rules[0]}
        self._undrawn: list[tuple[Rule, Schema]] = [(self._rules[0], self._schema.root)]
        self._left_out: set[str] = set()
        self._has_fields = False

    def sketch(self) -> Sketch:
        while self._undrawn:
            rule, schema = self._undrawn.pop(0)
            rule.body = self._value(schema, "" if rule is self._rules[0] else rule.name, is_whole_rule=True)
        notes = ["Commas go between the fields."] * self._has_fields
        if self._left_out:
            notes.append(f"These apply too, but are not drawn: {', '.join(sorted(self._left_out))}.")
        return Sketch(self._rules, notes)

    def _value(self, schema: Schema | _Merged, path: str, is_whole_rule: bool = False) -> Node:
        if isinstance(schema, bool):
            return Words("any value" if schema else "nothing")
        if list(schema) == ["$ref"]:
            return self._reference(schema)
        if len(schema) == 1 and len(schema.get("allOf", ())) == 1:
            return self._value(schema["allOf"][0], path, is_whole_rule)
        merged = self._merged(schema)
        self._left_out |= merged.keys() - _DRAWN
        if "enum" in merged:
            return choice(Text(json.dumps(value, ensure_ascii=False)) for value in merged["enum"])
        for keyword in ("anyOf", "oneOf"):
            if keyword in merged:
                return self._options(merged, keyword, path)
        types = merged.get("type") or [name for name, own in _KEYWORDS_OF_TYPE.items() if own & merged.keys()]
        options = [self._of_type(name, merged, path, is_whole_rule) for name in types]
        return choice(options) if options else Words("any value")

    def _reference(self, schema: Any) -> Node:
        target = self._schema.target(schema)
        if isinstance(target, bool):
            return self._value(target, "")
        if id(target) not in self._rules_by_target:
            rule = self._rules_by_target[id(target)] = self._new_rule(target.pointer.rpartition("/")[2])
            self._undrawn.append((rule, target))
        return self._rules_by_target[id(target)]

    def _new_rule(self, name: str) -> Rule:
        self._rules.append(Rule(name, None))
        return self._rules[-1]

    def _options(self, merged: _Merged, keyword: str, path: str) -> Node:
        if merged.keys() & (_DRAWN - {keyword, "type"}):  # The options only narrow what the rest describes.
            self._left_out.add(keyword)
            return self._value({name: value for name, value in merged.items() if name != keyword}, path)
        options = merged[keyword]
        num_named = sum(isinstance(option, dict) and "properties" in option for option in options)
        return choice(
            self._value(
                {"type": merged["type"]} | option if "type" in merged and _is_plain(option) else option,
                f"{path or 'form'} {number}" if num_named > 1 else path,
            )
            for number, option in enumerate(options, 1)
        )

    def _merged(self, schema: _Merged) -> _Merged:
        """One schema for the parts of an allOf. Where two have the same keyword, the first is drawn."""
        merged: _Merged = {}
        for part in self._parts(schema, set()):
            earlier, merged = merged, part | merged
            if "properties" in earlier:
                merged["properties"] = earlier["properties"] | part.get("properties", {}) | earlier["properties"]
            if "required" in earlier:
                merged["required"] = earlier["required"] + part.get("required", [])
        return {keyword: value for keyword, value in merged.items() if keyword not in ("$ref", "allOf")}

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[_Merged]:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            if "$ref" in schema:
                yield from self._parts(self._schema.target(cast(SchemaObject, schema)), seen)
            for inner in schema.get("allOf", ()):
                yield from self._parts(inner, seen)

    def _of_type(self, name: str, schema: _Merged, path: str, is_whole_rule: bool) -> Node:
        if name == "object":
            if is_whole_rule or not schema.get("properties"):
                return self._object(schema, path)
            return self._nested_object(schema, path)
        if name == "array":
            return self._array(schema, path)
        if name == "string":
            return _string(schema)
        if name in ("integer", "number"):
            return _number(name, schema)
        return Choice([Text("true"), Text("false")]) if name == "boolean" else Text("null")

    def _nested_object(self, schema: _Merged, path: str) -> Node:
        # Keyed by its fields, since a recursive allOf is merged into a new object each time.
        key = (*((name, id(inner)) for name, inner in schema["properties"].items()), *schema.get("required", ()))
        if key not in self._rules_by_target:
            rule = self._rules_by_target[key] = self._new_rule(path or "object")
            self._undrawn.append((rule, SchemaObject("", **schema | {"type": ["object"]})))
        return self._rules_by_target[key]

    def _object(self, schema: _Merged, path: str) -> Node:
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        lines: list[Node] = []
        for name, inner in (properties | {name: others for name in required if name not in properties}).items():
            if inner is not False:
                key = Text(f"{json.dumps(name, ensure_ascii=False)}:")
                member = Concat([key, self._value(inner, f"{path}.{name}" if path else name)])
                lines.append(member if name in required else Repeat(member, 0, 1))
        unnamed = [(_pattern(pattern), inner) for pattern, inner in schema.get("patternProperties", {}).items()]
        if "additionalProperties" in schema or "properties" not in schema:  # Otherwise no other key is written.
            unnamed.append((Words("any other name" if lines else "any name"), others))
        for name_node, inner in unnamed:
            if inner is not False:
                lines.append(Repeat(Concat([name_node, Text(":"), self._value(inner, f"{path} value")]), 0, None))
        self._has_fields |= bool(lines)
        return (Lines if len(lines) > 1 else Concat)([Text("{"), *lines, Text("}")])

    def _array(self, schema: _Merged, path: str) -> Node:
        name, fixed = f"{path} item".lstrip(), schema.get("prefixItems", [])
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        items = [self._value(inner, f"{name} {number}") for number, inner in enumerate(fixed, 1)]
        if schema.get("items") is not False and (high is None or high > len(fixed)):
            item = self._value(schema.get("items", True), name)
            items.append(Separated(item, max(0, low - len(fixed)), high and high - len(fixed), Text(",")))
        return Concat([Text("["), *[node for item in items for node in (Text(","), item)][1:], Text("]")])


def _is_plain(schema: Schema) -> bool:
    return isinstance(schema, dict) and "$ref" not in schema


def _pattern(pattern: str) -> Node:
    return Concat([Text('"'), read_pattern(pattern, search=True).node, Text('"')])


def _string(schema: _Merged) -> Node:
    length = describe_count(schema.get("minLength") or None, schema.get("maxLength"), "characters")
    if "pattern" in schema:
        return Concat([_pattern(schema["pattern"]), *[Words(length)] * bool(length)])
    name = schema.get("format", "text")
    return Words(", ".join(filter(None, [_FORMATS.get(name, name), length])))


def _number(type_name: str, schema: _Merged) -> Node:
    parts = ["whole number" if type_name == "integer" else "number"]
    parts.append(describe_count(schema.get("minimum"), schema.get("maximum")))
    parts += [f"{words} {schema[keyword]}" for keyword, words in _BOUNDS.items() if keyword in schema]
    return Words(", ".join(filter(None, parts)))
