"""The matcher: follows one text through a compiled constraint, and computes token masks and forced tokens.

llguidance's matcher reports errors only when asked, so every call to it goes through this module, which checks.
"""

import bisect
import copy
import re
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Self, TypeVar

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from modules.contracts.constraints import CompiledConstraint, Diagnostic, Verdict
from modules.grammar.diagnostics import SourceError, refuse
from modules.grammar.limits import (
    MATCHER_SECONDS_PER_TOKEN,
    MATCHER_SPARE_SECONDS,
    matcher_limits,
)
from modules.grammar.token_table import TokenTable
from modules.grammar.uniqueness import ContainerTable, ScannerState, accepts

_NO_FORCING = '%llguidance {"no_forcing": true}\n'
# llguidance refills its fuel (its work limit) only when it computes a mask, so one is computed at least this often.
_CHECKS_BETWEEN_MASKS = 64
# After a token this slow the next mask is always computed. Otherwise the cost of a mask could grow unnoticed, and
# computing one cannot be interrupted.
_SLOW_TOKEN_SECONDS = 0.001

_STRING_END = re.compile(rb'[^"\\]*"(?=\s*[,}\]]|\s+$)')

_Result = TypeVar("_Result")
BoolMask = NDArray[np.bool_]


class CpuBudget:
    """Limits the CPU time of one request's matchers, since an ambiguous grammar gets slower with each token.

    It is a leaky bucket: fast tokens pay off what slow ones overspent, but build up no credit.
    """

    def __init__(self) -> None:
        self.last_seconds = 0.0  # The latest call's time.
        self._overspent = 0.0
        self._unreported = 0.0

    def run(self, call: Callable[[], _Result]) -> _Result:
        if self._overspent > MATCHER_SPARE_SECONDS:
            refuse(
                f"Following the constraint takes more than the limit of {1000 * MATCHER_SECONDS_PER_TOKEN:g} ms of CPU "
                "time for each token. That is usually ambiguity: where a rule can split a text in many ways, as "
                "`text ::= text text` does, write a repeat such as `item+` instead."
            )
        began = time.thread_time()
        result = call()
        self.last_seconds = time.thread_time() - began
        self._overspent += self.last_seconds
        self._unreported += self.last_seconds
        return result

    def count_token(self) -> None:
        self._overspent = max(0.0, self._overspent - MATCHER_SECONDS_PER_TOKEN)

    def take_seconds(self) -> float:
        """The time spent since this was last called."""
        seconds, self._unreported = self._unreported, 0.0
        return seconds


