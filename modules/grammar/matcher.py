"""Follows one text through a compiled constraint. The only user of llguidance's matcher, whose errors are silent."""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Self, TypeVar

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher
from numpy.typing import NDArray

from modules.contracts.constraints import CompiledConstraint, Diagnostic, TokenTerminal, Verdict
from modules.grammar.diagnostics import SourceError, refuse
from modules.grammar.earley import Column, start_chart
from modules.grammar.limits import (
    MATCHER_SECONDS_PER_TOKEN,
    MATCHER_SPARE_SECONDS,
    MAX_TOKEN_READINGS,
    cache_cost,
    matcher_limits,
)
from modules.grammar.token_table import TokenTable

Result = TypeVar("Result")

Mask = NDArray[np.bool_]

_NO_FORCING = '%llguidance {"no_forcing": true}\n'
# llguidance refills a step's fuel only when it computes a mask, so a long reply would run dry without one.
_CHECKS_BETWEEN_MASKS = 64
# After so slow a token the next mask is not skipped. Its cost would grow unseen, and a mask cannot be interrupted.
_SLOW_TOKEN_SECONDS = 0.001

_CAPACITY = 4 * 2**20  # In bytes of program and guide; a matcher is some tens of times larger.


# MERGED cost_meter: The CPU time that one reply's matcher takes. An ambiguous grammar can make each token dearer than the last.  # noqa: E501


class CpuBudget:
    """A leaky bucket: cheap tokens pay off what dear ones overspent, but save nothing up."""

    def __init__(self) -> None:
        self.last_seconds = 0.0  # Of the latest call.
        self._overspent = 0.0
        self._unreported = 0.0

    def run(self, call: Callable[[], Result]) -> Result:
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
        """Since this was last called."""
        seconds, self._unreported = self._unreported, 0.0
        return seconds


# MERGED matcher: Follows one text through a compiled constraint. The only user of llguidance's matcher, whose errors are silent.  # noqa: E501


