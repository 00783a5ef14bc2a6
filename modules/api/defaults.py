"""The owner's defaults for request fields (--api-default), for clients that cannot send those fields."""

import difflib
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from modules.api.bodies import ChatBody, GenerationBody
from modules.api.errors import invalid_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.parameters import SamplingParams
from modules.serving.services import Services
from modules.store.paths import UserData

_Body = TypeVar("_Body", bound=GenerationBody)

# None of these changes the form of a response, which a client relies on.
_FIELDS = (
    *("preset", "grammar_name", "finish_in_budget", "max_tokens", "truncation_length", "stop", "show_schema"),
    *("json_indent", "json_extra_properties", "forced_tokens", "drafts"),
    *("enable_thinking", "reasoning_budget", "reasoning_effort"),
    *SamplingParams.model_fields,
)
_NAMES = ("preset", "grammar_name")


def parse_defaults(assignments: Sequence[str], data: UserData) -> dict[str, Any]:
    """Reads each NAME=VALUE, and checks that the named files exist."""
    given = dict(map(_parse_assignment, assignments))
    try:
        body = ChatBody.model_validate(given | {"messages": [{"role": "user"}]})
        body.settings(data)
        body.constraint(data)
    except (ValidationError, GramaryeError) as error:
        cause = invalid_body(error) if isinstance(error, ValidationError) else error
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"In --api-default: {cause}") from error
    return {name: getattr(body, name) for name in _FIELDS if name in body.model_fields_set}


def with_defaults(body: _Body, services: Services) -> _Body:
    """In order of priority: the request's own fields, its preset, the default fields, the default preset.

    The default preset and grammar are the owner's files, whoever asks. They are read anew for each request.
    """
    if not (defaults := services.api_defaults):
        return body
    given = body.model_fields_set | body.preset_values(services.callers_data()).keys()
    values = dict(defaults)
    owners = body.model_copy(update={name: values.pop(name, "") for name in _NAMES})
    if "preset" not in given:
        values = owners.preset_values(services.data) | values
    fields = type(body).model_fields
    result = body.model_copy(update={name: values[name] for name in values if name in fields and name not in given})
    if "grammar_name" not in given:
        result.set_default_constraint(owners.saved_grammar(services.data))
    return result


def _parse_assignment(assignment: str) -> tuple[str, object]:
    """A value is parsed as JSON if possible, and is otherwise taken as a string."""
    name, has_value, text = assignment.partition("=")
    if not has_value or name not in _FIELDS:
        close = difflib.get_close_matches(name[:100], _FIELDS, n=1)
        example = f"{close[0]}=VALUE" if close else "finish_in_budget=true"
        message = f"--api-default cannot set {assignment[:100]!r}. Give a request's field and its value, as {example}."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    try:
        return name, text if name in _NAMES else json.loads(text)
    except ValueError:
        return name, text
