"""`x-quote`: the texts that a string may be taken from, as a terminal of llguidance's that matches their substrings."""

import json
from collections.abc import Sequence
from itertools import chain

import regex

from modules.grammar.charsets import UNSPACED_SCRIPTS
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MAX_QUOTED_CHARACTERS, matching_terminals

# The source can be any text while there is none, as when a constraint is only checked.
ANY_SOURCE = r'SOURCE: /([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*/' + "\nRAW_SOURCE: /(?s:.*)/"
# A quote is not empty, and has no blank at either end.
_VISIBLE = r'([^\s"\\]|\\["\\])'
PLAIN_QUOTE = rf'("\"" SOURCE "\"") & /"{_VISIBLE}(([^"\\]|\\.)*{_VISIBLE})?"/'
RAW_QUOTE = r"RAW_SOURCE & /\S((?s:.*)\S)?/"  # For a string that is written without escapes.

_WORD_OR_CHARACTER = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+|\s|\X", regex.VERSION1)


def define_source(texts: Sequence[str], quotes: Sequence[str], with_raw: bool = False) -> tuple[str, frozenset[str]]:
    """The definition of the terminal SOURCE, and those of the quote terminals that nothing in the texts satisfies.

    A long text is slow, so call this in a sandbox.
    """
    if (length := sum(map(len, texts))) > MAX_QUOTED_CHARACTERS:
        refuse(f"x-quote takes a text of up to {MAX_QUOTED_CHARACTERS:,} characters, and this one has {length:,}.")
    chunks = [_WORD_OR_CHARACTER.findall(text) for text in dict.fromkeys(texts)]
    spelled = {piece: json.dumps(piece, ensure_ascii=False)[1:-1] for piece in set(chain(*chunks))}
    definition = _substrings("SOURCE", [[spelled[piece] for piece in pieces] for pieces in chunks])
    definition += "\n" + _substrings("RAW_SOURCE", chunks if with_raw else [])
    # Any text with a visible character satisfies a plain quote, which saves building its automaton twice.
    doubtful = [quote for quote in quotes if quote != PLAIN_QUOTE or not any(map(str.strip, texts))]
    return definition, frozenset(doubtful) - set(matching_terminals(doubtful, definition))


def _substrings(name: str, texts: Sequence[Sequence[str]]) -> str:
    lines = [f"{name}{i}: %regex {json.dumps({'substring_chunks': chunks})}" for i, chunks in enumerate(texts)]
    return "\n".join([*lines, f"{name}: " + " | ".join(['""', *(f"{name}{i}" for i in range(len(texts)))])])
