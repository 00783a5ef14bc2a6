"""Picks the samplers that a request turns on, and puts them in its order."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling import cutoffs, samplers
from modules.sampling.feedback import AdaptiveP, FeedbackSampler, Mirostat
from modules.sampling.penalties import Penalties
from modules.sampling.repeats import TokenIds

_CUTOFF_UNIT = 1e-4
_TEMPERATURES = ("temperature", "dynamic_temperature", "quadratic_sampling")
# Each drops a token only for the sake of better ones, and is the readier to the fewer worse ones there are.
_RANK_CUTOFFS = {"top_k", "top_p", "min_p"}

Penalty = Callable[[Tensor, Sequence[int]], Tensor]
Sampler = Callable[[Tensor], Tensor]


def sampler_order(params: SamplingParams) -> list[str]:
    listed = [name for name in dict.fromkeys(params.sampler_priority) if name in DEFAULT_SAMPLER_ORDER]
    order = [name for name in DEFAULT_SAMPLER_ORDER if name not in listed] + listed
    if params.temperature_last:
        order = [name for name in order if name not in _TEMPERATURES] + list(_TEMPERATURES)
    if params.mirostat_mode == 2 and not is_greedy(params):
        # Mirostat holds its target only if the draw is from its own row. A ban must still hold, so it moves up.
        order = [*dict.fromkeys([*order[: order.index("mirostat")], "no_repeat_ngram"]), "mirostat"]
    return order


def is_greedy(params: SamplingParams) -> bool:
    dynamic = max(params.dynatemp_low, params.dynatemp_high) if params.dynamic_temperature else 1
    return not params.do_sample or min(params.temperature, dynamic) < samplers.GREEDY_BELOW_TEMPERATURE


def is_seeded(params: SamplingParams) -> bool:
    return params.seed not in (None, -1)


class Chain:
    """A neutral sampler is not in it, and a greedy request has only the penalties."""

    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int, seed: int) -> None:
        self._penalties = _penalties(params, Penalties(params, vocabulary, num_prompt_tokens))
        self._samplers = {} if is_greedy(params) else _samplers(params, _Xtc(params, vocabulary, seed))
        self._order = [name for name in sampler_order(params) if name in self._penalties or name in self._samplers]
        in_use = (self._samplers.get(name) for name in self._order)
        self.learners = [sampler for sampler in in_use if isinstance(sampler, FeedbackSampler)]
        self.temperature = params.temperature
        self.has_penalties = bool(self._penalties)
        self.has_cutoffs = bool(_RANK_CUTOFFS & self._samplers.keys())
        # Whether a token's score does not depend on the mask, and the cut-offs come after the penalties.
        self.is_plain = (
            "no_repeat_ngram" not in self._penalties
            and self._samplers.keys() <= {"temperature", *_RANK_CUTOFFS}
            and self._order == sorted(self._order, key=self._samplers.__contains__)
        )

    def apply_penalties(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        for name in filter(self._penalties.__contains__, self._order):
            scores = self._penalties[name](scores, history)
        return scores

    def apply_samplers(self, scores: Tensor) -> Tensor:
        for name in filter(self._samplers.__contains__, self._order):
            scores = self._samplers[name](scores)
        return scores

    def apply(self, scores: Tensor, history: Sequence[int]) -> Tensor:
        for name in self._order:
            scores = self._penalties[name](scores, history) if name in self._penalties else self._samplers[name](scores)
        return scores


def _penalties(params: SamplingParams, penalties: Penalties) -> dict[str, Penalty]:
    table = {
        "repetition_penalty": (params.repetition_penalty != 1, penalties.repetition),
        "presence_penalty": (params.presence_penalty != 0, penalties.presence),
        "frequency_penalty": (params.frequency_penalty != 0, penalties.frequency),
        "dry": (params.dry_multiplier > 0, penalties.dry),
        "encoder_repetition_penalty": (params.encoder_repetition_penalty != 1, penalties.favour_prompt),
        "no_repeat_ngram": (params.no_repeat_ngram_size > 0, penalties.ban_ngrams),
    }
    return {name: penalty for name, (is_on, penalty) in table.items() if is_on}


def _samplers(params: SamplingParams, xtc: Sampler) -> dict[str, Sampler]:
    dynamic = (params.dynatemp_low, params.dynatemp_high, params.dynatemp_exponent)
    smoothing = (params.smoothing_factor, params.smoothing_curve)
    epsilon, eta = params.epsilon_cutoff * _CUTOFF_UNIT, params.eta_cutoff * _CUTOFF_UNIT
    table: dict[str, tuple[bool, Sampler]] = {
        "temperature": (params.temperature != 1, lambda row: samplers.apply_temperature(row, params.temperature)),
        "dynamic_temperature": (
            params.dynamic_temperature,
            lambda row: samplers.apply_dynamic_temperature(row, *dynamic),
        ),
        "quadratic_sampling": (params.smoothing_factor > 0, lambda row: samplers.apply_smoothing(row, *smoothing)),
        "top_n_sigma": (params.top_n_sigma > 0, lambda row: cutoffs.apply_top_n_sigma(row, params.top_n_sigma)),
        "top_k": (params.top_k > 0, lambda row: cutoffs.apply_top_k(row, params.top_k)),
        "top_p": (params.top_p < 1, lambda row: cutoffs.apply_top_p(row, params.top_p)),
        "typical_p": (params.typical_p < 1, lambda row: cutoffs.apply_typical_p(row, params.typical_p)),
        "epsilon_cutoff": (epsilon > 0, lambda row: cutoffs.apply_epsilon_cutoff(row, epsilon)),
        "eta_cutoff": (eta > 0, lambda row: cutoffs.apply_eta_cutoff(row, eta)),
        "tfs": (params.tfs < 1, lambda row: cutoffs.apply_tail_free(row, params.tfs)),
        "top_a": (params.top_a > 0, lambda row: cutoffs.apply_top_a(row, params.top_a)),
        "min_p": (params.min_p > 0, lambda row: cutoffs.apply_min_p(row, params.min_p)),
        "adaptive_p": (params.adaptive_target > 0, AdaptiveP(params.adaptive_target, params.adaptive_decay)),
        "mirostat": (params.mirostat_mode == 2, Mirostat(params.mirostat_tau, params.mirostat_eta)),
        "xtc": (params.xtc_probability > 0, xtc),
    }
    return {name: sampler for name, (is_on, sampler) in table.items() if is_on}


class _Xtc:
    def __init__(self, params: SamplingParams, vocabulary: Vocabulary, seed: int) -> None:
        self._params = params
        self._vocabulary = vocabulary
        self._coin = random.Random(seed)

    def __call__(self, scores: Tensor) -> Tensor:
        if self._coin.random() >= self._params.xtc_probability:
            return scores
        return cutoffs.exclude_top_choices(scores, self._params.xtc_threshold, torch.from_numpy(self._spared_ids))

    @cached_property
    def _spared_ids(self) -> TokenIds:
        """Without its line breaks and stop tokens, a reply would run on."""
        vocabulary = self._vocabulary
        newlines = [token_id for token_id, piece in enumerate(vocabulary.token_bytes) if piece == b"\n"]
        stop_ids = [token_id for token_id in vocabulary.stop_ids if token_id < vocabulary.width]
        return np.array(newlines + stop_ids, dtype=np.int64)
