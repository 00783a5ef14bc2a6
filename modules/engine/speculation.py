"""Takes into a pass the drafts that should save more time than they cost."""

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from modules.contracts.generation import GenerationRequest
from modules.grammar.diagnostics import SourceError
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable

MAX_HABITS = 32
MAX_REMEMBERED_TOKENS = 8192
_MAX_KINDS = 2048
_MAX_FIELDS = 512
_PRIOR_WEIGHT = 1.5  # In trials.
_FADING = 0.97  # So that a change of subject shows within some tens of trials.

Field = tuple[int, ...]  # The last forced tokens before a stretch of drawn ones, such as a JSON key.

_CONTEXT_PIECES = 8
_FIELD_TOKENS = 4
_MAX_DRAFT_TOKENS = 32
_MAX_PROMPT_TOKENS = 32_768  # Of its end, so that a search stays far cheaper than a pass.
_LONG_MATCH = 4
# Until something has been measured.
_CHANCE_BY_MATCH = (0.0, 0.2, 0.4, 0.55, 0.65)
_CHANCE_WITHIN_A_WORD = 0.7
_CHANCE_OF_CLOSING = 0.25

_NUM_SAMPLES = 5
# After this many passes a width is guessed again, so that one slow moment does not rule it out for good.
_LIFETIME_PASSES = 300


Key = TypeVar("Key", bound=Hashable)

_LEAST_CHANCE = 0.15
_CAUTION = 0.7  # The best of several estimates is too high, and the pass that is saved might have had a draft too.


# MERGED corpus: Text in which to look up what came next.


class CorpusMatch(NamedTuple):
    token_id: int
    num_pieces: int


class LookupCorpus:
    """Searched by bytes, since a word that is copied after a quote is cut into other tokens than after a space."""

    def __init__(self, table: TokenTable, tokens: Iterable[int] = ()) -> None:
        self._table = table
        self._text = bytearray()
        self._ends = array("i")
        self.tokens = array("i")
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token_id in tokens:
            self._text += self._table.vocabulary.written(token_id)
            self._ends.append(len(self._text))
            self.tokens.append(token_id)

    def follow(self, pieces: Sequence[bytes]) -> CorpusMatch | None:
        """The token after the latest place where the most of these pieces, counted from the last, stand in a row."""
        needle, num_matched, end = b"", 0, len(self._text) - 1
        for piece in reversed(pieces):
            needle = piece + needle
            if (start := self._text.rfind(needle, 0, max(0, end))) < 0:
                break
            num_matched, end = num_matched + 1, start + len(needle)
        if not num_matched:
            return None
        index = bisect_right(self._ends, end)
        token_id = self.tokens[index]
        if end > (self._ends[index - 1] if index else 0):
            token_id = self._table.token_spelled(bytes(self._text[end : self._ends[index]]))
        return CorpusMatch(token_id, num_matched) if token_id < self._table.vocabulary.width else None


# MERGED habits: What one user's replies under one constraint were like, and how often each kind of guess came true in them.  # noqa: E501


