"""Writes the parameter tables of the manual: `python -m modules.sampling.manual docs/samplers.md`."""

import sys
from pathlib import Path

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from modules.contracts.parameter_forms import as_text
from modules.contracts.parameters import GROUPS

_MARKER = "<!-- The rest is written by `python -m modules.sampling.manual docs/samplers.md`. -->\n"
_HEADER = "| Name | Default | Range | Meaning | Also spelled |\n|---|---|---|---|---|\n"
_LIMITS = {"ge": "≥ {}", "le": "≤ {}", "lt": "< {}", "max_length": "length ≤ {:,}"}


def with_current_tables(manual: str) -> str:
    tables = (
        f"\n### {group.__doc__}\n\n{_HEADER}" + "".join(_row(name, field) for name, field in group.model_fields.items())
        for group in GROUPS
    )
    return manual.partition(_MARKER)[0] + _MARKER + "".join(tables)


def _row(name: str, field: FieldInfo) -> str:
    default = as_text(field.get_default(call_default_factory=True))
    limits = [
        form.format(getattr(item, kind))
        for item in field.metadata
        for kind, form in _LIMITS.items()
        if hasattr(item, kind)
    ]
    spellings = field.validation_alias.choices[1:] if isinstance(field.validation_alias, AliasChoices) else []
    others = ", ".join(f"`{spelling}`" for spelling in spellings)
    cells = [f"`{name}`", f"`{default}`" if default else "empty", ", ".join(limits), field.description or "", others]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
