"""The two checkers of a schema: llguidance's program for the token masks, and `jsonschema` for the finished text."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

from modules.contracts.constraints import CompiledConstraint
from modules.grammar.diagnostics import pointer_to
from modules.grammar.readers.regex import ECMA_CLASSES, to_python_regex
from modules.grammar.schema.canonical import CanonicalSchema
from modules.grammar.schema.keywords import FORMAT_PATTERNS, KNOWN_FORMATS, Schema, SchemaObject
from modules.grammar.token_table import TokenTable

if TYPE_CHECKING:
    from modules.grammar.matcher import Matcher

_MAX_REASON_CHARACTERS = 300


def scalar_program(schema: dict[str, Any]) -> str:
    """The body of a rule that leaves a string, a number or a constant to llguidance's JSON Schema compiler."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


class SchemaValidator:
    def __init__(self, schema: CanonicalSchema) -> None:
        formats = FormatChecker(())
        for name in KNOWN_FORMATS:
            formats.checks(name, raises=re.error)(partial(_has_format, name))
        self._root = schema.root
        self._validator = _validator_class()({"$defs": schema.definitions}, format_checker=formats)

    def accepts(self, schema: Schema, value: Any) -> bool:
        return bool(self._validator.evolve(schema=schema).is_valid(value))

    def errors(self, value: Any) -> Iterator[ValidationError]:
        yield from self._validator.evolve(schema=self._root).iter_errors(value)

    def violation(self, text: str) -> str | None:
        try:
            found = best_match(self.errors(read_instance(text)))
        except ValueError as error:
            return f"it cannot be read as JSON: {error}"
        except RecursionError:
            return "it nests too deeply to be checked"
        if found is None:
            return None
        rule = "the schema"
        if isinstance(found.schema, SchemaObject):
            rule = "#" + pointer_to(
                found.schema.pointer, found.schema.spellings.get(str(found.validator), found.validator)
            )
        # jsonschema's message would quote the translated pattern, not the user's.
        reason = f"{found.instance!r} does not match" if found.validator == "pattern" else found.message
        if found.validator == "oneOf" and not found.context:  # Here its message would show our renumbered references.
            reason = "it fits more than one of the options"
        return f"the value at {found.json_path} breaks {rule}: {reason[:_MAX_REASON_CHARACTERS]}"


def read_instance(text: str) -> Any:
    """Raises ValueError for NaN and Infinity too, and for a repeated key, whose first value would be lost."""

    def refuse_constant(name: str) -> None:
        raise ValueError(f"{name} is not a JSON number")

    def read_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(members)) < len(members):
            ((key, _),) = Counter(key for key, _ in members).most_common(1)
            raise ValueError(f"the key {key[:_MAX_REASON_CHARACTERS]!r} is repeated")
        return found

    return json.loads(text, parse_constant=refuse_constant, object_pairs_hook=read_object)


def exact_decimal(number: float) -> Fraction:
    """The decimal that was written, not the float nearest to it."""
    return Fraction(repr(number))


@cache
def _validator_class() -> Any:
    return validators.extend(Draft202012Validator, {"multipleOf": _multiple_of})


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """jsonschema divides floats, and finds 19.99 to be no multiple of 0.01."""
    if validator.is_type(value, "number") and (
        value in (math.inf, -math.inf) or exact_decimal(value) % exact_decimal(step)
    ):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _has_format(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return True
    if name == "regex":
        return bool(re.compile(to_python_regex(value, ECMA_CLASSES).pattern))
    if name in FORMAT_PATTERNS:
        return bool(re.search(FORMAT_PATTERNS[name], value))
    return _format_matcher(name).match(json.dumps(value, ensure_ascii=False)).status == "complete"


@cache
def _format_matcher(name: str) -> "Matcher":
    """Uses llguidance's own definition of the format, so that masks and validation cannot disagree."""
    from modules.grammar.matcher import Matcher  # noqa: PLC0415  # Imports numpy, which few schemas need.

    program = "start: " + scalar_program({"type": "string", "format": name})
    return Matcher(TokenTable.of_bytes(), CompiledConstraint(program))
