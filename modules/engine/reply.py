"""One reply as it grows: its thought, its answer or its calls, and its end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from modules.contracts.generation import (
    CallText,
    ConstraintStatus,
    Finished,
    FinishReason,
    ReasoningDelta,
    ReplySettings,
    TextDelta,
    Usage,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.drafting.drafter import Drafter, Step
from modules.engine.call_opener import CallOpener
from modules.engine.next_tokens import NextTokens
from modules.engine.reply_output import ReplyOutput
from modules.engine.steering import Steering
from modules.engine.tags import Passage
from modules.engine.text_stream import TextStream
from modules.engine.thinking import Thinking
from modules.grammar.matcher import Matcher
from modules.grammar.matcher_cache import AnyMatcher
from modules.plugins.worker_hooks import WorkerHooks
from modules.sampling.logprobs import Choice, Scorer
from modules.sampling.permissions import Permissions
from modules.sampling.processor import DTYPE_ADVICE, Draw, Processor

# With this much room to spare, a token that leads too far is drawn again rather than the reply being ended.
_SPARE_TOKENS_FOR_REDRAW = 8
_MAX_REDRAWS = 8


@dataclass(frozen=True)
class ReplyRules:
    vocabulary: Vocabulary
    permissions: Permissions
    max_tokens: int
    matcher: AnyMatcher | None
    steering: Steering | None
    thinking: Thinking | None
    opener: CallOpener | None
    warnings: tuple[str, ...]
    begun_with: str  # The matcher and the steering have read it.
    witnesses: Sequence[int]  # A few tokens, of which most grammars allow one wherever they leave much choice.


class Reply:
    def __init__(
        self,
        prompt: Sequence[int],
        settings: ReplySettings,
        rules: ReplyRules,
        negative_prompt: Sequence[int] | None,
        hooks: WorkerHooks | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.user = settings.user
        self.negative_prompt = negative_prompt
        self.usage = Usage(num_prompt_tokens=len(prompt))
        self.is_finished = False
        scoring = settings.scoring
        self.output = ReplyOutput(self.tokens, Scorer(scoring, rules.vocabulary, len(prompt)) if scoring else None)
        self._is_scored = scoring is not None
        self._rules = rules
        self._writes_forced_tokens = settings.forced_tokens
        self._matcher, self._steering = rules.matcher, rules.steering
        self._thinking = rules.thinking  # None once the answer has begun.
        self._opener = rules.opener  # None once no call can begin any more.
        self._is_calling = False
        self._hooks = hooks
        self._processor = Processor(
            settings.sampling, rules.vocabulary, len(prompt), hooks, may_take_shortcut=not scoring
        )
        self._drafter = drafter
        self._stream = TextStream(settings.stop, self._is_complete_after, rules.begun_with)
        self._was_steered = False
        self._next = NextTokens(rules.permissions, rules.vocabulary.stop_ids, rules.witnesses, self._is_scored)
        self._look_ahead()
        if drafter:
            drafter.observe(None, self.tokens[len(prompt) :])

    def advance(self, logits: Logits, negative_logits: Logits | None = None) -> None:
        """Draws a token from the logits of the last one, and appends whatever that forces."""
        num_cached, thinking = len(self.tokens), self._thinking
        draw = self._processor.draw(logits, self._next.allowed, self.tokens, negative_logits)
        self._report_hook_failures()
        self.usage.num_repaired_logits += draw.num_repaired_logits
        token_id = draw.token_id
        if thinking and thinking.is_inside and token_id in self._rules.vocabulary.stop_ids and self._owes_an_answer:
            self._think(thinking.close())
        elif self._is_ending(token_id):
            self._count(token_id)
            self._finish("stop")
        elif thinking and thinking.claims(token_id, bool(self._next.answers[token_id])):
            self._think(thinking.take(token_id))
        elif self._opener and self._owes_an_answer and (self._opener.is_required or not self._next.answers[token_id]):
            self._open_calls(self._opener, self._opener.tokens)
        else:
            self._thinking = None
            draw = self._answer(draw, logits, negative_logits)
        is_chosen = self._is_scored and not self._was_steered
        choice = Choice(draw, self._next.fitting, int(np.count_nonzero(self._next.allowed)) > 1) if is_chosen else None
        self._look_ahead()
        self.output.score([logits], num_cached, choice)
        if self._drafter:
            drawn, *forced = self.tokens[num_cached:] or [token_id]  # Steering may end a reply in its place.
            self._drafter.observe(drawn, forced)
            if self.is_finished:
                self._drafter.finish()

    def propose(self, least_chance: float) -> list[Step]:
        """How the reply may go on. A wrong guess costs only time, since every token is still drawn by `advance`."""
        matcher = None if self._thinking and self._thinking.is_inside else self._matcher
        if self._drafter is None or self.is_finished or not isinstance(matcher, Matcher | None):
            return []
        return self._drafter.propose(matcher, self._writes_forced_tokens, least_chance, self._room - 1)

    def stop_drafting(self) -> None:
        self._drafter = None

    def stop(self) -> None:
        self._finish("length")

    def _report_hook_failures(self) -> None:
        for failure in self._hooks.take_failures() if self._hooks else ():
            self.output.add(failure)

    @property
    def _owes_an_answer(self) -> bool:
        return bool(self._matcher or (self._opener and self._opener.is_required))

    @property
    def _room(self) -> int:
        return self._rules.max_tokens - self.usage.num_completion_tokens

    def _look_ahead(self) -> None:
        """Leaves the reply finished, or with a set of allowed tokens that is not empty."""
        if self._thinking and self._thinking.is_inside and self._thinking.is_over_budget:
            self._think(self._thinking.close())
        own_tokens = (
            list(filter(self._rules.permissions.permits, self._thinking.own_tokens())) if self._thinking else []
        )
        is_thinking = bool(self._thinking and self._thinking.is_inside)
        if not (is_thinking or own_tokens):
            self._thinking = None
            if self._opener and self._opener.is_required:
                self._open_calls(self._opener, self._opener.tokens)
            if self._opener is None:
                self._write_forced_tokens()
        if self.is_finished:
            return
        num_written, has_room = self.usage.num_completion_tokens, bool(self._room)
        if has_room and not (self._thinking or self._opener) and self._next.find_lazily(self._matcher, num_written):
            return
        matcher, opener = (None, None) if is_thinking else (self._matcher, self._opener)
        text = self._stream.text
        if reason := self._next.find(
            matcher, opener, own_tokens, text=text, num_written=num_written, has_room=has_room
        ):
            self._finish(reason)

    def _is_ending(self, token_id: int) -> bool:
        """A stop token ends the reply, unless the grammar asked for it by name before its own end."""
        return token_id in self._rules.vocabulary.stop_ids and (self._matcher is None or self._matcher.is_accepting)

    def _think(self, thought: Passage) -> None:
        for token_id in thought.tokens[: self._room]:
            self._count(token_id)
            self.usage.num_reasoning_tokens += 1
        if thought.text:
            self.output.add(ReasoningDelta(thought.text))

    def _open_calls(self, opener: CallOpener, tokens: Sequence[int]) -> None:
        for token_id in tokens[: self._room]:
            self._count(token_id)
        self._emit(self._stream.flush())
        self._thinking, self._opener, self._is_calling = None, None, True
        self._matcher, self._steering, self._stream = opener.matcher, opener.steering, TextStream(())

    def _answer(self, draw: Draw, logits: Logits, negative_logits: Logits | None) -> Draw:
        """Returns the last draw, since steering may ask for others."""
        if self._opener and self._matcher is None:
            self._write_watched(self._opener, draw.token_id)
            return draw
        self._opener, steering = None, self._steering
        for num_redraws in range(_MAX_REDRAWS + 1):
            if steering is None or steering.approve(draw.token_id, self._room - 1):
                self._write(draw.token_id)
                return draw
            rest = self._next.rule_out(draw.token_id)
            has_room = self._room - len(steering.ending or ()) >= _SPARE_TOKENS_FOR_REDRAW
            if num_redraws == _MAX_REDRAWS or not has_room or not rest.any():
                break
            draw = self._processor.draw(logits, rest, self.tokens, negative_logits)
        self._write_ending()
        return draw

    def _write_forced_tokens(self) -> None:
        """They ride along in the next forward pass instead of costing one each."""
        if self._matcher is None or self.is_finished or not self._writes_forced_tokens:
            return
        steering = self._steering
        for token_id in takewhile(self._rules.permissions.permits, self._matcher.compute_forced_tokens()):
            if self.is_finished or not self._room:
                return
            if steering and not steering.approve(token_id, self._room - 1):
                self._write_ending()
            else:
                self._write(token_id, is_forced=True)

    def _write_ending(self) -> None:
        self._was_steered = True
        for token_id in (self._steering and self._steering.ending) or ():
            if not self.is_finished and self._room:
                self._write(token_id, is_forced=True)
        if not self.is_finished:
            self._finish("stop" if self._is_complete_after(self._stream.num_bytes) else "length")

    def _write(self, token_id: int, is_forced: bool = False) -> None:
        self._count(token_id)
        self.usage.num_forced_tokens += is_forced
        if self._matcher:
            self._matcher.consume(token_id)
        self._feed(self._rules.vocabulary.written(token_id))

    def _write_watched(self, opener: CallOpener, token_id: int) -> None:
        passage = opener.watcher.take(token_id)
        for written in passage.tokens[: self._room]:
            self._count(written)
        self._feed(passage.text.encode())
        if opener.watcher.met_tag and not self.is_finished:
            self._open_calls(opener, ())
            self._feed(opener.catch_up(self._room))

    def _feed(self, data: bytes) -> None:
        if not self._is_calling:
            self.output.mark_last_as_text()
        self._emit(self._stream.feed(data))
        if self._stream.has_stopped:
            self._finish("stop")

    def _count(self, token_id: int) -> None:
        self.tokens.append(token_id)
        self.usage.num_completion_tokens += 1

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self.output.add(CallText(text) if self._is_calling else TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        if self._thinking:
            self._think(Passage([], self._thinking.flush()))
            self._thinking = None
        if self._opener and not self._stream.has_stopped:
            self._emit(self._stream.feed(self._opener.watcher.flush().encode()))
        self._emit(self._stream.flush())
        status: ConstraintStatus | None = "incomplete" if self._owes_an_answer else None
        if self._matcher and self._is_complete_after(self._stream.num_bytes):
            status = "complete"
        reason = "tool_calls" if self._is_calling and reason == "stop" else reason
        self._report_hook_failures()
        warnings = [*self._rules.warnings, *(self._hooks.warnings if self._hooks else ())]
        if count := self.usage.num_repaired_logits:
            warnings.append(f"Repaired {count:,} non-finite logits (NaN or infinity). {DTYPE_ADVICE}")
        finished = Finished(reason, status, self.usage, tuple(warnings), self._was_steered, self._stream.stop_string)
        self.output.add(replace(finished, notes=self._hooks.notes()) if self._hooks else finished)
        self.is_finished = True
