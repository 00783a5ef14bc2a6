"""From a step's logits to its tokens, on the logits' own device: sanitize, guidance, hooks, mask, samplers, draw.

All rows go together, each with its own settings. No operation here can assert or makes the host wait for CUDA, except
the one download at the end, which holds token ids, a status for each row and the log-probabilities asked for.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Scoring
from modules.contracts.loader import Logits
from modules.sampling import samplers
from modules.sampling.chain import Chain, FeedbackRows, run_stages
from modules.sampling.logprobs import RowLogprobs, pick_logprobs
from modules.sampling.masks import TokenMask, ceilings_by_byte, ceilings_of
from modules.sampling.noise import NUM_HASHES, NoiseKey, gumbel_argmax, gumbel_noise, token_hashes, token_salts
from modules.sampling.samplers import Feedback
from modules.sampling.transfers import Download, column, on_rows, upload

Row = NDArray[np.float32]

_MAX_CANDIDATES = 8
_MAX_RIVALS = 2048
_MAX_SCORE = 1e4  # Only a broken model goes beyond, and there the samplers round and saturate.
# A token that is neither near the best nor has a low hash has a noisy score below _FLOOR.
_NEAR = 8.0
_LOW_HASH = NUM_HASHES // 256
_FLOOR = -_NEAR + float(gumbel_noise(_LOW_HASH, np)) + 0.01

DTYPE_ADVICE = (
    "This is usually float16 overflow or damaged weights: load the model with --dtype bfloat16 or --dtype float32, "
    "or use another quantization or a fresh download."
)
# A larger batch is cut into tiles, which still share the download. On a CPU they fit its cache, and elsewhere
# they bound the scratch memory.
_HOST_TILE_LOGITS = 2**18
_DEVICE_TILE_LOGITS = 2**23


# MERGED shortcut: For logits on the host: finds a draw's winner without the full mask and without sorting, where it cannot differ. It keeps to numpy: after a pass has emptied the CPU's caches, each call into torch costs as much as all of this. On a GPU it would cost a wait for each candidate, and there the mask is computed while the pass runs anyway.  # noqa: E501


def find_winner(
    scores: Row, allowed: TokenMask, chain: Chain, key: NoiseKey | None, salts: NDArray[np.int32]
) -> int | None:
    """None if it takes the whole mask to tell. `scores` have had their penalties.

    The best of all tokens that is allowed is also the best of any smaller set that it is part of.
    """
    leader = int(scores.argmax())
    if not abs(best := float(scores[leader])) <= _MAX_SCORE:  # A NaN anywhere is the leader.
        return None
    if key is None:
        return leader if leader in allowed else _first_allowed(scores.copy(), allowed, -math.inf)
    temperature, hashes = chain.params.temperature, token_hashes(salts, key.multiplier, key.offset)
    token_ids = np.flatnonzero((scores >= best - _NEAR * temperature) | (hashes < _LOW_HASH))
    with np.errstate(over="ignore"):
        noisy = (scores[token_ids] - best) / temperature + gumbel_noise(hashes[token_ids], np)
    winner = _first_allowed(noisy, allowed, _FLOOR, token_ids)
    return winner if winner is None or not chain.has_cutoffs or _survives_any_mask(winner, scores, chain) else None


def _first_allowed(
    scores: NDArray[np.floating], allowed: TokenMask, floor: float, token_ids: NDArray[np.intp] | None = None
) -> int | None:
    for _ in range(_MAX_CANDIDATES):
        if scores[place := int(scores.argmax())] <= floor:
            break
        if (token_id := place if token_ids is None else int(token_ids[place])) in allowed:
            return token_id
        scores[place] = -math.inf
    return None


def _survives_any_mask(candidate: int, scores: Row, chain: Chain) -> bool:
    """The worst mask for a token allows all that are better, and none that is worse."""
    rivals = scores[scores >= scores[candidate]]
    if len(rivals) == 1:
        return True
    if len(rivals) > _MAX_RIVALS:
        return False
    return bool(run_stages(torch.from_numpy(rivals[None]), [chain.sampler_stages])[0].numpy().min() > -math.inf)


# MERGED processor: From a step's logits to its tokens, on the logits' own device: sanitize, guidance, hooks, mask, samplers, draw. All rows go together, each with its own settings. No operation here can assert or makes the host wait for CUDA, except the one download at the end, which holds token ids, a status for each row and the log-probabilities asked for.  # noqa: E501


@dataclass(eq=False)
class DrawRequest:
    """Asks for the token that follows `tokens` and then `draft`."""

    chain: Chain
    logits: Logits  # One row.
    allowed: TokenMask
    tokens: Sequence[int]
    draft: Sequence[int] = ()
    attempt: int = 0  # How many draws at this position were refused.
    negative_logits: Logits | None = None
    scoring: Scoring | None = None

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


class Draw(NamedTuple):
    token_id: int
    num_repaired_logits: int = 0
    logprobs: RowLogprobs | None = None


RowRequest = DrawRequest | ScoreRequest
RowResult = Draw | RowLogprobs | GramaryeError
_Request = TypeVar("_Request", DrawRequest, ScoreRequest)
_Reader = Callable[[], Sequence[RowResult]]  # To be called after the download.


class Processor:
    def __init__(self, width: int, device: torch.device) -> None:
        self.is_on_host = device.type == "cpu"
        self._width = width
        self._device = device
        self._tile_rows = max(1, (_HOST_TILE_LOGITS if self.is_on_host else _DEVICE_TILE_LOGITS) // width)
        self._host_salts = token_salts(width)
        self._salts = upload(self._host_salts, device)
        self._ceilings_by_byte = upload(ceilings_by_byte(), device)

    def process(self, requests: Sequence[RowRequest]) -> list[RowResult]:
        """A row that cannot be drawn from gets an error in place of its result. It returns once the device is idle."""
        results: dict[RowRequest, RowResult] = {}
        draws: list[DrawRequest] = []
        scored: dict[int, list[ScoreRequest]] = defaultdict(list)
        for request in requests:
            if isinstance(request, ScoreRequest):
                scored[request.num_top].append(request)
            elif result := self._prepare(request):
                results[request] = result
            else:
                draws.append(request)
        if draws or scored or not self.is_on_host:
            results.update(self._run(draws, list(scored.values())))
        return [results[request] for request in requests]

    def _prepare(self, request: DrawRequest) -> RowResult | None:
        """Computes the mask, unless the draw can do without."""
        try:
            if self.is_on_host and (token_id := self._draw_without_mask(request)) is not None:
                return Draw(token_id)
            request.allowed.bitmask()
        except GramaryeError as error:  # A limit of the matcher.
            return error
        return None

    def _draw_without_mask(self, request: DrawRequest) -> int | None:
        chain = request.chain
        if not chain.can_skip_mask or request.scoring:
            return None
        rows = [row for row in (request.logits, request.negative_logits) if row is not None]
        rows = [row.float().numpy() if isinstance(row, Tensor) else np.asarray(row, np.float32) for row in rows]
        stages = chain.stages(request.tokens, request.draft, key := request.noise_key)
        penalties, row = stages[: len(stages) - len(chain.sampler_stages)], rows[0]
        if penalties or len(rows) > 1:
            if not all(each.max() < math.inf for each in rows):  # They need repairs, which these would hide.
                return None
            scores, *negative = (torch.from_numpy(each[None].copy()) for each in rows)
            if negative:
                scores = samplers.apply_guidance(scores, negative[0], [chain.params.guidance_scale])
            row = run_stages(scores, [penalties])[0].numpy()[0]
        return find_winner(row, request.allowed, chain, key, self._host_salts)

    def _run(self, draws: list[DrawRequest], scored: list[list[ScoreRequest]]) -> dict[RowRequest, RowResult]:
        download = Download()
        readers: list[tuple[Sequence[RowRequest], _Reader]] = []
        readers += [(tile, self._draw(tile, download)) for tile in self._tiles(draws)]
        readers += [(tile, self._score(tile, download)) for group in scored for tile in self._tiles(group)]
        if not readers:  # A pass that wants no logits is still timed, and its errors are still its own.
            download.add(self._salts[:1])
        download.wait()
        return {request: result for tile, read in readers for request, result in zip(tile, read(), strict=True)}

    def _tiles(self, requests: list[_Request]) -> list[list[_Request]]:
        return [requests[start : start + self._tile_rows] for start in range(0, len(requests), self._tile_rows)]

    def _stack(self, rows: Sequence[Logits]) -> Tensor:
        return torch.stack([torch.as_tensor(row, dtype=torch.float32, device=self._device) for row in rows])

    def _score(self, requests: list[ScoreRequest], download: Download) -> _Reader:
        logits = self._stack([request.logits for request in requests])
        token_ids = column([min(request.token_id, self._width - 1) for request in requests], logits, np.int64)
        return pick_logprobs(logits, token_ids, requests[0].num_top, None, download)

    def _draw(self, requests: list[DrawRequest], download: Download) -> _Reader:
        logits = self._stack([request.logits for request in requests])
        scores, num_repaired = _repair(logits)
        self._guide(requests, scores, num_repaired)
        is_usable = self._mask(requests, scores)
        keys = [request.noise_key for request in requests]
        stages = [each.chain.stages(each.tokens, each.draft, key) for each, key in zip(requests, keys, strict=True)]
        scores, feedback_rows = run_stages(scores, stages)
        token_ids = gumbel_argmax(scores, keys, self._salts)

        read_status = download.add(torch.cat([token_ids, num_repaired, is_usable], 1))
        read_feedback = _pick_feedback(feedback_rows, token_ids, download)
        read_logprobs = _pick_drawn_logprobs(requests, logits, scores, token_ids, download)
        hooks = [request.chain.hooks for request in requests if request.chain.hooks]
        checks = [(download.add(check.flag), check.report) for each in hooks for check in each.take_checks()]

        def read() -> list[RowResult]:
            for is_set, report in checks:
                if is_set():
                    report()
            feedback, logprobs = read_feedback(), read_logprobs()
            results: list[RowResult] = []
            for row, (request, (token_id, count, has_token)) in enumerate(zip(requests, read_status(), strict=True)):
                if row in feedback and request.allowed.count() > 1:  # A token without rivals is as good as forced.
                    request.chain.remember(request.position, token_id, feedback[row])
                results.append(Draw(token_id, count, logprobs.get(row)) if has_token else _no_usable_logit())
            return results

        return read

    def _guide(self, requests: list[DrawRequest], scores: Tensor, num_repaired: Tensor) -> None:
        if rows := [row for row, request in enumerate(requests) if request.negative_logits is not None]:
            negative, counts = _repair(self._stack([requests[row].negative_logits for row in rows]))
            indexes = upload(np.array(rows), self._device)
            scales = [requests[row].chain.params.guidance_scale for row in rows]
            scores.index_copy_(0, indexes, samplers.apply_guidance(on_rows(scores, rows), negative, scales))
            num_repaired.index_add_(0, indexes, counts)

    def _mask(self, requests: list[DrawRequest], scores: Tensor) -> Tensor:
        """Returns which rows have a usable token left."""
        ceilings = ceilings_of([request.allowed for request in requests], self._ceilings_by_byte, self._width)
        for row, request in enumerate(requests):
            if hooks := request.chain.hooks:
                scores[row] = hooks.before_mask(scores[row], request.tokens, ceilings[row])
        is_usable = samplers.best_of(scores.clamp_(max=ceilings)) > -math.inf
        scores[:, :1].masked_fill_(~is_usable, 0)  # So that no sampler meets an empty row. Its token is thrown away.
        return is_usable


def _repair(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Also counts each row's repairs. -inf needs none: it is how a model says "never"."""
    if logits.is_cpu and logits.amax() < math.inf:  # A NaN anywhere makes the maximum one.
        return logits.clone(), torch.zeros(len(logits), 1, dtype=torch.int64)
    return samplers.sanitize(logits), logits.shape[1] - samplers.count_finite(logits.clamp(min=0)).long()


