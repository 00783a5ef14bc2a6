"""The logits processor: sanitize, guidance, hooks, token mask, samplers and sampling, on the logits' own device.

All rows are processed together, each with its own settings. No operation here can trigger a device assert. The host
waits for the device once, at the end, to copy back token ids, each row's status and any log-probabilities.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Scoring
from modules.contracts.loader import Logits
from modules.sampling import samplers
from modules.sampling.chain import FeedbackRows, SamplerChain, run_stages
from modules.sampling.lazy import sample_lazily
from modules.sampling.logprobs import RowLogprobs, gather_logprobs, nearby_logprobs
from modules.sampling.masks import TokenMask, bitmask_unpack_table, unpack_masks
from modules.sampling.noise import NoiseKey, gumbel_argmax, token_salts
from modules.sampling.samplers import FeedbackSampler
from modules.sampling.transfers import HostCopy, column, select_rows, upload

DTYPE_ADVICE = (
    "This is usually float16 overflow or damaged weights: load the model with --dtype bfloat16 or --dtype float32, "
    "or use another quantization or a fresh download."
)
# A larger batch is split into tiles, which still share one copy to the host. On a CPU a tile is sized to fit the cache.
# On a GPU, tiling limits the scratch memory.
_HOST_TILE_LOGITS = 2**18
_DEVICE_TILE_LOGITS = 2**23


@dataclass(eq=False)
class SampleRequest:
    """Asks for the token that follows `tokens` and then `draft`."""

    chain: SamplerChain
    logits: Logits  # One row.
    allowed: TokenMask
    tokens: Sequence[int]
    draft: Sequence[int] = ()
    attempt: int = 0  # How many samples at this position were rejected.
    negative_logits: Logits | None = None
    scoring: Scoring | None = None
    with_likeliest: bool = False  # Also asks which token the model ranks first, before the mask.

    @property
    def position(self) -> int:
        return len(self.tokens) + len(self.draft)

    @property
    def noise_key(self) -> NoiseKey | None:
        return self.chain.noise_key(self.position, self.attempt)


@dataclass(eq=False)
class ScoreRequest:
    """Asks for the log-probabilities of a token that is already known."""

    logits: Logits  # One row.
    token_id: int
    num_top: int


class SampledToken(NamedTuple):
    token_id: int
    num_repaired_logits: int = 0
    logprobs: RowLogprobs | None = None
    likeliest_id: int | None = None


RowRequest = SampleRequest | ScoreRequest
RowResult = SampledToken | RowLogprobs | GramaryeError
_Request = TypeVar("_Request", SampleRequest, ScoreRequest)
_Reader = Callable[[], Sequence[RowResult]]  # Call it after `host_copy.wait()`.


class Processor:
    def __init__(self, width: int, device: torch.device) -> None:
        self.is_on_host = device.type == "cpu"
        self._width = width
        self._device = device
        self._tile_rows = max(1, (_HOST_TILE_LOGITS if self.is_on_host else _DEVICE_TILE_LOGITS) // width)
        self._host_salts = token_salts(width)
        self._salts = upload(self._host_salts, device)
        self._unpack_table = upload(bitmask_unpack_table(), device)

    def process(self, requests: Sequence[RowRequest]) -> list[RowResult]:
        """Returns once the device is idle. A row that cannot be sampled gets an error as its result."""
        results: dict[RowRequest, RowResult] = {}
        to_sample: list[SampleRequest] = []
        to_score: dict[int, list[ScoreRequest]] = defaultdict(list)
        for request in requests:
            if isinstance(request, ScoreRequest):
                to_score[request.num_top].append(request)
            elif result := self._prepare(request):
                results[request] = result
            else:
                to_sample.append(request)
        if to_sample or to_score or not self.is_on_host:
            results.update(self._run(to_sample, list(to_score.values())))
        return [results[request] for request in requests]

    def _prepare(self, request: SampleRequest) -> RowResult | None:
        """Returns the fast path's sample or the matcher's error. Otherwise computes the mask and returns None."""
        try:
            if self.is_on_host and (sample := self._sample_without_mask(request)):
                return sample
            request.allowed.bitmask()
        except GramaryeError as error:  # A limit of the matcher.
            return error
        return None

    def _sample_without_mask(self, request: SampleRequest) -> SampledToken | None:
        chain = request.chain
        needs_mask = request.scoring and not request.scoring.skips_forced
        if not chain.can_skip_mask or needs_mask or (request.with_likeliest and chain.params.logit_bias):
            return None
        rows = [row for row in (request.logits, request.negative_logits) if row is not None]
        rows = [row.float().numpy() if isinstance(row, Tensor) else np.asarray(row, np.float32) for row in rows]
        stages = chain.stages(request.tokens, request.draft, key := request.noise_key)
        penalties, row = stages[: len(stages) - len(chain.sampler_stages)], rows[0]
        if penalties or len(rows) > 1:
            if not all(each.max() < math.inf for each in rows):  # Penalties and guidance would hide non-finite logits.
                return None
            scores, *negative = (torch.from_numpy(each[None].copy()) for each in rows)
            if negative:
                scores = samplers.apply_guidance(scores, negative[0], [chain.params.guidance_scale])
            row = run_stages(scores, [penalties])[0].numpy()[0]
        if (token_id := sample_lazily(row, request.allowed, chain, key, self._host_salts)) is None:
            return None
        scoring, logprobs = request.scoring, None
        if scoring and not (logprobs := nearby_logprobs(rows[0], token_id, request.allowed, scoring.num_top)):
            return None
        return SampledToken(
            token_id, logprobs=logprobs, likeliest_id=int(rows[0].argmax()) if request.with_likeliest else None
        )

    def _run(self, to_sample: list[SampleRequest], to_score: list[list[ScoreRequest]]) -> dict[RowRequest, RowResult]:
        host_copy = HostCopy()
        readers: list[tuple[Sequence[RowRequest], _Reader]] = []
        readers += [(tile, self._sample(tile, host_copy)) for tile in self._tiles(to_sample)]
        readers += [(tile, self._score(tile, host_copy)) for group in to_score for tile in self._tiles(group)]
        if not readers:  # Sync even if the pass returns no logits, to time it and to catch its errors.
            host_copy.add(self._salts[:1])
        host_copy.wait()
        return {request: result for tile, read in readers for request, result in zip(tile, read(), strict=True)}

    def _tiles(self, requests: list[_Request]) -> list[list[_Request]]:
        return [requests[start : start + self._tile_rows] for start in range(0, len(requests), self._tile_rows)]

    def _stack(self, rows: Sequence[Logits]) -> Tensor:
        return torch.stack([torch.as_tensor(row, dtype=torch.float32, device=self._device) for row in rows])

    def _score(self, requests: list[ScoreRequest], host_copy: HostCopy) -> _Reader:
        logits = self._stack([request.logits for request in requests])
        token_ids = column([min(request.token_id, self._width - 1) for request in requests], logits, np.int64)
        return gather_logprobs(logits, token_ids, requests[0].num_top, None, host_copy)

    def _sample(self, requests: list[SampleRequest], host_copy: HostCopy) -> _Reader:
        logits = self._stack([request.logits for request in requests])
        scores, num_repaired = _repair(logits)
        read_likeliest = _gather_likeliest(requests, scores, host_copy)
        self._apply_guidance(requests, scores, num_repaired)
        is_usable = self._apply_masks(requests, scores)
        keys = [request.noise_key for request in requests]
        stages = [each.chain.stages(each.tokens, each.draft, key) for each, key in zip(requests, keys, strict=True)]
        scores, feedback_rows = run_stages(scores, stages)
        token_ids = gumbel_argmax(scores, keys, self._salts)

        read_status = host_copy.add(torch.cat([token_ids, num_repaired, is_usable], 1))
        read_feedback = _gather_feedback(feedback_rows, token_ids, host_copy)
        read_logprobs = _gather_sampled_logprobs(requests, logits, scores, token_ids, host_copy)
        hooks = [request.chain.hooks for request in requests if request.chain.hooks]
        checks = [(host_copy.add(check.flag), check.report) for each in hooks for check in each.take_checks()]

        def read() -> list[RowResult]:
            for is_set, report in checks:
                if is_set():
                    report()
            feedback, logprobs, likeliest = read_feedback(), read_logprobs(), read_likeliest()
            results: list[RowResult] = []
            for row, (request, (token_id, count, has_token)) in enumerate(zip(requests, read_status(), strict=True)):
                # If only one token was allowed it counts as forced, and gives the feedback samplers nothing.
                if row in feedback and request.allowed.count() > 1:
                    request.chain.remember(request.position, token_id, feedback[row])
                sample = SampledToken(token_id, count, logprobs.get(row), likeliest.get(row))
                results.append(sample if has_token else _no_usable_logit())
            return results

        return read

    def _apply_guidance(self, requests: list[SampleRequest], scores: Tensor, num_repaired: Tensor) -> None:
        if rows := [row for row, request in enumerate(requests) if request.negative_logits is not None]:
            negative, counts = _repair(self._stack([requests[row].negative_logits for row in rows]))
            indexes = upload(np.array(rows), self._device)
            scales = [requests[row].chain.params.guidance_scale for row in rows]
            scores.index_copy_(0, indexes, samplers.apply_guidance(select_rows(scores, rows), negative, scales))
            num_repaired.index_add_(0, indexes, counts)

    def _apply_masks(self, requests: list[SampleRequest], scores: Tensor) -> Tensor:
        """Returns which rows have a usable token left."""
        upper_bounds = unpack_masks([request.allowed for request in requests], self._unpack_table, self._width)
        for row, request in enumerate(requests):
            if hooks := request.chain.hooks:
                scores[row] = hooks.before_mask(scores[row], request.tokens, upper_bounds[row])
        is_usable = samplers.row_max(scores.clamp_(max=upper_bounds)) > -math.inf
        scores[:, :1].masked_fill_(~is_usable, 0)  # Samplers must not see an empty row. Its token is discarded.
        return is_usable


def _repair(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replaces NaN and +inf, and counts them in each row. -inf stays: it is how a model rules a token out."""
    if logits.is_cpu and logits.amax() < math.inf:  # If any logit is NaN, so is the maximum.
        return logits.clone(), torch.zeros(len(logits), 1, dtype=torch.int64)
    return samplers.sanitize(logits), logits.shape[1] - samplers.count_finite(logits.clamp(min=0)).long()


