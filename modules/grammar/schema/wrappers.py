"""Finds the schema inside what an API wraps around it: a named schema, a response format or a tool definition."""

from collections.abc import Callable
from typing import Any

from modules.grammar.diagnostics import refuse
from modules.grammar.schema.keywords import RULE_KEYWORDS, TYPES

_WRAPPER_TYPES = ("json_schema", "json_object", "function", "custom")
# The member that leads to the schema. A tool's own schema comes before any that describes its result.
_INNER = ("response_format", "output_format", "json_schema", "function", "parameters", "input_schema", "inputSchema")
_RESULTS = ("outputSchema", "output_schema", "response", "returns")


def unwrap(document: Any, parse: Callable[[str], Any]) -> tuple[Any, str]:
    """The schema, and the JSON pointer to it in the document.

    An object with any keyword that constrains a value is a schema, whatever else it has. So only what would allow
    every value, or be refused for its `type`, is ever taken for a wrapper.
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
