"""Where the pictures lie among a prompt's tokens, and what that means for its chunks and for the prefix cache."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Hashable, Sequence
from itertools import accumulate, takewhile
from operator import attrgetter
from typing import NamedTuple

from modules.contracts.loader import PictureData, PictureLayout, PicturePart, PictureSpan
from modules.contracts.pictures import Picture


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
        self.awaited: Picture | None = None  # The prefill cannot pass it until it is encoded.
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
        """All pictures have the same token ids, so the first of each span is replaced by its picture's content."""
        keys: list[Hashable] = list(tokens)
        for each in takewhile(lambda each: each.start < len(keys), self._spans):
            keys[each.start] = each.picture.digest, each.number
        return keys

    def indivisible_around(self, position: int) -> range | None:
        """The span that a cut before this token would divide, if that is not allowed."""
        around = self._overlapping(position, position)
        return next((range(each.start, each.end) for each in around if each.span.is_indivisible), None)

    def gather(self, start: int, end: int) -> int:
        """Takes hold of the encodings that these tokens need, and returns how many of the tokens can be computed.

        The first picture that has no encoding is awaited.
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
