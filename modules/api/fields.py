"""Groups of request fields that several bodies share: the constraint, the tools, and the fields that are refused."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from modules.api.misnamed import NameChecked
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.chat import Tool, ToolUse
from modules.grammar.readers.detection import detect_grammar_kind
from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS, UserData

MAX_TOOLS = 512

_ADVICE = {
    "format": 'Send a schema as json_schema, or ask for any JSON with "response_format": {"type": "json_object"}.',
    "functions": "Send them as tools.",
    "custom_stopping_strings": "Send them as a list in stop.",
    "bad_words": "Send them as banned_strings.",
    "allowed_token_ids": "Use a grammar with token terminals.",
    "response_prefix": "End the messages with that text from the assistant, and set continue_.",
}
_REFUSED_UNLESS_EMPTY = frozenset(
    {
        *_ADVICE,
        "images",
        "image_data",
        "audio",
        "structural_tag",
        "use_beam_search",
        "include_stop_str_in_output",
        "truncate_prompt_tokens",
        "token_healing",
    }
)

Schema = dict[str, Any] | bool | str


def refuse_unsupported_fields(fields: Mapping[str, object], has_tools: bool) -> None:
    """Refuses other servers' fields that change the reply, since ignoring one would silently give a wrong result."""
    refused = {
        "tools": not has_tools and bool(fields.get("tools")),
        "format": fields.get("format", "") != "",  # Ollama's field. Even an empty schema is a constraint.
        "web_search_options": "web_search_options" in fields,
        "modalities": fields.get("modalities", ["text"]) not in ([], ["text"]),
        "best_of": fields.get("best_of", 1) not in (1, fields.get("n")),
        "num_beams": fields.get("num_beams", 1) not in (0, 1),
    }
    for name, value in fields.items():
        if refused.get(name) or (name in _REFUSED_UNLESS_EMPTY and value):
            raise unsupported(name, _ADVICE.get(name, "Leave it out."), name)


def unsupported(what: str, advice: str, param: str) -> GramaryeError:
    message = f"{what} is not supported, and ignoring it would change the reply. {advice}"
    return GramaryeError(ErrorCode.UNSUPPORTED, message, param)


class NamedSchema(BaseModel):
    definition: Schema = Field(alias="schema")
    description: str | None = None

    def described(self) -> Schema:
        """Copies `description` into a schema that has none, since the model is shown only the schema."""
        if self.description and isinstance(self.definition, dict):
            return self.definition | {"description": self.definition.get("description") or self.description}
        return self.definition


class ResponseFormat(NameChecked):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    inline_schema: Schema | None = Field(None, alias="schema")  # As llama-server's clients send it.

    def to_schema(self) -> Schema | None:
        schema = self.json_schema.described() if self.json_schema else self.inline_schema
        if _is_blank(schema) and (self.type == "json_schema" or schema is not None):
            message = 'response_format needs "json_schema": {"schema": {...}}.'
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "response_format")
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


