"""The pictures in a prompt: their tokens, their positions, and the cache of their encodings."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Generator, Hashable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from loaders.memory import free_ram_bytes
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Loader, PictureData, PictureLayout, PicturePart, PictureReader, PictureSpan
from modules.contracts.pictures import Picture, split_at_marks
from modules.grammar.token_table import TokenTable

MAX_ENCODED_BYTES = 2**30  # Or an eighth of the free memory, if that is less.
_MAX_LAYOUT_TOKENS = 2**20

_Key = tuple[str, str]  # A user and a picture's digest.
_Value = TypeVar("_Value")


class PlacedPicture(NamedTuple):
    picture: Picture
    layout: PictureLayout
    start: int  # Of the layout's tokens in the prompt.


class _PlacedSpan(NamedTuple):
    start: int
    end: int
    picture: Picture
    number: int  # Among the picture's spans.
    span: PictureSpan


class PromptPictures:
    """One request's pictures. It holds an encoding only from just before its tokens are computed until just after."""

    def __init__(
        self,
        placed: Sequence[PlacedPicture],
        find_encoding: Callable[[Picture], PictureData | None],
        encode: Callable[[Picture], Generator[None, None, PictureData]],
    ) -> None:
        self.awaited: Picture | None = None  # The picture that must be encoded before the prefill can go on.
        self.encode = encode
        self._find_encoding = find_encoding
        self._encodings: dict[str, PictureData] = {}  # By digest.
        self._spans = [
            _PlacedSpan(start + span.start, start + span.start + span.num_tokens, picture, number, span)
            for picture, layout, start in placed
            for number, span in enumerate(layout.spans)
        ]
        self._shifts = [0, *accumulate(each.span.num_positions - each.span.num_tokens for each in self._spans)]

    def cache_keys(self, tokens: Sequence[int]) -> list[Hashable]:
        """Prefix cache keys. All pictures have the same token ids, so a digest replaces each span's first token."""
        keys: list[Hashable] = list(tokens)
        for each in takewhile(lambda each: each.start < len(keys), self._spans):
            keys[each.start] = each.picture.digest, each.number
        return keys

    def indivisible_around(self, position: int) -> range | None:
        """The indivisible span that a chunk boundary at `position` would split, if any."""
        around = self._overlapping(position, position)
        return next((range(each.start, each.end) for each in around if each.span.is_indivisible), None)

    def gather(self, start: int, end: int) -> int:
        """Collects the encodings that these tokens need, and returns how many of the tokens can be computed.

        Stops at the first picture that has no encoding yet, and sets `awaited` to it.
        """
        to_come = {each.picture.digest for each in self._spans[self._num_ended(start) :]}
        self._encodings = {digest: held for digest, held in self._encodings.items() if digest in to_come}
        for each in self._overlapping(start, end):
            if (encoding := self._encodings.get(each.picture.digest) or self._find_encoding(each.picture)) is None:
                self.awaited = each.picture
                return max(0, each.start - start)
            self._encodings[each.picture.digest] = encoding
        return end - start

    def receive(self, picture: Picture, encoding: PictureData) -> None:
        self._encodings[picture.digest], self.awaited = encoding, None

    def parts(self, start: int, end: int) -> list[PicturePart]:
        """Call `gather` first."""
        return [
            PicturePart(self._encodings[each.picture.digest].value, each.number, each.span, each.start - start)
            for each in self._overlapping(start, end)
        ]

    def position_shift(self, start: int) -> int:
        return self._shifts[self._num_ended(start)]

    def _num_ended(self, position: int) -> int:
        return bisect_right(self._spans, position, key=attrgetter("end"))

    def _overlapping(self, start: int, end: int) -> list[_PlacedSpan]:
        return list(takewhile(lambda each: each.start < end, self._spans[self._num_ended(start) :]))


