"""Proposes the draft tokens for speculative decoding.

A Drafter finds tokens that followed the same n-gram in the prompt, in the output so far or in the user's earlier
replies. A Draft is built of these, and of a draft model's guesses if there is one. DraftHistory estimates their
acceptance rate.
"""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from modules.contracts.generation import GenerationRequest
from modules.grammar.diagnostics import SourceError
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.sampling.guess import Guess

MAX_HISTORIES = 32
MAX_REMEMBERED_TOKENS = 8192
_MAX_CATEGORIES = 2048
_MAX_FIELDS = 512
_PRIOR_WEIGHT = 1.5  # The prior counts as this many trials.
_DECAY = 0.97  # Old trials fade, so that a change of subject shows within a few dozen tokens.

_MAX_NGRAM_TOKENS = 8
_FIELD_TOKENS = 4
MAX_DRAFT_TOKENS = 32
_MAX_PROMPT_TOKENS = 32_768  # Only the end of a prompt is searched, to stay far cheaper than a pass.
_LONG_MATCH = 4
# Acceptance rates to assume until some have been measured.
_PRIOR_BY_MATCH_LENGTH = (0.0, 0.2, 0.4, 0.55, 0.65)
_PRIOR_WITHIN_A_WORD = 0.7
_PRIOR_OF_CLOSING_TOKEN = 0.25
_PRIOR_OF_CONFIDENT_GUESS = 0.95
# A draft model's guesses are bucketed by its confidence, and by the n-gram's acceptance rate at the same position.
_CONFIDENCE_LEVELS = (0.4, 0.6, 0.8, 0.95)
NGRAM_LEVELS = (0.15, 0.45, 0.7, 0.9)

# A field is a run of sampled tokens, identified by the forced tokens before it, such as a JSON key.
_Field = tuple[int, ...]


class DraftStep(NamedTuple):
    tokens: list[int]  # A draft token, and the forced tokens after it.
    acceptance: float  # The probability that this step and all before it are accepted.


class _DraftContext(NamedTuple):
    """The end of the output, from which the next token is predicted."""

    pieces: tuple[bytes, ...] = ()  # The bytes of the last tokens.
    field: _Field = ()
    num_sampled: int = 0  # The number of tokens sampled in this field so far.


class _DraftCandidate(NamedTuple):
    """A possible draft token, with the categories under which its acceptance rate is counted."""

    token_id: int
    categories: list[Hashable]
    prior: float


class _RatedToken(NamedTuple):
    rate: float
    token_id: int


class _WeighedGuess(NamedTuple):
    alone: _DraftCandidate  # Tracks the draft model's own accuracy, whatever the n-gram proposed.
    # The model's token and the n-gram's, with priors that depend on whether the two agree.
    candidates: list[_DraftCandidate]


