"""Keeps banned strings out of a reply, by going back to an earlier token and sampling another there.

The events of a step are held back while it may still be undone, so text that has been sent is never retracted.
"""

import codecs
import copy
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, ReasoningDelta, TextDelta
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import AllowedTokens
from modules.engine.banned_strings import BannedStrings, PhraseMatch, ScanPosition, TokenTexts
from modules.engine.completion import Completion
from modules.engine.steering import Steering
from modules.engine.transitions import Transitions
from modules.grammar.json_cursor import JsonCursor
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.masks import TokenMask

MAX_REWINDS = 500  # Counts consecutive rewinds. The count restarts when a step becomes final.
# If the grammar requires a banned key after a free string, the model could extend that string for ever. This limits how
# often a reply may run into banned text that the grammar forces.
_MAX_FORCED_MATCHES = 32
# Under a constraint, a harmless token can lead to only banned text, so this many recent choices can still be undone.
_NUM_OPEN_CHOICES = 8

_CHANGED_IN_PLACE = (list, dict, set, bytearray, array, codecs.IncrementalDecoder)


class Snapshot:
    """Saves the objects that make up a request's decoding state, so that the reply can go back to an earlier token.

    They are restored in place, so all references to them and between them stay valid.
    A field that is a container is copied. Any other object that changes must be one of the `parts` itself.
    """

    def __init__(self, parts: Iterable[object], tokens: list[int]) -> None:
        """`tokens` is long and append-only, so it is truncated on restore instead of being copied."""
        self.num_tokens = len(tokens)
        self._tokens = tokens
        self._saved = [(part, self._copy(part)) for part in parts]

    def restore(self) -> None:
        """May be called more than once."""
        del self._tokens[self.num_tokens :]
        for part, saved in self._saved:
            vars(part).update(vars(self._copy(saved)))

    def _copy(self, part: object) -> object:
        if isinstance(part, AnyMatcher):
            return part.copy()
        clone = copy.copy(part)
        vars(clone).update({name: self._copy_field(value) for name, value in vars(part).items()})
        return clone

    def _copy_field(self, value: Any) -> Any:
        if isinstance(value, JsonCursor):
            return value.copy()
        return copy.copy(value) if isinstance(value, _CHANGED_IN_PLACE) and value is not self._tokens else value


@dataclass
class _Exclusions:
    """The tokens that may not be sampled after a given text, however that text was tokenized."""

    dead: set[int] = field(default_factory=set)  # Every continuation of these runs into a banned string.
    avoided: set[int] = field(default_factory=set)  # These began a banned string, but may also begin other text.
    may_avoid: bool = True  # False once excluding `avoided` has left no token to sample.


@dataclass
class _HeldStep:
    """The state before a token was sampled, and what was sampled there."""

    snapshot: Snapshot
    written: bytes  # All of the reply's tokens up to here.
    scan: ScanPosition
    is_in_thought: bool
    offset: int  # The character offset of the step's text. It counts earlier text that is not scanned yet.
    is_choice: bool  # The constraint does not fix what comes next.
    earlier_events: list[Event]  # The previous step's events, which are still held back.
    token_ids: frozenset[int] = frozenset()  # The sampled token, and any that steering wrote in its place.
    sampled_end: int = 0  # Where the sampled token's text ends, and forced text begins.
    advances_grammar: bool = False  # The step involves forced text, or completes the grammar's match.


