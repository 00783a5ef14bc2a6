"""The other forms in which clients and presets write list-valued parameters."""

import json
import re
from collections.abc import Iterable

BAN_BIAS = -100


def read_list(value: object) -> object:
    """Splits a string at commas or line breaks. A bare integer becomes a list of one."""
    if isinstance(value, str):
        return [item.strip() for item in re.split(r"[,\n]", value) if item.strip()]
    return [value] if type(value) is int else value


def read_strings(value: object) -> object:
    """Parses a string of comma-separated JSON strings, with or without the outer brackets."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if '"' not in text and text != "[]":
        return [item.strip(" ").replace("\\n", "\n") for item in value.split(",") if item.strip(" ")]
    advice = r'give a list, or JSON strings between commas such as "\n", ":"'
    return _parse_json(text if text.startswith("[") else f"[{text.rstrip(',')}]", advice)


def read_phrases(value: object) -> object:
    """Parses a string with one phrase on each line, commas included. A quoted line or a whole list is JSON."""
    if not isinstance(value, str):
        return value
    advice = r'give a list, or a phrase on each line. A line that begins with a quote is JSON, such as "\"Well"'
    if re.match(r'\s*\[\s*["\]]', value):
        return _parse_json(value, advice)
    phrases: list[object] = []
    for line in filter(None, map(str.strip, value.split("\n"))):
        found = _parse_json(f"[{line.rstrip(',')}]", advice) if line.startswith('"') else [line]
        phrases += found if isinstance(found, list) else ()
    return phrases


def as_lines(phrases: Iterable[str]) -> str:
    """The inverse of `read_phrases`."""
    return "\n".join(json.dumps(phrase, ensure_ascii=False) for phrase in phrases)


def read_biases(value: object) -> object:
    """llama.cpp's clients send pairs of id and bias, with false for a ban. A text box holds either form as JSON."""
    advice = 'give a map from token id to bias such as {"42": -1.5}, or a list of [id, bias] pairs'
    if isinstance(value, str):
        value = _parse_json(value.strip() or "{}", advice)
    if not isinstance(value, list):
        return value
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int | str) for pair in value):
        raise ValueError(advice)
    return {token_id: BAN_BIAS if bias is False else bias for token_id, bias in value}


def as_text(value: object) -> str:
    """Formats a value as a person would type it. The readers above can parse the result."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, tuple):
        is_plain = all(isinstance(item, int) or item.isidentifier() for item in value)
        return ", ".join(str(item) if is_plain else json.dumps(item, ensure_ascii=False) for item in value)
    return value if isinstance(value, str) else json.dumps(value)


def _parse_json(text: str, advice: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(advice) from error
