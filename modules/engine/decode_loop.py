"""The one decode loop. A step is: schedule, forward, process."""

import logging
import time
from collections import abc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, Loader, LoaderSpec, Logits, Rereader
from modules.engine.health import explain, trial_pass
from modules.engine.messages import JobOutput, StepBegan
from modules.engine.prefix_cache import shared_length
from modules.engine.reply import Reply
from modules.engine.scheduler import Scheduler, Sequence
from modules.engine.speculation import PassCosts, choose_drafts, least_useful_chance
from modules.sampling.logprobs import RowLogprobs
from modules.sampling.processor import DrawRequest, Processor, RowRequest, RowResult, ScoreRequest

logger = logging.getLogger(__name__)

# A prompt is read in passes of about this length while others are being answered.
_SHARED_PASS_SECONDS = 0.3
_FEWEST_PROMPT_TOKENS = 32  # In narrower passes a token costs much more.
# A matcher that takes longer than this in a step gets only a tenth of the time while other replies wait.
_FREE_MATCHER_SECONDS = 0.01
_PAUSE_FACTOR = 9


# MERGED reply_step: Takes one reply through the rows of logits that a pass gave it: scores, draws and the check of its draft.  # noqa: E501


class ReplyStep:
    """It asks the processor in rounds, which all replies share. On a GPU one round is the rule.

    Another follows only where a token was not written as drawn, as when steering refuses it, or where a thought or a
    call begins or ends within a draft. On the host a round costs no wait, so a draft is checked one row at a time.
    """

    def __init__(
        self,
        reply: Reply,
        rows: Logits,
        num_read: int,
        draft: abc.Sequence[int] = (),
        negative_row: Logits | None = None,
        *,
        may_draw: bool,
    ) -> None:
        """The pass has read `num_read` of the reply's tokens, and then the draft. `rows` are its last logits."""
        self._reply = reply
        self._rows = rows
        self._start = num_read
        self._draft = list(draft)
        self._negative_row = negative_row
        self._may_draw = may_draw
        self._positions = range(num_read + len(draft) + 1 - len(rows), num_read + len(draft) + 1)  # What they predict.

    def requests(self, *, with_draft: bool) -> list[RowRequest]:
        """The next round's, or none once the rows are used up."""
        reply, requests = self._reply, list[RowRequest]()
        if scorer := reply.output.scorer:
            unscored = range(max(scorer.num_done, self._positions.start), min(len(reply.tokens), self._positions.stop))
            requests += [ScoreRequest(self._row(i), reply.tokens[i], scorer.scoring.num_top) for i in unscored]
        if self._can_draw():
            requests.append(reply.draw_request(self._row(len(reply.tokens)), self._negative_row))
            if with_draft and self._draft:
                requests += reply.draft_requests(self._rows, self._draft)
        return requests

    def take(self, requests: abc.Sequence[RowRequest], results: abc.Sequence[RowResult]) -> None:
        """A draw is used only if the reply has come out as drafted up to it, so a draft can change nothing."""
        reply, phase = self._reply, self._reply.phase
        # Read before the reply grows, since a request holds its list of tokens.
        positions = [request.position if isinstance(request, DrawRequest) else None for request in requests]
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, RowLogprobs):
                reply.output.score_next(result)
            elif position == len(reply.tokens) and reply.phase == phase and self._can_draw():
                if isinstance(result, GramaryeError):
                    raise result
                reply.take(result)

    def _can_draw(self) -> bool:
        written = self._reply.tokens[self._start :]
        return self._may_draw and not self._reply.is_finished and written == self._draft[: len(written)]

    def _row(self, position: int) -> Logits:
        return self._rows[position - self._positions.start]


# MERGED decode_loop: The one decode loop. A step is: schedule, forward, process.


@dataclass
class _DecodeJob:
    reply: Reply
    sequences: list[Sequence]  # The reply's own, and then that of its negative prompt, if any.
    last_rows: dict[Sequence, Logits] = field(default_factory=dict)  # Kept until each sequence has its own.
    gives_way_until: float = 0

    @property
    def is_done(self) -> bool:
        return self.reply.is_finished and self.reply.output.logits_from is None


