"""From token bytes to text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Callable, Sequence
from typing import NamedTuple

from modules.grammar.token_table import TokenTable

# MERGED text_stream: From token bytes to text that is safe to send: whole characters, and no part of a stop string.


class TextStream:
    """`may_stop_after(num_bytes)` says whether a stop string counts after that much of the text.

    The text starts with `begun_with`, which the reader already has: a stop string may begin in it, but cannot cut it.
    """

    def __init__(
        self, stops: Sequence[str], may_stop_after: Callable[[int], bool] = lambda _: True, begun_with: str = ""
    ) -> None:
        self._stops = sorted(filter(None, stops), key=len, reverse=True)
        self._first_characters = {stop[0] for stop in self._stops}
        self._longest_stop = max(map(len, self._stops), default=0)
        self._may_stop_after = may_stop_after
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")  # Keeps the count of bytes.
        self._num_begun = self._num_released = len(begun_with)
        self.text = begun_with
        self.stop_string: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def num_bytes(self) -> int:
        return _num_bytes(self.text)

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


# MERGED tags: Watches free text for a tag that ends it, such as the end of a thought or the start of a tool call.


class TagPassage(NamedTuple):
    tokens: list[int]
    text: str = ""


class TagWatcher:
    def __init__(self, tags: Sequence[str], table: TokenTable, is_only_at_start: bool = False) -> None:
        self._table = table
        self._stream = TextStream(tags, lambda size: not (is_only_at_start and self._stream.text[:size].strip()))
        self._num_kept_bytes = max(len(tag.encode()) for tag in tags)
        self._recent = b""

    @property
    def met_tag(self) -> str | None:
        return self._stream.stop_string

    def take(self, token_id: int) -> TagPassage:
        piece = self._table.vocabulary.written(token_id)
        text, recent = self._stream.feed(piece), self._recent + piece
        self._recent = recent[-self._num_kept_bytes :]
        overshoot = recent.rpartition(tag.encode())[2] if (tag := self.met_tag) else b""
        # What a token holds beyond the tag never met the constraint, so the model must not believe it wrote that.
        return TagPassage(encode_tag(self._table, piece.removesuffix(overshoot)) if overshoot else [token_id], text)

    def flush(self) -> str:
        return self._stream.flush()


def encode_tag(table: TokenTable, data: bytes) -> list[int]:
    limit = min(table.vocabulary.width, table.vocabulary.num_embeddings)
    return [token_id for token_id in table.encode(data, with_special=True) if token_id < limit]