def _no_usable_logit() -> GramaryeError:
    message = f"The model gave non-finite logits (NaN or infinity) for every allowed token. {DTYPE_ADVICE}"
    return GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)


def _pick_feedback(
    groups: list[FeedbackRows], token_ids: Tensor, download: Download
) -> Callable[[], dict[int, dict[Feedback, float]]]:
    parts = [download.add(group.probabilities.gather(1, on_rows(token_ids, group.rows))) for group in groups]

    def read() -> dict[int, dict[Feedback, float]]:
        by_row: dict[int, dict[Feedback, float]] = {}
        for group, part in zip(groups, parts, strict=True):
            for row, feedback, (probability,) in zip(group.rows, group.feedbacks, part(), strict=True):
                by_row.setdefault(row, {})[feedback] = probability
        return by_row

    return read


def _pick_drawn_logprobs(
    requests: list[DrawRequest], logits: Tensor, scores: Tensor, token_ids: Tensor, download: Download
) -> Callable[[], dict[int, RowLogprobs]]:
    groups: dict[Scoring, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if request.scoring:
            groups[request.scoring].append(row)
    readers = []
    for scoring, rows in groups.items():
        final_scores = on_rows(scores, rows) if scoring.with_odds else None
        read = pick_logprobs(on_rows(logits, rows), on_rows(token_ids, rows), scoring.num_top, final_scores, download)
        readers.append((rows, read))
    return lambda: {row: logprobs for rows, read in readers for row, logprobs in zip(rows, read(), strict=True)}
