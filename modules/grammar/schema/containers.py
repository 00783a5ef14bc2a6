"""Rewrites a branch's array and object keywords as schemas that llguidance accepts."""

from collections.abc import Callable, Iterable
from typing import Any

from modules.grammar.readers.regex import read_pattern
from modules.grammar.schema.branches import Branch, DeferredKeywords
from modules.grammar.schema.keywords import Schema, SchemaObject
from modules.grammar.schema.scalars import PlainAlternative, ScalarRewriter, counts
from modules.grammar.schema.validation import SchemaValidator

# Gives the plain schema for a value that must satisfy all of these.
_Define = Callable[[Iterable[Schema]], Any]

_MAX_KEY_BITS = 64  # The width of a rule's parameter in llguidance.
_MAX_COUNTING_RULES = 4096
_OF_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames")


class ContainerRewriter:
    def __init__(
        self,
        define: _Define,
        scalars: ScalarRewriter,
        validator: SchemaValidator,
        deferred: DeferredKeywords,
        extra_properties: bool,
    ) -> None:
        self._extra_properties = extra_properties
        self._define = define
        self._scalars = scalars
        self._validator = validator
        self._deferred = deferred
        self._unions: dict[object, SchemaObject] = {}
        # Reused per location, or a recursive schema would get endless definitions.
        self._quotes: dict[str, SchemaObject] = {}

    def arrays(self, branch: Branch) -> list[PlainAlternative]:
        schema: PlainAlternative = {"type": "array", **counts(branch, "Items")}
        length = max((len(owner["prefixItems"]) for owner in branch.having("prefixItems")), default=0)
        rest = [owner["items"] for owner in branch.having("items")] or self._unevaluated(branch, "Items", "contains")
        quoted = [  # Pydantic puts a list's extra keywords on the array.
            self._quotes.setdefault(owner.pointer, SchemaObject(owner.pointer, **{"x-quote": True}))
            for owner in branch.having("x-quote")[:1]
        ]
        prefix = [[_item_at(owner, index) for owner in branch.schemas] for index in range(length)]
        schema["prefixItems"] = [self._define([*item, *quoted]) for item in prefix]
        schema["items"] = self._define([*rest, *quoted])
        for owner in branch.having("contains"):
            schema["minItems"] = max(schema.get("minItems", 0), owner.get("minContains", 1))
            self._deferred.add("contains", owner)
        if schema.get("maxItems", 2) > 1 and (owners := branch.having("uniqueItems")):
            # Whether masks can enforce this is decided later, once the items are rewritten.
            schema["uniqueItems"] = owners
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
        schema |= {"additionalProperties": False} if is_closed else self._other_properties(branch, len(properties))
        if any(isinstance(rule, dict) and "x-quote" in rule for rule in name_rules):
            schema = self._scalars.quoted_keys(schema)
        self._deferred.add("unevaluatedProperties", *branch.having("unevaluatedProperties"))
        return self._counted(schema, branch)

    def without_invented_keys(self, branches: list[Branch]) -> list[Branch]:
        """Drops branches that require a key the author did not intend, unless no other object branch is left."""
        kept = [branch for branch in branches if self._extra_properties or not _invents_a_key(branch)]
        return kept if any("object" in branch.kinds for branch in kept) else branches

    def _other_properties(self, branch: Branch, num_named: int) -> PlainAlternative:
        """The keywords for properties that the schema does not name."""
        owners = [owner for owner in branch.having("patternProperties") if owner["patternProperties"]]
        others = [owner["additionalProperties"] for owner in branch.having("additionalProperties")]
        others = others or self._unevaluated(branch, "Properties")
        if not self._extra_properties and _lists_all_properties(branch, num_named):
            others = [False]
        if False in (
            owner.get("additionalProperties") for owner in branch.schemas if not owner.get("patternProperties")
        ):
            return {"additionalProperties": False}
        if not owners:
            return self._restricted_by_name(branch, self._define(others))
        self._deferred.add("propertyNames", *_restricting_names(branch))
        by_pattern = {
            self._scalars.pattern(pattern, owner, "patternProperties"): self._define([inner])
            for owner in owners
            for pattern, inner in owner["patternProperties"].items()
        }
        if len(branch.having("additionalProperties")) > ("additionalProperties" in owners[0]):
            self._deferred.add("additionalProperties", *branch.having("additionalProperties"))
        is_exact = not any(read_pattern(pattern, search=True).unenforced for pattern in owners[0]["patternProperties"])
        probe = {"type": "object", "patternProperties": dict.fromkeys(by_pattern, True)}
        if len(owners) == 1 and is_exact and not self._scalars.error_for(probe):
            return {"patternProperties": by_pattern, "additionalProperties": self._define(others)}
        self._deferred.add("patternProperties", *owners)  # llguidance needs patterns that cannot overlap.
        options = [inner for owner in owners for inner in owner["patternProperties"].values()]
        anything = SchemaObject(owners[0].pointer, anyOf=[*options, SchemaObject(owners[0].pointer, allOf=others)])
        # Reuse the same object, or a recursive schema would get endless definitions.
        key = (tuple(map(id, options)), tuple(map(id, others)))
        return {"additionalProperties": self._define([self._unions.setdefault(key, anything)])}

    def _restricted_by_name(self, branch: Branch, value: Any) -> PlainAlternative:
        owners = _restricting_names(branch)
        if len(owners) == 1 and owners[0]["propertyNames"].keys() - {"type", "x-quote"} == {"pattern"}:
            pattern = self._scalars.pattern(owners[0]["propertyNames"]["pattern"], owners[0], "propertyNames")
            return {"patternProperties": {pattern: value}, "additionalProperties": False}
        self._deferred.add("propertyNames", *owners)
        return {"additionalProperties": value}

    def _counted(self, schema: PlainAlternative, branch: Branch) -> list[PlainAlternative]:
        """Adds minProperties and maxProperties unless they are redundant. Very large ones are left to validation."""
        limits = counts(branch, "Properties")
        num_required = len(branch.required)
        if limits.get("maxProperties", float("inf")) < max(num_required, limits.get("minProperties", 0)):
            return []
        if limits.get("minProperties", 0) <= num_required:
            limits.pop("minProperties", None)
        if not is_open(schema) and limits.get("maxProperties", 0) >= len(schema["properties"]):
            limits.pop("maxProperties", None)
        for keyword, count in list(limits.items()):
            if (num_required + 1) * (count - num_required + 1) > _MAX_COUNTING_RULES:
                self._deferred.add(keyword, *branch.having(keyword))
                del limits[keyword]
        return [schema | limits]

    def _unevaluated(self, branch: Branch, what: str, *other_keywords: str) -> list[Schema]:
        """The `unevaluated*` schema for the remaining members, unless a conditional keyword might evaluate them."""
        owners = branch.having(f"unevaluated{what}")
        is_plain = not any(branch.having(keyword) for keyword in ("anyOf", "if", *other_keywords))
        return [owners[0][f"unevaluated{what}"]] if len(owners) == 1 and is_plain else []


