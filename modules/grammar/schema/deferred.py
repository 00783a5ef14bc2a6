"""Keeps track of the keywords that masks do not fully enforce."""

from modules.contracts.constraints import Diagnostic
from modules.grammar.schema.canonical import pointer_to
from modules.grammar.schema.keywords import SchemaObject
from modules.grammar.schema.negation import EXCLUDED

CHECKED_AFTERWARDS = "is checked only after the reply is written; a reply that breaks it ends in constraint_violated."


class Deferred:
    def __init__(self) -> None:
        self._keywords: dict[str, str] = {}

    def add(self, keyword: str, *schemas: SchemaObject) -> None:
        for schema in schemas:
            written = schema.spellings.get(keyword, "enum" if keyword == EXCLUDED else keyword)
            self._keywords[pointer_to(schema.pointer, written)] = written

    def warnings(self) -> tuple[Diagnostic, ...]:
        return tuple(
            Diagnostic("warning", f"{name} {CHECKED_AFTERWARDS}", pointer=place)
            for place, name in self._keywords.items()
        )
