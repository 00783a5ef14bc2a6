"""Shows JSON indented and coloured, also while it is being written or after it was cut off.

Only the white space between tokens changes. A parser would respell numbers and escapes, and drop repeated keys.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from modules.webui.markup import render

_MAX_CHARACTERS = 200_000
_MAX_INDENTATION = 500_000  # The limit on the sum of all lines' depths, which grows with the square of the nesting.
_WHITE_SPACE = " \t\r\n"
# Each value may be unfinished at the end of the text.
_TOKEN = re.compile(
    r"""[ \t\r\n]*+(?:
        (?P<string> "(?> [^"\\\x00-\x1f]++ | \\["\\/bfnrt] | \\u[0-9a-fA-F]{4} )*+
                   (?: " | (?:\\(?:u[0-9a-fA-F]{,3})?)?\Z ))
      | (?P<number> -?(?:0|[1-9][0-9]*+) (?:\.[0-9]++|\.\Z)? (?:[eE][+-]?(?:[0-9]++|\Z))? | -\Z )
      | (?P<literal> true | false | null | (?:t|tr|tru|f|fa|fal|fals|n|nu|nul)\Z )
      | (?P<mark> [][{}:,] )
    )""",
    re.VERBOSE,
)
_VALUE = frozenset({"string", "number", "literal", "{", "["})
_CLOSING = {"{": "}", "[": "]"}


class _JsonToken(NamedTuple):
    kind: str  # "key", "string", "number", "literal", or the punctuation character itself.
    text: str
    depth: int  # A bracket counts as outside its container.


@dataclass
class _IndentedLine:
    depth: int
    tokens: list[_JsonToken] = field(default_factory=list)


def render_json(text: str) -> Markup | None:
    """Returns None unless the text is a JSON object or array, or the beginning of one."""
    if len(text) > _MAX_CHARACTERS:
        return None
    try:
        tokens = list(_tokens(text))
    except ValueError:
        return None
    lines = _lines(tokens)
    # A lone bracket is not taken for JSON, since other text may begin with one too.
    if len(tokens) < 2 or sum(line.depth for line in lines) > _MAX_INDENTATION:
        return None
    return render("chat_json", "indented", lines)


def _tokens(text: str) -> Iterator[_JsonToken]:
    """Raises ValueError at the first token that JSON does not allow in its place."""
    closings: list[str] = []
    allowed, position, end = frozenset(_CLOSING), 0, len(text.rstrip(_WHITE_SPACE))
    while position < end:
        if not (match := _TOKEN.match(text, position)):
            raise ValueError(position)
        kind, position = match["mark"] or str(match.lastgroup), match.end()
        kind = "key" if kind == "string" and "key" in allowed else kind
        if kind not in allowed:
            raise ValueError(position)
        if kind in _CLOSING.values():
            closings.pop()
        yield _JsonToken(kind, match[0].lstrip(_WHITE_SPACE), len(closings))
        if kind in _CLOSING:
            closings.append(_CLOSING[kind])
        allowed = _allowed_after(kind, closings[-1]) if closings else frozenset()


def _allowed_after(kind: str, closing: str) -> frozenset[str]:
    member = frozenset({"key"}) if closing == "}" else _VALUE
    if kind in _CLOSING:
        return member | {closing}
    return {"key": frozenset(":"), ":": _VALUE, ",": member}.get(kind, frozenset({",", closing}))


def _lines(tokens: list[_JsonToken]) -> list[_IndentedLine]:
    lines: list[_IndentedLine] = []
    previous = ","
    for token in tokens:
        # An empty container stays on one line.
        if previous == "," or (previous in _CLOSING) != (token.kind in _CLOSING.values()):
            lines.append(_IndentedLine(token.depth))
        lines[-1].tokens.append(token)
        previous = token.kind
    return lines