def is_open(plain: PlainAlternative) -> bool:
    """Whether an object may have keys that it does not name."""
    return any([plain["additionalProperties"], *plain.get("patternProperties", {}).values()])


def named_properties(plain: PlainAlternative) -> dict[str, Any]:
    """The named properties that may be written, the required ones first."""
    allowed = [item for item in plain["properties"].items() if item[1] is not False]
    required = set(plain["required"])
    return dict(sorted(allowed, key=lambda item: item[0] not in required))


def member_limits(plain: PlainAlternative) -> tuple[int, int | None]:
    """The fewest and the most members that an object has besides the required ones."""
    num_required, most = len(plain["required"]), plain.get("maxProperties")
    return max(0, plain.get("minProperties", 0) - num_required), None if most is None else most - num_required


def has_fixed_order(plain: PlainAlternative) -> bool:
    """Whether every allowed key is required. A fixed order then loses nothing, and lets all the keys be forced."""
    return not is_open(plain) and len(named_properties(plain)) == len(plain["required"])


def has_key_bits(plain: PlainAlternative) -> bool:
    """Whether the program can track the object's named keys with one bit each."""
    return 0 < len(named_properties(plain)) <= _MAX_KEY_BITS and member_limits(plain) == (0, None)


def _lists_all_properties(branch: Branch, num_named: int) -> bool:
    """Whether the schema names properties and says nothing of others, which is taken as a complete list."""
    if any(map(branch.having, _OF_OTHER_KEYS)) or (branch.highest("minProperties") or 0) > num_named:
        return False
    # At the root, empty `properties` means no arguments. Further in, generators use it for a free-form object.
    return any(schema.get("properties") or ("properties" in schema and not schema.pointer) for schema in branch.stated)


def _invents_a_key(branch: Branch) -> bool:
    """Whether the branch fails another oneOf option only by adding that option's key with a wrong value."""
    stated = {name for schema in branch.stated for name in (*schema.get("properties", ()), *schema.get("required", ()))}
    return _lists_all_properties(branch, len(stated)) and any(
        name not in stated and name in branch.required and isinstance(inner, dict) and inner.keys() == {"not"}
        for schema in branch.derived
        for name, inner in schema.get("properties", {}).items()
    )


def _item_at(schema: SchemaObject, index: int) -> Schema:
    prefix: list[Schema] = schema.get("prefixItems", [])
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def _restricting_names(branch: Branch) -> list[SchemaObject]:
    return [owner for owner in branch.having("propertyNames") if not _allows_any_name(owner["propertyNames"])]


def _allows_any_name(rule: Schema) -> bool:
    """Whether propertyNames allows every name. x-quote is ignored, since masks enforce it separately."""
    if isinstance(rule, bool):
        return rule
    return rule.keys() <= {"type", "x-quote"} and "string" in rule.get("type", ["string"])
