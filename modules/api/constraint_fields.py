"""The request fields that carry a constraint."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.readers.detection import detect_grammar_kind

Schema = dict[str, Any] | bool | str

_WRAPPER_KEYS = {"name", "title", "description", "strict", "schema"}


class NamedSchema(BaseModel):
    definition: Schema = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    inline_schema: Schema | None = Field(None, alias="schema")  # As llama-server's clients send it.

    def to_schema(self) -> Schema | None:
        schema = self.json_schema.definition if self.json_schema else self.inline_schema
        if _is_blank(schema) and (self.type == "json_schema" or schema is not None):
            message = 'response_format needs "json_schema": {"schema": {...}}.'
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "response_format")
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


class ConstraintFields(BaseModel):
    grammar: str = ""
    grammar_string: str = ""
    grammar_format: Literal["gbnf", "lark"] | None = None
    regex: str = ""
    choice: list[str] | None = None
    json_indent: bool = False
    json_schema: Schema | None = None
    response_format: ResponseFormat | None = None

    def constraint(self) -> Constraint | None:
        given = {
            "grammar": self._grammar(self.grammar),
            "grammar_string": self._grammar(self.grammar_string),
            "regex": Constraint(ConstraintKind.REGEX, self.regex) if self.regex else None,
            "choice": None if self.choice is None else Constraint(ConstraintKind.CHOICE, json.dumps(self.choice)),
            "json_schema": _schema(self.json_schema),
            "response_format": _schema(self.response_format.to_schema() if self.response_format else None),
        }
        fields = {constraint: name for name, constraint in given.items() if constraint}
        if len(fields) > 1:
            message = f"A request carries one constraint, and this one has {' and '.join(fields.values())}. Keep one."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, next(iter(fields.values())))
        return next((replace(constraint, indent_json=self.json_indent) for constraint in fields), None)

    def _grammar(self, text: str) -> Constraint | None:
        kind = ConstraintKind(self.grammar_format or detect_grammar_kind(text))
        return Constraint(kind, text) if text.strip() else None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return without_nulls(body) if isinstance(body, dict) else body


def without_nulls(body: Mapping[str, Any]) -> dict[str, Any]:
    """null means the default."""
    return {name: value for name, value in body.items() if value is not None}


def _is_blank(schema: Schema | None) -> bool:
    return schema is None or (isinstance(schema, str) and not schema.strip())


def _schema(schema: Schema | None) -> Constraint | None:
    if _is_blank(schema):
        return None
    if isinstance(schema, dict) and "schema" in schema:  # OpenAI's wrapper; read as a schema it would allow anything.
        if not schema.keys() <= _WRAPPER_KEYS:
            message = 'This schema has a key named "schema", which JSON Schema would ignore. Send its value instead.'
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "json_schema")
        schema = schema["schema"]
    return Constraint(
        ConstraintKind.JSON_SCHEMA, schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    )
