"""Log-probabilities: the few that are picked out on the device, and the scores that a reply makes of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modules.contracts.generation import Candidate, Odds, Origin, Scoring, TokenScore
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.masks import TokenMask
from modules.sampling.samplers import sanitize
from modules.sampling.transfers import Download

LOWEST_LOGPROB = -9999.0  # JSON has no -infinity.


class RowLogprobs(NamedTuple):
    best_id: int
    top_ids: list[int]
    own: dict[int, float]  # The model's, for every id here and for the token in question.
    # For odds: the likeliest after the mask and the samplers, and what those made of every id in `own`.
    leading_ids: list[int]
    final: dict[int, float]


class DrawLogprobs(NamedTuple):
    """The room that the constraint left for a drawn token."""

    fitting: TokenMask | None  # What the constraint allowed, whatever the settings ban. None if there was none.
    had_rivals: bool
    is_greedy: bool


def pick_logprobs(
    logits: Tensor, token_ids: Tensor, num_top: int, final_scores: Tensor | None, download: Download
) -> Callable[[], list[RowLogprobs]]:
    """For a batch of rows and a column of ids. The result can be called once the download is done."""
    num_top = min(num_top, logits.shape[1])
    tables = [_logprobs(rows) for rows in (logits, final_scores) if rows is not None]
    ids = torch.cat([token_ids, tables[0].argmax(1, keepdim=True), *(t.topk(num_top).indices for t in tables)], 1)
    parts = [download.add(part) for part in (ids, *(table.gather(1, ids) for table in tables))]

    def read(ids: list[int], own: list[float], final: Sequence[float] = ()) -> RowLogprobs:
        top_ids, leading_ids = ids[2 : 2 + num_top], ids[2 + num_top :]
        own_by_id, final_by_id = (dict(zip(ids, values, strict=False)) for values in (own, final))
        return RowLogprobs(ids[1], top_ids, own_by_id, leading_ids, final_by_id)

    return lambda: list(map(read, *(part() for part in parts)))


class Scorer:
    """Scores one sequence's tokens in order."""

    def __init__(self, scoring: Scoring, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self.scoring = scoring
        self.num_done = 0 if scoring.with_prompt else num_prompt_tokens
        self.text_indexes: set[int] = set()
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens

    def score(self, token_id: int, logprobs: RowLogprobs | None, choice: DrawLogprobs | None = None) -> TokenScore:
        """The very first token has no logits, and a forced one no choice."""
        index, self.num_done = self.num_done, self.num_done + 1
        if logprobs is None:
            return TokenScore(self._candidate(token_id, None), (), "prompt")
        top = tuple(self._candidate(i, logprobs.own[i]) for i in logprobs.top_ids)
        # A prompt may hold an id that has an embedding but no logit.
        token = self._candidate(token_id, logprobs.own.get(token_id, LOWEST_LOGPROB))
        if index < self._num_prompt_tokens:
            return TokenScore(token, top, "prompt")
        origin = _origin(logprobs.best_id, choice)
        odds = self._odds(token_id, logprobs, choice) if self.scoring.with_odds else ()
        if index in self.text_indexes:
            return TokenScore(token, top, "text", origin, odds)
        return TokenScore(token, top, "stop" if token_id in self._vocabulary.stop_ids else "other", origin, odds)

    def _odds(self, token_id: int, logprobs: RowLogprobs, choice: DrawLogprobs | None) -> tuple[Odds, ...]:
        weights = {i: math.exp(logprob) for i, logprob in logprobs.final.items()} if choice else {token_id: 1.0}
        leading = [i for i in logprobs.leading_ids if weights[i]] if choice else [token_id]
        odds = []
        for i in dict.fromkeys([*leading, *logprobs.top_ids, token_id]):
            before, weight = math.exp(logprobs.own[i]), weights.get(i, 0.0)
            after = float(i == token_id) if choice and choice.is_greedy else weight
            fits = i == token_id if choice is None else choice.fitting is None or i in choice.fitting
            odds.append(Odds(i, self._vocabulary.written(i), before, after, weight, fits))
        return tuple(odds)

    def _candidate(self, token_id: int, logprob: float | None) -> Candidate:
        return Candidate(token_id, self._vocabulary.written(token_id), logprob)


def _logprobs(logits: Tensor) -> Tensor:
    return sanitize(logits).log_softmax(1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def _origin(best_id: int, choice: DrawLogprobs | None) -> Origin:
    if choice is None:
        return "forced"
    if choice.fitting is None:
        return "free"
    if not choice.had_rivals:
        return "forced"
    return "free" if best_id in choice.fitting else "overruled"
