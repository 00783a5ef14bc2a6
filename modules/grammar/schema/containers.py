"""Rewrites a branch's array and object keywords as schemas that llguidance accepts."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from modules.grammar.readers.regex import read_pattern
from modules.grammar.schema.branches import Branch, DeferredKeywords
from modules.grammar.schema.keywords import Schema, SchemaObject
from modules.grammar.schema.scalars import PlainAlternative, ScalarRewriter, counts
from modules.grammar.schema.validation import SchemaValidator

# Gives the plain schema for a value that must satisfy all of these.
_Define = Callable[[Iterable[Schema]], Any]

_MAX_ALTERNATIVES = 32
_MAX_REORDERED_PROPERTIES = 64
_HARD_TO_INTERSECT = re.compile(r"'(\$ref|(min|max|pattern)Properties|propertyNames)':")


class ContainerRewriter:
    def __init__(
        self, define: _Define, scalars: ScalarRewriter, validator: SchemaValidator, deferred: DeferredKeywords
    ) -> None:
        self._define = define
        self._scalars = scalars
        self._validator = validator
        self._deferred = deferred
        self._unions: dict[object, SchemaObject] = {}

    def arrays(self, branch: Branch) -> list[PlainAlternative]:
        schema: PlainAlternative = {"type": "array", **counts(branch, "Items")}
        length = max((len(owner["prefixItems"]) for owner in branch.having("prefixItems")), default=0)
        rest = [owner["items"] for owner in branch.having("items")] or self._unevaluated(branch, "Items", "contains")
        schema["prefixItems"] = [self._define(_item_at(owner, i) for owner in branch.schemas) for i in range(length)]
        schema["items"] = self._define(rest)
        for owner in branch.having("contains"):
            schema["minItems"] = max(schema.get("minItems", 0), owner.get("minContains", 1))
            self._deferred.add("contains", owner)
        if schema.get("maxItems", 2) > 1:
            self._deferred.add("uniqueItems", *branch.having("uniqueItems"))
        self._deferred.add("unevaluatedItems", *branch.having("unevaluatedItems"))
        return [schema] if schema.get("minItems", 0) <= schema.get("maxItems", float("inf")) else []

    def objects(self, branch: Branch) -> list[PlainAlternative]:
        name_rules = [owner["propertyNames"] for owner in branch.having("propertyNames")]
        names = [name for owner in branch.schemas for name in owner.get("properties", ())] + list(branch.required)
        listed = [name for rule in name_rules if isinstance(rule, dict) for name in rule.get("enum", ())]
        properties = {
            name: self._define(branch.schemas_for_property(name))
            if all(self._validator.accepts(rule, name) for rule in name_rules)
            else False
            for name in dict.fromkeys(name for name in names + listed if isinstance(name, str))
        }
        schema: PlainAlternative = {"type": "object", "properties": properties, "required": list(branch.required)}
        is_closed = any(rule is False or (rule is not True and "enum" in rule) for rule in name_rules)
        schema |= {"additionalProperties": False} if is_closed else self._other_properties(branch)
        self._deferred.add("unevaluatedProperties", *branch.having("unevaluatedProperties"))
        orders = _property_orders(schema, branch)
        return [
            plain | {"properties": {name: plain["properties"][name] for name in order}}
            for plain in self._counted(schema, branch)
            for order in orders
        ]

    def _other_properties(self, branch: Branch) -> PlainAlternative:
        """The keywords for properties that the schema does not name."""
        owners = [owner for owner in branch.having("patternProperties") if owner["patternProperties"]]
        others = [owner["additionalProperties"] for owner in branch.having("additionalProperties")]
        others = others or self._unevaluated(branch, "Properties")
        if False in (
            owner.get("additionalProperties") for owner in branch.schemas if not owner.get("patternProperties")
        ):
            return {"additionalProperties": False}
        if not owners:
            return self._restricted_by_name(branch, self._define(others))
        self._deferred.add("propertyNames", *branch.having("propertyNames"))
        by_pattern = {
            self._scalars.pattern(pattern, owner, "patternProperties"): self._define([inner])
            for owner in owners
            for pattern, inner in owner["patternProperties"].items()
        }
        if len(branch.having("additionalProperties")) > ("additionalProperties" in owners[0]):
            self._deferred.add("additionalProperties", *branch.having("additionalProperties"))
        is_exact = not any(read_pattern(pattern, search=True).unenforced for pattern in owners[0]["patternProperties"])
        probe = {"type": "object", "patternProperties": dict.fromkeys(by_pattern, True)}
        if (
            len(owners) == 1
            and is_exact
            and not (self._scalars.error_for(probe) or _is_hard_under_pattern(branch, owners[0]))
        ):
            return {"patternProperties": by_pattern, "additionalProperties": self._define(others)}
        self._deferred.add("patternProperties", *owners)  # llguidance needs patterns that cannot overlap.
        options = [inner for owner in owners for inner in owner["patternProperties"].values()]
        anything = SchemaObject(owners[0].pointer, anyOf=[*options, SchemaObject(owners[0].pointer, allOf=others)])
        # The same object each time, or a recursive schema would be defined without end.
        key = (tuple(map(id, options)), tuple(map(id, others)))
        return {"additionalProperties": self._define([self._unions.setdefault(key, anything)])}

    def _restricted_by_name(self, branch: Branch, value: Any) -> PlainAlternative:
        owners = [owner for owner in branch.having("propertyNames") if not _allows_any_name(owner["propertyNames"])]
        if len(owners) == 1 and owners[0]["propertyNames"].keys() - {"type"} == {"pattern"}:
            pattern = self._scalars.pattern(owners[0]["propertyNames"]["pattern"], owners[0], "propertyNames")
            # The pattern's schema would apply to named properties too.
            if not branch.having("properties") and not branch.required:
                return {"patternProperties": {pattern: value}, "additionalProperties": False}
        self._deferred.add("propertyNames", *owners)
        return {"additionalProperties": value}

    def _counted(self, schema: PlainAlternative, branch: Branch) -> list[PlainAlternative]:
        """Applies minProperties and maxProperties where llguidance can, and defers them elsewhere."""
        limits = counts(branch, "Properties")
        num_required = len(branch.required)
        if limits.get("maxProperties", float("inf")) < max(num_required, limits.get("minProperties", 0)):
            return []
        if limits.get("minProperties", 0) <= num_required:
            limits.pop("minProperties", None)
        optional = [name for name, inner in schema["properties"].items() if name not in branch.required and inner]
        is_open = bool(schema["additionalProperties"] or schema.get("patternProperties"))
        if not is_open and limits.get("maxProperties", 0) >= num_required + len(optional):
            limits.pop("maxProperties", None)
        if not limits:
            return [schema]
        if num_required == len(schema["properties"]) and is_open:  # The one case that llguidance counts.
            if limits.get("minProperties", 0) > num_required + 1:
                self._deferred.add("minProperties", *branch.having("minProperties"))  # A key could come twice.
            return [schema | limits]
        if limits.get("minProperties") == num_required + 1 and not is_open and len(optional) <= _MAX_ALTERNATIVES:
            return self._with_one_more(schema, optional, branch, limits)
        for keyword in limits:
            self._deferred.add(keyword, *branch.having(keyword))
        return [schema]

    def _with_one_more(
        self, schema: PlainAlternative, optional: list[str], branch: Branch, limits: dict[str, int]
    ) -> list[PlainAlternative]:
        """One alternative for each optional property that can be the first to appear."""
        is_only_one = limits.get("maxProperties") == limits["minProperties"]
        if "maxProperties" in limits and not is_only_one:
            self._deferred.add("maxProperties", *branch.having("maxProperties"))
        alternatives = []
        for index, name in enumerate(optional):
            absent = dict.fromkeys(optional[:index] + optional[index + 1 :] * is_only_one, False)
            alternatives.append(
                schema | {"properties": schema["properties"] | absent, "required": [*branch.required, name]}
            )
        return alternatives

    def _unevaluated(self, branch: Branch, what: str, *other_keywords: str) -> list[Schema]:
        """What nothing else in the branch describes is unevaluated, unless another branch of an anyOf does."""
        owners = branch.having(f"unevaluated{what}")
        is_plain = not any(branch.having(keyword) for keyword in ("anyOf", "if", *other_keywords))
        return [owners[0][f"unevaluated{what}"]] if len(owners) == 1 and is_plain else []


def _property_orders(schema: PlainAlternative, branch: Branch) -> list[tuple[str, ...]]:
    """llguidance writes properties in one fixed order. Where a schema itself suggests several, each is allowed."""
    names, required = list(schema["properties"]), schema["required"]
    prefixes: list[list[str]] = [[]]
    is_strict = len(required) == len(names) and schema["additionalProperties"] is False  # OpenAI's form.
    if not is_strict and len(names) <= _MAX_REORDERED_PROPERTIES:
        prefixes.append(max((list(owner.get("properties", ())) for owner in branch.stated), key=len, default=[]))
        is_sorted_by_a_tool = names == sorted(names)
        if is_sorted_by_a_tool or required != [name for name in names if name in branch.required]:
            prefixes.append(required)
    return list(dict.fromkeys(tuple(dict.fromkeys(prefix + names)) for prefix in prefixes))


def _is_hard_under_pattern(branch: Branch, owner: SchemaObject) -> bool:
    """llguidance intersects a named property with each pattern that matches it, and fails at some keywords there."""
    names = [name for schema in branch.schemas for name in schema.get("properties", ())] + list(branch.required)
    matching = (name for name in names if any(re.search(pattern, name) for pattern in owner["patternProperties"]))
    return any(_HARD_TO_INTERSECT.search(repr(branch.schemas_for_property(name))) for name in matching)


def _item_at(schema: SchemaObject, index: int) -> Schema:
    prefix: list[Schema] = schema.get("prefixItems", [])
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def _allows_any_name(rule: Schema) -> bool:
    return rule is True or rule == {"type": ["string"]}
