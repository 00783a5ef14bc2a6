"""Gives a template its messages as lists of parts, where it needs that for text or to write a picture's place.

A template writes the same placeholder for every picture, and a user's text may spell it too. So the template is run
with a private sign in place of its placeholder, and each sign then becomes its picture's mark.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from cachetools import LRUCache, cached

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.pictures import MARK
from modules.conversation.chat import Message

Render = Callable[[ChatFormat, Sequence[Message]], str]

_SIGN = "\ue001picture\ue001"
_BEFORE, _AFTER = "ProbeBefore", "ProbeAfter"
_IMAGE_PART = {"type": "image"}
_MAX_CACHED_TEMPLATES = 32


@cached(LRUCache(_MAX_CACHED_TEMPLATES), key=lambda chat_format, _: chat_format.template)
def roles_needing_parts(chat_format: ChatFormat, render: Render) -> frozenset[str]:
    """The roles whose text the template shows only if it is a part in a list."""

    roles: set[str] = set()

    def text_with(role: str, content: object) -> str:
        message: Message = {"role": role, "content": content}
        question: Message = {"role": "user", "content": _BEFORE}
        chat = {"user": [message], "system": [message, question]}.get(role, [question, message])
        return _tried(render, chat_format, with_text_parts(chat, roles))

    for role in ("user", "system", "assistant", "tool") if "text" in (chat_format.template or "") else ():
        # In quotes, it is only a dump of the list.
        if _AFTER not in text_with(role, _AFTER) and re.search(
            f"(?<![\"']){_AFTER}", text_with(role, [_text_part(_AFTER)])
        ):
            roles.add(role)
    return frozenset(roles)


def with_text_parts(messages: Sequence[Message], roles: Collection[str]) -> list[Message]:
    return [
        {**m, "content": [_text_part(m["content"])]} if m["role"] in roles and isinstance(m["content"], str) else m
        for m in messages
    ]


def render_with_pictures(
    chat_format: ChatFormat, messages: Sequence[Message], marks: Collection[str], render: Render
) -> str:
    """The text has each picture's mark where the template would have put its placeholder.

    Many templates take pictures only from a user, and a transcript's takes none. There the picture goes into the text,
    as the model's own template writes it.
    """
    signed, roles = _signed(chat_format, chat_format.template), {m["role"] for m in messages if _marks_in(m, marks)}
    before, after = _wrapper(chat_format, render)

    def inline(message: Message) -> Message:
        if not _marks_in(message, marks):
            return message
        wrapped = MARK.sub(lambda m: before + m[0] + after if m[0] in marks else m[0], message["content"])
        return {**message, "content": wrapped}

    for native in filter(None, dict.fromkeys([frozenset(roles), frozenset(roles & {"user"})])):
        given, expected, texts = [], [], []
        for message in messages:
            if message["role"] not in native or not (found := _marks_in(message, marks)):
                given.append(inline(message))
                continue
            pieces = list(filter(None, MARK.split(message["content"])))
            given.append({**message, "content": [_IMAGE_PART if p in marks else _text_part(p) for p in pieces]})
            expected += found
            texts += [piece.strip() for piece in pieces if piece not in marks]
        first, *rest = (text := _tried(render, signed, given)).split(_SIGN)
        if len(rest) == len(expected) and all(each in text for each in texts):
            return first + "".join(mark + following for mark, following in zip(expected, rest, strict=True))
    return render(chat_format, list(map(inline, messages)))


def _marks_in(message: Message, marks: Collection[str]) -> list[str]:
    content = message["content"]
    return [mark for mark in MARK.findall(content) if mark in marks] if isinstance(content, str) else []


def _signed(chat_format: ChatFormat, template: str | None) -> ChatFormat:
    placeholder = chat_format.picture_placeholder
    tokens = {name: text.replace(placeholder, _SIGN) for name, text in chat_format.special_tokens.items()}
    return replace(chat_format, template=template and template.replace(placeholder, _SIGN), special_tokens=tokens)


def _wrapper(chat_format: ChatFormat, render: Render) -> tuple[str, str]:
    """What the model's own template writes before and after its placeholder."""
    message = {"role": "user", "content": [_text_part(_BEFORE), _IMAGE_PART, _text_part(_AFTER)]}
    text = _tried(render, _signed(chat_format, chat_format.picture_template), [message])
    before, sign, after = text.partition(_BEFORE)[2].partition(_AFTER)[0].partition(_SIGN)
    return (before, after) if sign else ("", "")


def _tried(render: Render, chat_format: ChatFormat, messages: Sequence[Message]) -> str:
    try:
        return render(chat_format, messages)
    except GramaryeError:  # A refusal is an answer too. A template that is broken fails on the real chat.
        return ""


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
