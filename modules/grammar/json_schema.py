"""Hands a JSON Schema to llguidance, which refuses the keywords that it cannot enforce."""

import json

from modules.grammar.diagnostics import Position, refuse

# One line, so that a model cannot pad its reply with whitespace for ever. These replace a schema's own options,
# which could otherwise switch enforcement off.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def lower_schema(source: str) -> str:
    try:
        schema = json.loads(source)
    except json.JSONDecodeError as error:
        refuse(f"The schema is not valid JSON: {error.msg}.", Position(error.lineno, error.colno))
    except (RecursionError, ValueError) as error:
        refuse(f"The schema is past what can be read as JSON: {error}.")
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        refuse('A JSON Schema is an object, such as {"type": "string"}.')
    return f"start: %json {json.dumps({**schema, 'x-guidance': _OPTIONS})}"