class Matcher:
    """A position in a constraint that has no token terminals."""

    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        self._width = table.vocabulary.width
        self._can_force = constraint.can_force
        self.is_json = constraint.is_json
        program = f"{'' if constraint.can_force else _NO_FORCING}{constraint.program}\n{constraint.quoted}"
        self._scanner = self._start_scanner(constraint) if constraint.containers else None
        self._matcher = LLMatcher(table.tokenizer, program, log_level=0, limits=matcher_limits())
        self._pieces: list[bytes] = []
        self._fast_forward: list[int] | None = None  # This and `_bits` are cached for the current position.
        self._bits: NDArray[np.uint8] | None = None
        self._num_checks = 0  # Since the last mask.
        self._budget: CpuBudget | None = None
        self._raise_if_failed()

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._matcher, clone._pieces = self._matcher.deep_copy(), self._pieces.copy()
        return clone

    def branch(self, label: bytes) -> Self:
        """A copy that has consumed `label`, which selects one of several joined programs and is not output text."""
        clone = self.copy()
        clone._matcher.consume_tokens(self._table.byte_tokens(label))
        clone._raise_if_failed()
        return clone

    def charge_to(self, budget: CpuBudget) -> None:
        """Counts the CPU time of this matcher, and of later copies, against the budget."""
        self._budget = budget

    @property
    def is_accepting(self) -> bool:
        is_accepting = self._matcher.is_accepting()
        self._raise_if_failed()
        return is_accepting

    @property
    def is_over(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def consume(self, token_id: int, stands_for: int | None = None) -> None:
        if not self._timed(lambda: self._matcher.consume_token(token_id)):
            self._raise_if_failed()
        if self._budget and self._budget.last_seconds > _SLOW_TOKEN_SECONDS:
            self._num_checks = _CHECKS_BETWEEN_MASKS
        self._fast_forward = self._bits = None
        self._pieces.append(self._table.vocabulary.written(token_id if stands_for is None else stands_for))
        self._scanner = self._scanner and self._scanner.after(self._pieces[-1])

    def consume_bytes(self, data: bytes) -> int:
        """Takes as many of the bytes as fit, and returns how many that was."""
        if self._scanner:
            data = data[: self.try_bytes(data)[0]]
            self._scanner = self._scanner.after(data)
        num_matched = self._matcher.try_consume_tokens(self._table.byte_tokens(data))
        self._raise_if_failed()
        self._fast_forward = self._bits = None
        self._pieces += [data[index : index + 1] for index in range(num_matched)]
        return num_matched

    def consume_text(self, text: str) -> int:
        """Takes as much of the text as fits, and returns how many whole characters that was."""
        data = text.encode()
        return len(data[: self.consume_bytes(data)].decode(errors="ignore"))

    def refill_fuel(self) -> None:
        """Computes a mask now and then to refill llguidance's fuel. Call it per token if nothing else needs masks."""
        self._num_checks += 1
        if self._num_checks > _CHECKS_BETWEEN_MASKS and not self.is_over and not self._compute_fast_forward():
            self._compute_bits()

    def allows(self, token_id: int) -> bool:
        """Checks one token without computing the mask."""
        self.refill_fuel()
        if self.is_over or not self._table.is_matchable(token_id) or self._validate([token_id]) != 1:
            return False
        return not self._scanner or token_id >= self._width or self._is_new(self._scanner, self._piece(token_id))

    def try_bytes(self, data: bytes) -> tuple[int, bool]:
        """How many of the bytes match, and whether the text would be complete after all of them. Does not advance."""
        if self._matcher.is_stopped():
            return 0, not data and self.is_accepting
        count = self._validate([*self._table.byte_tokens(data), self._table.end_token])
        if (state := self._scanner) and not self._is_new(state, data[:count]):
            lengths = range(1, min(count, len(data)) + 1)
            return bisect.bisect_left(lengths, True, key=lambda length: not self._is_new(state, data[:length])), False
        return min(count, len(data)), count > len(data)

    def closing_part(self, token_id: int) -> int | None:
        """For a token that closes a string but has the wrong punctuation after it, the token that ends at the quote.

        A model that wants `",` after an object's last value has finished that value. But its next best token often
        continues the string instead of closing it.
        """
        found = _STRING_END.match(piece := self._piece(token_id))
        if not found or not found.end() <= self.try_bytes(piece)[0] < len(piece):
            return None
        closing = self._table.token_spelled(found[0])
        return closing if closing < self._width else None

    def encode(self, data: bytes) -> list[int]:
        """The model's own tokens for text that this constraint allows."""
        return self._table.encode(data)

    def compute_forced_tokens(self) -> list[int]:
        """The fast-forward tokens: the model's usual tokenization of the text that must come next."""
        token_ids = self._compute_fast_forward()
        return list(takewhile(self._width.__gt__, token_ids)) if token_ids else []

    def compute_forced_bytes(self) -> bytes:
        """The text that must come next."""
        return self._timed(self._matcher.compute_ff_bytes) if self._can_force and not self.is_over else b""

    def compute_bitmask(self) -> NDArray[np.uint8]:
        """The tokens that can come next, eight to a byte. Stop tokens are left to the caller.

        The last byte may hold bits past the logits' width.
        """
        if not self._compute_fast_forward():
            bitmask = self._compute_bits()[: (self._width + 7) // 8]
            return self._without_repeats(self._scanner, bitmask) if self._scanner else bitmask
        # llguidance would allow only the fast-forward token here, and a ban on it would look like a dead end.
        mask = np.zeros(self._width, dtype=np.bool_)
        for token_id in self._table.tokens_matching(self._matcher.compute_ff_bytes()):
            mask[token_id] = self.allows(token_id)
        return np.packbits(mask, bitorder="little")

    def compute_mask(self) -> BoolMask:
        return _unpacked(self.compute_bitmask())[: self._width]

    def compute_next_bytes(self) -> list[bytes]:
        """The one text that must come next, or else each byte that may."""
        if self._can_force and (forced := self._matcher.compute_ff_bytes()):
            return [forced]
        byte_tokens = _unpacked(self._compute_bits())[self._width : self._width + 255]
        steps = [bytes([byte]) for byte in np.flatnonzero(byte_tokens)]
        return [step for step in steps if not self._scanner or self._is_new(self._scanner, step)]

    def accepts_first(self, num_bytes: int) -> bool:
        """Whether the text consumed so far would be complete if it were cut after this many bytes."""
        num_extra_bytes = sum(map(len, self._pieces)) - num_bytes
        if not num_extra_bytes:
            return self.is_accepting
        num_undone, undone = 0, b""
        while len(undone) < num_extra_bytes:
            num_undone += 1
            undone = self._pieces[-num_undone] + undone
        earlier = self.copy()
        earlier._matcher.rollback(num_undone)
        earlier._scanner = None  # A prefix of a text without repeats has none either.
        kept = undone[: len(undone) - num_extra_bytes]
        return earlier.consume_bytes(kept) == len(kept) and earlier.is_accepting

    def match(self, text: str) -> Verdict:
        """Matches the text from the current position, without advancing."""
        trial = self.copy()
        if (num_matched := trial.consume_text(text)) < len(text):
            return Verdict("invalid", num_matched)
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))

    def _start_scanner(self, constraint: CompiledConstraint) -> ScannerState:
        return ContainerTable(constraint.containers).start()

    def _piece(self, token_id: int) -> bytes:
        return self._table.vocabulary.written(token_id)

    def _is_new(self, state: ScannerState, data: bytes) -> bool:
        """Whether data that llguidance accepts also leads to no repeated key or item."""

        def probe(more: bytes) -> bool:
            return self._validate(self._table.byte_tokens(data + more)) == len(data) + len(more)

        return accepts(state, data, probe)

    def _without_repeats(self, state: ScannerState, bitmask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        pattern, texts = state.tokens_to_check()
        candidates = np.frombuffer(self._table.tokens_containing(pattern), dtype=np.int64)
        if texts:
            candidates = np.union1d(candidates, [i for text in texts for i in self._table.tokens_matching(text)] or [0])
        allowed = candidates[bitmask[candidates >> 3] >> (candidates & 7) & 1 == 1].tolist()
        if repeats := [token_id for token_id in allowed if not self._is_new(state, self._piece(token_id))]:
            bitmask = bitmask.copy()
            for token_id in repeats:
                bitmask[token_id >> 3] ^= 1 << (token_id & 7)
        return bitmask

    def _validate(self, token_ids: list[int]) -> int:
        count = self._timed(lambda: self._matcher.validate_tokens(token_ids))
        self._raise_if_failed()
        return count

    def _compute_fast_forward(self) -> Sequence[int]:
        """The fast-forward tokens.

        Errors are not checked, since llguidance stays failed and the next call reports it.
        """
        if self._fast_forward is None:
            self._fast_forward = self._timed(self._matcher.compute_ff_tokens) if self._can_force else []
        return self._fast_forward

    def _compute_bits(self) -> NDArray[np.uint8]:
        if self._bits is None or self._num_checks > _CHECKS_BETWEEN_MASKS:
            self._num_checks = 0
            packed = self._timed(self._matcher.compute_bitmask)
            self._raise_if_failed()
            self._bits = np.frombuffer(packed, dtype=np.uint8)
        return self._bits

    def _timed(self, call: Callable[[], _Result]) -> _Result:
        return self._budget.run(call) if self._budget else call()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise too_complex(self._matcher.get_error().splitlines()[0][:300])


def _unpacked(bitmask: NDArray[np.uint8]) -> BoolMask:
    return np.unpackbits(bitmask, bitorder="little").view(np.bool_)


def too_complex(cause: str) -> SourceError:
    message = f"The constraint is past what the matcher can follow ({cause}). Make it smaller or less ambiguous."
    return SourceError(Diagnostic("error", message))