class Drafter:
    """Finds one request's candidates for draft tokens, and learns from the tokens that are sampled."""

    def __init__(self, table: TokenTable, history: "DraftHistory", prompt: Sequence[int]) -> None:
        self.table = table
        self.history = history
        self._prompt = NgramIndex(table, prompt[-_MAX_PROMPT_TOKENS:])
        self._output = NgramIndex(table)
        self.context = _DraftContext()
        self.guesses: dict[tuple[int, ...], _WeighedGuess] = {}  # Keyed by the draft tokens that precede the guess.
        self._last_closing_token: int | None = None  # The guess for a field that has not been seen before.
        self._candidates: list[_DraftCandidate] | None = None  # Cached for `context`.

    @property
    def changing_parts(self) -> list[object]:
        return [self, self._output]

    def observe(self, sampled: int | None, forced: Sequence[int]) -> None:
        """Records whether each candidate would have been accepted, so rates are learned even without drafts."""
        if sampled is not None:
            guessed = [guess.alone, *guess.candidates] if (guess := self.guesses.get(())) else []
            for candidate in (*self.current_candidates(), *guessed):
                self.history.record(candidate.categories, candidate.token_id == sampled)
            if forced:
                self.history.closing_tokens[self.context.field] = self._last_closing_token = sampled
            self._output.extend([sampled])
        self._output.extend(forced)
        if self.guesses:
            added = tuple(forced) if sampled is None else (sampled, *forced)
            self.guesses = {path[len(added) :]: g for path, g in self.guesses.items() if path[: len(added)] == added}
        self.context, self._candidates = self.after(self.context, sampled, forced), None

    def forget_earlier_replies(self) -> None:
        self.history, self._candidates = DraftHistory(self.table), None

    def finish(self) -> None:
        self.history.remember(self._output.tokens)

    def current_candidates(self) -> list[_DraftCandidate]:
        if self._candidates is None:
            self._candidates = self.find_candidates(self.context)
        return self._candidates

    def after(self, context: _DraftContext, sampled: int | None, forced: Sequence[int]) -> _DraftContext:
        added = map(self.table.vocabulary.written, forced if sampled is None else (sampled, *forced))
        pieces = (*context.pieces, *added)[-_MAX_NGRAM_TOKENS:]
        if forced:
            return _DraftContext(pieces, tuple(forced[-_FIELD_TOKENS:]))
        return _DraftContext(pieces, context.field, context.num_sampled + (sampled is not None))

    def find_candidates(self, context: _DraftContext) -> list[_DraftCandidate]:
        candidates = []
        # Search the prompt for the field's text after a space, since there it has no JSON key before it.
        words = (
            (b" ", *context.pieces[-context.num_sampled :]) if context.field and context.num_sampled else context.pieces
        )
        copied = self._prompt.lookup(words)
        matches = {"prompt": copied, "output": self._output.lookup(context.pieces)}
        matches["earlier"] = self.history.replies.lookup(context.pieces)
        for source, match in matches.items():
            if match:
                token_class, length = self._token_class(match.token_id), min(match.num_pieces, _LONG_MATCH)
                is_whole = match.num_pieces > context.num_sampled > 0  # The match covers the field from its start.
                broad = (source, length, token_class, is_whole)
                narrow = (source, context.field, token_class, is_whole, not context.num_sampled)
                prior = (
                    _PRIOR_WITHIN_A_WORD if token_class == "subword" and is_whole else _PRIOR_BY_MATCH_LENGTH[length]
                )
                candidates.append(_DraftCandidate(match.token_id, [broad, narrow, (narrow, match.token_id)], prior))
        closing_token = self.history.closing_tokens.get(context.field, self._last_closing_token)
        if context.num_sampled and closing_token is not None:
            # The prompt's next token hints at whether the text being copied has ended.
            token_class = self._token_class(copied.token_id) if copied else "nothing"
            narrow_category = ("closing", context.field, token_class)
            categories: list[Hashable] = [
                ("closing", token_class),
                narrow_category,
                (narrow_category, copied and copied.token_id),
            ]
            candidates.append(_DraftCandidate(closing_token, categories, _PRIOR_OF_CLOSING_TOKEN))
        return candidates

    def _token_class(self, token_id: int) -> str:
        piece = self.table.vocabulary.token_bytes[token_id]
        if piece[:1].isalnum() or not piece[:1].isascii():
            return "subword"
        if piece[:1] == b" " and piece[1:2].isalnum():
            return "capitalized word" if piece[1:2].isupper() else "word"
        return "punctuation"


