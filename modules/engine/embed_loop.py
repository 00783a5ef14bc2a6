"""The embedding loop. It runs one batch per step, so that decoding and other requests continue in between."""

import operator
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn import functional

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Embeddings, Started
from modules.contracts.loader import Embedder, LoaderSpec
from modules.engine.health import explain_failure
from modules.engine.messages import JobOutput, StepBegan
from modules.sampling.processor import DTYPE_ADVICE

_NUM_TRIAL_TOKENS = 8
_MAX_CHARACTERS_PER_TOKEN = 100  # Past this a text is refused without the cost of tokenizing it.


@dataclass
class EmbedJob:
    texts: list[list[int]]
    batch_tokens: int
    waiting: list[int]  # Indexes, shortest text first, so that a batch needs little padding.
    num_truncated: int = 0
    vectors: dict[int, torch.Tensor] = field(default_factory=dict)


class EmbedLoop:
    """Runs every embedding request of one model. `step` raises only if the device is unusable."""

    def __init__(self, embedder: Embedder, spec: LoaderSpec, send: Callable[[JobOutput | StepBegan], None]) -> None:
        self._embedder = embedder
        self._capacity = embedder.embedding_capacity
        self._spec = spec
        self._send = send
        self._jobs: dict[int, EmbedJob] = {}
        self._seconds_per_token = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def trial_pass(self) -> None:
        self._embed([self._embedder.embedding_tokens("one two three")])

    def prepare(self, texts: Sequence[str], truncates: bool = False) -> EmbedJob:
        """Tokenizes the texts. Safe to call from any thread."""
        kept = list(map(self._fitting_start, texts)) if truncates else texts
        tokens = [self._tokenize(index, text) for index, text in enumerate(kept)]
        order = sorted(range(len(tokens)), key=lambda index: len(tokens[index]))
        return EmbedJob(tokens, self._capacity.max_batch_tokens, order, sum(map(operator.ne, texts, kept)))

    def add(self, job_id: int, job: EmbedJob) -> None:
        self._jobs[job_id] = job

    def drop(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)

    def step(self) -> None:
        job_id = next(iter(self._jobs))
        job = self._jobs.pop(job_id)  # Put back last, so that jobs take turns.
        if not job.vectors:
            self._send(JobOutput(job_id, Started()))
        sizes = (count for count, i in enumerate(job.waiting, 1) if count * len(job.texts[i]) <= job.batch_tokens)
        indexes = job.waiting[: max(sizes, default=1)]
        batch = [job.texts[index] for index in indexes]
        try:
            if not self._seconds_per_token:  # Time a few tokens, to tell the watchdog how long the batch may take.
                self._embed([batch[0][:_NUM_TRIAL_TOKENS]])
            self._send(StepBegan(len(batch) * len(batch[-1]) * self._seconds_per_token))
            job.vectors |= zip(indexes, self._embed(batch), strict=True)
        except Exception as error:
            self._recover(job_id, job, batch, explain_failure(error, self._spec))
            return
        del job.waiting[: len(indexes)]
        if job.waiting:
            self._jobs[job_id] = job
        else:
            vectors = torch.stack([job.vectors[index] for index in range(len(job.texts))]).numpy()
            self._send(JobOutput(job_id, Embeddings(vectors, sum(map(len, job.texts)), job.num_truncated)))

    def _recover(self, job_id: int, job: EmbedJob, batch: list[list[int]], failure: GramaryeError) -> None:
        if failure.code is ErrorCode.OUT_OF_MEMORY and len(batch) > 1:
            job.batch_tokens = len(batch) * len(batch[-1]) // 2
            self._jobs[job_id] = job
            return
        if failure.code is ErrorCode.OUT_OF_MEMORY:
            message = f"One input of {len(batch[0])} tokens was too much; send shorter ones. {failure.message}"
            failure = GramaryeError(failure.code, message, "input")
        self._send(JobOutput(job_id, failure))
        if failure.code is ErrorCode.GENERATION_FAILED and self._seconds_per_token:
            self.trial_pass()  # Raises if the device is unusable, as it is after a CUDA assert.

    def _embed(self, batch: list[list[int]]) -> torch.Tensor:
        began = time.monotonic()
        vectors = torch.as_tensor(self._embedder.embed(batch)).cpu()
        self._seconds_per_token = (time.monotonic() - began) / (len(batch) * len(batch[-1]))
        if not vectors.isfinite().all():
            message = f"The model gave a non-finite embedding (NaN or infinity). {DTYPE_ADVICE}"
            raise GramaryeError(ErrorCode.NON_FINITE_LOGITS, message)
        return functional.normalize(vectors, dim=1)

    def _fitting_start(self, text: str) -> str:
        """The longest prefix that fits. Cutting the text, not the tokens, keeps the end token that models pool from."""
        limit = self._capacity.max_tokens

        def num_tokens(length: int) -> int:
            return len(self._embedder.embedding_tokens(text[:length]))

        most, length = min(len(text), limit * _MAX_CHARACTERS_PER_TOKEN), limit * 8
        while num_tokens(length := min(length, most)) <= limit:  # Doubling keeps a long text's cost near a short one's.
            if length == most:
                return text[:most]
            length *= 2
        return text[: bisect_right(range(1, length), limit, key=num_tokens)]

    def _tokenize(self, index: int, text: str) -> list[int]:
        limit = self._capacity.max_tokens
        if len(text) > limit * _MAX_CHARACTERS_PER_TOKEN:
            size = f"{len(text)} characters"
        elif not (tokens := self._embedder.embedding_tokens(text)):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"Input {index} has no tokens. Give it text.", "input")
        elif len(tokens) > limit:
            size = f"{len(tokens)} tokens"
        else:
            return tokens
        message = (
            f"Input {index} has {size}, but this model embeds at most {limit} tokens. Split it into shorter texts."
        )
        raise GramaryeError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message, "input")
