"""Picks the samplers that a request turns on, and puts them in its order."""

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
from modules.sampling.samplers import AdaptiveP, Feedback, Mirostat, apply_adaptive_p, softmax
from modules.sampling.transfers import live_columns, on_rows, upload

Sampler = Callable[..., Tensor]

_STAGE_ORDER = ("logit_bias", "hooks", *DEFAULT_SAMPLER_ORDER)


_CUTOFF_UNIT = 1e-4
_TEMPERATURES = ("temperature", "dynamic_temperature", "quadratic_sampling")
# With these, masking a better token can only help a token to stay, and masking a worse one can only harm it.
_RANK_CUTOFFS = {"top_k", "top_p", "min_p"}


# MERGED stages: Runs the samplers of a batch's rows together, each row in its own order.


class Stage(NamedTuple):
    """A sampler, with one row's arguments for one draw."""

    name: str
    sampler: Sampler
    arguments: tuple[Any, ...]
    feedback: Feedback | None = None
    reads_ids: bool = False  # It needs each token in its own column.


class FeedbackRows(NamedTuple):
    """The distributions from which a feedback sampler reads the probabilities of these rows' tokens."""

    rows: list[int]
    feedbacks: list[Feedback]
    probabilities: Tensor


class _Columns:
    """On the host, the tokens that no row allows any more are left out, which spares most of the work."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._token_ids: Tensor | None = None

    def narrowed(self, scores: Tensor) -> Tensor:
        if (kept := live_columns(scores)) is None:
            return scores
        self._token_ids = kept if self._token_ids is None else self._token_ids[kept]
        return scores.index_select(1, kept)

    def spread(self, values: Tensor, filler: float) -> Tensor:
        if self._token_ids is None:
            return values
        return values.new_full((len(values), self._width), filler).index_copy_(1, self._token_ids, values)

    def widened(self, scores: Tensor) -> Tensor:
        scores, self._token_ids = self.spread(scores, -math.inf), None
        return scores


def run_stages(scores: Tensor, chains: Sequence[Sequence[Stage]]) -> tuple[Tensor, list[FeedbackRows]]:
    """A sampler runs on all the rows that have it next, so once unless their orders conflict. Overwrites `scores`."""
    queues, columns, feedback_rows = [deque(stages) for stages in chains], _Columns(scores.shape[1]), []
    while names := {queue[0].name for queue in queues if queue}:
        name = min(names, key=_STAGE_ORDER.index)
        rows = [row for row, queue in enumerate(queues) if queue and queue[0].name == name]
        stages = [queues[row].popleft() for row in rows]
        scores = columns.widened(scores) if stages[0].reads_ids else columns.narrowed(scores)
        part, feedbacks = on_rows(scores, rows), [stage.feedback for stage in stages if stage.feedback]
        if feedbacks and not feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.spread(softmax(part), 0)))
        part = stages[0].sampler(part, *zip(*(stage.arguments for stage in stages), strict=True))
        if feedbacks and feedbacks[0].reads_output:
            feedback_rows.append(FeedbackRows(rows, feedbacks, columns.spread(softmax(part), 0)))
        scores = part if len(rows) == len(scores) else scores.index_copy_(0, upload(np.array(rows), part.device), part)
    return columns.widened(scores), feedback_rows


# MERGED chain: Picks the samplers that a request turns on, and puts them in its order.


class DeviceCheck(NamedTuple):
    """A flag on the device, and what to do if it turns out to be set."""

    flag: Tensor
    report: Callable[[], None]


class RowHooks(Protocol):
    """Each gives a row with no NaN, in which some allowed token is usable if one was before."""

    @property
    def changes_rows(self) -> bool: ...

    def before_mask(self, scores: Tensor, history: Sequence[int], upper_bounds: Tensor) -> Tensor: ...

    def after_mask(self, scores: Tensor, history: Sequence[int]) -> Tensor: ...

    def take_checks(self) -> list[DeviceCheck]: ...


class _LastDraw(NamedTuple):
    position: int
    token_id: int
    probabilities: dict[Feedback, float]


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
    """One request's sampling, on the host. A neutral sampler is not in it, and a greedy one has only the penalties."""

    def __init__(
        self, params: SamplingParams, vocabulary: Vocabulary, num_prompt_tokens: int, hooks: RowHooks | None = None
    ) -> None:
        self.params = params
        self.hooks = hooks if hooks and hooks.changes_rows else None
        self.is_greedy = is_greedy(params)
        self._vocabulary = vocabulary
        self._num_prompt_tokens = num_prompt_tokens
        self._seed = (params.seed or 0) % 2**64 if is_seeded(params) else secrets.randbits(64)
        self._biases = penalties.sparse_biases(params.logit_bias)
        self._penalties = _penalties(params, Penalties(params, vocabulary, num_prompt_tokens))
        self._samplers = {} if self.is_greedy else _samplers(params)
        self._order = [name for name in sampler_order(params) if name in self._penalties or name in self._samplers]
        self._last_draw: _LastDraw | None = None
        self.sampler_stages = [self._samplers[name] for name in self._order if name in self._samplers]
        self.has_cutoffs = bool(_RANK_CUTOFFS & self._samplers.keys())
        # Whether a draw depends on more of the one before than its token, so that the two cannot share a batch.
        self.has_state = bool(self.hooks or any(stage.feedback for stage in self.sampler_stages))
        # That takes scores which do not depend on the mask, and no cut-off before a penalty.
        self.can_skip_mask = (
            not self.hooks
            and self._samplers.keys() <= {"temperature", *_RANK_CUTOFFS}
            and self._order == sorted(self._order, key=self._samplers.__contains__)
        )

    def noise_key(self, position: int, attempt: int) -> NoiseKey | None:
        return None if self.is_greedy else noise_key(self._seed, position - self._num_prompt_tokens, attempt)

    def stages(self, tokens: Sequence[int], draft: Sequence[int], key: NoiseKey | None) -> list[Stage]:
        """For the draw that follows the tokens, prompt included, and then the draft."""
        self._give_feedback(tokens)
        history = [*tokens, *draft] if draft and self._penalties else tokens
        stages = []
        if self.params.logit_bias:
            stages.append(Stage("logit_bias", penalties.apply_bias, self._biases, reads_ids=True))
        if self.hooks:
            stages.append(Stage("hooks", _apply_hooks, (self.hooks, history), reads_ids=True))
        for name in self._order:
            if name in self._penalties:
                sampler, read_history = self._penalties[name]
                if len((arguments := read_history(history))[0]):
                    stages.append(Stage(name, sampler, arguments, reads_ids=True))
            elif (stage := self._samplers[name]).feedback:
                stages.append(stage._replace(arguments=(stage.feedback.setting(),)))
            elif name != "xtc":
                stages.append(stage)
            elif key and key.coin < self.params.xtc_probability:
                stages.append(stage._replace(arguments=(*stage.arguments, self._spared_ids), reads_ids=True))
        return stages

    def remember(self, position: int, token_id: int, probabilities: dict[Feedback, float]) -> None:
        """The feedback samplers get these once a later history shows that the token was kept."""
        self._last_draw = _LastDraw(position, token_id, probabilities)

    def _give_feedback(self, tokens: Sequence[int]) -> None:
        last, self._last_draw = self._last_draw, None
        if last and last.position < len(tokens) and tokens[last.position] == last.token_id:
            for feedback, probability in last.probabilities.items():
                feedback.update(probability)

    @cached_property
    def _spared_ids(self) -> TokenIds:
        """By XTC. Without its line breaks and stop tokens, a reply would run on."""
        vocabulary = self._vocabulary
        newlines = [token_id for token_id, piece in enumerate(vocabulary.token_bytes) if piece == b"\n"]
        stop_ids = [token_id for token_id in vocabulary.stop_ids if token_id < vocabulary.width]
        return np.array(newlines + stop_ids, dtype=np.int64)


