"""Refuses an unknown field that is plainly meant as a constraint, since ignoring it would give free text and 200.

Every other unknown field is ignored: clients send many that are meant for other servers.
"""

import difflib
import re
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

from pydantic import AliasChoices, BaseModel, model_validator

from modules.contracts.errors import ErrorCode, GramaryeError

_MAX_UNKNOWN_FIELDS = 200  # Further unknown fields are not checked.
_MAX_NAME_CHARACTERS = 64
_MIN_SIMILARITY = 0.85  # Any lower, and guided_decoding_backend or reasoning_format would come close to a match.

# A misplaced schema belongs in the first of these fields that the object defines.
_SCHEMA_FIELDS = ("json_schema", "parameters", "format")
_CONSTRAINT_FIELDS = (
    *_SCHEMA_FIELDS,
    *("response_format", "output_config", "output_format", "structured_outputs", "schema", "guided_json"),
    *("grammar", "grammar_string", "grammar_name", "guided_grammar", "regex", "regex_pattern", "guided_regex"),
    *("choice", "guided_choice", "tool_choice", "json_extra_properties"),
)
# What other servers and libraries call each field.
_SYNONYMS = {
    "json_schema": ("schema", "json", "response_schema", "response_json_schema", "output_schema", "guided_schema"),
    "response_format": ("json_mode", "json_object", "guided_json_object", "force_json", "output_json"),
    "grammar": (
        "ebnf",
        "gbnf",
        "bnf",
        "lark",
        "guided_ebnf",
        "ebnf_grammar",
        "gbnf_grammar",
        "lark_grammar",
        "grammar_text",
    ),
    "grammar_name": ("grammar_file", "grammar_path"),
    "regex": ("regexp", "pattern", "regular_expression", "regex_string", "output_regex", "response_regex"),
    "choice": ("enum", "allowed_choices", "allowed_values"),
    "parameters": ("params", "arguments", "schema", "input_schema", "json_schema", "args_schema"),
    "format": ("response_format", "output_format", "schema", "json_schema"),
}
# Fields of other servers that hold options, and so perhaps a constraint.
_CONTAINERS = (
    *("options", "parameters", "params", "sampling_params", "generation_config", "config", "nvext", "extra_args"),
    *("guided_decoding", "guided_options_request", "structured", "constraint", "constraints"),
    *("text", "output_config", "output", "model_kwargs", "kwargs"),
)
_GRAMMAR_START = re.compile(r"\s*root\s*::=")


class NameChecked(BaseModel):
    """A body, or an object in one, that may hold a constraint."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misnamed_constraints(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = wire_names(cls)
        unknown = ((name, value) for name, value in given.items() if name not in known and value)
        for name, value in islice(unknown, _MAX_UNKNOWN_FIELDS):
            if _plain(name) == "extrabody" and "json_schema" in known:
                _refuse_extra_body(name, value, known)
            elif (meant := _meant_field(name, value, known) or _meant_inside(name, value, known)) and not (
                given.get(meant) or _is_repeated(value, given)
            ):
                message = f"{name} is not a field here, so its constraint would be ignored. Did you mean {meant}?"
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name)
        return given


def wire_names(model: type[BaseModel]) -> set[str]:
    aliases = [field.validation_alias or name for name, field in model.model_fields.items()]
    return {str(name) for alias in aliases for name in (alias.choices if isinstance(alias, AliasChoices) else [alias])}


def _is_repeated(value: object, given: Mapping[str, object]) -> bool:
    """Clients that support many back ends send the same constraint under each back end's field name."""
    return any(given.get(name) == value for name in ("grammar", "grammar_string", "guided_grammar", "guided_json"))


def _refuse_extra_body(name: str, value: object, known: Collection[str]) -> None:
    for inner, inner_value in islice(value.items(), _MAX_UNKNOWN_FIELDS) if isinstance(value, Mapping) else ():
        if meant := inner if inner in known else _meant_field(inner, inner_value, known):
            message = (
                f"{name} is an argument of the Python clients, which merge it into the request. As a field it would be "
                f"ignored. Send {meant} at the top level."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, name)


def _meant_field(name: str, value: object, known: Collection[str]) -> str | None:
    if not value or len(name) > _MAX_NAME_CHARACTERS:
        return None
    fields = {other: field for field, others in _SYNONYMS.items() if field in known for other in others}
    fields |= {field: field for field in _CONSTRAINT_FIELDS if field in known}
    if closest := _closest(name, fields):
        return fields[closest]
    if "response_format" in known:
        kind = value.get("type") if isinstance(value, Mapping) else None
        if kind in ("json_schema", "json_object") or (value in ("json", "application/json") and _names_output(name)):
            return "response_format"
        if isinstance(value, str) and _GRAMMAR_START.match(value):
            return "grammar"
    if _is_schema(value) and not ("parameters" in known and _names_output(name)):  # A tool may describe its result.
        return next((field for field in _SCHEMA_FIELDS if field in known), None)
    return None


def _meant_inside(name: str, value: object, known: Collection[str]) -> str | None:
    if not (isinstance(value, Mapping) and "json_schema" in known and _plain(name) in map(_plain, _CONTAINERS)):
        return None
    found = (_meant_field(*item, known) for item in islice(value.items(), _MAX_UNKNOWN_FIELDS))
    return next(filter(None, found), None)


def _names_output(name: str) -> bool:
    return _plain(name).startswith(("response", "output", "return", "result"))


def _is_schema(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return "$schema" in value or (value.get("type") == "object" and isinstance(value.get("properties"), Mapping))


def _closest(name: str, names: Collection[str]) -> str | None:
    """The entry of `names` that differs from `name` only in case, in punctuation or by a typo."""
    letters, by_letters = _plain(name), {_plain(other): other for other in names}
    swapped = [other for other in by_letters if sorted(other) == sorted(letters)]
    similar = difflib.get_close_matches(letters, by_letters, 1, _MIN_SIMILARITY)
    return next((by_letters[other] for other in (*similar, *swapped)), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name[:_MAX_NAME_CHARACTERS]).lower()
