"""Tokenizes a prompt in which marks stand for pictures."""

from collections.abc import Callable, Sequence
from functools import partial

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Loader, PictureReader
from modules.contracts.pictures import Picture, split_at_marks
from modules.engine.picture_cache import PictureCache
from modules.engine.prompt_pictures import PlacedPicture, PromptPictures
from modules.grammar.token_table import TokenTable


class PictureTokenizer:
    def __init__(self, loader: Loader, reader: PictureReader, table: TokenTable) -> None:
        self._cache = PictureCache(reader)
        self._special_tokens = loader.vocabulary.special_tokens
        name = loader.chat_format.picture_placeholder.encode()
        self._placeholder = loader.tokenize(name.decode())[-1] if name else None
        # In two parts, neither of which is the token's name.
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
        """Text that spells the placeholder is read as text."""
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
