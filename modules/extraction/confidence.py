"""Reads a JSON reply token by token, and attributes each token's probability to the value that it decided.

Probabilities are renormalized over the tokens that the constraint allowed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from modules.contracts.generation import Scoring, TokenScore
from modules.grammar.json_cursor import Effect, JsonCursor, Mode

SCORING = Scoring(num_top=8, with_odds=True, skips_forced=True)


class UnchosenToken(NamedTuple):
    """A token that the model did not choose."""

    pointer: str  # The JSON pointer of the string, or for a key, of its object.
    is_key: bool
    start: bytes  # How the string would then have begun.
    probability: float
    is_first: bool  # It would have been the string's first token.


class ReplyProbabilities:
    def __init__(self, scores: Sequence[TokenScore]) -> None:
        # By pointer: the joint probability of the value's presence, key and content.
        self.values: dict[str, float] = {}
        self.endings: dict[str, float] = {}  # By pointer: the probability that an object or list ends where it did.
        self.alternatives: list[UnchosenToken] = []
        cursor, pending, written = JsonCursor(), 1.0, b""
        for score in (score for score in scores if score.role == "text"):
            piece, shares = score.token.piece, _shares(score)
            chosen, outcomes = _outcome(cursor, piece), {other: _outcome(cursor, other) for other in shares}
            # A token that is a prefix or an extension of the chosen one counts as the same choice.
            others = {other for other in shares if not (piece.startswith(other) or other.startswith(piece))}
            share = 1 - sum(shares[other] for other in others)
            self.alternatives += filter(None, (_unchosen(outcomes[other], written, shares[other]) for other in others))
            if chosen.value is None:
                pending *= share
            else:  # A token that ends a value also says whether another follows.
                alike = share + sum(shares[other] for other in others if outcomes[other].content == chosen.content)
                self.values[chosen.value] = self.values.get(chosen.value, 1.0) * pending * alike
                pending = share / alike if alike else 1.0
            for ended in chosen.ended:
                self.endings[ended] = 1 - sum(shares[other] for other in others if ended not in outcomes[other].ended)
            was_open = cursor.mode in (Mode.KEY, Mode.STRING) and b'"' not in piece
            cursor.advance(piece)
            is_open = cursor.mode in (Mode.KEY, Mode.STRING)
            written = written + piece if was_open else piece.rpartition(b'"')[2] if is_open else b""


def text_probability(scores: Sequence[TokenScore]) -> float:
    return math.prod(_shares(score).get(score.token.piece, 1.0) for score in scores)


def _unchosen(outcome: "_Outcome", written: bytes, probability: float) -> UnchosenToken | None:
    if outcome.key:
        return UnchosenToken(outcome.container, True, written + outcome.key, probability, not written)
    start = written + outcome.content[0].removeprefix(b'"')
    return (
        UnchosenToken(outcome.value, False, start, probability, not written)
        if outcome.value is not None and start
        else None
    )


class _Outcome(NamedTuple):
    """What a token does at a place in a JSON text."""

    value: str | None  # The first value that it writes to or ends.
    content: tuple[bytes, bool]  # What it adds to that value, and whether it ends it.
    key: bytes | None  # What it adds to a key, with the closing quote.
    container: str  # The object of that key.
    ended: tuple[str, ...]  # The objects and lists that it closes.


def _outcome(start: JsonCursor, piece: bytes) -> _Outcome:
    cursor, value, content, is_ended, key, container, ended = start.copy(), None, b"", False, None, "", []
    for byte in piece:
        mode, inner = cursor.mode, cursor.container.path
        if mode is Mode.WORD and not cursor.continues_word(byte) and value in (None, cursor.value.path):
            value, is_ended = cursor.value.path, True
        effect = cursor.step(byte)
        if mode is Mode.KEY:
            key, container = (key or b"") + bytes([byte]), inner
        elif mode is not Mode.STRING and byte in b"]}":
            ended.append(inner)
            if effect is Effect.WRITES and value is None:
                value, content, is_ended = inner, bytes([byte]), True
        elif effect in (Effect.WRITES, Effect.CLOSES) and value in (None, cursor.value.path):
            is_ended = mode is Mode.STRING and cursor.mode is not Mode.STRING
            value, content = cursor.value.path, content + bytes([byte]) * (not is_ended)
        elif mode is Mode.BEFORE_VALUE and cursor.mode is Mode.STRING and value is None:
            value, content = cursor.value.path, b'"'  # It chose a string, and not null.
    return _Outcome(value, (content, is_ended), key, container, tuple(ended))


def _shares(score: TokenScore) -> dict[bytes, float]:
    """The probabilities of the top allowed tokens, renormalized. Empty for a forced token."""
    allowed = {odds.piece: odds.before for odds in score.odds if odds.fits}
    total = sum(allowed.values())
    return {piece: p / total for piece, p in allowed.items()} if total and score.origin != "forced" else {}
