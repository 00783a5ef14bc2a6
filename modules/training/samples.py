"""What a model is trained on: a chat or a text, and the tokens that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modules.conversation.chat import Message, Tool


@dataclass(frozen=True)
class Sample:
    """A chat, of which the assistant's messages are learnt, or else a text, all of which is learnt."""

    place: str  # For messages, such as "chats.jsonl, line 7".
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    text: str = ""


class TokenSequence(NamedTuple):
    token_ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]  # The tokens that the loss falls on. The first is never one.