class DraftHistory:
    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._tallies: LRUCache[Hashable, tuple[float, float]] = LRUCache(_MAX_KINDS)
        self.replies = LookupCorpus(table)
        self.closers: LRUCache[Field, int] = LRUCache(_MAX_FIELDS)  # The token that last ended each field.

    def chance(self, kinds: Sequence[Hashable], prior: float) -> float:
        """The kinds run from broad to narrow, and each is the prior of the next."""
        for kind in kinds:
            hits, trials = self._tallies.get(kind, (0.0, 0.0))
            prior = (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)
        return prior

    def tally(self, kinds: Sequence[Hashable], came_true: bool) -> None:
        for kind in kinds:
            hits, trials = self._tallies.get(kind, (0.0, 0.0))
            self._tallies[kind] = hits * _FADING + came_true, trials * _FADING + 1

    def remember(self, reply: Sequence[int]) -> None:
        self.replies.extend(reply)
        if len(self.replies.tokens) > MAX_REMEMBERED_TOKENS:
            self.replies = LookupCorpus(self._table, self.replies.tokens[-MAX_REMEMBERED_TOKENS // 2 :])


class DraftHistories:
    """Never shared between users: the speed of a reply would tell one what another was told."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._habits: LRUCache[tuple[str, int], DraftHistory] = LRUCache(MAX_HABITS)

    def of(self, request: GenerationRequest) -> DraftHistory:
        key = request.settings.user, hash((request.constraint, request.calls and request.calls.constraint))
        with self._lock:
            return self._habits.setdefault(key, DraftHistory(self._table))


# MERGED drafter: Guesses one reply's next tokens from its prompt, from itself and from earlier replies.


class DraftStep(NamedTuple):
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
    def __init__(self, table: TokenTable, habits: DraftHistory, prompt: Sequence[int]) -> None:
        self._table = table
        self._habits = habits
        self._prompt = LookupCorpus(table, prompt[-_MAX_PROMPT_TOKENS:])
        self._own = LookupCorpus(table)
        self._spot = _Spot()
        self._guesses: list[_Guess] | None = None  # For that spot.

    def propose(self, matcher: Matcher | None, writes_forced: bool, least_chance: float, room: int) -> list[DraftStep]:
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

    def _steps(self, matcher: Matcher | None, writes_forced: bool, least_chance: float) -> Iterator[DraftStep]:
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
            yield DraftStep(tokens, chance)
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


# MERGED pass_costs: What a forward pass of each width has lately cost on this machine.


class PassCosts:
    """Kernels favour certain widths, so each is measured by itself, and the unknown ones lie on a line between."""

    def __init__(self, seconds_for_one_token: float) -> None:
        self._num_passes = 0
        self._samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._widths: list[int] = []
        self.record(1, seconds_for_one_token)

    def record(self, width: int, seconds: float) -> None:
        self._num_passes += 1
        self._last_seen[width] = self._num_passes
        samples = self._samples.setdefault(width, deque(maxlen=_NUM_SAMPLES))
        samples.append(seconds)
        self._seconds[width] = median_low(samples)
        for known in self._widths[1:-1]:  # The two ends hold the line up.
            if self._num_passes - self._last_seen[known] > _LIFETIME_PASSES:
                del self._samples[known], self._seconds[known], self._last_seen[known]
        self._widths = sorted(self._seconds)

    def seconds(self, width: int) -> float:
        index = bisect_left(self._widths, width)
        if index == len(self._widths):
            return self._seconds[self._widths[-1]] * width / self._widths[-1]
        below, above = self._widths[max(0, index - 1)], self._widths[index]
        if above <= width or below == above:
            return self._seconds[above]
        share = (width - below) / (above - below)
        return (1 - share) * self._seconds[below] + share * self._seconds[above]

    def seconds_at_worst(self, width: int) -> float:
        return max(self._samples.get(width) or [self.seconds(width)])

    def widest_within(self, seconds: float) -> int:
        """At the rate of the widest pass, since a token is cheapest there."""
        widest = self._widths[-1]
        return int(seconds * widest / max(self._seconds[widest], 1e-9))


# MERGED planner: Takes into a pass the drafts that should save more time than they cost.


def least_useful_chance(costs: PassCosts, width: int, num_replies: int) -> float:
    """Below this a guess cannot pay, and is not worth working out."""
    base = costs.seconds(width)
    cheapest = min((costs.seconds(width + extra) - base) / extra for extra in (1, 3, 7))
    return max(_LEAST_CHANCE, cheapest * num_replies / costs.seconds(num_replies))


def choose_drafts(
    proposals: Mapping[Key, Sequence[DraftStep]], costs: PassCosts, width: int, num_replies: int, num_spare_tokens: int
) -> dict[Key, list[int]]:
    """`width` is that of the pass without drafts, which `num_replies` share."""
    ranked = [(step, key) for key, steps in proposals.items() for step in steps]
    ranked.sort(key=lambda entry: -entry[0].chance)  # Stable, so each reply's steps stay in order.
    base, plain_pass = costs.seconds(width), costs.seconds(num_replies)
    num_added, saved, best_gain, num_taken = 0, 0.0, 0.0, 0
    for count, (step, _) in enumerate(ranked, 1):
        if (num_added := num_added + len(step.tokens)) > num_spare_tokens:
            break
        # A right step spares its reply's share of a later pass, and what its forced tokens would have added to that.
        later = plain_pass / num_replies + max(0, costs.seconds(num_replies + len(step.tokens) - 1) - plain_pass)
        saved += _CAUTION * step.chance * later
        if (gain := saved - (costs.seconds(width + num_added) - base)) > best_gain:
            best_gain, num_taken = gain, count
    drafts: dict[Key, list[int]] = {}
    for step, key in ranked[:num_taken]:
        drafts.setdefault(key, []).extend(step.tokens)
    return drafts