class Matcher:
    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        self._width = table.vocabulary.width
        self._can_force = constraint.can_force
        program = constraint.program if constraint.can_force else _NO_FORCING + constraint.program
        self._matcher = LLMatcher(table.tokenizer, program, log_level=0, limits=matcher_limits())
        self._pieces: list[bytes] = []
        self._fast_forward: list[int] | None = None  # For the current position.
        self._bits: NDArray[np.uint8] | None = None  # Likewise.
        self._num_checks = 0  # Since the last mask.
        self._meter: CpuBudget | None = None
        self._check()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher, twin._pieces = self._matcher.deep_copy(), self._pieces.copy()
        return twin

    def charge_to(self, meter: CpuBudget) -> None:
        """From now on, and for its copies too."""
        self._meter = meter

    @property
    def is_accepting(self) -> bool:
        is_accepting = self._matcher.is_accepting()
        self._check()
        return is_accepting

    @property
    def is_over(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def consume(self, token_id: int, stands_for: int | None = None) -> None:
        if not self._metered(lambda: self._matcher.consume_token(token_id)):
            self._check()
        if self._meter and self._meter.last_seconds > _SLOW_TOKEN_SECONDS:
            self._num_checks = _CHECKS_BETWEEN_MASKS
        self._fast_forward = self._bits = None
        self._pieces.append(self._table.vocabulary.written(token_id if stands_for is None else stands_for))

    def consume_bytes(self, data: bytes) -> int:
        """Takes as many of the bytes as fit, and returns how many that was."""
        num_matched = self._matcher.try_consume_tokens(self._table.byte_tokens(data))
        self._check()
        self._fast_forward = self._bits = None
        self._pieces += [data[index : index + 1] for index in range(num_matched)]
        return num_matched

    def consume_text(self, text: str) -> int:
        """Takes as much of the text as fits, and returns how many whole characters that was."""
        data = text.encode()
        return len(data[: self.consume_bytes(data)].decode(errors="ignore"))

    def allows(self, token_id: int) -> bool:
        """As the mask would say."""
        self._num_checks += 1
        if self._num_checks > _CHECKS_BETWEEN_MASKS and not self.is_over and not self._compute_fast_forward():
            self._compute_bits()
        return not self.is_over and self._table.is_matchable(token_id) and self._validate([token_id]) == 1

    def try_bytes(self, data: bytes) -> tuple[int, bool]:
        """How many of the bytes would fit, and whether the text would be complete after all. Nothing moves."""
        if self._matcher.is_stopped():
            return 0, not data and self.is_accepting
        count = self._validate([*self._table.byte_tokens(data), self._table.end_token])
        return min(count, len(data)), count > len(data)

    def compute_forced_tokens(self) -> list[int]:
        """The model's usual tokens for the text that must come next."""
        token_ids = self._compute_fast_forward()
        return list(takewhile(self._width.__gt__, token_ids)) if token_ids else []

    def compute_bitmask(self) -> NDArray[np.uint8]:
        """Every token that can come next, eight to a byte. Ending the text is not its business.

        The last byte may hold bits past the logits' width.
        """
        if not self._compute_fast_forward():
            return self._compute_bits()[: (self._width + 7) // 8]
        # Here llguidance would allow the usual token alone, and a ban on it would look like a dead end.
        mask = np.zeros(self._width, dtype=np.bool_)
        for token_id in self._table.tokens_matching(self._matcher.compute_ff_bytes()):
            mask[token_id] = self.allows(token_id)
        return np.packbits(mask, bitorder="little")

    def compute_mask(self) -> Mask:
        return _unpacked(self.compute_bitmask())[: self._width]

    def compute_next_bytes(self) -> list[bytes]:
        """The one text that must come next, or else each byte that may."""
        if self._can_force and (forced := self._matcher.compute_ff_bytes()):
            return [forced]
        byte_tokens = _unpacked(self._compute_bits())[self._width : self._width + 255]
        return [bytes([byte]) for byte in np.flatnonzero(byte_tokens)]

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
        kept = undone[: len(undone) - num_extra_bytes]
        return earlier.consume_bytes(kept) == len(kept) and earlier.is_accepting

    def match(self, text: str) -> Verdict:
        """How the text would fare from here. The matcher itself does not move."""
        trial = self.copy()
        if (num_matched := trial.consume_text(text)) < len(text):
            return Verdict("invalid", num_matched)
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))

    def _validate(self, token_ids: list[int]) -> int:
        count = self._metered(lambda: self._matcher.validate_tokens(token_ids))
        self._check()
        return count

    def _compute_fast_forward(self) -> Sequence[int]:
        """An error here shows in the next call, as the matcher stays in it."""
        if self._fast_forward is None:
            self._fast_forward = self._metered(self._matcher.compute_ff_tokens) if self._can_force else []
        return self._fast_forward

    def _compute_bits(self) -> NDArray[np.uint8]:
        if self._bits is None or self._num_checks > _CHECKS_BETWEEN_MASKS:
            self._num_checks = 0
            packed = self._metered(self._matcher.compute_bitmask)
            self._check()
            self._bits = np.frombuffer(packed, dtype=np.uint8)
        return self._bits

    def _metered(self, call: Callable[[], Result]) -> Result:
        return self._meter.run(call) if self._meter else call()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise too_complex(self._matcher.get_error().splitlines()[0][:300])


def _unpacked(bitmask: NDArray[np.uint8]) -> Mask:
    return np.unpackbits(bitmask, bitorder="little").view(np.bool_)


def too_complex(cause: str) -> SourceError:
    message = f"The constraint is past what the matcher can follow ({cause}). Make it smaller or less ambiguous."
    return SourceError(Diagnostic("error", message))


# MERGED token_matcher: Matches a grammar that has token terminals.