def _apply_hooks(scores: Tensor, hooks: Sequence[RowHooks], histories: Sequence[Sequence[int]]) -> Tensor:
    for row, (row_hooks, history) in enumerate(zip(hooks, histories, strict=True)):
        scores[row] = row_hooks.after_mask(scores[row], history)
    return scores


def _penalties(
    params: SamplingParams, history: Penalties
) -> dict[str, tuple[Sampler, Callable[[Sequence[int]], tuple[Any, ...]]]]:
    scale, add = penalties.apply_repetition_penalty, penalties.apply_bias
    table: dict[str, tuple[bool, Sampler, Callable[[Sequence[int]], tuple[Any, ...]]]] = {
        "repetition_penalty": (params.repetition_penalty != 1, scale, history.repetition),
        "presence_penalty": (params.presence_penalty != 0, add, history.presence),
        "frequency_penalty": (params.frequency_penalty != 0, add, history.frequency),
        "dry": (params.dry_multiplier > 0, add, history.dry),
        "encoder_repetition_penalty": (params.encoder_repetition_penalty != 1, scale, history.favour_prompt),
        "no_repeat_ngram": (params.no_repeat_ngram_size > 0, penalties.ban_unless_last, history.repeated_ngrams),
    }
    return {name: (sampler, read_history) for name, (is_on, sampler, read_history) in table.items() if is_on}


