"""The one decode loop. A step is: schedule, forward, process."""

import time
from collections.abc import Callable

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import ForwardItem, Loader, LoaderSpec, Logits
from modules.engine.health import explain, trial_pass
from modules.engine.messages import JobOutput, StepBegan
from modules.engine.reply import Reply
from modules.engine.scheduler import Scheduler, Sequence


class DecodeLoop:
    """Raises when the back end is beyond use; any lesser failure goes to the requests that it struck."""

    def __init__(self, loader: Loader, spec: LoaderSpec, send: Callable[[JobOutput | StepBegan], None]) -> None:
        self._loader = loader
        self._spec = spec
        self._send = send
        self._scheduler = Scheduler(loader.capacity, loader.rewind)
        self._jobs: dict[int, tuple[Sequence, Reply]] = {}
        self._seconds_per_token = trial_pass(loader, slot=0)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job_id: int, reply: Reply) -> None:
        if reply.is_finished:  # The grammar forced all of it.
            self._send_events(job_id, reply)
            return
        sequence = Sequence(job_id, reply.tokens)
        self._jobs[job_id] = (sequence, reply)
        self._scheduler.add(sequence)

    def drop(self, job_id: int, *, keep_cache: bool = True) -> None:
        if job := self._jobs.pop(job_id, None):
            self._scheduler.remove(job[0], keep_cache=keep_cache)

    def step(self) -> None:
        batch = self._scheduler.schedule()
        for sequence in batch:
            reply = self._jobs[sequence.job_id][1]
            reply.usage.num_cached_tokens = min(sequence.num_reused or 0, reply.usage.num_prompt_tokens)
            self._send_events(sequence.job_id, reply)
        try:
            outputs = self._forward(list(batch.values()))
        except Exception as error:
            self._recover(batch, explain(error, self._spec))
            return
        for (sequence, item), logits in zip(batch.items(), outputs, strict=True):
            sequence.num_cached += len(item.tokens)
            if item.num_logit_rows:
                sequence.must_run_alone = False
                self._process(sequence.job_id, item.slot, logits[-1])

    def _forward(self, items: list[ForwardItem]) -> list[Logits]:
        num_tokens = sum(len(item.tokens) for item in items)
        self._send(StepBegan(expected_seconds=num_tokens * self._seconds_per_token))
        began = time.monotonic()
        outputs = self._loader.forward(items)
        self._seconds_per_token = (time.monotonic() - began) / num_tokens
        return outputs

    def _recover(self, batch: dict[Sequence, ForwardItem], failure: GramaryeError) -> None:
        """Several sequences are replayed one by one, so that only the one at fault fails."""
        if failure.code is ErrorCode.OUT_OF_MEMORY:
            if not self._scheduler.shrink(batch):
                self._fail(next(iter(batch)).job_id, failure)
                self._scheduler.lift_limits()
            return
        for sequence in reversed(batch):
            if len(batch) == 1:
                self._fail(sequence.job_id, failure)
            else:
                sequence.must_run_alone = True
                self._scheduler.set_aside(sequence)
        trial_pass(self._loader, next(iter(batch.values())).slot)  # After a device assert every call fails.

    def _process(self, job_id: int, slot: int, logits: Logits) -> None:
        reply = self._jobs[job_id][1]
        try:
            reply.advance(logits)
        except Exception as error:
            self._send_events(job_id, reply)
            self._fail(job_id, explain(error, self._spec))
            if not isinstance(error, GramaryeError):  # A device reports its errors late, when the token is read.
                trial_pass(self._loader, slot)
            return
        self._send_events(job_id, reply)
        if reply.is_finished:
            self.drop(job_id)

    def _fail(self, job_id: int, error: GramaryeError) -> None:
        self._send(JobOutput(job_id, error))
        self.drop(job_id, keep_cache=False)

    def _send_events(self, job_id: int, reply: Reply) -> None:
        for event in reply.take_events():
            self._send(JobOutput(job_id, event))
