"""The incremental detokenizer, which also looks for stop strings."""

import codecs
from collections.abc import Callable, Sequence


class Detokenizer:
    """Turns token bytes into text that is safe to stream: whole characters, and no part of a stop string.

    `may_stop_after(num_bytes)` says whether a stop string counts after that much text. `begun_with` is text that the
    client already has: a stop string may begin inside it, but cannot remove any of it.
    """

    def __init__(
        self, stops: Sequence[str], may_stop_after: Callable[[int], bool] | None = None, begun_with: str = ""
    ) -> None:
        self._stops = sorted(filter(None, stops), key=len, reverse=True)
        self._first_characters = {stop[0] for stop in self._stops}
        self._longest_stop = max(map(len, self._stops), default=0)
        self._may_stop_after = may_stop_after or (lambda _: True)
        # With surrogateescape, invalid UTF-8 keeps its length in bytes.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._num_begun = self._num_released = len(begun_with)
        self.text = begun_with
        self.stop_string: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def num_bytes(self) -> int:
        return _num_bytes(self.text)

    @property
    def num_held(self) -> int:
        """The number of characters that are held back, counting an incomplete UTF-8 character."""
        return len(self.text) - self._num_released + bool(self._decoder.getstate()[0])

    def feed(self, data: bytes) -> str:
        """Returns the text that can be released now."""
        # One character at a time, so that the result does not depend on where tokens end.
        for character in self._decoder.decode(data):
            self.text += character
            if stop := self._stop_at_end():
                self.text = self._before(stop)
                self.stop_string = stop
                return self.flush()
        return self._release(self._start_of_possible_stop())

    def flush(self) -> str:
        """Releases what was held back. The bytes of a cut-off character are dropped."""
        return self._release(len(self.text))

    def _stop_at_end(self) -> str | None:
        for stop in self._stops:
            if self.text.endswith(stop) and self._may_stop_after(_num_bytes(self._before(stop))):
                return stop
        return None

    def _before(self, stop: str) -> str:
        return self.text[: max(self._num_begun, len(self.text) - len(stop))]

    def _start_of_possible_stop(self) -> int:
        earliest = self._num_released if self._num_released > self._num_begun else 0
        for start in range(max(earliest, len(self.text) - self._longest_stop + 1), len(self.text)):
            if self.text[start] in self._first_characters:
                tail = self.text[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return max(start, self._num_released)
        return len(self.text)

    def _release(self, end: int) -> str:
        released, self._num_released = self.text[self._num_released : end], end
        return released.encode(errors="surrogateescape").decode(errors="replace")


def _num_bytes(text: str) -> int:
    return len(text.encode(errors="surrogateescape"))
