"""Finds reasoning tags without a chat template: in a plain prompt, in a grammar, or in a stored text."""

import re

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.reply_format import ReasoningTags, without_whitespace

# Many fine-tunes reason in these tags, although their template was made for a model that does not reason.
USUAL_TAGS = ReasoningTags("<think>", "</think>", is_open=False)
_CHANNEL_TAGS = ReasoningTags("<|channel>thought", "<channel|>", is_open=False)

_NAME = r"(?:\w{1,20}:)?(?:think|thinking|thought|reasoning)"
_TAG = re.compile(rf"</?({_NAME})>|\[/?(THINK)\]")
_MAX_TAG_CHARACTERS = 1000
_LITERAL_OR_COMMENT = re.compile(r'("(?>\\.|[^"\\\n])*+"?|\[(?>\\.|[^\]\\\n])*+)|(?:#|//).*')
_CHANNELS = (  # The reasoning channels of gpt-oss and of Gemma.
    re.compile(
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>(?P<reasoning>.*?)(?:<\|end\|>|\Z)", re.DOTALL
    ),
    re.compile(r"<\|channel>thought(?P<reasoning>.*?)(?:<channel\|>|\Z)", re.DOTALL),
)
_FINAL_CHANNEL = re.compile(r"\A\s*(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>")


def tags_named_in(text: str) -> ReasoningTags | None:
    found = _TAG.search(text)
    if found is None:
        return _CHANNEL_TAGS if "<|channel>" in text else None
    opening = found[0].replace("/", "")
    return ReasoningTags(opening, f"{opening[0]}/{opening[1:]}", is_open=False)


def ends_with(prompt: str, markup: str) -> bool:
    return without_whitespace(prompt.rstrip()[-_MAX_TAG_CHARACTERS:]).endswith(without_whitespace(markup))


def open_thought(prompt: str, constraint: Constraint | None) -> ReasoningTags | None:
    """The reasoning tags, if a plain prompt ends with the opening one."""
    end = prompt.rstrip()[-_MAX_TAG_CHARACTERS:]
    tags = tags_named_in(end[max(0, end.rfind("<"), end.rfind("[")) :])
    if tags is None or not end.endswith(tags.opening):
        return None
    return unless_in_grammar(ReasoningTags(tags.opening, tags.closing, is_open=True), constraint)


def unless_in_grammar(tags: ReasoningTags | None, constraint: Constraint | None) -> ReasoningTags | None:
    """Returns `tags`, or None if the grammar contains the closing tag and so constrains the reasoning itself."""
    if tags is None or constraint is None or tags.closing.strip() not in constraint.source:
        return tags
    if constraint.kind in (ConstraintKind.GBNF, ConstraintKind.LARK):
        return None if tags.closing.strip() in _LITERAL_OR_COMMENT.sub(r"\1", constraint.source) else tags
    return None if constraint.kind is ConstraintKind.REGEX else tags


def split_reasoning(text: str) -> tuple[str, str]:
    """Splits another program's message into reasoning and answer. A tag that the answer only mentions stays there."""
    for pattern in _CHANNELS:
        if match := pattern.match(text.lstrip()):
            return match["reasoning"].strip(), _FINAL_CHANNEL.sub("", text.lstrip()[match.end() :]).lstrip()
    if tags := tags_named_in(text):
        reasoning, _, answer = text.lstrip().partition(tags.closing)
        was_opened_by_prompt = tags.opening not in reasoning and answer.startswith(("\n", "\r"))
        if reasoning.startswith(tags.opening) or was_opened_by_prompt:
            return reasoning.removeprefix(tags.opening).strip(), answer.lstrip()
    return "", _FINAL_CHANNEL.sub("", text)
