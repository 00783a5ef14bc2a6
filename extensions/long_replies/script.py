"""Keeps replies from ending too soon, or brings long ones to an end after a sentence."""

from collections.abc import Sequence
from typing import Any

from modules.contracts.extensions import DecodeContext, RowHook, Setting

params: dict[str, Any] = {"min_length": 120, "target_length": 0, "one_paragraph": False}

SETTINGS = {
    "min_length": Setting("Shortest reply", "In tokens. A grammar may still end it sooner.", limits=(0, 100_000)),
    "target_length": Setting("Wind up after", "In tokens. 0 lets replies run on.", limits=(0, 100_000)),
    "one_paragraph": Setting("No line breaks before the shortest length", "For models that end a turn with one."),
}

_DISCOURAGED = 100.0  # Not a ban, so that these tokens are still there when a grammar leaves nothing else.
_PUSH_PER_TOKEN = 0.5
_SENTENCE_ENDS = (b".", b"!", b"?", b"\n", "。".encode(), "！".encode(), "？".encode())


def logits_hook(context: DecodeContext) -> RowHook:
    vocabulary, shortest, target = context.vocabulary, params["min_length"], params["target_length"]
    stop_ids = [token_id for token_id in vocabulary.stop_ids if token_id < vocabulary.width]
    too_soon = list(stop_ids)
    if params["one_paragraph"]:
        too_soon += [token_id for token_id, piece in enumerate(vocabulary.token_bytes) if b"\n" in piece]

    penalty = None

    def adjust(scores: Any, token_ids: Sequence[int]) -> Any:
        nonlocal penalty
        if penalty is None:  # Built once, because indexing a GPU tensor with a list synchronizes the whole batch.
            penalty = scores.new_zeros(len(scores))
            penalty[too_soon] = _DISCOURAGED
        length = len(token_ids) - len(context.prompt)
        if length < shortest:
            scores -= penalty
        elif 0 < target <= length and _ends_a_sentence(vocabulary.spell(token_ids[-4:])):
            for token_id in stop_ids:
                scores[token_id] += _PUSH_PER_TOKEN * (length - target + 10)
        return scores

    return adjust


def _ends_a_sentence(text: bytes) -> bool:
    bare = text.rstrip(b"\"'*) ")
    return bare.endswith(_SENTENCE_ENDS) and not bare[-2:-1].isdigit()  # "3." begins an item, or a number.
