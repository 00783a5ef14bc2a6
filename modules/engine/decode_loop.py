"""The decode loop, with continuous batching. Each step is: schedule, add drafts, forward pass, sample."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, Loader, LoaderSpec, Logits, Recomputer
from modules.engine.draft_model import DraftLoader
from modules.engine.health import explain_failure, require_logit_rows, trial_pass
from modules.engine.messages import JobOutput, StepBegan
from modules.engine.pass_costs import PassCosts
from modules.engine.picture_encoder import PictureEncoder
from modules.engine.prefix_cache import common_prefix_length
from modules.engine.request_state import RequestState
from modules.engine.scheduler import Scheduler, Sequence
from modules.engine.speculator import NO_DRAFT, ChosenDraft, Speculator
from modules.sampling.logprobs import RowLogprobs
from modules.sampling.processor import Processor, RowRequest, RowResult, SampleRequest, ScoreRequest

logger = logging.getLogger(__name__)

# Chunked prefill: while other requests are decoding, a pass should take about this long.
_PREFILL_CHUNK_SECONDS = 0.3
_MIN_PREFILL_CHUNK_TOKENS = 32  # In smaller chunks each token costs much more.
# A request whose matcher takes longer than this in a step gets only a tenth of the time while others are waiting.
_SLOW_MATCHER_SECONDS = 0.01
_THROTTLE_FACTOR = 9


@dataclass
class _DecodeJob:
    state: RequestState
    sequences: list[Sequence]  # The main one, then that of the negative prompt, if any.
    # Each sequence's latest logits. With guidance, one sequence's row waits here for the other's.
    last_rows: dict[Sequence, Logits] = field(default_factory=dict)
    throttled_until: float = 0
    has_begun: bool = False

    @property
    def is_done(self) -> bool:
        """A finished request may still need a pass for the log-probabilities of its last tokens."""
        return self.state.is_finished and self.state.output.logits_from is None


class DecodeLoop:
    """Runs every request of one model. A failure goes to the requests it affects, unless the device is unusable."""

    def __init__(
        self,
        loader: Loader,
        spec: LoaderSpec,
        send: Callable[[JobOutput | StepBegan], None],
        draft: DraftLoader | None = None,
    ) -> None:
        self._loader = loader
        self._spec = spec
        self._send = send
        self._scheduler = Scheduler.for_loader(loader)
        self._recomputer = loader if isinstance(loader, Recomputer) else None
        self._jobs: dict[int, _DecodeJob] = {}
        self._encoder = PictureEncoder()
        self._with_pictures: dict[int, RequestState] = {}
        seconds, self.logits_device = trial_pass(loader, slot=0)
        self._costs = PassCosts(seconds)
        self._processor = Processor(loader.vocabulary.width, self.logits_device)
        self._speculator = Speculator(loader, self._costs, draft, send)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, state: RequestState) -> None:
        logits_from = state.output.logits_from
        main = Sequence(job_id, state.tokens, logits_from=logits_from, user=state.user, pictures=state.pictures)
        job = _DecodeJob(state, [main])
        if job.is_done:  # The grammar forced the whole reply.
            self._send_events(job_id, state)
            return
        if state.negative_prompt and not state.is_finished:
            job.sequences.append(Sequence(job_id, _negative_tokens(state), user=state.user))
        self._jobs[job_id] = job
        if state.pictures:
            self._with_pictures[job_id] = state
        for sequence in job.sequences:
            sequence.must_be_reproducible = state.is_reproducible
            self._scheduler.add(sequence)

    def drop(self, job_id: int, *, keep_cache: bool = True) -> None:
        if job := self._jobs.pop(job_id, None):
            for sequence in job.sequences:
                self._scheduler.remove(sequence, keep_cache=keep_cache)
        self._speculator.drop(job_id)
        if self._with_pictures.pop(job_id, None):
            self._encoder.abandon_unless_awaited(self._with_pictures)

    def stop_replies(self, user: str) -> None:
        for job_id, job in [entry for entry in self._jobs.items() if entry[1].state.user == user]:
            if not job.state.is_finished:
                job.state.stop()
            job.state.output.cancel_scores()
            self._send_events(job_id, job.state)
            self.drop(job_id, keep_cache=job.sequences[0].num_pending >= 0)

    def step(self) -> None:
        now = time.monotonic()
        for job in self._jobs.values():
            for sequence in job.sequences:
                sequence.is_throttled = now < job.throttled_until
        max_prefill_tokens = max(_MIN_PREFILL_CHUNK_TOKENS, self._costs.max_tokens_within(_PREFILL_CHUNK_SECONDS))
        if batch := self._scheduler.schedule(max_prefill_tokens):
            self._run_batch(batch)
        if self._with_pictures and (self._encoder.is_due or not batch):
            self._encode_picture()

    def _encode_picture(self) -> None:
        if not (waiting := self._encoder.choose(self._with_pictures)):
            return
        for job_id in waiting:
            self._send_events(job_id, self._jobs[job_id].state)
        self._send(StepBegan(expected_seconds=0, is_encoding=True))
        try:
            self._encoder.step(self._with_pictures)
        except Exception as error:
            failure = explain_failure(error, self._spec)
            if failure.code is ErrorCode.OUT_OF_MEMORY and self._scheduler.evict_idle():
                return  # The picture is still awaited, so it is tried again.
            slot = self._scheduler.slot_of(self._jobs[waiting[0]].sequences[0])
            for job_id in waiting:
                self._fail(job_id, failure)
            if slot is not None and failure.code is ErrorCode.GENERATION_FAILED:
                self._check_device(slot)

    def _run_batch(self, batch: dict[Sequence, ForwardItem]) -> None:
        for sequence in batch:
            job = self._jobs[sequence.job_id]
            if sequence.must_be_reproducible and not job.has_begun:
                self._speculator.begin_reproducible(job.state)
            job.has_begun = True
            job.state.usage.num_cached_tokens = min(job.sequences[0].num_reused or 0, job.state.usage.num_prompt_tokens)
            self._send_events(sequence.job_id, job.state)
        drafts = self._choose_drafts(batch)
        items = [drafts[sequence].added_to(item) if sequence in drafts else item for sequence, item in batch.items()]
        num_tokens = sum(len(item.tokens) for item in items)
        num_tokens += self._recomputer.num_tokens_to_recompute(items) if self._recomputer else 0
        self._send(StepBegan(expected_seconds=self._costs.seconds_at_worst(num_tokens)))
        began = time.perf_counter()
        try:
            outputs = self._loader.forward(items)
            returned = time.perf_counter()
            require_logit_rows(items, outputs)
            steps = self._begin_steps(batch, outputs, drafts)
            # On a GPU the pass is still running, so the masks overlap with it. Its errors surface in `_process`.
            requests = self._requests(steps, with_drafts=not self._processor.is_on_host)
            results = self._process(requests)
        except Exception as error:
            self._recover(batch, explain_failure(error, self._spec), drafts)
            return
        self._costs.record(num_tokens, (returned if self._processor.is_on_host else time.perf_counter()) - began)
        for sequence, item in batch.items():
            sequence.num_cached += len(item.tokens)
        self._run_rounds(steps, requests, results)
        for sequence, item in batch.items():
            if item.num_logit_rows and sequence.job_id in self._jobs:
                self._end_step(sequence, item.slot, drafts.get(sequence, NO_DRAFT).tokens)

    def _choose_drafts(self, batch: dict[Sequence, ForwardItem]) -> dict[Sequence, ChosenDraft]:
        sampling = [sequence for sequence, item in batch.items() if len(item.tokens) == sequence.num_pending]
        states = {
            sequence: state
            for sequence in sampling
            # Drafts would multiply a slow matcher's work. On a GPU, verifying row by row needs too many syncs.
            if not sequence.is_throttled
            if (state := self._jobs[sequence.job_id].state).can_sample_ahead or self._processor.is_on_host
        }
        if not states:
            return {}
        num_tokens = sum(len(item.tokens) for item in batch.values())
        return self._speculator.choose(states, num_tokens, len(sampling), self._scheduler.num_spare_tokens(num_tokens))

    def _begin_steps(
        self, batch: dict[Sequence, ForwardItem], outputs: list[Logits], drafts: dict[Sequence, ChosenDraft]
    ) -> dict[int, "_SamplingStep"]:
        """Hands each request its logits. With guidance, it can sample only once both its sequences have theirs."""
        # Each sequence's logits, and its number of computed tokens after this pass.
        computed: dict[Sequence, tuple[Logits, int]] = {}
        for (sequence, item), rows in zip(batch.items(), outputs, strict=True):
            if item.num_logit_rows:
                computed[sequence] = rows, sequence.num_cached + len(item.tokens)
                if len(item.tokens) == sequence.num_pending:
                    self._jobs[sequence.job_id].last_rows[sequence] = rows[-1:]
        steps = {}
        for job_id in dict.fromkeys(sequence.job_id for sequence in computed):
            job = self._jobs[job_id]
            main, *others = job.sequences
            may_sample = len(job.last_rows) == len(job.sequences)
            if main in computed or may_sample:
                rows, num_computed = computed.get(main) or (job.last_rows[main], len(main.tokens))
                negative_row = job.last_rows[others[0]][0] if others and may_sample else None
                steps[job_id] = _SamplingStep(
                    job.state, rows, num_computed, drafts.get(main, NO_DRAFT), negative_row, may_sample=may_sample
                )
        return steps

    def _requests(self, steps: dict[int, "_SamplingStep"], *, with_drafts: bool = False) -> dict[int, list[RowRequest]]:
        by_job = {
            job_id: step.requests(with_draft=with_drafts) for job_id, step in steps.items() if job_id in self._jobs
        }
        return {job_id: requests for job_id, requests in by_job.items() if requests}

    def _process(self, requests: dict[int, list[RowRequest]]) -> dict[int, list[RowResult]]:
        results = iter(self._processor.process([request for each in requests.values() for request in each]))
        return {job_id: [next(results) for _ in each] for job_id, each in requests.items()}

    def _run_rounds(
        self,
        steps: dict[int, "_SamplingStep"],
        requests: dict[int, list[RowRequest]],
        results: dict[int, list[RowResult]],
    ) -> None:
        """Applies the first round's results, and samples further rounds until no request has unused logits."""
        while True:
            for job_id, job_requests in requests.items():
                with self._isolating_errors(job_id):
                    steps[job_id].apply(job_requests, results[job_id])
            if not (requests := self._requests(steps)):
                return
            results = self._process_with_fallback(requests)
            requests = {job_id: requests[job_id] for job_id in results}

    def _process_with_fallback(self, requests: dict[int, list[RowRequest]]) -> dict[int, list[RowResult]]:
        """If the batch fails, each request is tried alone, so that only the one at fault fails."""
        try:
            return self._process(requests)
        except Exception:
            logger.warning("A batch could not be sampled, so its replies are sampled one by one.", exc_info=True)
        results = {}
        for job_id, job_requests in requests.items():
            with self._isolating_errors(job_id):
                results[job_id] = self._processor.process(job_requests)
        return results

    def _end_step(self, sequence: Sequence, slot: int, draft: list[int]) -> None:
        """Drops rejected and undone tokens from the KV cache, throttles a slow matcher and sends the new events."""
        job = self._jobs[sequence.job_id]
        state, (main, *others) = job.state, job.sequences
        sequence.must_run_alone = False
        if draft:
            num_accepted = common_prefix_length(state.tokens[sequence.num_cached :], draft)
            state.usage.num_accepted_draft_tokens += num_accepted
            state.usage.num_rejected_draft_tokens += len(draft) - num_accepted
            with self._isolating_errors(sequence.job_id):
                sequence.num_cached = self._loader.rewind(slot, sequence.num_cached + num_accepted)
            if sequence.job_id not in self._jobs:
                return
        if len(job.last_rows) == len(job.sequences):
            job.last_rows.clear()
            for negative in () if state.is_finished else others:
                negative.tokens = _negative_tokens(state)
                self._scheduler.resume(negative)
            self._scheduler.resume(main)
            # Rewind a sequence that has no pending token, to get logits again. That happens after backtracking from a
            # banned string, or when the row that it needs was one of the draft's unread rows.
            if undone := [each for each in job.sequences if each.num_pending <= 0 and not state.is_finished]:
                with self._isolating_errors(sequence.job_id):
                    for each in undone:
                        self._scheduler.rewind(each)
                if sequence.job_id not in self._jobs:
                    return
        if (excess := state.matcher_budget.take_seconds() - _SLOW_MATCHER_SECONDS) > 0:
            job.throttled_until = time.monotonic() + _THROTTLE_FACTOR * excess
        main.logits_from = state.output.logits_from
        sequence.is_decoding = sequence.num_cached >= state.usage.num_prompt_tokens
        self._send_events(sequence.job_id, state)
        if job.is_done:
            self.drop(sequence.job_id)

    @contextmanager
    def _isolating_errors(self, job_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send_events(job_id, self._jobs[job_id].state)
            self._fail(job_id, explain_failure(error, self._spec))

    def _recover(
        self, batch: dict[Sequence, ForwardItem], failure: GramaryeError, drafted: Collection[Sequence]
    ) -> None:
        """After a failed pass, its sequences are recomputed singly and without drafts, so only the culprit fails."""
        for sequence in batch:
            self._jobs[sequence.job_id].last_rows.pop(sequence, None)
        for sequence in drafted:
            self._jobs[sequence.job_id].state.stop_drafting()
        if failure.code is ErrorCode.OUT_OF_MEMORY:
            self._speculator.free_memory()
        if failure.code is ErrorCode.OUT_OF_MEMORY and not drafted:
            if not self._scheduler.shrink(batch):
                self._fail(next(iter(batch)).job_id, failure)
                self._scheduler.reset_limits()
            return
        for sequence in reversed(batch):
            if len(batch) == 1 and not drafted:
                self._fail(sequence.job_id, failure)
            else:
                sequence.must_run_alone = True
                self._scheduler.preempt(sequence)
        if failure.code is not ErrorCode.OUT_OF_MEMORY:
            self._check_device(next(iter(batch.values())).slot)

    def _check_device(self, slot: int) -> None:
        """Raises if the device is unusable, as it is after a CUDA assert."""
        try:
            trial_pass(self._loader, slot)
        except Exception as error:
            if explain_failure(error, self._spec).code is not ErrorCode.OUT_OF_MEMORY:
                raise
            self._loader.rewind(slot, 0)  # The device works, and other requests hold its memory.

    def _fail(self, job_id: int, error: GramaryeError) -> None:
        self._send(JobOutput(job_id, error))
        self.drop(job_id, keep_cache=False)

    def _send_events(self, job_id: int, state: RequestState) -> None:
        for event in state.output.pop_ready():
            self._send(JobOutput(job_id, event))


class _SamplingStep:
    """Takes one request through its logits from one pass: log-probabilities, sampling and draft verification.

    The processor is called in rounds, each shared by all requests. On a GPU there is usually one. Another is needed
    only if a sampled token was rejected, or if reasoning or a tool call begins or ends inside a draft. On a CPU a round
    costs no synchronization, so a draft is verified one row at a time.
    """

    def __init__(
        self,
        state: RequestState,
        rows: Logits,
        num_computed: int,
        draft: ChosenDraft,
        negative_row: Logits | None = None,
        *,
        may_sample: bool,
    ) -> None:
        """The pass computed up to `num_computed` tokens of the sequence, then the draft. `rows` are its last logits."""
        self._reply = state
        self._rows = rows
        self._start = num_computed
        self._draft, self._unread_rows = draft
        self._negative_row = negative_row
        self._may_sample = may_sample
        # The positions that the rows predict.
        end = num_computed + len(draft.tokens) + 1
        self._positions = range(end - len(rows), end)

    def requests(self, *, with_draft: bool) -> list[RowRequest]:
        """The next round's requests, or none once the rows are used up."""
        state, requests = self._reply, list[RowRequest]()
        if scorer := state.output.scorer:
            unscored = range(max(scorer.num_done, self._positions.start), min(len(state.tokens), self._positions.stop))
            requests += [ScoreRequest(self._row(i), state.tokens[i], scorer.scoring.num_top) for i in unscored]
        if self._can_sample():
            requests.append(state.sample_request(self._row(len(state.tokens)), self._negative_row))
            if with_draft and self._draft:
                requests += state.draft_requests(self._rows, self._draft)
        return requests

    def apply(self, requests: list[RowRequest], results: list[RowResult]) -> None:
        """A sample is used only if all draft tokens before it were accepted, so drafts cannot change the output."""
        state, phase = self._reply, self._reply.phase
        # Read the positions first: each request refers to the token list, which is about to grow.
        positions = [request.position if isinstance(request, SampleRequest) else None for request in requests]
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, RowLogprobs):
                state.output.score_next(result)
            elif position == len(state.tokens) and state.phase == phase and self._can_sample():
                if isinstance(result, GramaryeError):
                    raise result
                state.accept(result)

    def _can_sample(self) -> bool:
        state = self._reply
        generated = state.tokens[self._start :]
        has_row = len(state.tokens) >= self._start and generated == self._draft[: len(generated)]
        return self._may_sample and not state.is_finished and has_row and len(generated) not in self._unread_rows

    def _row(self, position: int) -> Logits:
        return self._rows[position - self._positions.start]


def _negative_tokens(state: RequestState) -> list[int]:
    return [*(state.negative_prompt or ()), *state.tokens[state.usage.num_prompt_tokens :]]
