"""Follows one text through a compiled constraint. The only user of llguidance's matcher, whose errors are silent."""

import copy
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.limits import matcher_limits
from modules.grammar.token_table import TokenTable

Mask = NDArray[np.bool_]


class Verdict(NamedTuple):
    status: Literal["complete", "prefix", "invalid"]
    offset: int  # How many characters matched.


class Matcher:
    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        self._width = table.vocabulary.width
        self._matcher = LLMatcher(table.tokenizer, constraint.program, log_level=0, limits=matcher_limits())
        self._pieces: list[bytes] = []
        self._check()

    @property
    def is_accepting(self) -> bool:
        is_accepting = self._matcher.is_accepting()
        self._check()
        return is_accepting

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()
        self._pieces.append(self._table.vocabulary.token_bytes[token_id])

    def compute_forced_tokens(self) -> list[int]:
        """The model's usual tokens for the text that must come next."""
        return list(takewhile(lambda token_id: token_id < self._width, self._compute_fast_forward()))

    def compute_mask(self) -> Mask:
        """Every text token that can come next. Stop tokens are not its business."""
        if not self._compute_fast_forward():
            return self._compute_bits()[: self._width]
        # Here llguidance would allow the usual token alone, and a ban on it would look like a dead end.
        mask = np.zeros(self._width, dtype=np.bool_)
        for token_id in self._table.tokens_matching(self._matcher.compute_ff_bytes()):
            mask[token_id] = self._matcher.validate_tokens([token_id]) == 1
        self._check()
        return mask

    def compute_next_bytes(self) -> list[bytes]:
        """The one text that must come next, or else each byte that may."""
        if forced := self._matcher.compute_ff_bytes():
            return [forced]
        return [bytes([byte]) for byte in np.flatnonzero(self._compute_bits()[self._width : self._width + 255])]

    def accepts_first(self, num_bytes: int) -> bool:
        """Whether the text consumed so far would be complete if it were cut after this many bytes."""
        num_extra_bytes = sum(map(len, self._pieces)) - num_bytes
        if not num_extra_bytes:
            return self.is_accepting
        num_undone, undone = 0, b""
        while len(undone) < num_extra_bytes:
            num_undone += 1
            undone = self._pieces[-num_undone] + undone
        earlier = self._copy()
        earlier._matcher.rollback(num_undone)
        earlier._try_bytes(undone[: len(undone) - num_extra_bytes])
        return earlier.is_accepting

    def judge(self, text: str) -> Verdict:
        """How the text would fare from here. The matcher itself does not move."""
        trial = self._copy()
        data = text.encode()
        num_matched = trial._try_bytes(data)
        if num_matched < len(data):
            return Verdict("invalid", len(data[:num_matched].decode(errors="ignore")))
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))

    def _copy(self) -> "Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _try_bytes(self, data: bytes) -> int:
        num_matched = self._matcher.try_consume_tokens(self._table.byte_tokens(data))
        self._check()
        return num_matched

    def _compute_fast_forward(self) -> Sequence[int]:
        token_ids = self._matcher.compute_ff_tokens()
        self._check()
        return token_ids

    def _compute_bits(self) -> Mask:
        packed = self._matcher.compute_bitmask()
        self._check()
        return np.unpackbits(np.frombuffer(packed, dtype=np.uint8), bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise GramaryeError(
                ErrorCode.GRAMMAR_INVALID,
                f"The constraint is past what the matcher can follow ({cause}). Make it smaller or less ambiguous.",
            )
