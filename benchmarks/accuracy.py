"""Reads field accuracy and the cost of layout from a reply's text."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.figures import Marks, TimedReply

_STRING_OR_LAYOUT = re.compile(r'("(?:\\.|[^"\\])*"?)|([,:])|\s+')

_Path = tuple[str | int, ...]


def mark(reply: TimedReply, expected: Any, count_tokens: Callable[[str], int]) -> Marks:
    num_opening_tokens = count_tokens(reply.opening)
    if expected is None:
        return Marks(num_opening_tokens)
    num_layout_tokens = count_tokens(reply.text) - count_tokens(on_one_line(reply.text))
    return Marks(num_opening_tokens, num_layout_tokens, *count_fields(reply.text, expected))


def count_fields(text: str, expected: Any) -> tuple[int, int]:
    """Right ones and all. A field is a leaf, it must match exactly, and an invented one counts as wrong."""
    wanted = dict(_leaves(expected))
    try:
        given = dict(_leaves(json.loads(text)))
    except json.JSONDecodeError:
        return 0, len(wanted)
    num_right = sum(path in given and _is_same(given[path], value) for path, value in wanted.items())
    return num_right, len(wanted.keys() | given.keys())


def on_one_line(text: str) -> str:
    """With the spacing of `json.dumps`. Not by parsing, which respells numbers and fails on a reply that was cut."""
    return _STRING_OR_LAYOUT.sub(lambda match: match[1] or (f"{match[2]} " if match[2] else ""), text)


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _is_same(given: Any, wanted: Any) -> bool:
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)  # Python holds that True == 1.