class Backtracker:
    """Call `begin_step` before a sampled token is appended, and `end_step` once the next mask is set.

    A banned string is undone from its first token, so that the model picks other words and does not misspell its last
    word. Where the constraint allows no other token there, a later token is replaced, and failing that an earlier one.
    """

    def __init__(
        self,
        banned: BannedStrings,
        token_texts: TokenTexts,
        vocabulary: Vocabulary,
        begun_with: str,
        completion: Completion,
        allowed: AllowedTokens,
        steering: Steering,
        transitions: Transitions,
        other_parts: Callable[[], Iterable[object]],
    ) -> None:
        """`other_parts` gives the remaining objects that a token changes."""
        self.num_restrictions = 0  # How often a mask has been narrowed.
        self._banned = banned
        self._token_texts = token_texts
        self._vocabulary = vocabulary
        self._completion = completion
        self._allowed = allowed
        self._steering = steering
        self._transitions = transitions
        self._other_parts = other_parts
        self._steps: list[_HeldStep] = []
        self._exclusions: dict[bytes, _Exclusions] = {}
        self._written, self._scan, self._is_in_thought = b"", banned.start_after(begun_with), False
        self._phrases_met: set[str] = set()
        # False for tokens that contain one of `_phrases_met`.
        self._is_harmless = np.ones(vocabulary.width, dtype=np.bool_)
        self._last_phrase = ""
        self._num_rewinds = 0
        self._forced_phrases: list[str] = []  # The banned strings that the grammar has forced since it last advanced.

    @property
    def warnings(self) -> list[str]:
        if not self._forced_phrases or self._steering.is_complete:
            return []
        return [f"The grammar asked for {self._forced_phrases[-1]!r}, which banned_strings forbids."]

    def check_start(self) -> None:
        """Raises if the text that the grammar begins with is banned."""
        if match := self._find_match():
            self._last_phrase = match.text
            raise self._no_way_on()

    def begin_step(self) -> None:
        completion = self._completion
        if completion.is_in_tool_calls or (
            self._steps and self._steps[-1].snapshot.num_tokens == len(completion.tokens)
        ):
            return  # Bans do not apply in tool calls, and a retry at the same position already has its step.
        parts = [completion, completion.detokenizer, completion.usage, self._allowed, self._steering, self._transitions]
        snapshot = Snapshot([*parts, *self._other_parts()], completion.tokens)
        is_choice, events = not self._forced_bytes(), completion.output.hold_back()
        self._steps.append(
            _HeldStep(snapshot, self._written, self._scan, self._is_in_thought, self._offset, is_choice, events)
        )

    def end_step(self, sampled_id: int) -> bool:
        """Returns False if the step was undone, perhaps with earlier ones. The request must then sample again."""
        if not self._steps:
            return True
        step, matcher = self._steps[-1], self._steering.matcher
        appended = self._completion.tokens[step.snapshot.num_tokens :]
        self._written = step.written + self._vocabulary.write(appended)
        step.token_ids = frozenset([sampled_id, *appended[:1]])
        step.sampled_end = step.offset + len(self._vocabulary.write(appended[:1]).decode(errors="replace"))
        step.advances_grammar = len(appended) > 1 or not step.is_choice or bool(matcher and matcher.is_accepting)
        if match := self._find_match():
            self._undo(match)
        elif self._completion.finish_reason or self._completion.is_in_tool_calls:
            self._release(len(self._steps))
            return True
        elif self._written in self._exclusions and not self._restrict():
            self._count_rewind()
            self._exclusions_at(step).dead |= step.token_ids
            self._resume_at(len(self._steps) - 1)
        else:
            self._release(self._num_final_steps())
            return True
        return False

    def stop(self, finish: Callable[[], None]) -> None:
        """Ends the reply at once. `finish` flushes text held as a possible stop string, so that is checked too."""
        self.begin_step()
        finish()
        if self._steps and self._find_match():
            self._restore(0)
            finish()
        self._release(len(self._steps))

    @property
    def _offset(self) -> int:
        return self._scan.num_characters + self._completion.detokenizer.num_held + self._transitions.num_held

    def _forced_bytes(self) -> bytes:
        matcher = self._steering.matcher
        is_due = self._transitions.part is None and not self._completion.is_in_tool_calls
        return matcher.compute_forced_bytes() if is_due and isinstance(matcher, Matcher) else b""

    def _find_match(self) -> PhraseMatch | None:
        """Scans the step's new text and then the forced text after it, to avoid trying each tokenization of that."""
        for event in self._completion.output.new_events:
            if isinstance(event, TextDelta | ReasoningDelta):
                if isinstance(event, ReasoningDelta) != self._is_in_thought:
                    self._scan, self._is_in_thought = ScanPosition(self._scan.num_characters), not self._is_in_thought
                self._scan, match = self._banned.scan(self._scan, event.text)
                if match:
                    return match
        if self._completion.finish_reason or self._completion.detokenizer.num_held:
            return None
        position = ScanPosition(self._scan.num_characters) if self._is_in_thought else self._scan
        return self._banned.scan(position, self._forced_bytes().decode(errors="ignore"))[1]

    def _undo(self, match: PhraseMatch) -> None:
        self._last_phrase, last = match.text, len(self._steps) - 1
        self._count_rewind()
        first = self._step_at(match.start)
        first += match.start >= self._steps[first].sampled_end  # That step's token is not to blame for forced text.
        avoidable = (index for index in range(first, last) if self._exclusions_at(self._steps[index]).may_avoid)
        index, step = next(avoidable, last), self._steps[last]
        if index == last and self._steering.has_written_ending:  # Steering wrote the banned text, not the model.
            self._resume_at(last)
            self._steering.stop_planning()
            return
        if first > last:
            self._forced_phrases.append(match.text)
            if len(self._forced_phrases) > _MAX_FORCED_MATCHES:
                raise self._no_way_on()
        if match.text not in self._phrases_met:
            self._phrases_met.add(match.text)
            self._is_harmless[self._token_texts.containing(match.text)] = False
        self._exclusions_at(step).dead |= step.token_ids
        if index < last:
            self._exclusions_at(self._steps[index]).avoided |= self._steps[index].token_ids
        elif step.offset == step.scan.num_characters:  # Exclude all tokens that complete the match at once.
            for begun in (each for each in step.scan.partial_matches if each.start == match.start):
                rest = match.text.removeprefix(begun.text)
                self._exclusions_at(step).dead.update(self._token_texts.starting_with(rest).tolist())
        self._resume_at(index)

    def _resume_at(self, index: int) -> None:
        """Goes back to this step, or to the latest one before it that has a token left."""
        self._restore(index)
        while not self._restrict():
            if (index := index - 1) < 0:
                raise self._no_way_on()
            self._exclusions_at(self._steps[index]).dead |= self._steps[index].token_ids
            self._restore(index)

    def _restore(self, index: int) -> None:
        del self._steps[index + 1 :]
        step, usage = self._steps[index], self._completion.usage
        spent = replace(usage)
        step.snapshot.restore()
        usage.num_accepted_draft_tokens = spent.num_accepted_draft_tokens
        usage.num_rejected_draft_tokens = spent.num_rejected_draft_tokens
        self._written, self._scan, self._is_in_thought = step.written, step.scan, step.is_in_thought
        self._completion.output.discard_new()

    def _restrict(self) -> bool:
        """Takes the excluded tokens out of the mask, and returns whether any is left."""
        exclusions = self._exclusions.setdefault(self._written, _Exclusions())
        self.num_restrictions += 1
        for is_last_resort in (False, True):
            excluded, kept = exclusions.dead | exclusions.avoided, self._is_harmless.copy()
            kept[[token_id for token_id in excluded if token_id < len(kept)]] = False
            if self._allowed.restrict(TokenMask.of(kept), excluded, is_last_resort):
                return True
            exclusions.avoided, exclusions.may_avoid = set(), False
        return False

    def _exclusions_at(self, step: _HeldStep) -> _Exclusions:
        return self._exclusions.setdefault(step.written, _Exclusions())

    def _step_at(self, offset: int) -> int:
        """The held step that wrote this character, or the first if it was written before them all."""
        return max((index for index, step in enumerate(self._steps) if step.offset <= offset), default=0)

    def _num_final_steps(self) -> int:
        cleared = self._scan.num_cleared
        count = len(self._steps) if self._offset <= cleared else self._step_at(cleared)
        if self._steering.matcher is None or self._transitions.is_reasoning:
            return count
        choices = [index for index, step in enumerate(self._steps) if step.is_choice]
        return min(count, choices[-_NUM_OPEN_CHOICES] if len(choices) >= _NUM_OPEN_CHOICES else 0)

    def _release(self, count: int) -> None:
        """Makes the first `count` steps final, so that their events can be sent."""
        for step in self._steps[: count + 1]:
            self._completion.output.release(step.earlier_events)
            step.earlier_events = []
        final, self._steps = self._steps[:count], self._steps[count:]
        if not self._steps:
            self._completion.output.stop_holding_back()
        if final:
            self._num_rewinds, length = 0, len(final[-1].written)
            self._exclusions = {text: each for text, each in self._exclusions.items() if len(text) > length}
        if any(step.advances_grammar for step in final):
            self._forced_phrases = []

    def _count_rewind(self) -> None:
        self._num_rewinds += 1
        if self._num_rewinds > MAX_REWINDS:
            message = (
                f"The reply went back {MAX_REWINDS} times at one place and still ran into banned_strings, last into "
                f"{self._last_phrase!r}. Ban fewer strings, or change the prompt or the grammar."
            )
            raise self._error(message)

    def _no_way_on(self) -> GramaryeError:
        cause = "The grammar leaves" if self._steering.matcher else "The other settings leave"
        return self._error(
            f"{cause} only text that banned_strings forbids, such as {self._last_phrase!r}. Lift that ban, or allow "
            "other text."
        )

    def _error(self, message: str) -> GramaryeError:
        code = ErrorCode.GRAMMAR_DEAD_END if self._steering.matcher else ErrorCode.INVALID_PARAMETER
        return GramaryeError(code, message, "banned_strings")
