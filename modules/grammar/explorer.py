"""Explores a constraint without a model: whether a text matches, what may follow it, and random examples."""

import json
import random
import re
from collections.abc import Sequence

from modules.contracts.constraints import CompiledConstraint, Constraint, ConstraintKind
from modules.grammar import charsets
from modules.grammar.compiler import compile_constraint, find_violation
from modules.grammar.diagnostics import Continuations, MatchResult, refuse
from modules.grammar.earley import ChartTooLargeError, Column, next_characters, plain_character, start_chart
from modules.grammar.endings import find_ending
from modules.grammar.ir import Text
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable

_ASCII = ((0, 0x7F),)
_READABLE = ((0x20, 0x7E),)
_LETTERS = ((ord("a"), ord("z")),)
_WORDS = ("amber", "bright", "cloud", "fox", "garden", "lantern", "moss", "north", "quiet", "river", "stone", "tea")
_WORD_CHANCE = 0.7
_BACKSLASH = charsets.of("\\")
_NUM_FREE_STEPS = (0, 10, 20, 40, 80)
_MAX_EXAMPLE_CHARACTERS = 5000
_ATTEMPTS_PER_EXAMPLE = 5
_MAX_SINGLE_CHARACTERS = 20
_MAX_EXTENDED_SUGGESTIONS = 100
_MAX_FORCED_BYTES = 200
_MAX_SHOWN_CHARACTERS = 40
_STRING = re.compile(r'(?P<string>"(?>[^"\\]|\\.)*+")(?P<colon>:)?')


def judge_texts(constraint: Constraint, compiled: CompiledConstraint, texts: Sequence[str]) -> list[MatchResult]:
    """Whether each text is complete, a valid prefix or invalid, and for a schema whether it is valid as JSON."""
    matcher = Matcher(TokenTable.of_bytes(), compiled)
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return [_judge_json(constraint, matcher, text) for text in texts]
    return [MatchResult(matcher.match(text)) for text in texts]


def continuations(constraint: Constraint, text: str) -> Continuations:
    """What may follow the text. That is nothing if the text is already invalid."""
    return _continuations(*_start_parsers(compile_constraint(constraint, with_guide=True)), text)


def suggestions(compiled: CompiledConstraint, text: str) -> Continuations:
    """Continuations for a menu: a small character set is listed, and each text includes what is forced after it."""
    matcher, start = _start_parsers(compiled)
    texts, characters, may_end = _continuations(matcher, start, text)
    if sum(high - low + 1 for low, high in characters) <= _MAX_SINGLE_CHARACTERS:
        texts, characters = [*texts, *(chr(code) for low, high in characters for code in range(low, high + 1))], ()
    longer = [each + _forced_after(matcher, each) for each in texts[:_MAX_EXTENDED_SUGGESTIONS]]
    return Continuations(sorted({*longer, *texts[_MAX_EXTENDED_SUGGESTIONS:]}), characters, may_end)


def examples(constraint: Constraint, count: int, seed: int | None = None) -> list[str]:
    """Up to `count` different sentences, each of which the constraint accepts."""
    matcher, start = _start_parsers(compile_constraint(constraint, with_guide=True))
    rng = random.Random(seed)
    found: dict[str, None] = {}
    for _ in range(count * _ATTEMPTS_PER_EXAMPLE):
        try:
            text = _random_sentence(matcher.copy(), start, rng)
        except ChartTooLargeError:
            continue
        if text is not None and not find_violation(constraint, text):
            found[text] = None
        if len(found) == count:
            break
    return list(found)


def _judge_json(constraint: Constraint, matcher: Matcher, text: str) -> MatchResult:
    from modules.grammar.schema.validation import read_instance  # noqa: PLC0415  # Only a schema needs its imports.

    verdict, violation = matcher.match(text), find_violation(constraint, text)
    if verdict.status == "complete":
        return MatchResult(verdict._replace(status="invalid") if violation else verdict, violation, not violation)
    try:
        value = read_instance(text)
    except (ValueError, RecursionError):  # The text is not JSON, and the verdict already says where.
        return MatchResult(verdict, is_valid=False)
    if violation:
        return MatchResult(verdict, violation, is_valid=False)
    # The round trip through bytes escapes any lone surrogate.
    usual = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return MatchResult(verdict, None, True, _difference(constraint, matcher, usual))


