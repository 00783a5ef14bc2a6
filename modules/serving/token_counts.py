"""Counts a prompt's tokens on any engine, and tells whether the reply has room after it."""

import re
from collections.abc import Sequence

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Engine, ReplySettings
from modules.contracts.pictures import Picture, without_marks
from modules.contracts.users import OWNER

_PICTURE_TOKENS = 1024
# Errs on the high side: most tokenizers have a token for each digit, and for a common word of any length.
_LIKELY_TOKEN = re.compile(rb" ?[A-Za-z]{1,5}|[\x80-\xff]{1,2}| {1,4}|.", re.DOTALL)


def is_from_outside(error: GramaryeError) -> bool:
    return "server" in error.details


async def count_tokens(engine: Engine, text: str, pictures: Sequence[Picture] = (), user: str = OWNER) -> int:
    """Falls back to an estimate if an outside engine cannot tokenize."""
    try:
        return len(await engine.tokenize(text, pictures=pictures, user=user))
    except GramaryeError as error:
        if not is_from_outside(error):
            raise
    return estimate_tokens(text, pictures)


def estimate_tokens(text: str, pictures: Sequence[Picture] = ()) -> int:
    return _LIKELY_TOKEN.subn(b"", without_marks(text).encode(errors="replace"))[1] + _PICTURE_TOKENS * len(pictures)


async def leaves_room(
    engine: Engine, prompt: str, pictures: Sequence[Picture], added: str, context: int, settings: ReplySettings
) -> bool:
    """Whether the reply still has room when the prompt includes `added`."""

    def fits(num_prompt_tokens: int, num_added_tokens: int) -> bool:
        needed = settings.max_tokens or context
        if settings.max_tokens is None or settings.shrink_to_fit:  # The added text may take a third of the room.
            needed = min(needed, max(2 * num_added_tokens, min(settings.min_room, context // 2)))
        return num_prompt_tokens + needed <= context

    # A text token has at least one byte, so if the byte counts fit, the two tokenizer calls can be skipped.
    if not pictures and fits(len(prompt.encode()) + 1, len(added.encode())):
        return True
    return fits(await count_tokens(engine, prompt, pictures, settings.user), await count_tokens(engine, added))
