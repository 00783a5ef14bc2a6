"""Encodes the pictures that requests wait for, one at a time and in steps, so that decoding goes on in between."""

import time
from collections.abc import Generator, Mapping
from typing import NamedTuple

from modules.contracts.loader import PictureData
from modules.contracts.pictures import Picture
from modules.engine.request_state import RequestState


class _EncodingJob(NamedTuple):
    user: str
    picture: Picture
    steps: Generator[None, None, PictureData]


class PictureEncoder:
    def __init__(self) -> None:
        self._current: _EncodingJob | None = None
        self._last_turns: dict[str, float] = {}  # By user.
        self._rests_until = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the encoder may run. After each step it pauses for as long as the step took, so decoding goes on."""
        return time.monotonic() >= self._rests_until

    def choose(self, requests: Mapping[int, RequestState]) -> list[int]:
        """Picks the picture for the next step, and returns the jobs that wait for it. Users take turns."""
        self.abandon_unless_awaited(requests)
        awaited = [
            (state.user, state.pictures) for state in requests.values() if state.pictures and state.pictures.awaited
        ]
        if self._current is None and awaited:
            user, pictures = min(awaited, key=lambda entry: self._last_turns.get(entry[0], 0))
            if picture := pictures.awaited:
                self._current, self._last_turns[user] = (
                    _EncodingJob(user, picture, pictures.encode(picture)),
                    time.monotonic(),
                )
        return self._waiting(requests)

    def step(self, requests: Mapping[int, RequestState]) -> None:
        """Runs one step of encoding the chosen picture. If the loader raises, that picture is abandoned."""
        current, began, waiting = self._current, time.monotonic(), self._waiting(requests)
        if current is None:
            return
        self._current = None
        try:
            next(current.steps)
            self._current = current
        except StopIteration as end:
            for pictures in filter(None, (requests[job_id].pictures for job_id in waiting)):
                pictures.receive(current.picture, end.value)
        self._rests_until = 2 * time.monotonic() - began

    def abandon_unless_awaited(self, requests: Mapping[int, RequestState]) -> None:
        if self._current and not self._waiting(requests):
            self._current.steps.close()
            self._current = None

    def _waiting(self, requests: Mapping[int, RequestState]) -> list[int]:
        if (current := self._current) is None:
            return []
        return [
            job_id
            for job_id, state in requests.items()
            if state.user == current.user and state.pictures and state.pictures.awaited == current.picture
        ]
