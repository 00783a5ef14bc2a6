"""Guesses one reply's next tokens from its prompt, from itself and from earlier replies."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from modules.drafting.corpus import Corpus
from modules.drafting.habits import Field, Habits
from modules.grammar.diagnostics import SourceError
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable

_CONTEXT_PIECES = 8
_FIELD_TOKENS = 4
_MAX_DRAFT_TOKENS = 32
_MAX_PROMPT_TOKENS = 32_768  # Of its end, so that a search stays far cheaper than a pass.
_LONG_MATCH = 4
# Until something has been measured.
_CHANCE_BY_MATCH = (0.0, 0.2, 0.4, 0.55, 0.65)
_CHANCE_WITHIN_A_WORD = 0.7
_CHANCE_OF_CLOSING = 0.25


class Step(NamedTuple):
    tokens: list[int]  # A guess, and what the constraint forces after it.
    chance: float  # That it and all the steps before it are right.


class _Spot(NamedTuple):
    """A place in the reply."""

    pieces: tuple[bytes, ...] = ()  # The last ones.
    field: Field = ()
    num_drawn: int = 0  # In this field.


class _Guess(NamedTuple):
    token_id: int
    kinds: list[Hashable]
    prior: float


class Drafter:
    def __init__(self, table: TokenTable, habits: Habits, prompt: Sequence[int]) -> None:
        self._table = table
        self._habits = habits
        self._prompt = Corpus(table, prompt[-_MAX_PROMPT_TOKENS:])
        self._own = Corpus(table)
        self._spot = _Spot()
        self._guesses: list[_Guess] | None = None  # For that spot.

    def propose(self, matcher: Matcher | None, writes_forced: bool, least_chance: float, room: int) -> list[Step]:
        """Every step is one that the matcher allows. The matcher itself does not move."""
        steps, room = [], min(room, _MAX_DRAFT_TOKENS)
        try:
            for step in self._steps(matcher, writes_forced, least_chance):
                if (room := room - len(step.tokens)) < 0:
                    break
                steps.append(step)
        except SourceError:  # A limit of the matcher. If it bars the reply's own way too, the next draw says so.
            return []
        return steps

    def _steps(self, matcher: Matcher | None, writes_forced: bool, least_chance: float) -> Iterator[Step]:
        spot, guesses, chance, trial = self._spot, self._current_guesses(), 1.0, matcher
        while True:
            rated = [(chance * self._habits.chance(guess.kinds, guess.prior), guess.token_id) for guess in guesses]
            likely = (pair for pair in sorted(rated, reverse=True) if pair[0] >= least_chance)
            if not (best := next((pair for pair in likely if trial is None or trial.allows(pair[1])), None)):
                return
            chance, tokens = best[0], [best[1]]
            if trial:
                trial = trial.copy() if trial is matcher else trial
                tokens = _consumed(trial, best[1], writes_forced)
            if tokens[0] in self._table.vocabulary.stop_ids or (trial and trial.is_over):
                return  # No pass follows the end, so there is none to save.
            yield Step(tokens, chance)
            spot = self._after(spot, tokens[0], tokens[1:])
            guesses = self._guess(spot)

    def observe(self, drawn: int | None, forced: Sequence[int]) -> None:
        """Judges every guess that could have been made here, so learning costs no pass."""
        if drawn is not None:
            for guess in self._current_guesses():
                self._habits.tally(guess.kinds, guess.token_id == drawn)
            if forced:
                self._habits.closers[self._spot.field] = drawn
            self._own.extend([drawn])
        self._own.extend(forced)
        self._spot, self._guesses = self._after(self._spot, drawn, forced), None

    def finish(self) -> None:
        self._habits.remember(self._own.tokens)

    def _current_guesses(self) -> list[_Guess]:
        if self._guesses is None:
            self._guesses = self._guess(self._spot)
        return self._guesses

    def _after(self, spot: _Spot, drawn: int | None, forced: Sequence[int]) -> _Spot:
        added = map(self._table.vocabulary.written, forced if drawn is None else (drawn, *forced))
        pieces = (*spot.pieces, *added)[-_CONTEXT_PIECES:]
        if forced:
            return _Spot(pieces, tuple(forced[-_FIELD_TOKENS:]))
        return _Spot(pieces, spot.field, spot.num_drawn + (drawn is not None))

    def _guess(self, spot: _Spot) -> list[_Guess]:
        guesses = []
        # A field's text is looked for at the start of a word, since the prompt has no key before it.
        words = (b" ", *spot.pieces[-spot.num_drawn :]) if spot.field and spot.num_drawn else spot.pieces
        copied = self._prompt.follow(words)
        matches = {"prompt": copied, "own": self._own.follow(spot.pieces)}
        matches["earlier"] = self._habits.replies.follow(spot.pieces)
        for source, match in matches.items():
            if match:
                shape, length = self._shape(match.token_id), min(match.num_pieces, _LONG_MATCH)
                is_whole = match.num_pieces > spot.num_drawn > 0  # It reaches back to the start of the field.
                broad = (source, length, shape, is_whole)
                narrow = (source, spot.field, shape, is_whole, not spot.num_drawn)
                prior = _CHANCE_WITHIN_A_WORD if shape == "within" and is_whole else _CHANCE_BY_MATCH[length]
                guesses.append(_Guess(match.token_id, [broad, narrow, (narrow, match.token_id)], prior))
        if spot.num_drawn and (closer := self._habits.closers.get(spot.field)) is not None:
            # What the prompt goes on with tells whether the text that is being copied has ended.
            shape = self._shape(copied.token_id) if copied else "nothing"
            narrow_kind = ("closer", spot.field, shape)
            kinds: list[Hashable] = [("closer", shape), narrow_kind, (narrow_kind, copied and copied.token_id)]
            guesses.append(_Guess(closer, kinds, _CHANCE_OF_CLOSING))
        return guesses

    def _shape(self, token_id: int) -> str:
        piece = self._table.vocabulary.token_bytes[token_id]
        if piece[:1].isalnum() or not piece[:1].isascii():
            return "within"
        if piece[:1] == b" " and piece[1:2].isalnum():
            return "name" if piece[1:2].isupper() else "word"
        return "mark"


def _consumed(matcher: Matcher, token_id: int, with_forced: bool) -> list[int]:
    matcher.consume(token_id)
    forced = matcher.compute_forced_tokens() if with_forced else []
    for forced_id in forced:
        matcher.consume(forced_id)
    return [token_id, *forced]
