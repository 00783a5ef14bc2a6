"""Checks records that a user wrote against the constraint, and says in plain words what is wrong."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from modules.contracts.constraints import Constraint, ConstraintKind

if TYPE_CHECKING:
    from jsonschema import ValidationError

    from modules.grammar.service import GrammarService

_CHECKED_AT_ONCE = 500
_MAX_LISTED_CHOICES = 20
_MAX_RULE_CHARACTERS = 300
_NEEDED = "needs a value"
_TYPE_NAMES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number, such as 2.5",
    "boolean": "true or false",
    "array": "a list",
    "object": "a JSON object",
}
_FORMAT_NAMES = {
    "date": "a date, such as 2025-03-31",
    "time": "a time, such as 14:30:00Z",
    "date-time": "a date and time, such as 2025-03-31T14:30:00Z",
    "time-local": "a time, such as 14:30:00",
    "date-time-local": "a date and time, such as 2025-03-31T14:30:00",
    "email": "an e-mail address",
}
_RULES = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "is too short: its least length is {}",
    "maxLength": "is too long: its greatest length is {}",
    "minItems": "has too few items: it needs {}",
    "maxItems": "has too many items: it may have {}",
    "uniqueItems": "has the same item twice",
    "pattern": "does not have the form that the schema's pattern asks for",
}


class Violation(NamedTuple):
    steps: tuple[str | int, ...]  # The path to the invalid value.
    rule: str  # Completes a sentence that begins with the value's name.

    def __str__(self) -> str:
        return f"{field_name(self.steps)} {self.rule}"


def field_name(steps: Sequence[str | int]) -> str:
    """The dotted name, as in a table's header, with a list's items counted from 1."""
    return "".join(f" #{step + 1}" if isinstance(step, int) else f".{step}" for step in steps)[1:] or "output"


async def find_violations(
    outputs: Sequence[Any], constraint: Constraint, grammars: "GrammarService", user: str
) -> list[Violation | None]:
    """Returns each output's first violation, or None. The constraint must compile."""
    found: list[Violation | None] = []
    for start in range(0, len(outputs), _CHECKED_AT_ONCE):
        found += await grammars.run(_violations, constraint, outputs[start : start + _CHECKED_AT_ONCE], user=user)
    return found


def _violations(constraint: Constraint, outputs: Sequence[Any]) -> list[Violation | None]:
    """Runs in a sandbox. The compilers are imported here, since only that process needs them."""
    from modules.grammar.compiler import compile_constraint, normalized_source  # noqa: PLC0415
    from modules.grammar.matcher import Matcher  # noqa: PLC0415
    from modules.grammar.schema.compiler import validator_for  # noqa: PLC0415
    from modules.grammar.token_table import TokenTable  # noqa: PLC0415

    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        validator = validator_for(normalized_source(constraint))
        return [_first(validator.errors(output)) for output in outputs]
    compiled = compile_constraint(constraint)
    matcher = None if compiled.token_terminals else Matcher(TokenTable.of_bytes(), compiled)

    def violation(text: Any) -> Violation | None:
        if not isinstance(text, str):
            return Violation((), "does not fit the grammar: it is no text")
        if matcher is None or (verdict := matcher.match(text)).status == "complete":
            return None
        return Violation((), f"does not fit the grammar: it stops matching after {verdict.offset:,} characters")

    return list(map(violation, outputs))


def _first(errors: Iterable["ValidationError"]) -> Violation | None:
    """The violation to report. A wrong value goes before a missing one, which the user may be about to fill in."""
    error = min(map(_innermost, errors), key=lambda error: error.validator == "required", default=None)
    if error is None:
        return None
    steps = tuple(error.absolute_path)
    if error.validator == "required":
        required, present = cast(list[str], error.validator_value), cast(dict[str, Any], error.instance)
        return Violation((*steps, next(key for key in required if key not in present)), _NEEDED)
    return Violation(steps, _rule(error)[:_MAX_RULE_CHARACTERS])


def _innermost(error: "ValidationError") -> "ValidationError":
    """For a union, the error of the option that the value comes closest to matching."""
    inner = [_innermost(each) for each in error.context or ()]
    return max(inner, key=_nearness, default=error)


def _nearness(error: "ValidationError") -> tuple[bool, int, bool]:
    wants_null = error.validator_value in (None, "null", ["null"], [None])
    return not wants_null, len(error.absolute_path), error.validator != "type"


def _rule(error: "ValidationError") -> str:
    keyword, limit = str(error.validator), error.validator_value
    listed = limit if isinstance(limit, list) and keyword != "const" else [limit]
    if error.instance is None or error.instance == "":
        return _NEEDED
    if keyword == "type":
        return f"must be {' or '.join(_TYPE_NAMES[name] for name in listed if name in _TYPE_NAMES) or 'empty'}"
    if keyword in ("enum", "const"):
        shown = [json.dumps(choice, ensure_ascii=False) for choice in listed if choice is not None]
        more = " and others" * (len(shown) > _MAX_LISTED_CHOICES)
        return f"must be {'one of ' * (len(shown) > 1)}{', '.join(shown[:_MAX_LISTED_CHOICES]) or 'empty'}{more}"
    if keyword == "format":
        return f"must be {_FORMAT_NAMES.get(str(limit), f'in the format {limit}')}"
    return _RULES[keyword].format(limit) if keyword in _RULES else f'breaks the schema\'s rule "{keyword}"'
