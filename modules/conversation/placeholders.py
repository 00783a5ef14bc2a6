"""Fills {{user}}, {{char}} and the other placeholders of Tavern cards. Unknown ones stay as they are."""

import random
import re

_NAME = re.compile(r"\{\{ *(user|char) *\}\}|<(user|bot|char)>", re.IGNORECASE)
_UNSAID = re.compile(r"\{\{(?:original|(?://|comment:|hidden_key:)[^{}]*)\}\}", re.IGNORECASE)
_CHOICE = re.compile(r"\{\{(random|pick) ?::?([^{}]*)\}\}", re.IGNORECASE)
_ROLL = re.compile(r"\{\{roll[: ] ?(?:1?d)?([1-9]\d{0,8})\}\}", re.IGNORECASE)


def fill_placeholders(text: str, user_name: str, bot_name: str) -> str:
    text = fill_names(text, user_name, bot_name)
    text = _ROLL.sub(lambda match: str(random.randint(1, int(match[1]))), _UNSAID.sub("", text))
    return _CHOICE.sub(_choose, text)


def fill_names(text: str, user_name: str, bot_name: str) -> str:
    return _NAME.sub(lambda match: user_name if (match[1] or match[2]).lower() == "user" else bot_name, text)


def _choose(match: re.Match[str]) -> str:
    options = match[2].split("::") if "::" in match[2] else re.split(r"(?<!\\),", match[2])
    chooser = random.Random(match[2] if match[1].lower() == "pick" else None)  # A pick is the same in every prompt.
    return chooser.choice(options).replace("\\,", ",").strip()
