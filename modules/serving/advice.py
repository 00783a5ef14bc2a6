"""Rewrites the advice in an error or warning, so that it names only the controls that its reader has.

Messages are written for the owner at the command line: the cause, then what anyone can do, then what only the owner
can. They cross processes and are stored as plain text, so they are rewritten only when shown.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Text quoted from a user is in quotes or braces, or on an indented line. It is never matched or rewritten.
_USERS_WORDS = re.compile(r"""(?<!\w)'[^'\n]*'(?!\w)|"[^"\n]*"|“[^”\n]*”|\{[^{}\n]*\}|^ {4}.*""", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=\.) +|\n")
_START, _END = r"(?<![\w/\\.$=-])", r"(?![\w/-]|\.\w)"  # No match inside a path, a JSON pointer or a file name.
_FLAG = rf"{_START}--[a-z][a-z0-9-]*{_END}"
_NAME = rf"{_FLAG}|{_START}(?:[a-z]+(?:_[a-z0-9]+)+|/v1/[a-z]+){_END}"  # Also an API's field or route.
_COMMAND = r"\b[Rr]un:|scripts/start\.py|\bpip install\b|\brequirements\.txt"
_OWNERS_TAB = r"\b(?:Models|Train|Extensions|Users) tab\b"
_CLAUSE_START = r"(?:^|(?<=[,;:] )|(?<= or )|(?<= and ))"
_CLAUSE_END = re.compile(r"[.,;:]|$| (?:or|and|if|for|to) ")
_OWNERS_ALONE = re.compile(
    rf"{_OWNERS_TAB}|{_COMMAND}|--verbose\b|{_CLAUSE_START}(?i:(?:un)?load (?:an?|one|it|the))\b"
)
_LOAD_FIELDS = ("ctx_size", "served_model")
# Errors that name these flags come before the caller is identified, and mostly reach an owner who is setting the server
# up.
_SETUP_FLAGS = ("--allowed-hosts", "--allowed-origins")
_VERBS = (
    "add|allow|ask|change|check|choose|convert|correct|download|fetch|give|install|leave|load|lower|make|merge|move"
    "|name|pass|put|raise|read|run|set|start|stop|switch|try|unload|update|use"
)
_ADVICE = re.compile(rf"{_CLAUSE_START}(?:{_VERBS})\b", re.IGNORECASE)
_ALTERNATIVE_TO_A_TAB = re.compile(rf"{_OWNERS_TAB}(?P<rest>,? or .*(?:{_FLAG}|{_COMMAND}).*?)\.?$")
_VALUE = r"\d[\d,.]*\d|\d|none|auto|cpu|b?float\d+|fp16|q\d|transformers|llama\.cpp|exllamav\d|doubled|backslash"
_MENTION = re.compile(rf"(?:\b(?P<verb>(?i:add|pass|use|set)) )?(?P<name>{_NAME})(?: (?P<value>{_VALUE})\b)?")
_ASK = "ask the server's owner."


class Control(NamedTuple):
    """What the page has in place of a flag, or of an API's field or route."""

    words: str  # Usually its label, in quotes.
    place: str = ""  # Such as "in the Models tab".
    is_owners: bool = False
    verb: str = "tick"  # Replaces the "add" of "add --flag".


def for_guest(message: str, controls: Mapping[str, Control]) -> str:
    """Puts "ask the server's owner" in place of the advice that a guest, who has `controls`, cannot follow."""
    kept, has_asked = "", False
    for gap, sentence in _sentences(message):
        plain = _without_users_words(sentence)
        names = [name for name in re.finditer(_NAME, plain) if _is_owners(name[0], controls)]
        action = _OWNERS_ALONE.search(plain)
        if not (names or action):
            kept += gap + sentence
        elif not has_asked:
            first = min(match.start() for match in [*names, action] if match)
            starts = [verb.start() for verb in _ADVICE.finditer(plain) if verb.start() <= first]
            if has_asked := bool(starts or (action and kept)):
                lead = sentence[: starts[-1]] if starts else ""
                kept += gap + (lead + _ASK if lead else _ASK.capitalize())
            else:  # The sentence states a cause, which must not be lost.
                kept += gap + _as_settings(sentence, names)
    return kept


def for_page(message: str, controls: Mapping[str, Control]) -> str:
    """Names the page's controls in place of the flags, fields and routes that do the same."""
    return "".join(gap + _naming(_without_alternative(sentence), controls) for gap, sentence in _sentences(message))


def _is_owners(name: str, controls: Mapping[str, Control]) -> bool:
    if name in controls:
        return controls[name].is_owners
    return name in _LOAD_FIELDS or (name.startswith("--") and name not in _SETUP_FLAGS)


def _as_settings(sentence: str, names: list[re.Match[str]]) -> str:
    for name in reversed(names):
        sentence = f"{sentence[: name.start()]}“{name[0].removeprefix('--')}”{sentence[name.end() :]}"
    return sentence


def _without_alternative(sentence: str) -> str:
    """Drops the command-line alternative from a sentence that points to a tab."""
    match = _ALTERNATIVE_TO_A_TAB.search(_without_users_words(sentence))
    return f"{sentence[: match.start('rest')]}." if match else sentence


def _naming(sentence: str, controls: Mapping[str, Control]) -> str:
    mentions = [match for match in _MENTION.finditer(_without_users_words(sentence)) if match["name"] in controls]
    places = set()
    for mention in reversed(mentions):  # A tab or other place is named once, after the last of its controls.
        control = controls[mention["name"]]
        words = _phrase(control, mention["verb"], mention["value"])
        if control.place and control.place not in places:
            ends_clause = _CLAUSE_END.match(sentence, mention.end())
            words += f" {control.place}" if ends_clause else f" ({control.place})"
        places.add(control.place)
        sentence = sentence[: mention.start()] + words + sentence[mention.end() :]
    return sentence


def _phrase(control: Control, verb: str | None, value: str | None) -> str:
    if not verb:
        return f"{control.words} set to {value}" if value else control.words
    own_verb = "set" if value else control.verb if verb.lower() in ("add", "pass") else verb
    phrase = f"{own_verb.capitalize() if verb.istitle() else own_verb} {control.words}"
    return f"{phrase} to {value}" if value else phrase


def _sentences(message: str) -> Iterator[tuple[str, str]]:
    """Yields the white space before each sentence, and the sentence."""
    gap, start = "", 0
    for end in _SENTENCE_END.finditer(_without_users_words(message)):
        yield gap, message[start : end.start()]
        gap, start = end[0], end.end()
    yield gap, message[start:]


def _without_users_words(text: str) -> str:
    """Masks the text quoted from a user. The length stays the same, so positions also hold in the original."""
    return _USERS_WORDS.sub(lambda match: "□" * len(match[0]), text)
