"""Takes one reply through the rows of logits that a pass gave it: scores, draws and the check of its draft."""

from collections.abc import Sequence

from modules.contracts.errors import GramaryeError
from modules.contracts.loader import Logits
from modules.engine.reply import Reply
from modules.sampling.logprobs import RowLogprobs
from modules.sampling.processor import DrawRequest, RowRequest, RowResult, ScoreRequest


class ReplyStep:
    """It asks the processor in rounds, which all replies share. On a GPU one round is the rule.

    Another follows only where a token was not written as drawn, as when steering refuses it, or where a thought or a
    call begins or ends within a draft. On the host a round costs no wait, so a draft is checked one row at a time.
    """

    def __init__(
        self,
        reply: Reply,
        rows: Logits,
        num_read: int,
        draft: Sequence[int] = (),
        negative_row: Logits | None = None,
        *,
        may_draw: bool,
    ) -> None:
        """The pass has read `num_read` of the reply's tokens, and then the draft. `rows` are its last logits."""
        self._reply = reply
        self._rows = rows
        self._start = num_read
        self._draft = list(draft)
        self._negative_row = negative_row
        self._may_draw = may_draw
        self._positions = range(num_read + len(draft) + 1 - len(rows), num_read + len(draft) + 1)  # What they predict.

    def requests(self, *, with_draft: bool) -> list[RowRequest]:
        """The next round's, or none once the rows are used up."""
        reply, requests = self._reply, list[RowRequest]()
        if scorer := reply.output.scorer:
            unscored = range(max(scorer.num_done, self._positions.start), min(len(reply.tokens), self._positions.stop))
            requests += [ScoreRequest(self._row(i), reply.tokens[i], scorer.scoring.num_top) for i in unscored]
        if self._can_draw():
            requests.append(reply.draw_request(self._row(len(reply.tokens)), self._negative_row))
            if with_draft and self._draft:
                requests += reply.draft_requests(self._rows, self._draft)
        return requests

    def take(self, requests: Sequence[RowRequest], results: Sequence[RowResult]) -> None:
        """A draw is used only if the reply has come out as drafted up to it, so a draft can change nothing."""
        reply, phase = self._reply, self._reply.phase
        # Read before the reply grows, since a request holds its list of tokens.
        positions = [request.position if isinstance(request, DrawRequest) else None for request in requests]
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, RowLogprobs):
                reply.output.score_next(result)
            elif position == len(reply.tokens) and reply.phase == phase and self._can_draw():
                if isinstance(result, GramaryeError):
                    raise result
                reply.take(result)

    def _can_draw(self) -> bool:
        written = self._reply.tokens[self._start :]
        return self._may_draw and not self._reply.is_finished and written == self._draft[: len(written)]

    def _row(self, position: int) -> Logits:
        return self._rows[position - self._positions.start]
