"""The sampler chain: which samplers a request turns on, in what order, and how a batch of chains is run."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.contracts.parameters import SamplingParams
from modules.contracts.vocabulary import Vocabulary
from modules.sampling import penalties, samplers, truncation
from modules.sampling.noise import NoiseKey, noise_key
from modules.sampling.penalties import Penalties, TokenIds
from modules.sampling.samplers import AdaptiveP, FeedbackSampler, Mirostat, apply_adaptive_p, softmax
from modules.sampling.transfers import live_columns, select_rows, upload

_STAGE_ORDER = ("logit_bias", "hooks", *DEFAULT_SAMPLER_ORDER)
_CUTOFF_UNIT = 1e-4
_TEMPERATURES = ("temperature", "dynamic_temperature", "quadratic_sampling")
# With these samplers, masking a better token never drops a token, and masking a worse one never saves it.
_RANK_TRUNCATIONS = {"top_k", "top_p", "min_p"}

_Sampler = Callable[..., Tensor]


class SamplerStage(NamedTuple):
    """One sampler, with one row's arguments for one token."""

    name: str
    sampler: _Sampler
    arguments: tuple[Any, ...]
    feedback: FeedbackSampler | None = None
    needs_token_ids: bool = False  # Column i must be token i, so the row cannot be compacted.


class DeviceCheck(NamedTuple):
    """A flag on the device, copied to the host with the step's results. If it is set, `report` is called."""

    flag: Tensor
    report: Callable[[], None]


class RowHooks(Protocol):
    """Extensions' logits processors. Each returns a row without NaN that keeps some allowed token usable."""

    @property
    def changes_rows(self) -> bool: ...

    def before_mask(self, scores: Tensor, history: Sequence[int], upper_bounds: Tensor) -> Tensor: ...

    def after_mask(self, scores: Tensor, history: Sequence[int]) -> Tensor: ...

    def take_checks(self) -> list[DeviceCheck]: ...


class _LastSample(NamedTuple):
    position: int
    token_id: int
    probabilities: dict[FeedbackSampler, float]


class SamplerChain:
    """One request's samplers and their state. Neutral samplers are left out, and greedy keeps only the penalties."""

    def __init__(
        self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int, hooks: RowHooks | None = None
    ) -> None:
        self.params = params
        self.hooks = hooks if hooks and hooks.changes_rows else None
        self.is_greedy = is_greedy(params)
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self._seed = (params.seed or 0) % 2**64 if is_seeded(params) else secrets.randbits(64)
        biases = penalties.sparse_biases(params.logit_bias)
        bias_stage = SamplerStage("logit_bias", penalties.apply_bias, biases, needs_token_ids=True)
        self.bias_stages = [bias_stage] if params.logit_bias else []
        self._penalties = _penalties(params, Penalties(params, vocabulary, num_prompt_tokens))
        self._samplers = {} if self.is_greedy else _samplers(params)
        self._order = [name for name in sampler_order(params) if name in self._penalties or name in self._samplers]
        self._last_sample: _LastSample | None = None
        self.sampler_stages = [self._samplers[name] for name in self._order if name in self._samplers]
        self.has_truncation = bool(_RANK_TRUNCATIONS & self._samplers.keys())
        # Whether a sample depends on more than the token before it, so that a draft cannot be sampled in one batch.
        self.has_state = bool(self.hooks or any(stage.feedback for stage in self.sampler_stages))
        # The lazy path needs scores that do not depend on the mask, and all penalties to come before the samplers.
        self.can_skip_mask = (
            not self.hooks
            and self._samplers.keys() <= {"temperature", *_RANK_TRUNCATIONS}
            and self._order == sorted(self._order, key=self._samplers.__contains__)
        )

    def noise_key(self, position: int, attempt: int) -> NoiseKey | None:
        return None if self.is_greedy else noise_key(self._seed, position - self._num_prompt_tokens, attempt)

    def stages(self, tokens: Sequence[int], draft: Sequence[int], key: NoiseKey | None) -> list[SamplerStage]:
        """The stages for the position after `tokens`, which include the prompt, and `draft`."""
        self._give_feedback(tokens)
        history = [*tokens, *draft] if draft and self._penalties else tokens
        stages = self.bias_stages.copy()
        if self.hooks:
            stages.append(SamplerStage("hooks", _apply_hooks, (self.hooks, history), needs_token_ids=True))
        for name in self._order:
            if name in self._penalties:
                sampler, read_history = self._penalties[name]
                if len((arguments := read_history(history))[0]):
                    stages.append(SamplerStage(name, sampler, arguments, needs_token_ids=True))
            elif (stage := self._samplers[name]).feedback:
                stages.append(stage._replace(arguments=(stage.feedback.argument(),)))
            elif name != "xtc":
                stages.append(stage)
            elif key and key.coin < self.params.xtc_probability:
                stages.append(
                    stage._replace(arguments=(*stage.arguments, self._xtc_protected_ids), needs_token_ids=True)
                )
        return stages

    def remember(self, position: int, token_id: int, probabilities: dict[FeedbackSampler, float]) -> None:
        """Keeps a sample for the feedback samplers, which are updated once later tokens show that it was accepted."""
        self._last_sample = _LastSample(position, token_id, probabilities)

    def _give_feedback(self, tokens: Sequence[int]) -> None:
        last, self._last_sample = self._last_sample, None
        if last and last.position < len(tokens) and tokens[last.position] == last.token_id:
            for feedback, probability in last.probabilities.items():
                feedback.update(probability)

    @cached_property
    def _xtc_protected_ids(self) -> TokenIds:
        """XTC never drops line breaks and stop tokens, or a reply would run on."""
        vocabulary = self._vocabulary
        newlines = [token_id for token_id, piece in enumerate(vocabulary.token_bytes) if piece == b"\n"]
        stop_ids = [token_id for token_id in vocabulary.stop_ids if token_id < vocabulary.width]
        return np.array(newlines + stop_ids, dtype=np.int64)