class DecodeLoop:
    """Raises when the back end is beyond use; any lesser failure goes to the requests that it struck."""

    def __init__(self, loader: Loader, spec: LoaderSpec, send: Callable[[JobOutput | StepBegan], None]) -> None:
        self._loader = loader
        self._spec = spec
        self._send = send
        self._scheduler = Scheduler.for_loader(loader)
        self._rereader = loader if isinstance(loader, Rereader) else None
        self._jobs: dict[int, _DecodeJob] = {}
        seconds, self.logits_device = trial_pass(loader, slot=0)
        self._costs = PassCosts(seconds)
        self._processor = Processor(loader.vocabulary.width, self.logits_device)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, reply: Reply) -> None:
        job = _DecodeJob(reply, [Sequence(job_id, reply.tokens, scored_from=reply.output.logits_from, user=reply.user)])
        if job.is_done:  # The grammar forced all of it.
            self._send_events(job_id, reply)
            return
        if reply.negative_prompt and not reply.is_finished:
            job.sequences.append(Sequence(job_id, _negative_tokens(reply), user=reply.user))
        self._jobs[job_id] = job
        for sequence in job.sequences:
            self._scheduler.add(sequence)

    def drop(self, job_id: int, *, keep_cache: bool = True) -> None:
        if job := self._jobs.pop(job_id, None):
            for sequence in job.sequences:
                self._scheduler.remove(sequence, keep_cache=keep_cache)

    def stop_replies(self, user: str) -> None:
        for job_id, job in [entry for entry in self._jobs.items() if entry[1].reply.user == user]:
            if not job.reply.is_finished:
                job.reply.stop()
            job.reply.output.give_up_scores()
            self._send_events(job_id, job.reply)
            self.drop(job_id)

    def step(self) -> None:
        now = time.monotonic()
        for job in self._jobs.values():
            for sequence in job.sequences:
                sequence.gives_way = now < job.gives_way_until
        batch = self._scheduler.schedule(max(_FEWEST_PROMPT_TOKENS, self._costs.widest_within(_SHARED_PASS_SECONDS)))
        for sequence in batch:
            job = self._jobs[sequence.job_id]
            job.reply.usage.num_cached_tokens = min(job.sequences[0].num_reused or 0, job.reply.usage.num_prompt_tokens)
            self._send_events(sequence.job_id, job.reply)
        drafts = self._draft(batch)
        items = [_with_draft(item, drafts.get(sequence, [])) for sequence, item in batch.items()]
        width = sum(len(item.tokens) for item in items)
        width += self._rereader.num_tokens_to_reread(items) if self._rereader else 0
        self._send(StepBegan(expected_seconds=self._costs.seconds_at_worst(width)))
        began = time.perf_counter()
        try:
            outputs = self._loader.forward(items)
            returned = time.perf_counter()
            steps = self._begin_steps(batch, outputs, drafts)
            # On a GPU the pass is still running. The masks are computed meanwhile, and its errors show only here.
            requests = self._requests(steps, with_drafts=not self._processor.is_on_host)
            results = self._process(requests)
        except Exception as error:
            self._recover(batch, explain(error, self._spec), drafts)
            return
        self._costs.record(width, (returned if self._processor.is_on_host else time.perf_counter()) - began)
        for sequence, item in batch.items():
            sequence.num_cached += len(item.tokens)
        self._run_rounds(steps, requests, results)
        for sequence, item in batch.items():
            if item.num_logit_rows and sequence.job_id in self._jobs:
                self._end_step(sequence, item.slot, drafts.get(sequence, []))

    def _draft(self, batch: dict[Sequence, ForwardItem]) -> dict[Sequence, list[int]]:
        drawing = [sequence for sequence, item in batch.items() if len(item.tokens) == sequence.num_pending]
        width = sum(len(item.tokens) for item in batch.values())
        if not drawing or (num_spare := self._scheduler.num_spare_tokens(width)) <= 0:
            return {}
        least_chance = least_useful_chance(self._costs, width, len(drawing))
        replies = {sequence: self._jobs[sequence.job_id].reply for sequence in drawing}
        proposals = {
            sequence: reply.propose(least_chance)
            for sequence, reply in replies.items()
            # A draft would multiply a slow matcher's work, and on a GPU the waits of a reply that cannot draw ahead.
            if not sequence.gives_way and (self._processor.is_on_host or reply.can_draw_ahead)
        }
        return choose_drafts(proposals, self._costs, width, len(drawing), num_spare)

    def _begin_steps(
        self, batch: dict[Sequence, ForwardItem], outputs: list[Logits], drafts: dict[Sequence, list[int]]
    ) -> dict[int, ReplyStep]:
        read: dict[Sequence, tuple[Logits, int]] = {}  # The rows, and the number of tokens up to the last of them.
        for (sequence, item), rows in zip(batch.items(), outputs, strict=True):
            if item.num_logit_rows:
                read[sequence] = rows, sequence.num_cached + len(item.tokens)
                if len(item.tokens) == sequence.num_pending:
                    self._jobs[sequence.job_id].last_rows[sequence] = rows[-1:]
        steps = {}
        for job_id in dict.fromkeys(sequence.job_id for sequence in read):
            job = self._jobs[job_id]
            own, *others = job.sequences
            may_draw = len(job.last_rows) == len(job.sequences)
            if own in read or may_draw:
                rows, num_read = read.get(own) or (job.last_rows[own], len(own.tokens))
                negative_row = job.last_rows[others[0]][0] if others and may_draw else None
                steps[job_id] = ReplyStep(
                    job.reply, rows, num_read, drafts.get(own, ()), negative_row, may_draw=may_draw
                )
        return steps

    def _requests(self, steps: dict[int, ReplyStep], *, with_drafts: bool = False) -> dict[int, list[RowRequest]]:
        asked = {
            job_id: step.requests(with_draft=with_drafts) for job_id, step in steps.items() if job_id in self._jobs
        }
        return {job_id: requests for job_id, requests in asked.items() if requests}

    def _process(self, requests: dict[int, list[RowRequest]]) -> dict[int, list[RowResult]]:
        results = iter(self._processor.process([request for each in requests.values() for request in each]))
        return {job_id: [next(results) for _ in each] for job_id, each in requests.items()}

    def _run_rounds(
        self, steps: dict[int, ReplyStep], requests: dict[int, list[RowRequest]], results: dict[int, list[RowResult]]
    ) -> None:
        """From the first round's results, until no reply can get any more out of its rows."""
        while True:
            for job_id, asked in requests.items():
                with self._failing_alone(job_id):
                    steps[job_id].take(asked, results[job_id])
            if not (requests := self._requests(steps)):
                return
            results = self._process_apart_if_need_be(requests)
            requests = {job_id: requests[job_id] for job_id in results}

    def _process_apart_if_need_be(self, requests: dict[int, list[RowRequest]]) -> dict[int, list[RowResult]]:
        """After a failure each reply is tried by itself, so that only the one at fault fails."""
        try:
            return self._process(requests)
        except Exception:
            logger.warning("A batch could not be sampled, so its replies are sampled one by one.", exc_info=True)
        results = {}
        for job_id, asked in requests.items():
            with self._failing_alone(job_id):
                results[job_id] = self._processor.process(asked)
        return results

    def _end_step(self, sequence: Sequence, slot: int, draft: list[int]) -> None:
        job = self._jobs[sequence.job_id]
        reply, (own, *others) = job.reply, job.sequences
        sequence.must_run_alone = False
        if draft:
            num_right = shared_length(reply.tokens[sequence.num_cached :], draft)
            reply.usage.num_accepted_draft_tokens += num_right
            reply.usage.num_rejected_draft_tokens += len(draft) - num_right
            with self._failing_alone(sequence.job_id):
                sequence.num_cached = self._loader.rewind(slot, sequence.num_cached + num_right)
            if sequence.job_id not in self._jobs:
                return
        if len(job.last_rows) == len(job.sequences):
            job.last_rows.clear()
            for negative in () if reply.is_finished else others:
                negative.tokens = _negative_tokens(reply)
                self._scheduler.resume(negative)
            self._scheduler.resume(own)
        if (excess := reply.matcher_cost.take_seconds() - _FREE_MATCHER_SECONDS) > 0:
            job.gives_way_until = time.monotonic() + _PAUSE_FACTOR * excess
        own.scored_from = reply.output.logits_from
        sequence.is_replying = sequence.num_cached >= reply.usage.num_prompt_tokens
        self._send_events(sequence.job_id, reply)
        if job.is_done:
            self.drop(sequence.job_id)

    @contextmanager
    def _failing_alone(self, job_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._send_events(job_id, self._jobs[job_id].reply)
            self._fail(job_id, explain(error, self._spec))

    def _recover(
        self, batch: dict[Sequence, ForwardItem], failure: GramaryeError, drafted: Collection[Sequence]
    ) -> None:
        """Several sequences are replayed one by one and without drafts, so that only the one at fault fails."""
        for sequence in batch:
            self._jobs[sequence.job_id].last_rows.pop(sequence, None)
        for sequence in drafted:
            self._jobs[sequence.job_id].reply.stop_drafting()
        if failure.code is ErrorCode.OUT_OF_MEMORY and not drafted:
            if not self._scheduler.shrink(batch):
                self._fail(next(iter(batch)).job_id, failure)
                self._scheduler.lift_limits()
            return
        for sequence in reversed(batch):
            if len(batch) == 1 and not drafted:
                self._fail(sequence.job_id, failure)
            else:
                sequence.must_run_alone = True
                self._scheduler.set_aside(sequence)
        if failure.code is not ErrorCode.OUT_OF_MEMORY:
            self._check_device(next(iter(batch.values())).slot)

    def _check_device(self, slot: int) -> None:
        """After a device assert every call fails."""
        try:
            trial_pass(self._loader, slot)
        except Exception as error:
            if explain(error, self._spec).code is not ErrorCode.OUT_OF_MEMORY:
                raise
            self._loader.rewind(slot, 0)  # The other replies hold the memory, and the device is alive.

    def _fail(self, job_id: int, error: GramaryeError) -> None:
        self._send(JobOutput(job_id, error))
        self.drop(job_id, keep_cache=False)

    def _send_events(self, job_id: int, reply: Reply) -> None:
        for event in reply.output.take():
            self._send(JobOutput(job_id, event))


def _with_draft(item: ForwardItem, draft: list[int]) -> ForwardItem:
    return (
        replace(item, tokens=[*item.tokens, *draft], num_logit_rows=item.num_logit_rows + len(draft)) if draft else item
    )


def _negative_tokens(reply: Reply) -> list[int]:
    return [*(reply.negative_prompt or ()), *reply.tokens[reply.usage.num_prompt_tokens :]]
