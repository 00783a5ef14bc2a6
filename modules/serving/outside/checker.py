"""Matches a server's text against its constraint. Call these in a sandbox, since a matcher can be very slow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Self

from modules.contracts.constraints import CompiledConstraint, Constraint
from modules.engine.detokenizer import Detokenizer
from modules.grammar.matcher import Matcher
from modules.grammar.schema.any_layout import AnyLayoutMatcher
from modules.grammar.token_table import TokenTable

_MAX_TEXTS_KEPT = 1024
_STEP_CHARACTERS = 64


@dataclass(frozen=True)
class TextCheck:
    """What one text is checked against. It compares by `id` alone, so a sandbox process finds its cached matcher."""

    id: int
    source: Constraint = field(compare=False)
    compiled: CompiledConstraint = field(compare=False)
    stops: tuple[str, ...] = field(compare=False)
    begun_with: str = field(compare=False)


class CheckedText(NamedTuple):
    length: int  # The length of the valid prefix, without any part of a stop string.
    is_valid: bool
    is_complete: bool
    is_over: bool  # Nothing more can follow.
    stop_string: str | None = None


class _ExactMatcher:
    """A grammar's counterpart of `AnyLayoutMatcher`."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.num_matched = 0

    def copy(self) -> Self:
        return type(self)(self.matcher.copy())

    def feed(self, text: str) -> bool:
        self.matcher.refill_fuel()
        self.num_matched += (count := self.matcher.consume_text(text))
        return count == len(text)


class _IncrementalCheck:
    def __init__(self, check: TextCheck) -> None:
        self._matcher = _start(check.compiled)
        # A stop string counts only after a complete text, and nothing follows a complete JSON value.
        stops = () if check.compiled.is_json else check.stops
        self._stops = Detokenizer(stops, self._matcher.matcher.accepts_first, check.begun_with)
        self._num_fed = self._length = len(check.begun_with)
        self._is_valid = self._matcher.feed(check.begun_with)
        self._has_stops = bool(stops)

    def follow(self, text: str, is_last: bool) -> CheckedText:
        while self._num_fed < len(text) and self._is_valid and not self._stops.has_stopped:
            step = text[self._num_fed : self._num_fed + (1 if self._has_stops else _STEP_CHARACTERS)]
            self._num_fed += len(step)
            self._is_valid = self._matcher.feed(step)
            self._length += len(self._stops.feed(step.encode())) if self._has_stops and self._is_valid else 0
        if self._stops.has_stopped:
            return CheckedText(self._length, True, True, True, self._stops.stop_string)
        if is_last and self._is_valid and isinstance(self._matcher, AnyLayoutMatcher):
            self._matcher.finish()
        length, matcher = self._matcher.num_matched, self._matcher.matcher
        is_complete = self._is_valid and length == len(text) and matcher.is_accepting
        is_held = self._has_stops and self._is_valid and not is_last
        return CheckedText(
            self._length if is_held else length, self._is_valid, is_complete, is_complete and _is_over(matcher)
        )


def follow(check: TextCheck, text: str, is_last: bool) -> CheckedText:
    """`text` is the whole text so far. A process that has already matched a prefix continues from there."""
    return _incremental_check(check).follow(text, is_last)


def allowed_alternatives(
    check: TextCheck,
    strict_check: CompiledConstraint | None,
    pieces: Sequence[bytes],
    alternatives: Sequence[Sequence[bytes]],
) -> list[list[bool]]:
    """For each token of a valid text, which of its alternatives the constraint would have allowed in its place.

    If the text also matches `strict_check`, that is used: the server is unlikely to allow other JSON keys.
    """
    text = check.begun_with + b"".join(pieces).decode(errors="ignore")
    matcher = _start(strict_check if strict_check and _start(strict_check).feed(text) else check.compiled)
    rest, found = b"", []
    matcher.feed(check.begun_with)
    for piece, others in zip(pieces, alternatives, strict=True):
        texts = ((rest + other).decode(errors="ignore") for other in others)
        found.append([matcher.copy().feed(each) if each else False for each in texts])
        matcher.feed(whole := (rest + piece).decode(errors="ignore"))
        rest = (rest + piece)[len(whole.encode()) :]
    return found


@lru_cache(maxsize=_MAX_TEXTS_KEPT)
def _incremental_check(check: TextCheck) -> _IncrementalCheck:
    return _IncrementalCheck(check)


def _start(compiled: CompiledConstraint) -> AnyLayoutMatcher | _ExactMatcher:
    matcher = _first_matcher(compiled).copy()
    return AnyLayoutMatcher(matcher) if compiled.is_json else _ExactMatcher(matcher)


@lru_cache(maxsize=32)
def _first_matcher(compiled: CompiledConstraint) -> Matcher:
    return Matcher(TokenTable.of_bytes(), compiled)


def _is_over(matcher: Matcher) -> bool:
    return matcher.is_over or not matcher.compute_next_bytes()