def _no_usable_logit() -> GramaryeError:
    message = f"The model gave non-finite logits (NaN or infinity) for every allowed token. {DTYPE_ADVICE}"
    return GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)


def _gather_likeliest(
    requests: list[SampleRequest], scores: Tensor, host_copy: HostCopy
) -> Callable[[], dict[int, int]]:
    """The top token of each row that asks for it, after logit_bias but before the mask and the samplers."""
    if not (rows := [row for row, request in enumerate(requests) if request.with_likeliest]):
        return dict
    biased, _ = run_stages(select_rows(scores, rows).clone(), [requests[row].chain.bias_stages for row in rows])
    read = host_copy.add(biased.argmax(1))
    return lambda: dict(zip(rows, read(), strict=True))


def _gather_feedback(
    groups: list[FeedbackRows], token_ids: Tensor, host_copy: HostCopy
) -> Callable[[], dict[int, dict[FeedbackSampler, float]]]:
    parts = [host_copy.add(group.probabilities.gather(1, select_rows(token_ids, group.rows))) for group in groups]

    def read() -> dict[int, dict[FeedbackSampler, float]]:
        by_row: dict[int, dict[FeedbackSampler, float]] = {}
        for group, part in zip(groups, parts, strict=True):
            for row, feedback, (probability,) in zip(group.rows, group.feedbacks, part(), strict=True):
                by_row.setdefault(row, {})[feedback] = probability
        return by_row

    return read


def _gather_sampled_logprobs(
    requests: list[SampleRequest], logits: Tensor, scores: Tensor, token_ids: Tensor, host_copy: HostCopy
) -> Callable[[], dict[int, RowLogprobs]]:
    groups: dict[Scoring, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if request.scoring:
            groups[request.scoring].append(row)
    readers = []
    for scoring, rows in groups.items():
        final_scores = select_rows(scores, rows) if scoring.with_odds else None
        read = gather_logprobs(
            select_rows(logits, rows), select_rows(token_ids, rows), scoring.num_top, final_scores, host_copy
        )
        readers.append((rows, read))
    return lambda: {row: logprobs for rows, read in readers for row, logprobs in zip(rows, read(), strict=True)}