def sampler_order(params: SamplingParams) -> list[str]:
    listed = [name for name in dict.fromkeys(params.sampler_priority) if name in DEFAULT_SAMPLER_ORDER]
    order = [name for name in DEFAULT_SAMPLER_ORDER if name not in listed] + listed
    if params.temperature_last:
        order = [name for name in order if name not in _TEMPERATURES] + list(_TEMPERATURES)
    if params.mirostat_mode == 2 and not is_greedy(params):
        # Mirostat must come last to hold its target. The n-gram ban must still apply, so it moves ahead.
        order = [*dict.fromkeys([*order[: order.index("mirostat")], "no_repeat_ngram"]), "mirostat"]
    return order


def is_greedy(params: SamplingParams) -> bool:
    dynamic = max(params.dynatemp_low, params.dynatemp_high) if params.dynamic_temperature else 1
    return not params.do_sample or min(params.temperature, dynamic) < samplers.GREEDY_BELOW_TEMPERATURE


def is_seeded(params: SamplingParams) -> bool:
    return params.seed not in (None, -1)


def _penalties(
    params: SamplingParams, history: Penalties
) -> dict[str, tuple[_Sampler, Callable[[Sequence[int]], tuple[Any, ...]]]]:
    scale, add = penalties.apply_repetition_penalty, penalties.apply_bias
    table: dict[str, tuple[bool, _Sampler, Callable[[Sequence[int]], tuple[Any, ...]]]] = {
        "repetition_penalty": (params.repetition_penalty != 1, scale, history.repetition),
        "presence_penalty": (params.presence_penalty != 0, add, history.presence),
        "frequency_penalty": (params.frequency_penalty != 0, add, history.frequency),
        "dry": (params.dry_multiplier > 0, add, history.dry),
        "encoder_repetition_penalty": (params.encoder_repetition_penalty != 1, scale, history.encoder_repetition),
        "no_repeat_ngram": (params.no_repeat_ngram_size > 0, penalties.ban_tokens, history.repeated_ngrams),
    }
    return {name: (sampler, read_history) for name, (is_on, sampler, read_history) in table.items() if is_on}