def _samplers(params: SamplingParams) -> dict[str, Stage]:
    dynamic = (params.dynatemp_low, params.dynatemp_high, params.dynatemp_exponent)
    smoothing = (params.smoothing_factor, params.smoothing_curve)
    epsilon, eta = params.epsilon_cutoff * _CUTOFF_UNIT, params.eta_cutoff * _CUTOFF_UNIT
    adaptive_p = AdaptiveP(params.adaptive_target, params.adaptive_decay)
    mirostat = Mirostat(params.mirostat_tau, params.mirostat_eta)
    table = [
        (params.temperature != 1, Stage("temperature", samplers.apply_temperature, (params.temperature,))),
        (params.dynamic_temperature, Stage("dynamic_temperature", samplers.apply_dynamic_temperature, dynamic)),
        (params.smoothing_factor > 0, Stage("quadratic_sampling", samplers.apply_smoothing, smoothing)),
        (params.top_n_sigma > 0, Stage("top_n_sigma", truncation.apply_top_n_sigma, (params.top_n_sigma,))),
        (params.top_k > 0, Stage("top_k", truncation.apply_top_k, (params.top_k,))),
        (params.top_p < 1, Stage("top_p", truncation.apply_top_p, (params.top_p,))),
        (params.typical_p < 1, Stage("typical_p", truncation.apply_typical_p, (params.typical_p,))),
        (epsilon > 0, Stage("epsilon_cutoff", truncation.apply_epsilon_cutoff, (epsilon,))),
        (eta > 0, Stage("eta_cutoff", truncation.apply_eta_cutoff, (eta,))),
        (params.tfs < 1, Stage("tfs", truncation.apply_tail_free, (params.tfs,))),
        (params.top_a > 0, Stage("top_a", truncation.apply_top_a, (params.top_a,))),
        (params.min_p > 0, Stage("min_p", truncation.apply_min_p, (params.min_p,))),
        (params.adaptive_target > 0, Stage("adaptive_p", apply_adaptive_p, (), adaptive_p)),
        (params.mirostat_mode == 2, Stage("mirostat", truncation.apply_epsilon_cutoff, (), mirostat)),
        (params.xtc_probability > 0, Stage("xtc", truncation.exclude_top_choices, (params.xtc_threshold,))),
    ]
    return {stage.name: stage for is_on, stage in table if is_on}
