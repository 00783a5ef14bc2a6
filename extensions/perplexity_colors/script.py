"""Colours each token of a chat reply by how likely the model found it, and gives the reply's perplexity.

The probabilities are the model's own, before the grammar and the samplers.
"""

import codecs
import math
from collections.abc import Iterator, Sequence
from html import escape
from statistics import fmean
from typing import Any

from modules.contracts.extensions import FinishedReply, Setting
from modules.contracts.generation import Candidate, Scoring, TokenScore

params: dict[str, Any] = {"display_name": "Perplexity colours", "alternatives": 3}
SETTINGS = {"alternatives": Setting("Likeliest tokens in each tooltip", limits=(0, 10))}

_MAX_SURPRISE = 5  # In nats; a token this unlikely (0.7%) has the full colour.
_LOWEST_LOGPROB = -100


def token_scoring() -> Scoring:
    return Scoring(num_top=params["alternatives"])


def display_reply(reply: FinishedReply) -> str | None:
    parts, shown, rest = [], [], reply.text
    scores = [score for score in reply.scores if score.role == "text"]
    pieces = list(_pieces(scores))
    if (start := _start_of("".join(pieces), rest)) is None:
        return None
    if start > 0:  # The reply was prefilled or continued, so its start has no scores.
        parts, rest = [escape(rest[:start])], rest[start:]
    for score, piece in zip(scores, pieces, strict=True):
        text = piece[max(0, -start) :][: len(rest)]
        start, rest = start + len(piece), rest[len(text) :]
        shown += [score] if text or rest else []
        parts += [_coloured(text, score)] if text else []
    if not shown:
        return None
    perplexity = math.exp(-fmean(_logprob(score.token) for score in shown))
    legend = f"Perplexity {perplexity:,.2f} · the redder, the less likely · point at a token for its odds"
    return f'<div>{"".join(parts)}{escape(rest)}</div><small style="opacity: 0.65">{legend}</small>'


def _pieces(scores: Sequence[TokenScore]) -> Iterator[str]:
    """A character that is split over tokens goes to the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return (decoder.decode(score.token.piece) for score in scores)


def _start_of(written: str, text: str) -> int | None:
    """Where the tokens begin in the text, which may lack their leading space and a stop string at their end."""
    for skipped in dict.fromkeys([0, len(written) - len(written.lstrip())]):
        for cut in range(min(len(written) - skipped, 200)):
            if text.endswith(kept := written[skipped : len(written) - cut]):
                start = len(text) - len(kept)
                if not (skipped and start):
                    return start - skipped
    return None


def _coloured(text: str, score: TokenScore) -> str:
    strength = min(1, -_logprob(score.token) / _MAX_SURPRISE) * 0.6
    tooltip = [_odds(score.token), *(["Likeliest:"] if score.top else []), *map(_odds, score.top)]
    title = escape("\n".join(tooltip))
    return f'<span style="background-color: rgba(235, 87, 60, {strength:.2f})" title="{title}">{escape(text)}</span>'


def _odds(candidate: Candidate) -> str:
    return f"{candidate.piece.decode(errors='replace')!r} {math.exp(_logprob(candidate)):.1%}"


def _logprob(candidate: Candidate) -> float:
    return max(candidate.logprob or 0, _LOWEST_LOGPROB)