def _samplers(params: SamplingParams) -> dict[str, SamplerStage]:
    dynamic = (params.dynatemp_low, params.dynatemp_high, params.dynatemp_exponent)
    smoothing = (params.smoothing_factor, params.smoothing_curve)
    epsilon, eta = params.epsilon_cutoff * _CUTOFF_UNIT, params.eta_cutoff * _CUTOFF_UNIT
    adaptive_p = AdaptiveP(params.adaptive_target, params.adaptive_decay)
    mirostat = Mirostat(params.mirostat_tau, params.mirostat_eta)
    table = [
        (params.temperature != 1, SamplerStage("temperature", samplers.apply_temperature, (params.temperature,))),
        (params.dynamic_temperature, SamplerStage("dynamic_temperature", samplers.apply_dynamic_temperature, dynamic)),
        (params.smoothing_factor > 0, SamplerStage("quadratic_sampling", samplers.apply_smoothing, smoothing)),
        (params.top_n_sigma > 0, SamplerStage("top_n_sigma", truncation.apply_top_n_sigma, (params.top_n_sigma,))),
        (params.top_k > 0, SamplerStage("top_k", truncation.apply_top_k, (params.top_k,))),
        (params.top_p < 1, SamplerStage("top_p", truncation.apply_top_p, (params.top_p,))),
        (params.typical_p < 1, SamplerStage("typical_p", truncation.apply_typical_p, (params.typical_p,))),
        (epsilon > 0, SamplerStage("epsilon_cutoff", truncation.apply_epsilon_cutoff, (epsilon,))),
        (eta > 0, SamplerStage("eta_cutoff", truncation.apply_eta_cutoff, (eta,))),
        (params.tfs < 1, SamplerStage("tfs", truncation.apply_tail_free, (params.tfs,))),
        (params.top_a > 0, SamplerStage("top_a", truncation.apply_top_a, (params.top_a,))),
        (params.min_p > 0, SamplerStage("min_p", truncation.apply_min_p, (params.min_p,))),
        (params.adaptive_target > 0, SamplerStage("adaptive_p", apply_adaptive_p, (), adaptive_p)),
        (params.mirostat_mode == 2, SamplerStage("mirostat", truncation.apply_epsilon_cutoff, (), mirostat)),
        (params.xtc_probability > 0, SamplerStage("xtc", truncation.exclude_top_choices, (params.xtc_threshold,))),
    ]
    return {stage.name: stage for is_on, stage in table if is_on}


def _apply_hooks(scores: Tensor, hooks: Sequence[RowHooks], histories: Sequence[Sequence[int]]) -> Tensor:
    for row, (row_hooks, history) in enumerate(zip(hooks, histories, strict=True)):
        scores[row] = row_hooks.after_mask(scores[row], history)
    return scores


class FeedbackRows(NamedTuple):
    """The distributions from which feedback samplers read the probability of each row's sampled token."""

    rows: list[int]
    feedbacks: list[FeedbackSampler]
    probabilities: Tensor


def run_stages(scores: Tensor, chains: Sequence[Sequence[SamplerStage]]) -> tuple[Tensor, list[FeedbackRows]]:
    """Runs each row's stages, and overwrites `scores`.

    A sampler runs on all rows that have it next, so it runs once per batch unless the rows order their samplers
    differently.
    """
    queues, columns, feedback_rows = [deque(stages) for stages in chains], _LiveColumns(scores.shape[1]), []
    while names := {queue[0].name for queue in queues if queue}:
        name = min(names, key=_STAGE_ORDER.index)
        rows = [row for row, queue in enumerate(queues) if queue and queue[0].name == name]
        stages = [queues[row].popleft() for row in rows]
        scores = columns.expand(scores) if stages[0].needs_token_ids else columns.compact(scores)
        part, feedbacks = select_rows(scores, rows), [stage.feedback for stage in stages if stage.feedback]
        if feedbacks and not feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.scatter(softmax(part), 0)))
        part = stages[0].sampler(part, *zip(*(stage.arguments for stage in stages), strict=True))
        if feedbacks and feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.scatter(softmax(part), 0)))
        scores = part if len(rows) == len(scores) else scores.index_copy_(0, upload(np.array(rows), part.device), part)
    return columns.expand(scores), feedback_rows


class _LiveColumns:
    """On a CPU, leaves out the columns that every row has masked, which saves most of the work."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._token_ids: Tensor | None = None

    def compact(self, scores: Tensor) -> Tensor:
        if (kept := live_columns(scores)) is None:
            return scores
        self._token_ids = kept if self._token_ids is None else self._token_ids[kept]
        return scores.index_select(1, kept)

    def scatter(self, values: Tensor, filler: float) -> Tensor:
        if self._token_ids is None:
            return values
        return values.new_full((len(values), self._width), filler).index_copy_(1, self._token_ids, values)

    def expand(self, scores: Tensor) -> Tensor:
        scores, self._token_ids = self.scatter(scores, -math.inf), None
        return scores
