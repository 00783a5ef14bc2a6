"""Works out from the template and the prompt whether a model will think before it answers."""

import re

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReasoningTags

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
_LITERAL_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*+"?|\[(?:\\.|[^\]\\\n])*+)|(?:#|//).*')


def find_reasoning(prompt: str, template: str, constraint: Constraint | None) -> ReasoningTags | None:
    """`template` is empty where the model may not open a tag by itself."""
    end = prompt.rstrip()
    for opening, closing in _TAGS:
        if constraint and _names_tag(constraint, closing):
            return None  # The grammar describes the thinking itself.
        if end.endswith(opening):
            return ReasoningTags(opening, closing, is_open=True)
        if (opening in template or closing in template) and not end.endswith(closing):
            return ReasoningTags(opening, closing, is_open=False)
    return None


def _names_tag(constraint: Constraint, tag: str) -> bool:
    if tag not in constraint.source:
        return False
    if constraint.kind in (ConstraintKind.GBNF, ConstraintKind.LARK):
        return tag in _LITERAL_OR_COMMENT.sub(r"\1", constraint.source)
    return constraint.kind is ConstraintKind.REGEX
