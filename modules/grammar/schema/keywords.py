"""JSON Schema's keywords and string formats: their older spellings, and the values that they take.

Any keyword or format that is not listed here is an annotation, and has no effect.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from modules.grammar.diagnostics import did_you_mean, refuse
from modules.grammar.readers.regex import ECMA_CLASSES, read_pattern, to_python_regex

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
COUNTS = frozenset(f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties"))
NUMBERS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
ASSERTIONS = COUNTS | NUMBERS | {"type", "enum", "required", "pattern", "format", "uniqueItems", "x-quote"}
# Keywords whose values are schemas, each with the type of its container, if it has one.
APPLICATORS: dict[str, type | None] = {
    **dict.fromkeys(["items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"]),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"]),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], dict),
}
# Every keyword that constrains a value, as any draft writes it.
RULE_KEYWORDS = frozenset(
    {*ASSERTIONS, *APPLICATORS, "const", "additionalItems", "dependencies", "dependentRequired"}
    | {"$ref", "$dynamicRef", "$recursiveRef"}
)
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "id", "definitions", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "nullable", "discriminator", "example"}
)
_EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}

# llguidance's own dates include February 30, which Pydantic and Zod refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?"
_TIME = f"{_LOCAL_TIME}(?:[Zz]|[+-]{_CLOCK})"
_HEX = "[0-9A-Fa-f]"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BEYOND_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_JSON_POINTER = r"(?:/(?:[^~/]|~[01])*)*"


class BuiltInFormat(NamedTuple):
    """A format that llguidance enforces itself. The search for an ending uses the first two fields."""

    outline: str  # Matches at least every such string.
    example: str
    quotable: str  # An approximation of the format for x-quote. The final validation checks it exactly.


BUILT_IN_FORMATS = {
    "duration": BuiltInFormat(r"P.*[0-9][A-Z]", "P1D", r"P[0-9YMWDTHS]+"),
    "email": BuiltInFormat(r".+@.+", "a@a.a", rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}"),
    "hostname": BuiltInFormat(r".+", "a", _HOST),
    "ipv4": BuiltInFormat(r"[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+", "1.1.1.1", r"[0-9]{1,3}(\.[0-9]{1,3}){3}"),
    "ipv6": BuiltInFormat(r".*:.*:.*", "::1", r"[0-9A-Fa-f]*(:[0-9A-Fa-f]*){2,7}"),
    "uri": BuiltInFormat(r".+:.*", "a:a", r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]+"),
}


def _uri_reference(letters: str, may_be_relative: bool) -> str:
    """A regex for RFC 3986 and 3987 references. It does not check the inner form of an IP address."""

    def run(more: str) -> str:
        return rf"(?:[A-Za-z0-9\-._~!$&'()*+,;=@{letters}{more}]|%[0-9A-Fa-f]{{2}})*"

    literal_host = rf"//(?:{run(':')}@)?\[[0-9A-Fa-f:.]+\]"
    absolute = rf"[A-Za-z][A-Za-z0-9+.\-]*:(?:{literal_host})?{run(':/?')}"
    relative = rf"|{literal_host}{run(':/?')}|{run('')}(?:[/?]{run(':/?')})?"  # No colon in the first segment.
    return rf"(?:{absolute}{relative * may_be_relative})(?:#{run(':/?')})?"


FORMAT_PATTERNS = {
    name: rf"^(?:{pattern})\Z"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "time-local": _LOCAL_TIME,  # These two are OpenAPI's.
        "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        **{  # Pydantic's names.
            f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"
            for version in range(1, 9)
        },
        "uri-reference": _uri_reference("", may_be_relative=True),
        "iri": _uri_reference(_BEYOND_ASCII, may_be_relative=False),
        "iri-reference": _uri_reference(_BEYOND_ASCII, may_be_relative=True),
        "uri-template": r"""(?:[^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[A-Za-z0-9_%][A-Za-z0-9_%.,:*]*\})*""",
        "json-pointer": _JSON_POINTER,
        "relative-json-pointer": rf"(?:0|[1-9][0-9]*)(?:#|{_JSON_POINTER})",
        "idn-email": r"[^\x00-\x20@]+@[^\x00-\x20@]+",
    }.items()
}
KNOWN_FORMATS = frozenset({*BUILT_IN_FORMATS, *FORMAT_PATTERNS, "regex"})  # The last is only checked afterwards.


class SchemaObject(dict[str, Any]):
    """A schema that knows where the user wrote it."""

    def __init__(self, pointer: str, **members: Any) -> None:
        super().__init__(members)
        self.pointer = pointer
        self.spellings: dict[str, str] = {}  # How each keyword was written.
        self.cause: tuple[str, str] | None = None  # For part of a negation: the pointer and name of the user's keyword.


Schema = SchemaObject | bool


def modernize(raw: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each keyword as draft 2020-12 has it, the name under which it was written, and its value."""
    has_tuple = isinstance(raw.get("items"), list)
    renamed = {"$recursiveRef": "$ref", "$dynamicRef": "$ref"}
    renamed |= {"items": "prefixItems", "additionalItems": "items"} if has_tuple else {}
    renamed |= {bound: flag for bound, flag in _EXCLUSIVE.items() if raw.get(flag) is True}
    dependents: dict[str, Any] = {}
    for keyword, value in raw.items():
        if keyword in ("dependencies", "dependentRequired", "dependentSchemas") and isinstance(value, dict):
            for name, need in value.items():
                schema = (
                    need if isinstance(need, dict | bool) else {"required": [need] if isinstance(need, str) else need}
                )
                dependents[name] = {"allOf": [dependents[name], schema]} if name in dependents else schema
            yield "dependentSchemas", keyword, dependents
        elif not _has_no_effect(keyword, value):
            yield renamed.get(keyword, keyword), keyword, value
    if "const" in raw:
        is_listed = not isinstance(raw.get("enum"), list) or value_key(raw["const"]) in map(value_key, raw["enum"])
        yield "enum", "const", [raw["const"]] * is_listed
    properties = raw.get("properties")
    flagged = (
        [name for name, item in properties.items() if _has_required_flag(item)] if isinstance(properties, dict) else []
    )
    if flagged and not isinstance(raw.get("required"), list):
        yield "required", "properties", flagged