class TokenMatcher:
    """llguidance would follow only one reading of a token that fits both text and a token terminal. So each terminal
    is a stand-in token of its own to llguidance, and every reading gets its own matcher."""

    def __init__(self, table: TokenTable, constraint: CompiledConstraint) -> None:
        self._table = table
        stand_ins = enumerate(constraint.token_terminals, table.first_stand_in)
        self._terminals = {stand_in: _resolve(terminal, table) for stand_in, terminal in stand_ins}
        rules = "".join(f"\nt{index}: <[{stand_in}]>" for index, stand_in in enumerate(self._terminals))
        self._readings = [Matcher(table, replace(constraint, program=constraint.program + rules, can_force=False))]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._readings = [reading.copy() for reading in self._readings]
        return twin

    def charge_to(self, meter: CpuBudget) -> None:
        for reading in self._readings:
            reading.charge_to(meter)

    @property
    def is_accepting(self) -> bool:
        return any(reading.is_accepting for reading in self._readings)

    def consume(self, token_id: int) -> None:
        piece = self._table.vocabulary.token_bytes[token_id]
        survivors = []
        for reading in self._readings:
            ways = [token_id] if piece and reading.allows(token_id) else []
            ways += [way for way, tokens in self._terminals.items() if tokens[token_id] and reading.allows(way)]
            forks = [reading.copy() for _ in ways[1:]] + [reading]
            for way, fork in zip(ways, forks, strict=False):
                fork.consume(way, stands_for=token_id)
                survivors.append(fork)
        if len(survivors) > MAX_TOKEN_READINGS:
            raise too_complex("too many tokens fit both a token terminal and text")
        self._readings = survivors

    def consume_text(self, text: str) -> int:
        """Takes the text as the model's tokenizer cuts it, and returns how many characters fit. Unless that is all of
        them, the matcher is of no more use."""
        vocabulary, matched = self._table.vocabulary, bytearray()
        for token_id in self._table.encode(text.encode(), with_special=True):
            if token_id < vocabulary.width:
                self.consume(token_id)
            if token_id >= vocabulary.width or not self._readings:
                break
            matched += vocabulary.written(token_id)
        return len(matched.decode(errors="ignore"))

    def compute_forced_tokens(self) -> list[int]:
        return []

    def compute_mask(self) -> Mask:
        masks = [reading.compute_mask() for reading in self._readings]
        masks += [tokens for way, tokens in self._terminals.items() if any(r.allows(way) for r in self._readings)]
        mask: Mask = np.logical_or.reduce(masks)
        return mask

    def compute_next_bytes(self) -> list[bytes]:
        return sorted({piece for reading in self._readings for piece in reading.compute_next_bytes()})

    def accepts_first(self, num_bytes: int) -> bool:
        return any(reading.accepts_first(num_bytes) for reading in self._readings)

    def match(self, text: str) -> Verdict:
        trial = self.copy()
        if (num_matched := trial.consume_text(text)) < len(text):
            return Verdict("invalid", num_matched)
        return Verdict("complete" if trial.is_accepting else "prefix", len(text))


def _resolve(terminal: TokenTerminal, table: TokenTable) -> Mask:
    vocabulary = table.vocabulary
    tokens: Mask = np.zeros(vocabulary.width, dtype=np.bool_)
    if terminal.name:
        if (token_id := table.token_named(terminal.name)) is None:
            refuse(
                f'{terminal.name} is not one token of this model. To match it as text, write "{terminal.name}".',
                terminal.position,
            )
        tokens[token_id] = True
    for low, high in terminal.ranges:
        if high >= vocabulary.width:
            refuse(f"This model's token ids end at {vocabulary.width - 1}, below {high}.", terminal.position)
        tokens[low : high + 1] = True
    usable: Mask = np.array([bool(piece) for piece in vocabulary.token_bytes])
    usable[list(vocabulary.stop_ids)] = False
    if not terminal.is_negated:  # A special token is written only where it is asked for by name or id.
        limit = min(vocabulary.width, vocabulary.num_embeddings)
        usable[[i for i in (*vocabulary.special_tokens, *vocabulary.stop_ids) if i < limit]] = True
    tokens = usable & (~tokens if terminal.is_negated else tokens)
    if not tokens.any():
        refuse("This matches no token that the model can write.", terminal.position)
    return tokens


# MERGED matcher_cache: One vocabulary's recently used constraints, ready to start.


AnyMatcher = Matcher | TokenMatcher


class MatcherCache:
    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._entries: LRUCache[CompiledConstraint, tuple[AnyMatcher, Column | None, int]] = LRUCache(
            _CAPACITY, getsizeof=lambda entry: entry[2]
        )

    def start(self, constraint: CompiledConstraint) -> tuple[AnyMatcher, Column | None]:
        """A matcher of the caller's own, and the chart's first column if the constraint has a guide."""
        with self._lock:
            entry = self._entries.get(constraint)
        if entry is None:
            matcher = (TokenMatcher if constraint.token_terminals else Matcher)(self._table, constraint)
            entry = (matcher, start_chart(constraint.guide), min(_CAPACITY, cache_cost(constraint)))
        with self._lock:
            self._entries[constraint] = entry
            return entry[0].copy(), entry[1]
