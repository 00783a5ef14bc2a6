"""Appends the tokens of an answer or of tool calls, and steers them where a constraint calls for it.

Steering appends forced tokens, makes sure that the text can still end within max_tokens, and corrects two side effects
of masking JSON: a container that is closed while empty, and a string that runs on.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from modules.contracts.generation import (
    AlteredValue,
    ReplySettings,
)
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import AllowedTokens
from modules.engine.alterations import AlterationTracker
from modules.engine.completion import Completion
from modules.grammar.endings import EndingPlanner
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.sampling.masks import TokenFilter
from modules.sampling.processor import SampledToken

# With finish_in_budget="fill", a token that the planner rejects is resampled while this many tokens are to spare. With
# fewer, the planned ending is written.
_SPARE_TOKENS_TO_RESAMPLE = 8
_MAX_RESAMPLES = 8


class ConstraintState(NamedTuple):
    """One request's matcher for a constraint, with its ending planner and its record of altered values."""

    matcher: AnyMatcher
    planner: EndingPlanner | None
    alterations: AlterationTracker | None  # Never None if there is a planner.

    @property
    def matchers(self) -> list[AnyMatcher]:
        return list(filter(None, [self.matcher, self.alterations.unbounded if self.alterations else None]))


class Steering:
    """Appends tokens under the current constraint, which is the answer's or the tool calls', if there is one."""

    def __init__(
        self,
        completion: Completion,
        allowed: AllowedTokens,
        answer: ConstraintState | None,
        vocabulary: Vocabulary,
        token_filter: TokenFilter,
        settings: ReplySettings,
    ) -> None:
        self.matcher = answer.matcher if answer else None
        self.num_rejected = 0  # Samples that were rejected at this position.
        self.has_written_ending = False
        self._planner = answer.planner if answer else None
        self._alterations = answer.alterations if answer else None
        self._completion = completion
        self._allowed = allowed
        self._vocabulary = vocabulary
        self._token_filter = token_filter
        self._uses_forced_tokens = settings.forced_tokens
        self._may_fill = settings.finish_in_budget == "fill"
        self._first_rejected: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.matcher is None or self.matcher.accepts_first(self._completion.detokenizer.num_bytes)

    @property
    def needs_likeliest_token(self) -> bool:
        """Whether the unmasked top token is needed. Under a schema it shows where the mask overruled the model."""
        return bool(self._unbounded) or (isinstance(self.matcher, Matcher) and self.matcher.is_json)

    @property
    def forcing_matcher(self) -> AnyMatcher | None:
        """The matcher that gives the forced tokens. It ignores upper limits such as maxLength.

        A token that only a limit forces is sampled, since the logits there show whether the value was cut short.
        """
        return self._unbounded or self.matcher

    @property
    def altered_values(self) -> tuple[AlteredValue, ...]:
        return self._alterations.altered_values if self._alterations else ()

    def switch_to(self, calls: ConstraintState, written: bytes) -> None:
        """Switches to the tool calls' constraint. `written` is the part of their text that is already generated."""
        self.matcher, self._planner, self._alterations = calls
        if calls.planner and written:
            calls.planner.skip(written, self._completion.tokens_left)
        if calls.alterations:
            calls.alterations.skip(written)
        calls.matcher.consume_text(written.decode(errors="ignore"))

    def stop_planning(self) -> None:
        """Turns the planner off, so that the model runs on to max_tokens and no ending is written for it."""
        self._planner = None

    def catch_up(self, token_ids: Sequence[int]) -> None:
        """Advances past tokens that were appended before they were known to belong to the answer."""
        for token_id in token_ids:
            if self._planner and not self._planner.approve(token_id, self._completion.tokens_left):
                self._planner.overrun(token_id)
            self._consume(token_id)

    def append_sample(self, sample: SampledToken) -> bool:
        """False if the token is rejected and another should be sampled."""
        if self._rejects_empty_container(sample):
            return False
        return self._append_if_approved(self._intended_token(sample), sample.likeliest_id)

    def append_forced_tokens(self) -> None:
        """Fast-forwards over text that the grammar fixes. These tokens join the next forward pass."""
        if (matcher := self.forcing_matcher) is None or self._completion.finish_reason or not self._uses_forced_tokens:
            return
        planner = self._planner
        for token_id in takewhile(self._token_filter.permits, matcher.compute_forced_tokens()):
            if self._completion.finish_reason or not self._completion.tokens_left:
                return
            if planner and not planner.approve(token_id, self._completion.tokens_left - 1):
                self._end_or_overrun(planner, token_id, is_forced=True)
            else:
                self._append_text_token(token_id, is_forced=True)

    @property
    def _unbounded(self) -> AnyMatcher | None:
        return self._alterations.unbounded if self._alterations else None

    def _rejects_empty_container(self, sample: SampledToken) -> bool:
        """Rejects a "}" or "]" that was sampled only because the mask forbade a line break after the opening bracket.

        A model that wants that line break is about to write an indented member, not an empty container.
        """
        if sample.likeliest_id is None or self.num_rejected >= _MAX_RESAMPLES:
            return False
        wanted, sampled, last = (
            self._vocabulary.spell(ids)
            for ids in ([sample.likeliest_id], [sample.token_id], self._completion.tokens[-1:])
        )
        head = wanted.rstrip()  # The bracket can be in the same token as the line break.
        return (
            b"\n" in wanted[len(head) :]
            and sampled.startswith(head)
            and (last + head)[-1:] + sampled[len(head) :][:1] in (b"{}", b"[]")
            and sample.likeliest_id not in self._allowed.mask
            and not self._takes_any_key(head, opening=(last + head)[-1:])
            and self._allowed.exclude(sample.token_id)
        )

    def _takes_any_key(self, head: bytes, opening: bytes) -> bool:
        """Whether the object allows any key. Then "}" is accepted, since otherwise the model would invent a key."""
        probe = head + b'"~~'
        return opening == b"{" and isinstance(self.matcher, Matcher) and self.matcher.try_bytes(probe)[0] == len(probe)

    def _intended_token(self, sample: SampledToken) -> int:
        """The sampled token, or a closing token if the model tried to end a string in a way that the mask forbids."""
        likeliest, matcher = sample.likeliest_id, self.matcher
        if likeliest is None or likeliest == sample.token_id or not (isinstance(matcher, Matcher) and matcher.is_json):
            return sample.token_id
        closing, pieces = matcher.closing_part(likeliest), self._vocabulary.token_bytes
        if closing is None or pieces[sample.token_id].startswith(pieces[closing]) or closing not in self._allowed.mask:
            return sample.token_id
        return closing

    def _append_if_approved(self, token_id: int, likeliest_id: int | None) -> bool:
        """False if the planner rejects the token and another should be sampled."""
        planner = self._planner
        if self._alterations and likeliest_id is not None and likeliest_id != token_id:
            self._alterations.note_likeliest(likeliest_id)
        if planner is None or planner.approve(token_id, self._completion.tokens_left - 1):
            if self._first_rejected is not None:
                self._note_replacement(self._first_rejected, [token_id])
            self._append_text_token(token_id)
            return True
        wanted = self._first_rejected = token_id if self._first_rejected is None else self._first_rejected
        can_resample = (
            self._may_fill and self._completion.tokens_left - len(planner.ending or ()) >= _SPARE_TOKENS_TO_RESAMPLE
        )
        if can_resample and self.num_rejected < _MAX_RESAMPLES and self._allowed.exclude(token_id):
            return False
        self._end_or_overrun(planner, wanted)
        return True

    def _end_or_overrun(self, planner: EndingPlanner, token_id: int, is_forced: bool = False) -> None:
        """Handles a token that leaves no room for an ending: writes the ending if allowed, or else keeps the token."""
        ending = planner.ending or []
        only_closes = self._alterations and self._alterations.only_closes(self._vocabulary.write(ending))
        if self._may_fill or (only_closes and not planner.switches_choice(token_id)):
            self._note_replacement(token_id, ending)
            self._append_ending(ending)
        else:
            planner.overrun(token_id)
            self._append_text_token(token_id, is_forced)

    def _note_replacement(self, wanted: int, written: list[int]) -> None:
        if self._alterations:
            vocabulary = self._vocabulary
            self._alterations.note_replacement(vocabulary.written(wanted), vocabulary.write(written))

    def _append_ending(self, ending: list[int]) -> None:
        self.has_written_ending = True
        for token_id in ending:
            if not self._completion.finish_reason and self._completion.tokens_left:
                self._append_text_token(token_id, is_forced=True)
        if not self._completion.finish_reason:
            self._completion.finish_reason = "stop" if self.is_complete else "length"

    def _append_text_token(self, token_id: int, is_forced: bool = False) -> None:
        self._completion.append(token_id)
        self._completion.usage.num_forced_tokens += is_forced
        self._consume(token_id)
        self._first_rejected = None
        self._completion.write_last_token(self._vocabulary.written(token_id))

    def _consume(self, token_id: int) -> None:
        if self.matcher:
            self.matcher.consume(token_id)
        if self._alterations:
            self._alterations.consume(token_id)
