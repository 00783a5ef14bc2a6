"""llguidance's JSON Schema compiler, with our options."""

import json
from typing import Any

# Whitespace is fixed or bounded, so that a model cannot pad its reply for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
INDENTATION = r"\n[ \t]{0,64}"
_INDENTED = {"whitespace_pattern": INDENTATION, "item_separator": ", ?", "key_separator": ": "}


def program_for(schema: dict[str, Any], indent: bool = False) -> str:
    options = {**(_INDENTED if indent else _ONE_LINE), "json_allow_general_unicode_escapes": True}
    return f"start: %json {json.dumps({**schema, 'x-guidance': options})}"
