"""Watches free text for a tag that ends it, such as the end of a thought or the start of a tool call."""

from collections.abc import Sequence
from typing import NamedTuple

from modules.engine.text_stream import TextStream
from modules.grammar.token_table import TokenTable


class Passage(NamedTuple):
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

    def take(self, token_id: int) -> Passage:
        piece = self._table.vocabulary.written(token_id)
        text, recent = self._stream.feed(piece), self._recent + piece
        self._recent = recent[-self._num_kept_bytes :]
        overshoot = recent.rpartition(tag.encode())[2] if (tag := self.met_tag) else b""
        # What a token holds beyond the tag never met the constraint, so the model must not believe it wrote that.
        return Passage(encode_tag(self._table, piece.removesuffix(overshoot)) if overshoot else [token_id], text)

    def flush(self) -> str:
        return self._stream.flush()


def encode_tag(table: TokenTable, data: bytes) -> list[int]:
    limit = min(table.vocabulary.width, table.vocabulary.num_embeddings)
    return [token_id for token_id in table.encode(data, with_special=True) if token_id < limit]