def _has_required_flag(raw: Any) -> bool:
    return isinstance(raw, dict) and raw.get("required") is True  # Draft 3's way to require a property.


def _has_no_effect(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return not isinstance(value, str) or value not in KNOWN_FORMATS
    if keyword in ("uniqueItems", "x-quote"):
        return value is False
    return keyword in ("exclusiveMinimum", "exclusiveMaximum", "required") and isinstance(value, bool)


def value_key(value: Any) -> object:
    """Equal exactly for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, value_key(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(value_key, value))
    return ("boolean", value) if isinstance(value, bool) else value


def read_assertion(keyword: str, value: Any, pointer: str) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if keyword == "type":
        return _read_types(value if isinstance(value, list) else [value], pointer)
    if keyword == "pattern" and isinstance(value, str):
        return _read_pattern(value, pointer)
    if keyword in COUNTS:
        if not is_number or value < 0 or value != int(value):
            refuse(f"{keyword} takes a whole number of 0 or more.", pointer=pointer)
        return int(value)
    if keyword in NUMBERS and (not is_number or (keyword == "multipleOf" and value <= 0)):
        refuse(f"{keyword} takes a number{' above 0' * (keyword == 'multipleOf')}.", pointer=pointer)
    if keyword == "required" and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        refuse("This takes a list of property names.", pointer=pointer)
    flag = (bool, "true or false")
    shapes = {"enum": (list, "a list"), "pattern": (str, "a string"), "uniqueItems": flag, "x-quote": flag}
    shape, words = shapes.get(keyword, (object, ""))
    if not isinstance(value, shape):
        refuse(f"{keyword} takes {words}.", pointer=pointer)
    return value


def _read_types(names: list[Any], pointer: str) -> list[str]:
    for name in names:
        if name not in TYPES:
            advice = did_you_mean(str(name), TYPES, f"The types are {', '.join(TYPES)}.")
            refuse(f"{name} is not a type. {advice}", pointer=pointer)
    return names


def _read_pattern(source: str, pointer: str) -> str:
    """Translates the pattern into Python's syntax, for both the token masks and the final validation."""
    try:
        return _translated(source)
    except re.error as error:
        refuse(f"The pattern is not a valid regex: {error.msg}.", pointer=pointer)


@lru_cache(maxsize=1024)
def _translated(source: str) -> str:
    pattern = to_python_regex(source, ECMA_CLASSES).pattern
    if read_pattern(pattern).unenforced:
        re.compile(pattern)  # The final validation will need it, and Python refuses a lookbehind of varying width.
    return pattern
