"""What each column of a model's logits means."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    token_bytes: Sequence[bytes]  # One entry per logit. Empty for padding and special tokens.
    special_tokens: Mapping[int, str]
    stop_ids: frozenset[int]
    num_embeddings: int  # A prompt may hold only ids below this.
    bos_id: int | None = None
    wants_bos: bool = False

    @property
    def width(self) -> int:
        return len(self.token_bytes)

    def with_bos(self, token_ids: list[int]) -> list[int]:
        """Adds the BOS token if the model wants one. A chat template does that itself."""
        is_wanted = self.wants_bos and token_ids[:1] != [self.bos_id]
        return [self.bos_id, *token_ids] if is_wanted and self.bos_id is not None else token_ids

    def tool_tokens(self) -> tuple[str, ...]:
        """The tags for tool use."""
        tags = (piece.decode(errors="replace") for piece in self.token_bytes if piece.startswith(b"<|tool"))
        return (*tags, *(name for name in self.special_tokens.values() if name.startswith("<|tool")))

    def written(self, token_id: int) -> bytes:
        """A token's text, or its name if it is special."""
        piece = self.token_bytes[token_id] if token_id < len(self.token_bytes) else b""
        return piece or self.special_tokens.get(token_id, "").encode()

    def write(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.written, token_ids))

    def spell(self, token_ids: Iterable[int]) -> bytes:
        """Joins the bytes of these ids, and skips special tokens and ids out of range."""
        return b"".join(self.token_bytes[token_id] for token_id in token_ids if 0 <= token_id < self.width)
