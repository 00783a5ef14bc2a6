"""`x-quote`: builds the llguidance terminal that matches substrings of the texts that a string may quote."""

import json
import re
from collections.abc import Sequence

import regex

from modules.grammar.charsets import UNSPACED_SCRIPTS
from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MAX_QUOTED_CHARACTERS, matching_terminals

# Without a source text, as when a constraint is only checked, any text may be quoted.
ANY_SOURCE = r'SOURCE: /([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*/' + "\nRAW_SOURCE: /(?s:.*)/"
# A quote is not empty, and has no blank at either end.
_VISIBLE = r'([^\s"\\]|\\["\\])'
PLAIN_QUOTE = rf'("\"" SOURCE "\"") & /"{_VISIBLE}(([^"\\]|\\.)*{_VISIBLE})?"/'
RAW_QUOTE = r"RAW_SOURCE & /\S((?s:.*)\S)?/"  # For a string that is written without escapes.

_WORD_OR_CHARACTER = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+|\s|\X", regex.VERSION1)
_ESCAPE = re.compile(r"\\(.)")
_NUM_SAMPLED_CHUNKS = 1000


def define_source(texts: Sequence[str], quotes: Sequence[str], with_raw: bool = False) -> tuple[str, frozenset[str]]:
    """The definition of the terminal SOURCE, and those of the quote terminals that nothing in the texts satisfies.

    A long text is slow, so call this in a sandbox.
    """
    if (length := sum(map(len, texts))) > MAX_QUOTED_CHARACTERS:
        refuse(f"x-quote takes a text of up to {MAX_QUOTED_CHARACTERS:,} characters, and this one has {length:,}.")
    chunks = [_WORD_OR_CHARACTER.findall(text) for text in dict.fromkeys(texts)]
    # Any text with a visible character satisfies a plain quote.
    doubtful = {quote for quote in quotes if quote != PLAIN_QUOTE or not any(map(str.strip, texts))}
    # Try the start of each text first: that satisfies most quotes, and the automaton's build time grows with length.
    if doubtful and sum(map(len, chunks)) > _NUM_SAMPLED_CHUNKS:
        starts = [pieces[: _NUM_SAMPLED_CHUNKS // len(chunks) + 1] for pieces in chunks]
        doubtful -= set(matching_terminals(list(doubtful), _definition(starts, with_raw)))
    definition = _definition(chunks, with_raw)
    return definition, frozenset(doubtful) - set(matching_terminals(list(doubtful), definition))


def _definition(chunks: Sequence[Sequence[str]], with_raw: bool) -> str:
    raw = [json.dumps(pieces, ensure_ascii=False, separators=(",", ":")) for pieces in chunks]
    # Inside a JSON string the chunks are escaped once more. Escaping the whole list is far faster than each chunk.
    escaped = [_ESCAPE.sub(lambda escape: json.dumps(escape[0])[1:-1], listed) for listed in raw]
    return _substrings("SOURCE", escaped) + "\n" + _substrings("RAW_SOURCE", raw if with_raw else [])


def _substrings(name: str, lists: Sequence[str]) -> str:
    lines = [f'{name}{i}: %regex {{"substring_chunks": {listed}}}' for i, listed in enumerate(lists)]
    return "\n".join([*lines, f"{name}: " + " | ".join(['""', *(f"{name}{i}" for i in range(len(lists)))])])
