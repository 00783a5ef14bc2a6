"""Log-probabilities of a sequence's tokens, in order, as their logits come in."""

from collections.abc import Sequence

import torch

from modules.contracts.generation import Candidate, Scoring, TokenScore
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.sampling.samplers import sanitize

LOWEST_LOGPROB = -9999.0  # JSON has no -infinity.


class Scorer:
    def __init__(self, scoring: Scoring, vocabulary: Vocabulary, num_prompt_tokens: int) -> None:
        self._num_top = min(scoring.num_top, vocabulary.width)
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self.num_done = 0 if scoring.with_prompt else num_prompt_tokens
        self.text_indexes: set[int] = set()

    def score(self, rows: Logits, num_cached: int, tokens: Sequence[int]) -> list[TokenScore]:
        """The last row is that of token `num_cached - 1`, and predicts the one after it."""
        scores = [] if self.num_done else [self._scored(0, tokens[0], None, ())]
        first, end = max(1, self.num_done), min(num_cached + 1, len(tokens))
        offset = num_cached + 1 - len(rows)
        for index in range(first, end):
            row = sanitize(torch.as_tensor(rows[index - offset]).float())
            logprobs = row.log_softmax(0).nan_to_num(nan=LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)
            best = logprobs.topk(self._num_top)
            top = tuple(map(self._candidate, best.indices.tolist(), best.values.tolist()))
            # A prompt may hold an id that has an embedding but no logit.
            logprob = logprobs[tokens[index]].item() if tokens[index] < len(logprobs) else LOWEST_LOGPROB
            scores.append(self._scored(index, tokens[index], logprob, top))
        self.num_done = max(first, end)
        return scores

    def _scored(self, index: int, token_id: int, logprob: float | None, top: tuple[Candidate, ...]) -> TokenScore:
        token = self._candidate(token_id, logprob)
        if index < self._num_prompt_tokens:
            return TokenScore(token, top, "prompt")
        if index in self.text_indexes:
            return TokenScore(token, top, "text")
        return TokenScore(token, top, "stop" if token_id in self._vocabulary.stop_ids else "other")

    def _candidate(self, token_id: int, logprob: float | None) -> Candidate:
        return Candidate(token_id, self._vocabulary.written(token_id), logprob)
