"""Log-probabilities: gathers the few that are wanted on the device, and turns them into TokenScore events."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modules.contracts.generation import Candidate, Odds, Origin, Scoring, TokenScore
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.masks import TokenMask
from modules.sampling.samplers import sanitize
from modules.sampling.transfers import HostCopy

LOWEST_LOGPROB = -9999.0  # JSON has no -infinity.
_NEARBY_DISTANCE = 6.0  # A token further than this below the sampled one is less than 1/400 as likely.
_MAX_NEARBY_TOKENS = 100


class RowLogprobs(NamedTuple):
    best_id: int
    top_ids: list[int]
    raw: dict[int, float]  # Before the mask and the samplers, for every id here and for the scored token.
    # With `with_odds`: the top ids after the mask and the samplers, and the final value for each id in `raw`.
    final_top_ids: list[int]
    final: dict[int, float]
    is_all_allowed: bool = False  # Every listed id was checked to be allowed, so the mask is not needed.


class ConstraintContext(NamedTuple):
    """What the constraint and the settings allowed at the position of a sampled token."""

    constraint_mask: TokenMask | None  # Ignores the request's bans. None if there is no constraint.
    had_alternatives: bool
    is_greedy: bool


def gather_logprobs(
    logits: Tensor, token_ids: Tensor, num_top: int, final_scores: Tensor | None, host_copy: HostCopy
) -> Callable[[], list[RowLogprobs]]:
    """Gathers the log-probabilities of one token per row. Call the returned function after `host_copy.wait()`."""
    num_top = min(num_top, logits.shape[1])
    tables = [_logprobs(rows) for rows in (logits, final_scores) if rows is not None]
    ids = torch.cat([token_ids, tables[0].argmax(1, keepdim=True), *(t.topk(num_top).indices for t in tables)], 1)
    parts = [host_copy.add(part) for part in (ids, *(table.gather(1, ids) for table in tables))]

    def read(ids: list[int], raw: list[float], final: Sequence[float] = ()) -> RowLogprobs:
        top_ids, final_top_ids = ids[2 : 2 + num_top], ids[2 + num_top :]
        raw_by_id, final_by_id = (dict(zip(ids, values, strict=False)) for values in (raw, final))
        return RowLogprobs(ids[1], top_ids, raw_by_id, final_top_ids, final_by_id)

    return lambda: list(map(read, *(part() for part in parts)))


def nearby_logprobs(row: NDArray[np.float32], token_id: int, allowed: TokenMask, num_top: int) -> RowLogprobs | None:
    """Log-probabilities of the allowed tokens near the sampled one, without the full mask. None if too many."""
    close = np.flatnonzero(row > row[token_id] - _NEARBY_DISTANCE)
    if len(close) > _MAX_NEARBY_TOKENS or not np.isfinite(top := row.max()):
        return None
    total = float(top + np.log(np.exp(row - top).sum()))
    alternatives = (i for i in close[np.argsort(-row[close])].tolist() if i == token_id or i in allowed)
    top_ids = list(islice(alternatives, num_top))
    raw = {i: float(row[i]) - total for i in (*top_ids, token_id)}
    among_allowed = float(np.logaddexp.reduce(list(raw.values())))
    final = {i: logprob - among_allowed for i, logprob in raw.items()}
    return RowLogprobs(int(row.argmax()), top_ids, raw, top_ids, final, is_all_allowed=True)


class TokenScorer:
    """Scores one sequence's tokens in order."""

    def __init__(self, scoring: Scoring, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self.scoring = scoring
        self.num_done = 0 if scoring.with_prompt else num_prompt_tokens
        self.text_indexes: set[int] = set()
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens

    def score(
        self, token_id: int, logprobs: RowLogprobs | None, context: ConstraintContext | None = None
    ) -> TokenScore:
        """The prompt's first token has no `logprobs`, and a forced token has no `context`."""
        index, self.num_done = self.num_done, self.num_done + 1
        if logprobs is None and index < self._num_prompt_tokens:
            return TokenScore(self._candidate(token_id, None), (), "prompt")
        if logprobs is None:
            return TokenScore(
                self._candidate(token_id, None), (), "text" if index in self.text_indexes else "other", "forced"
            )
        top = tuple(self._candidate(i, logprobs.raw[i]) for i in logprobs.top_ids)
        # A prompt may hold an id that has an embedding but no logit.
        token = self._candidate(token_id, logprobs.raw.get(token_id, LOWEST_LOGPROB))
        if index < self._num_prompt_tokens:
            return TokenScore(token, top, "prompt")
        origin = _origin(logprobs.best_id, context)
        odds = self._odds(token_id, logprobs, context) if self.scoring.with_odds else ()
        if index in self.text_indexes:
            return TokenScore(token, top, "text", origin, odds)
        return TokenScore(token, top, "stop" if token_id in self._vocabulary.stop_ids else "other", origin, odds)

    def _odds(self, token_id: int, logprobs: RowLogprobs, context: ConstraintContext | None) -> tuple[Odds, ...]:
        weights = {i: math.exp(logprob) for i, logprob in logprobs.final.items()} if context else {token_id: 1.0}
        final_top = [i for i in logprobs.final_top_ids if weights[i]] if context else [token_id]
        odds = []
        for i in dict.fromkeys([*final_top, *logprobs.top_ids, token_id]):
            before, weight = math.exp(logprobs.raw[i]), weights.get(i, 0.0)
            after = float(i == token_id) if context and context.is_greedy else weight
            fits = i == token_id if context is None else context.constraint_mask is None or i in context.constraint_mask
            odds.append(Odds(i, self._vocabulary.written(i), before, after, weight, fits))
        return tuple(odds)

    def _candidate(self, token_id: int, logprob: float | None) -> Candidate:
        return Candidate(token_id, self._vocabulary.written(token_id), logprob)


def _logprobs(logits: Tensor) -> Tensor:
    return sanitize(logits).log_softmax(1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def _origin(best_id: int, context: ConstraintContext | None) -> Origin:
    if context is None:
        return "forced"
    if context.constraint_mask is None:
        return "free"
    if not context.had_alternatives:
        return "forced"
    return "free" if best_id in context.constraint_mask else "overruled"