def _difference(constraint: Constraint, matcher: Matcher, usual: str) -> str:
    """Why the masks would not write a valid value. `usual` is that value in the layout that they do write."""
    status, offset = matcher.match(usual)
    if status == "complete":
        lines = "has no blank lines" if constraint.indent_json else "is on one line"
        return (
            f"Only its layout differs. A reply {lines}, with a space after each comma and colon and nothing around it."
        )
    key = next((each for each in _STRING.finditer(usual) if each["colon"] and each.end() > offset), None)
    if key and key.start() - len(", ") <= offset:
        return (
            f"A reply would not have the key {key['string'][:_MAX_SHOWN_CHARACTERS]} there. It has only the keys that "
            "the schema names, and keeps their order where all are required."
        )
    shown = usual[max(0, offset - _MAX_SHOWN_CHARACTERS) : offset + 1]
    return f"A reply would spell a value in another way, or leave it out, at the end of: {shown}"


def _forced_after(matcher: Matcher, text: str) -> str:
    ahead, forced = matcher.copy(), b""
    ahead.consume_bytes(text.encode())
    while len(forced) < _MAX_FORCED_BYTES and not ahead.is_accepting and len(steps := ahead.compute_next_bytes()) == 1:
        forced += steps[0]
        ahead.consume_bytes(steps[0])
    return forced[:_MAX_FORCED_BYTES].decode(errors="ignore")


def _continuations(matcher: Matcher, start: Column, text: str) -> Continuations:
    """Moves the matcher past the text."""
    data = text.encode()
    try:
        column = start.after(text) if matcher.consume_bytes(data) == len(data) else None
    except ChartTooLargeError:
        refuse("The grammar can read this text in too many ways to list what may follow.")
    if column is None:
        return Continuations([], (), may_end=False)
    texts: set[str] = set()
    ranges: list[charsets.Range] = []
    for node, dot, origin in column.scans:
        if isinstance(node, Text):
            rest = node.text[dot:].encode()
            texts.add(rest[: matcher.try_bytes(rest)[0]].decode(errors="ignore"))
        else:
            ranges += next_characters((node, dot, origin))
    offered = charsets.from_ranges(ranges)
    rejected = "".join(chr(code) for code in range(0x80) if not matcher.try_bytes(bytes([code]))[0])
    allowed = charsets.intersection(offered, charsets.complement(charsets.of(rejected)))
    if not any(matcher.try_bytes(bytes([byte]))[0] for byte in range(0xC2, 0xF5)):
        allowed = charsets.intersection(allowed, _ASCII)
    return Continuations(sorted(texts - {""}), allowed, matcher.is_accepting)


def _start_parsers(compiled: CompiledConstraint) -> tuple[Matcher, Column]:
    if compiled.token_terminals:
        refuse(
            "A grammar with token terminals cannot be explored, since that works on characters alone.",
            compiled.token_terminals[0].position,
        )
    if (start := start_chart(compiled.guide)) is None:
        refuse("The grammar has too many ways to begin to be explored.")
    return Matcher(TokenTable.of_bytes(), compiled), start


def _random_sentence(matcher: Matcher, column: Column, rng: random.Random) -> str | None:
    """Takes some random steps through the grammar, then a short ending."""
    text, num_free = "", rng.choice(_NUM_FREE_STEPS)
    for _ in range(num_free):
        if not column.scans or (column.is_complete and rng.random() < 0.1):
            break
        step = _random_step(column, text, rng)
        if matcher.try_bytes(step.encode())[0] == len(step.encode()) and (reached := column.after(step)):
            matcher.consume_bytes(step.encode())
            text, column = text + step, reached
    ending = find_ending(column, matcher, b"", _MAX_EXAMPLE_CHARACTERS)
    return None if ending is None else text + ending


def _random_step(column: Column, text: str, rng: random.Random) -> str:
    """Uses a word where free text is allowed, and avoids escapes, so that the example stays readable."""
    is_after_word = text.endswith(_WORDS)
    scans = [item for item in column.scans if next_characters(item) != _BACKSLASH] or column.scans
    others = [item for item in scans if isinstance(item[0], Text) or not _takes_letters(next_characters(item))]
    if len(others) < len(scans) and (not others or rng.random() < _WORD_CHANCE):
        word = " " * is_after_word + rng.choice(_WORDS)
        if column.after(word):
            return word
    item = rng.choice(others if others and is_after_word else scans)
    return item[0].text[item[1] :] if isinstance(item[0], Text) else _random_character(next_characters(item), rng)


def _takes_letters(charset: charsets.CharSet) -> bool:
    return charsets.intersection(charset, _LETTERS) == _LETTERS


def _random_character(charset: charsets.CharSet, rng: random.Random) -> str:
    letters = charsets.intersection(charset, _LETTERS)
    ranges = letters if letters and rng.random() < 0.8 else charsets.intersection(charset, _READABLE) or charset
    character = chr(rng.randint(*rng.choice(ranges)))
    return character if character.isprintable() else plain_character(charset)