class PictureCache:
    """Keeps recent pictures' layouts and encodings, so that a later turn neither resizes nor encodes them again.

    Entries are per user, because the speed of a cache hit would reveal another user's picture.
    """

    def __init__(self, reader: PictureReader) -> None:
        self._reader = reader
        self._lock = threading.Lock()  # Admission asks for layouts on its own threads.
        max_bytes, size = min(MAX_ENCODED_BYTES, free_ram_bytes() // 8), attrgetter("num_bytes")
        self._layouts: LRUCache[_Key, PictureLayout] = LRUCache(_MAX_LAYOUT_TOKENS, lambda layout: len(layout.tokens))
        self._prepared: LRUCache[_Key, PictureData] = LRUCache(max_bytes // 2, size)  # Only until they are encoded.
        self._encoded: LRUCache[_Key, PictureData] = LRUCache(max_bytes, size)

    def layout(self, picture: Picture, user: str) -> PictureLayout:
        key = user, picture.digest
        with self._lock:
            layout = self._layouts.get(key)
        if layout is None:
            layout, prepared = self._reader.prepare_picture(picture)
            with self._lock:
                _put(self._layouts, key, layout)
                _put(self._prepared, key, prepared)
        return layout

    def encoding(self, picture: Picture, user: str) -> PictureData | None:
        with self._lock:
            return self._encoded.get((user, picture.digest))

    def encode(self, picture: Picture, user: str) -> Generator[None, None, PictureData]:
        key = user, picture.digest
        with self._lock:
            prepared = self._prepared.pop(key, None)
        encoded = yield from self._reader.encode_picture((prepared or self._reader.prepare_picture(picture)[1]).value)
        with self._lock:
            _put(self._encoded, key, encoded)
        return encoded


def _put(cache: LRUCache[_Key, _Value], key: _Key, value: _Value) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value


class PictureTokenizer:
    """Tokenizes a prompt in which marks stand for pictures."""

    def __init__(self, loader: Loader, reader: PictureReader, table: TokenTable) -> None:
        self._cache = PictureCache(reader)
        self._special_tokens = loader.vocabulary.special_tokens
        name = loader.chat_format.picture_placeholder.encode()
        self._placeholder = loader.tokenize(name.decode())[-1] if name else None
        # Encoded in two pieces, so that the tokenizer does not find the special token.
        self._placeholder_as_text = [*table.encode(name[:1]), *table.encode(name[1:])] if name else []

    def tokenize(
        self,
        text: str,
        pictures: Sequence[Picture],
        user: str,
        encode: Callable[[str], list[int]],
        on_picture: Callable[[int], None],
    ) -> tuple[list[int], list[PlacedPicture]]:
        """`on_picture` is told the number of tokens so far, since a prompt with many pictures takes a while."""
        tokens, placed, pending = list[int](), list[PlacedPicture](), ""
        for part in split_at_marks(text, pictures):
            if isinstance(part, str):
                pending += part
                continue
            layout = self._cache.layout(part, user)
            tokens += self._text_tokens(pending + layout.text_before, tokens[-1] if placed else None, encode)
            placed.append(PlacedPicture(part, layout, len(tokens)))
            tokens += layout.tokens
            pending = layout.text_after
            on_picture(len(tokens))
        return tokens + self._text_tokens(pending, tokens[-1] if placed else None, encode), placed

    def for_request(self, placed: Sequence[PlacedPicture], num_tokens: int, user: str) -> PromptPictures:
        if any(placed[-1].start + span.start + span.num_tokens == num_tokens for span in placed[-1].layout.spans):
            message = "A reply cannot go on straight from a picture. Put some text after it."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages")
        return PromptPictures(placed, partial(self._cache.encoding, user=user), partial(self._cache.encode, user=user))

    def _text_tokens(self, text: str, previous: int | None, encode: Callable[[str], list[int]]) -> list[int]:
        """A placeholder in the user's own text is encoded as plain text, or the model would expect a picture."""
        # SentencePiece puts a space at the start of a text, but may not after a special token.
        name = "" if previous is None else self._special_tokens.get(previous, "")
        tokens = encode(name + text)
        if name:
            tokens = tokens[1:] if tokens[:1] == [previous] else encode(text)
        return [i for token in tokens for i in (self._placeholder_as_text if token == self._placeholder else (token,))]


def find_again(placed: Sequence[PlacedPicture], tokens: list[int]) -> list[PlacedPicture] | None:
    """Where the pictures lie after an extension has changed the prompt's tokens. None if one is no longer whole."""
    found, start = [], 0
    for each in placed:
        wanted = list(each.layout.tokens)
        starts = (
            i for i in range(start, len(tokens)) if tokens[i] == wanted[0] and tokens[i : i + len(wanted)] == wanted
        )
        if (start := next(starts, -1)) < 0:
            return None
        found.append(each._replace(start=start))
        start += len(wanted)
    return found
