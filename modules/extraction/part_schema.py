"""The schema that one part of a long text is answered under."""

import json
from typing import Any

from modules.extraction.record_schema import referenced
from modules.grammar.readers.json_text import read_schema

_DEMANDS = ("required", "dependentRequired", "dependencies", "minProperties", "minItems", "contains", "minContains")


def part_schema(source: str) -> str:
    """Demands no field and no item, so that the model need not make up what the part does not mention.

    An item of a list keeps its required fields, since the overlap lets some part see all of it.
    """
    root = read_schema(source)
    copies: dict[str, Any] = {}  # Of definitions, which items may refer to as well.
    names: dict[str, str] = {}

    def relaxed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        changed = {key: part for key, part in schema.items() if key not in _DEMANDS}
        changed |= {key: relaxed(schema[key]) for key in ("then", "else") if key in schema}
        changed |= {key: list(map(relaxed, schema[key])) for key in ("allOf", "anyOf", "oneOf") if key in schema}
        if "oneOf" in changed and "anyOf" not in changed:  # An answer that lacks fields can fit several options.
            changed["anyOf"] = changed.pop("oneOf")
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {key: relaxed(inner) for key, inner in properties.items()}
        if isinstance(target := referenced(schema, root), dict):
            if schema["$ref"] not in names:
                name = names[schema["$ref"]] = f"in-a-part-{len(names)}"
                copies[name] = relaxed({k: v for k, v in target.items() if k not in ("$id", "$anchor", "$defs")})
            changed["$ref"] = f"#/$defs/{names[schema['$ref']]}"
        return changed

    changed = relaxed(root)
    return json.dumps(changed | {"$defs": changed.get("$defs", {}) | copies} if copies else changed, ensure_ascii=False)
