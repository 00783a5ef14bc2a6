"""The one decode loop. A step is: schedule, forward, process."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, Loader, LoaderSpec, Logits
from modules.drafting.pass_costs import PassCosts
from modules.drafting.planner import choose_drafts, least_useful_chance
from modules.engine.health import explain, trial_pass
from modules.engine.messages import JobOutput, StepBegan
from modules.engine.prefixes import shared_length
from modules.engine.reply import Reply
from modules.engine.scheduler import Scheduler, Sequence

# A prompt is read in passes of about this length while others are being answered.
_SHARED_PASS_SECONDS = 0.3
_FEWEST_PROMPT_TOKENS = 32  # In narrower passes a token costs much more.


@dataclass
class _Job:
    reply: Reply
    sequences: list[Sequence]  # The reply's own, and then that of its negative prompt, if any.
    last_rows: dict[Sequence, Logits] = field(default_factory=dict)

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
        self._jobs: dict[int, _Job] = {}
        self._costs = PassCosts(trial_pass(loader, slot=0))

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, reply: Reply) -> None:
        job = _Job(reply, [Sequence(job_id, reply.tokens, scored_from=reply.output.logits_from, user=reply.user)])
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
        batch = self._scheduler.schedule(max(_FEWEST_PROMPT_TOKENS, self._costs.widest_within(_SHARED_PASS_SECONDS)))
        for sequence in batch:
            job = self._jobs[sequence.job_id]
            job.reply.usage.num_cached_tokens = min(job.sequences[0].num_reused or 0, job.reply.usage.num_prompt_tokens)
            self._send_events(sequence.job_id, job.reply)
        drafts = self._draft(batch)
        items = [_with_draft(item, drafts.get(sequence, [])) for sequence, item in batch.items()]
        try:
            outputs = self._forward(items)
        except Exception as error:
            self._recover(batch, explain(error, self._spec), drafts)
            return
        for sequence, item in batch.items():
            sequence.num_cached += len(item.tokens)
        for (sequence, item), logits in zip(batch.items(), outputs, strict=True):
            if item.num_logit_rows and sequence.job_id in self._jobs:
                sequence.must_run_alone = False
                self._process(sequence, item.slot, logits, drafts.get(sequence, []))

    def _draft(self, batch: dict[Sequence, ForwardItem]) -> dict[Sequence, list[int]]:
        drawing = [sequence for sequence, item in batch.items() if len(item.tokens) == sequence.num_pending]
        width = sum(len(item.tokens) for item in batch.values())
        if not drawing or (num_spare := self._scheduler.num_spare_tokens(width)) <= 0:
            return {}
        least_chance = least_useful_chance(self._costs, width, len(drawing))
        proposals = {sequence: self._jobs[sequence.job_id].reply.propose(least_chance) for sequence in drawing}
        return choose_drafts(proposals, self._costs, width, len(drawing), num_spare)

    def _forward(self, items: list[ForwardItem]) -> list[Logits]:
        width = sum(len(item.tokens) for item in items)
        self._send(StepBegan(expected_seconds=self._costs.seconds_at_worst(width)))
        began = time.perf_counter()
        outputs = _on_host(self._loader.forward(items))
        self._costs.record(width, time.perf_counter() - began)
        return outputs

    def _recover(
        self, batch: dict[Sequence, ForwardItem], failure: GramaryeError, drafted: Collection[Sequence]
    ) -> None:
        """Several sequences are replayed one by one and without drafts, so that only the one at fault fails."""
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

    def _process(self, sequence: Sequence, slot: int, logits: Logits, draft: list[int]) -> None:
        job_id = sequence.job_id
        job = self._jobs[job_id]
        reply = job.reply
        try:
            if draft:
                self._verify(reply, sequence, slot, logits, draft)
            else:
                self._advance(job, sequence, logits)
        except Exception as error:
            self._send_events(job_id, reply)
            self._fail(job_id, explain(error, self._spec))
            return
        sequence.is_replying = sequence.num_cached >= reply.usage.num_prompt_tokens
        self._send_events(job_id, reply)
        if job.is_done:
            self.drop(job_id)

    def _verify(self, reply: Reply, sequence: Sequence, slot: int, rows: Logits, draft: list[int]) -> None:
        """Draws as ever. A row is used only while the reply has come out as drafted, so nothing can differ."""
        start = sequence.num_cached
        while not reply.is_finished and (written := reply.tokens[start:]) == draft[: len(written)]:
            reply.advance(rows[len(written)])
        num_right = shared_length(reply.tokens[start:], draft)
        reply.usage.num_accepted_draft_tokens += num_right
        reply.usage.num_rejected_draft_tokens += len(draft) - num_right
        sequence.num_cached = self._loader.rewind(slot, start + num_right)

    def _advance(self, job: _Job, sequence: Sequence, logits: Logits) -> None:
        reply, (own, *others) = job.reply, job.sequences
        if sequence is own:
            reply.output.score(logits, sequence.num_cached)
        if not sequence.num_pending and not reply.is_finished:
            job.last_rows[sequence] = logits[-1]
        if len(job.last_rows) == len(job.sequences):
            reply.advance(*map(job.last_rows.pop, job.sequences))
            for negative in () if reply.is_finished else others:
                negative.tokens = _negative_tokens(reply)
                self._scheduler.resume(negative)
            self._scheduler.resume(own)
        own.scored_from = reply.output.logits_from

    def _fail(self, job_id: int, error: GramaryeError) -> None:
        self._send(JobOutput(job_id, error))
        self.drop(job_id, keep_cache=False)

    def _send_events(self, job_id: int, reply: Reply) -> None:
        for event in reply.output.take():
            self._send(JobOutput(job_id, event))


def _with_draft(item: ForwardItem, draft: list[int]) -> ForwardItem:
    return ForwardItem(item.slot, [*item.tokens, *draft], item.num_logit_rows + len(draft)) if draft else item


def _on_host(outputs: list[Logits]) -> list[Logits]:
    """In one transfer, which is the step's only wait for a GPU."""
    remote = {index: rows for index, rows in enumerate(outputs) if isinstance(rows, torch.Tensor) and not rows.is_cpu}
    if not remote:
        return outputs
    parts = torch.cat(list(remote.values())).cpu().split([len(rows) for rows in remote.values()])
    moved = dict(zip(remote, parts, strict=True))
    return [moved.get(index, rows) for index, rows in enumerate(outputs)]


def _negative_tokens(reply: Reply) -> list[int]:
    return [*(reply.negative_prompt or ()), *reply.tokens[reply.usage.num_prompt_tokens :]]
