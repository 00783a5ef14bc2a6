"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence

from modules.api.delivery import Json
from modules.contracts.generation import Candidate, Event, Finished, TextDelta, TokenScore


class PendingScores:
    """Hands each token's score out with the text that it is part of, so those of a stop string never go out."""

    def __init__(self, echo: str | None = None) -> None:
        """With an echo the stop token is scored too: evaluation tools take the last score to be the reply's."""
        self._roles = ("text",) if echo is None else ("prompt", "text", "stop")
        self._unplaced_echo = memoryview((echo or "").encode())
        self._scores: list[TokenScore] = []
        self._num_unscored_bytes = 0
        self._is_over = False
        self._num_characters = 0

    def take(self, event: Event) -> None:
        if isinstance(event, TokenScore) and event.role in self._roles:
            self._scores.append(event)
        elif isinstance(event, TextDelta):
            self._num_unscored_bytes += len(event.text.encode())
        elif isinstance(event, Finished):
            self._is_over = not (
                event.stop_string or event.reason == "tool_calls" or event.constraint_status == "incomplete"
            )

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

    def place(self, score: TokenScore) -> int:
        """The offset of the next token in the text. An echo lacks what only the tokenizer adds."""
        offset, piece = self._num_characters, score.token.piece
        if score.role == "prompt":
            spellings = (piece, piece.removeprefix(b" "), b"")
            piece = next(spelling for spelling in spellings if self._unplaced_echo[: len(spelling)] == spelling)
            self._unplaced_echo = self._unplaced_echo[len(piece) :]
        self._num_characters += sum(byte & 0xC0 != 0x80 for byte in piece)
        return offset


def for_chat(pending: PendingScores) -> Json:
    def entry(token: Candidate) -> Json:
        return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}

    content = [entry(score.token) | {"top_logprobs": list(map(entry, score.top))} for score in pending.release()]
    return {"content": content, "refusal": None}


def for_completion(pending: PendingScores) -> Json:
    scores = pending.release()
    return {
        "tokens": [token_text(score.token) for score in scores],
        "token_logprobs": [score.token.logprob for score in scores],
        "top_logprobs": [None if s.token.logprob is None else by_text([*s.top, s.token]) for s in scores],
        "text_offset": list(map(pending.place, scores)),
    }


def by_text(tokens: Sequence[Candidate]) -> dict[str, float | None]:
    """Of two tokens that are written alike, the first counts."""
    found: dict[str, float | None] = {}
    for token in tokens:
        found.setdefault(token_text(token), token.logprob)
    return found


def token_text(token: Candidate) -> str:
    return token.piece.decode(errors="backslashreplace")
