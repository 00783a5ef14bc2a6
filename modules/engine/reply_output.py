"""What a reply has to tell: its events, each held back until the tokens behind it have been scored."""

from collections.abc import Sequence

from modules.contracts.generation import Event, Started
from modules.sampling.logprobs import Choice, RowLogprobs, Scorer


class ReplyOutput:
    def __init__(self, tokens: Sequence[int], scorer: Scorer | None) -> None:
        self.scorer = scorer
        self._tokens = tokens  # The reply's own list, which grows.
        self._ready: list[Event] = [Started()]
        self._held: list[Event] = []
        if scorer and not scorer.num_done:
            self.score_next(None)

    @property
    def logits_from(self) -> int | None:
        """The first position whose logits are needed for a score, if any is."""
        if self.scorer is None or self.scorer.num_done == len(self._tokens):
            return None
        return self.scorer.num_done - 1

    def add(self, event: Event) -> None:
        self._held.append(event)

    def mark_last_as_text(self) -> None:
        if self.scorer:
            self.scorer.text_indexes.add(len(self._tokens) - 1)

    def score_next(self, logprobs: RowLogprobs | None, choice: Choice | None = None) -> None:
        if self.scorer:
            self._ready.append(self.scorer.score(self._tokens[self.scorer.num_done], logprobs, choice))

    def give_up_scores(self) -> None:
        self.scorer = None

    def take(self) -> list[Event]:
        events, self._ready = self._ready, []
        if self.logits_from is None:
            events, self._held = events + self._held, []
        return events
