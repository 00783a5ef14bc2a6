"""Works out from the template and the prompt whether a model will think before it answers."""

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReasoningTags

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
_GRAMMARS = (ConstraintKind.GBNF, ConstraintKind.LARK, ConstraintKind.REGEX)


def find_reasoning(prompt: str, template: str, constraint: Constraint | None) -> ReasoningTags | None:
    """`template` is empty where the model may not open a tag by itself."""
    end = prompt.rstrip()
    for opening, closing in _TAGS:
        if constraint and constraint.kind in _GRAMMARS and closing in constraint.source:
            return None  # The grammar describes the thinking itself.
        if end.endswith(opening):
            return ReasoningTags(opening, closing, is_open=True)
        if (opening in template or closing in template) and not end.endswith(closing):
            return ReasoningTags(opening, closing, is_open=False)
    return None
