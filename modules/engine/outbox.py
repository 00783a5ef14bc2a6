"""Gathers a worker's messages. Each write wakes the server, which then takes a core from the model."""

import math
import time
from collections.abc import Callable

from modules.contracts.generation import CallText, ReasoningDelta, TextDelta, TokenScore
from modules.engine.messages import JobOutput, StepBegan

MAX_DELAY_SECONDS = 0.05  # Still smooth to read.


class Outbox:
    """Only the middle of a reply waits: its start, its first text and its end go out before the next pass."""

    def __init__(self, send: Callable[..., None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send = send
        self._clock = clock
        self._messages: list[JobOutput | StepBegan] = []
        self._streaming: set[int] = set()
        self._due = math.inf

    def add(self, message: JobOutput | StepBegan) -> None:
        self._messages.append(message)
        self._due = min(self._due, self._clock() + MAX_DELAY_SECONDS)
        if isinstance(message, StepBegan):
            if self._clock() + message.expected_seconds >= self._due:
                self.flush()
        elif isinstance(message.output, TextDelta | ReasoningDelta | CallText):
            if message.job_id not in self._streaming:
                self._streaming.add(message.job_id)
                self._due = -math.inf
        elif not isinstance(message.output, TokenScore):
            self._due = -math.inf

    def forget(self, job_id: int) -> None:
        self._streaming.discard(job_id)

    def flush(self) -> None:
        messages, self._messages, self._due = self._messages, [], math.inf
        if messages:
            self._send(*messages)
