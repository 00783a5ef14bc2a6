"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence

from modules.api.delivery import Json
from modules.contracts.generation import Candidate, Event, Finished, TextDelta, TokenScore


class PendingScores:
    """Hands each token's score out with the text that it is part of, so those of a stop string never go out."""

    def __init__(self) -> None:
        self._scores: list[TokenScore] = []
        self._num_unscored_bytes = 0
        self._is_over = False
        self.num_characters = 0  # Of the tokens handed out so far.

    def take(self, event: Event) -> None:
        if isinstance(event, TokenScore) and event.role != "other":
            self._scores.append(event)
        elif isinstance(event, TextDelta):
            self._num_unscored_bytes += len(event.text.encode())
        elif isinstance(event, Finished):
            self._is_over = event.stop_string is None and event.reason != "tool_calls"

    def release(self) -> list[TokenScore]:
        count = 0
        for score in self._scores:
            if score.role == "text":
                if self._num_unscored_bytes <= 0 and not self._is_over:
                    break
                self._num_unscored_bytes -= len(score.token.piece)
            count += 1
        released, self._scores = self._scores[:count], self._scores[count:]
        return released


def for_chat(pending: PendingScores) -> Json:
    def entry(token: Candidate) -> Json:
        return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}

    content = [entry(score.token) | {"top_logprobs": list(map(entry, score.top))} for score in pending.release()]
    return {"content": content, "refusal": None}


def for_completion(pending: PendingScores) -> Json:
    scores, offsets = pending.release(), []
    for score in scores:
        offsets.append(pending.num_characters)
        pending.num_characters += sum(byte & 0xC0 != 0x80 for byte in score.token.piece)
    return {
        "tokens": [token_text(score.token) for score in scores],
        "token_logprobs": [score.token.logprob for score in scores],
        "top_logprobs": [None if s.token.logprob is None else by_text([*s.top, s.token]) for s in scores],
        "text_offset": offsets,
    }


def by_text(tokens: Sequence[Candidate]) -> dict[str, float | None]:
    """Of two tokens that are written alike, the first counts."""
    found: dict[str, float | None] = {}
    for token in tokens:
        found.setdefault(token_text(token), token.logprob)
    return found


def token_text(token: Candidate) -> str:
    return token.piece.decode(errors="backslashreplace")