class StructuredOutputs(BaseModel):
    """vLLM's way to give a constraint."""

    model_config = ConfigDict(extra="forbid")  # An unknown key would be a constraint that is silently ignored.

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class ConstraintFields(NameChecked):
    grammar: str = ""
    grammar_string: str = ""
    grammar_name: str = Field("", max_length=1000, description="A saved or bundled grammar, such as roleplay.gbnf.")
    grammar_format: Literal["gbnf", "lark"] | None = None
    regex: str = ""
    choice: list[str] | None = None
    json_indent: bool | None = Field(None, description="Allow indentation. By default, only JSON mode does.")
    json_extra_properties: bool = Field(False, description="Also allow the keys that a schema does not name.")
    json_schema: Schema | None = None
    response_format: ResponseFormat | None = None
    # tabbyAPI's and vLLM's names. They are fields and not aliases, so that a conflict between two is noticed.
    regex_pattern: str = ""
    guided_grammar: str = ""
    guided_regex: str = ""
    guided_choice: list[str] | None = None
    guided_json: Schema | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)

    _default_constraint: Constraint | None = PrivateAttr(None)

    def set_default_constraint(self, constraint: Constraint | None) -> None:
        self._default_constraint = constraint

    def saved_grammar(self, data: UserData | None) -> Constraint | None:
        if not self.grammar_name:
            return None
        if data is None:
            raise unsupported("grammar_name", "Give the grammar's text here.", "grammar_name")
        try:
            return GrammarLibrary(BUNDLED_GRAMMARS, data.grammars).read(self.grammar_name)
        except GramaryeError as error:
            raise GramaryeError(error.code, error.message, "grammar_name") from error

    def constraint(self, data: UserData | None = None) -> Constraint | None:
        """`data` is the caller's data folder, where `grammar_name` is looked up."""
        inner = self.structured_outputs
        given = {
            **{name: self._grammar(getattr(self, name)) for name in ("grammar", "grammar_string", "guided_grammar")},
            **{name: _regex(getattr(self, name)) for name in ("regex", "regex_pattern", "guided_regex")},
            **{name: _choice(getattr(self, name)) for name in ("choice", "guided_choice")},
            **{name: _schema(getattr(self, name)) for name in ("json_schema", "guided_json")},
            "grammar_name": self.saved_grammar(data),
            "response_format": _schema(self.response_format.to_schema() if self.response_format else None),
            "structured_outputs.grammar": self._grammar(inner.grammar or ""),
            "structured_outputs.regex": _regex(inner.regex),
            "structured_outputs.choice": _choice(inner.choice),
            "structured_outputs.json": _schema(inner.json_schema),
            "structured_outputs.json_object": _schema({"type": "object"} if inner.json_object else None),
        }
        fields = {constraint: name for name, constraint in given.items() if constraint}
        if len(fields) > 1:
            message = f"A request carries one constraint, and this one has {' and '.join(fields.values())}. Keep one."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, next(iter(fields.values())))
        chosen = next(iter(fields), self._default_constraint)
        # JSON mode allows indentation by default. Without it, and with no required key, models often write {} or an
        # empty key.
        indents = chosen == _schema({"type": "object"}) if self.json_indent is None else self.json_indent
        return chosen and replace(chosen, indent_json=indents, extra_properties=self.json_extra_properties)

    def _grammar(self, text: str) -> Constraint | None:
        kind = ConstraintKind(self.grammar_format or detect_grammar_kind(text))
        return Constraint(kind, text) if text.strip() else None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        return without_nulls(body) if isinstance(body, dict) else body


def without_nulls(body: Mapping[str, Any]) -> dict[str, Any]:
    """A null field counts as absent, so that it gets its default."""
    return {name: value for name, value in body.items() if value is not None}


def _regex(pattern: str | None) -> Constraint | None:
    return Constraint(ConstraintKind.REGEX, pattern) if pattern else None


def _choice(options: list[str] | None) -> Constraint | None:
    return None if options is None else Constraint(ConstraintKind.CHOICE, json.dumps(options))


def _is_blank(schema: Schema | None) -> bool:
    return schema is None or (isinstance(schema, str) and not schema.strip())


def _schema(schema: Schema | None) -> Constraint | None:
    if _is_blank(schema):
        return None
    return Constraint(
        ConstraintKind.JSON_SCHEMA, schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    )


class FunctionName(BaseModel):
    name: str


class Function(FunctionName, NameChecked):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_other_kinds(cls, kind: object) -> object:
        if kind != "function":
            message = f"A tool of type {str(kind)[:100]} cannot be used here. Offer it as a function."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "tools")
        return kind


class NamedChoice(BaseModel):
    function: FunctionName


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(BaseModel):
    allowed_tools: AllowedTools


class ToolFields(BaseModel):
    tools: list[FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool | None = None

    def tool_use(self) -> ToolUse | None:
        choice = self.tool_choice
        if choice == "none" or (choice == "auto" and not self.tools):
            return None
        if not self.tools:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "tool_choice asks for a call. Send tools too.", "tools")
        functions = [tool.function for tool in self.tools]
        tools = [
            Tool(f.name, f.description or "", f.parameters or {"type": "object", "properties": {}}) for f in functions
        ]
        if isinstance(choice, NamedChoice):
            return ToolUse(tools, True, [choice.function.name], is_parallel=False)
        if isinstance(choice, AllowedChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolUse(tools, choice.allowed_tools.mode == "required", names, self.parallel_tool_calls)
        return ToolUse(tools, choice == "required", is_parallel=self.parallel_tool_calls)
