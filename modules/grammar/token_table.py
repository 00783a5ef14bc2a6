"""A vocabulary in the form that llguidance needs."""

import bisect
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from modules.contracts.vocabulary import Vocabulary
from modules.grammar.limits import MAX_TOKEN_TERMINALS

# llguidance marks special tokens with this byte. No UTF-8 text holds it.
_SPECIAL_MARK = b"\xff"
_TAG_LIKE = re.compile(rb"[^\w\s]\S*(\w|\|\S\|)\S*[^\w\s]")


class TokenTable:
    """The model's tokens, then one token per byte, a placeholder for each token terminal, and an end token.

    The added ids lie past the logits, so they are never sampled. They let a matcher be asked about any bytes, and keep
    a gap in the vocabulary from looking like the end of the grammar.
    """

    def __init__(self, vocabulary: Vocabulary, tokenize: Callable[[str], list[int]]) -> None:
        self.vocabulary = vocabulary
        self._tokenize = tokenize
        self._ids_by_bytes = sorted(
            (token_id for token_id, piece in enumerate(vocabulary.token_bytes) if piece),
            key=vocabulary.token_bytes.__getitem__,
        )
        pieces = [*vocabulary.token_bytes, *(bytes([byte]) for byte in range(256))]
        tokens = [b"" if _SPECIAL_MARK in piece else piece for piece in pieces]
        for token_id in vocabulary.stop_ids:
            tokens[token_id] = b""
        tokens += [_SPECIAL_MARK + f"<t{index}>".encode() for index in range(MAX_TOKEN_TERMINALS)]
        self._unmatchable = {token_id for token_id, piece in enumerate(tokens) if not piece}
        self.first_placeholder = vocabulary.width + 256
        self.end_token = len(tokens)
        encode = lru_cache(maxsize=4096)(self.encode)  # The same short texts are forced again and again.
        self._found: dict[bytes, array[int]] = {}
        source = _TokenizerSource([*tokens, _SPECIAL_MARK + b"<end>"], encode)
        # llguidance's slices speed up masks over a real vocabulary, but would dominate the setup of a byte-only table.
        self.tokenizer = LLTokenizer(TokenizerWrapper(source), slices=None if vocabulary.width else [])

    @classmethod
    def of_bytes(cls) -> "TokenTable":
        """A table of byte tokens only, for matching text without a model."""
        return cls(Vocabulary((), {}, frozenset(), num_embeddings=0), lambda _: [])

    def is_matchable(self, token_id: int) -> bool:
        """False for a token without bytes, which llguidance would accept anywhere though its masks never include it."""
        return token_id not in self._unmatchable

    def byte_tokens(self, data: bytes) -> list[int]:
        width = self.vocabulary.width
        return [width + byte for byte in data]

    def tokens_matching(self, data: bytes) -> list[int]:
        """The tokens that begin with these bytes, and those that these bytes begin with."""
        starts = (data[:length] for length in range(1, min(len(data), 1024)))
        shorter = [token_id for start in starts for token_id in self._between(start, start + b"\0")]
        return shorter + self._between(data, data + _SPECIAL_MARK)

    def tokens_containing(self, pattern: bytes) -> "array[int]":
        """The tokens in which the regex finds a match. Results are cached for ever, so use few distinct patterns."""
        if pattern not in self._found:
            search = re.compile(pattern, re.DOTALL).search
            self._found[pattern] = array(
                "q", [i for i, piece in enumerate(self.vocabulary.token_bytes) if search(piece)]
            )
        return self._found[pattern]

    def _between(self, low: bytes, high: bytes) -> list[int]:
        key = self.vocabulary.token_bytes.__getitem__
        ids = self._ids_by_bytes
        return ids[bisect.bisect_left(ids, low, key=key) : bisect.bisect_left(ids, high, key=key)]

    def token_spelled(self, data: bytes) -> int:
        """The text token with exactly these bytes, or else an id past the logits."""
        return next(iter(self._between(data, data + b"\0")), self.end_token)

    def token_named(self, name: str) -> int | None:
        """The one token, special or not, that is written this way."""
        special = (token_id for token_id, written in self.vocabulary.special_tokens.items() if written == name)
        found = [*special, self.token_spelled(name.encode())]
        return next((token_id for token_id in found if token_id < self.vocabulary.width), None)

    def markers_in(self, texts: Sequence[str]) -> dict[bytes, int]:
        """The tokens, special or not, that stand for whole tags in these texts."""
        limit = min(self.vocabulary.width, self.vocabulary.num_embeddings)
        token_ids = {token_id for text in texts for token_id in self._tokenize(text) if token_id < limit}
        names = {self.vocabulary.written(token_id): token_id for token_id in token_ids}
        joined = "\0".join(texts).encode()
        return {
            name: token_id
            for name, token_id in names.items()
            if name and name in joined and (self.is_special(token_id) or _TAG_LIKE.fullmatch(name))
        }

    def is_special(self, token_id: int) -> bool:
        """Whether no grammar can match it as text."""
        return not self.is_matchable(token_id)

    def encode_markup(self, data: bytes, markers: Mapping[bytes, int]) -> list[int]:
        """Encodes text with its tags as single tokens. Parts are encoded apart, or SentencePiece would add spaces."""
        names = b"|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        parts = re.split(b"(%s)" % names, data) if markers else [data]
        return [i for part in parts if part for i in ([markers[part]] if part in markers else self.encode(part))]

    def encode(self, data: bytes, with_special: bool = False) -> list[int]:
        """The model's own tokens for exactly these bytes, or else byte tokens, which are never forced."""
        text = data.decode(errors="replace")
        # SentencePiece puts a space before any text; after a line break it does not.
        for prefix in ("", "\n"):
            token_ids = self._tail_spelling(self._tokenize(prefix + text), data, with_special)
            if token_ids is not None:
                return token_ids
        return self.byte_tokens(data)

    def _tail_spelling(self, token_ids: list[int], data: bytes, with_special: bool) -> list[int] | None:
        """The last of these tokens that spell exactly `data`, if any do."""
        start, end = len(token_ids), len(data)
        while start and end:
            start -= 1
            token_id = token_ids[start]
            is_text = token_id < self.vocabulary.width and self.vocabulary.token_bytes[token_id]
            piece = self.vocabulary.written(token_id) if is_text or with_special else b""
            if not piece or not data.endswith(piece, 0, end):
                return None
            end -= len(piece)
        return None if end else token_ids[start:]


class _TokenizerSource:
    """The attributes that TokenizerWrapper reads."""

    def __init__(self, tokens: Sequence[bytes], encode: Callable[[bytes], list[int]]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self.bos_token_id = None
        self._encode = encode

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)
