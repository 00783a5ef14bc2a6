"""Works out whether a model will reason before it answers, and splits reasoning off a stored text."""

import re

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReasoningTags

_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
_LITERAL_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*+"?|\[(?:\\.|[^\]\\\n])*+)|(?:#|//).*')
_CHANNELS = (  # Those of gpt-oss and of Gemma.
    re.compile(
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>(?P<reasoning>.*?)(?:<\|end\|>|\Z)", re.DOTALL
    ),
    re.compile(r"<\|channel>thought(?P<reasoning>.*?)(?:<channel\|>|\Z)", re.DOTALL),
)
_FINAL_CHANNEL = re.compile(r"\A\s*(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def find_reasoning(prompt: str, template: str, constraint: Constraint | None) -> ReasoningTags | None:
    """Pass an empty `template` if the model may not open a reasoning tag by itself."""
    end = prompt.rstrip()
    for opening, closing in _TAGS:
        if constraint and _mentions_tag(constraint, closing):
            return None  # The grammar describes the thinking itself.
        if end.endswith(opening):
            return ReasoningTags(opening, closing, is_open=True)
        if (opening in template or closing in template) and not end.endswith(closing):
            return ReasoningTags(opening, closing, is_open=False)
    return None


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning and the answer. A tag that is only mentioned in the answer stays there."""
    for pattern in _CHANNELS:
        if match := pattern.match(text.lstrip()):
            return match["reasoning"].strip(), _FINAL_CHANNEL.sub("", text.lstrip()[match.end() :]).lstrip()
    if tags := find_reasoning("", text, None):
        reasoning, _, answer = text.lstrip().partition(tags.closing)
        was_opened_by_prompt = tags.opening not in reasoning and answer.startswith(("\n", "\r"))
        if reasoning.startswith(tags.opening) or was_opened_by_prompt:
            return reasoning.removeprefix(tags.opening).strip(), answer.lstrip()
    return "", _FINAL_CHANNEL.sub("", text)


def _mentions_tag(constraint: Constraint, tag: str) -> bool:
    if tag not in constraint.source:
        return False
    if constraint.kind in (ConstraintKind.GBNF, ConstraintKind.LARK):
        return tag in _LITERAL_OR_COMMENT.sub(r"\1", constraint.source)
    return constraint.kind is ConstraintKind.REGEX
