"""Log-probabilities of a sequence's tokens, in order, as their logits come in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from modules.contracts.generation import Candidate, Odds, Origin, Scoring, TokenScore
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.permissions import Mask
from modules.sampling.processor import Draw
from modules.sampling.samplers import sanitize

LOWEST_LOGPROB = -9999.0  # JSON has no -infinity.


class Choice(NamedTuple):
    """A draw, and the room that the constraint left for it."""

    draw: Draw
    fitting: Mask | None  # What the constraint allowed, whatever the settings ban. None if there was none.
    had_rivals: bool


class Scorer:
    def __init__(self, scoring: Scoring, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._num_top = min(scoring.num_top, vocabulary.width)
        self._with_odds = scoring.with_odds
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self.num_done = 0 if scoring.with_prompt else num_prompt_tokens
        self.text_indexes: set[int] = set()

    def score(
        self, rows: Logits, num_cached: int, tokens: Sequence[int], choice: Choice | None = None
    ) -> list[TokenScore]:
        """The last row is that of token `num_cached - 1`, and predicts the one after it, for which `choice` was made.

        A reply's token for which no choice was made is a forced one.
        """
        scores = [] if self.num_done else [TokenScore(self._candidate(tokens[0], None), (), "prompt")]
        first, end = max(1, self.num_done), min(num_cached + 1, len(tokens))
        offset = num_cached + 1 - len(rows)
        for index in range(first, end):
            logprobs = _logprobs(rows[index - offset])
            scores.append(self._scored(index, tokens[index], logprobs, choice if index == num_cached else None))
        self.num_done = max(first, end)
        return scores

    def _scored(self, index: int, token_id: int, logprobs: Tensor, choice: Choice | None) -> TokenScore:
        best = logprobs.topk(self._num_top)
        top = tuple(map(self._candidate, best.indices.tolist(), best.values.tolist()))
        # A prompt may hold an id that has an embedding but no logit.
        token = self._candidate(token_id, logprobs[token_id].item() if token_id < len(logprobs) else LOWEST_LOGPROB)
        if index < self._num_prompt_tokens:
            return TokenScore(token, top, "prompt")
        origin = _origin(token_id, logprobs, choice)
        odds = self._odds(token_id, logprobs, top, choice) if self._with_odds else ()
        if index in self.text_indexes:
            return TokenScore(token, top, "text", origin, odds)
        return TokenScore(token, top, "stop" if token_id in self._vocabulary.stop_ids else "other", origin, odds)

    def _odds(self, token_id: int, own: Tensor, top: Sequence[Candidate], choice: Choice | None) -> tuple[Odds, ...]:
        if choice and choice.draw.scores is not None:
            weights = _logprobs(choice.draw.scores)
        else:
            weights = torch.full_like(own, LOWEST_LOGPROB)
            weights[token_id] = 0
        best = weights.topk(self._num_top)
        leading = best.indices[best.values.double().exp() > 0].tolist()
        ids = list(dict.fromkeys([*leading, *(candidate.token_id for candidate in top), token_id]))
        certain_id = choice.draw.token_id if choice and choice.draw.is_greedy else None
        odds = []
        for i, before, weight in zip(ids, _chances(own, ids), _chances(weights, ids), strict=True):
            after = weight if certain_id is None else float(i == certain_id)
            fits = i == token_id if choice is None else choice.fitting is None or bool(choice.fitting[i])
            odds.append(Odds(i, self._vocabulary.written(i), before, after, weight, fits))
        return tuple(odds)

    def _candidate(self, token_id: int, logprob: float | None) -> Candidate:
        return Candidate(token_id, self._vocabulary.written(token_id), logprob)


def _logprobs(logits: Logits) -> Tensor:
    row = sanitize(torch.as_tensor(logits).float())
    return row.log_softmax(0).nan_to_num(nan=LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)


def _chances(logprobs: Tensor, token_ids: list[int]) -> list[float]:
    return list(map(math.exp, logprobs[token_ids].tolist()))


def _origin(token_id: int, logprobs: Tensor, choice: Choice | None) -> Origin:
    if choice is None or choice.draw.token_id != token_id:
        return "forced"
    if choice.fitting is None:
        return "free"
    if not choice.had_rivals:
        return "forced"
    return "free" if choice.fitting[int(logprobs.argmax())] else "overruled"