class Draft:
    """One request's draft for the next pass. It grows a step at a time, and only by tokens that the matcher allows."""

    def __init__(
        self, drafter: Drafter, matcher: Matcher | None, with_forced: bool, min_acceptance: float, max_tokens: int
    ) -> None:
        self.history = drafter.history
        self.steps: list[DraftStep] = []
        self.tokens: list[int] = []
        self.acceptance = 1.0
        # Positioned after `tokens`. It is copied first, so the request's matcher never advances.
        self.matcher = matcher
        self.is_open = max_tokens > 0
        self._drafter = drafter
        self._with_forced = with_forced
        self._min_acceptance = min_acceptance
        self._max_tokens = min(max_tokens, MAX_DRAFT_TOKENS)
        self._context = drafter.context
        self._ngram = self._best(drafter.current_candidates(), NGRAM_LEVELS[0])

    @property
    def ngram_rate(self) -> float:
        """The acceptance rate of the n-gram lookup's next token."""
        return self._ngram.rate if self._ngram else 0.0

    @property
    def ngram_level(self) -> int:
        return bisect_right(NGRAM_LEVELS, self.ngram_rate)

    @property
    def has_guess(self) -> bool:
        """Whether the draft model has already guessed the next token, perhaps for an earlier draft."""
        return tuple(self.tokens) in self._drafter.guesses

    def weigh(self, guess: Guess) -> float:
        """Weighs a draft model's guess at the next token against the n-gram's. Returns the better one's rate."""
        level = bisect_right(_CONFIDENCE_LEVELS, guess.confidence)
        alone = _DraftCandidate(guess.token_id, [("model", level)], _PRIOR_OF_CONFIDENT_GUESS * guess.confidence)
        own, other = self._rate(alone), self.ngram_rate
        if self._ngram is None or self._ngram.token_id == guess.token_id:
            priors = {"agreed": (guess.token_id, 1 - (1 - own) * (1 - other))}
        else:  # At most one of them is right.
            total = max(1 - own * other, 1e-9)
            priors = {"model": (guess.token_id, own * (1 - other) / total)}
            priors["n-gram"] = (self._ngram.token_id, other * (1 - own) / total)
        weighed = [
            _DraftCandidate(i, [(source, level, self.ngram_level)], prior) for source, (i, prior) in priors.items()
        ]
        self._drafter.guesses[tuple(self.tokens)] = _WeighedGuess(alone, weighed)
        return max(map(self._rate, weighed))

    def extend(self) -> None:
        """Adds the likeliest step, or closes the draft."""
        guess = self._drafter.guesses.get(tuple(self.tokens))
        best = self._best(guess.candidates, self._min_acceptance) if guess else self._ngram
        self.is_open = False
        if not best or (acceptance := self.acceptance * best.rate) < self._min_acceptance:
            return
        tokens = [best.token_id]
        if self.matcher:
            self.matcher = self.matcher if self.steps else self.matcher.copy()
            try:
                tokens = _advance(self.matcher, best.token_id, self._with_forced)
            except SourceError:  # A limit of the matcher. If the real output hits it too, sampling reports it.
                return
        is_last = tokens[0] in self._drafter.table.vocabulary.stop_ids or (self.matcher and self.matcher.is_over)
        if is_last or len(self.tokens) + len(tokens) > self._max_tokens:
            return  # The reply's last token is not worth drafting, because no pass follows it.
        self.steps.append(DraftStep(tokens, acceptance))
        self.tokens += tokens
        self.acceptance, self.is_open = acceptance, len(self.tokens) < self._max_tokens
        self._context = self._drafter.after(self._context, tokens[0], tokens[1:])
        self._ngram = self._best(self._drafter.find_candidates(self._context), NGRAM_LEVELS[0])

    def complete(self) -> list[DraftStep]:
        while self.is_open:
            self.extend()
        return self.steps

    def _rate(self, candidate: _DraftCandidate) -> float:
        return self.history.acceptance_rate(candidate.categories, candidate.prior)

    def _best(self, candidates: Iterable[_DraftCandidate], min_rate: float) -> _RatedToken | None:
        rated = sorted((_RatedToken(self._rate(each), each.token_id) for each in candidates), reverse=True)
        likely = (each for each in rated if each.rate >= min(min_rate, self._min_acceptance))
        try:
            return next((each for each in likely if self.matcher is None or self.matcher.allows(each.token_id)), None)
        except SourceError:  # The matcher hit a limit, as in `extend`.
            return None


def _advance(matcher: Matcher, token_id: int, with_forced: bool) -> list[int]:
    matcher.consume(token_id)
    forced = matcher.compute_forced_tokens() if with_forced else []
    for forced_id in forced:
        matcher.consume(forced_id)
    return [token_id, *forced]


class _NgramMatch(NamedTuple):
    token_id: int
    num_pieces: int


class NgramIndex:
    """An n-gram index that matches bytes, since a word is tokenized differently after a quote than after a space."""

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

    def lookup(self, pieces: Sequence[bytes]) -> _NgramMatch | None:
        """The token that follows the latest occurrence of the longest suffix of `pieces`."""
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
        return _NgramMatch(token_id, num_matched) if token_id < self._table.vocabulary.width else None


class DraftHistory:
    """One user's earlier replies under one constraint, and the acceptance rate of each category of candidate."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._counts: LRUCache[Hashable, tuple[float, float]] = LRUCache(_MAX_CATEGORIES)
        self.replies = NgramIndex(table)
        self.closing_tokens: LRUCache[_Field, int] = LRUCache(_MAX_FIELDS)  # The token that last ended each field.

    def acceptance_rate(self, categories: Sequence[Hashable], prior: float) -> float:
        """The categories run from broad to narrow, and the estimate for each is the prior of the next."""
        for category in categories:
            hits, trials = self._counts.get(category, (0.0, 0.0))
            prior = (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)
        return prior

    def record(self, categories: Sequence[Hashable], was_accepted: bool) -> None:
        for category in categories:
            hits, trials = self._counts.get(category, (0.0, 0.0))
            self._counts[category] = hits * _DECAY + was_accepted, trials * _DECAY + 1

    def remember(self, reply: Sequence[int]) -> None:
        self.replies.extend(reply)
        if len(self.replies.tokens) > MAX_REMEMBERED_TOKENS:
            self.replies = NgramIndex(self._table, self.replies.tokens[-MAX_REMEMBERED_TOKENS // 2 :])


class DraftHistories:
    """One history for each user and constraint. A shared one would leak users' replies through timing."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._histories: LRUCache[tuple[str, int], DraftHistory] = LRUCache(MAX_HISTORIES)

    def for_request(self, request: GenerationRequest) -> DraftHistory:
        key = request.settings.user, hash((request.constraint, request.calls and request.calls.constraint))
        with self._lock:
            return self._histories.setdefault(key, DraftHistory(self._table))
