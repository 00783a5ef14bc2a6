"""One reply as it grows: its thought, its answer or its calls, and its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import (
    CallText,
    ConstraintStatus,
    Event,
    Finished,
    FinishReason,
    ReasoningDelta,
    ReplySettings,
    Started,
    TextDelta,
    Usage,
)
from modules.contracts.loader import Logits
from modules.contracts.vocabulary import Vocabulary
from modules.engine.allowed_tokens import CallOpener, NextTokens, Steering
from modules.engine.reasoning import Thinking
from modules.engine.speculation import Drafter, DraftStep
from modules.engine.text_stream import TagPassage, TextStream
from modules.grammar.matcher import AnyMatcher, CostMeter, Matcher
from modules.plugins.worker_hooks import WorkerHooks
from modules.sampling.chain import Chain
from modules.sampling.logprobs import DrawLogprobs, RowLogprobs, Scorer
from modules.sampling.masks import PermittedTokens
from modules.sampling.processor import DTYPE_ADVICE, Draw, DrawRequest

# With this much room to spare, a token that leads too far is drawn again rather than the reply being ended.
_SPARE_TOKENS_FOR_REDRAW = 8
_MAX_REDRAWS = 8


# MERGED reply_output: What a reply has to tell: its events, each held back until the tokens behind it have been scored.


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

    def score_next(self, logprobs: RowLogprobs | None, choice: DrawLogprobs | None = None) -> None:
        if self.scorer:
            self._ready.append(self.scorer.score(self._tokens[self.scorer.num_done], logprobs, choice))

    def give_up_scores(self) -> None:
        self.scorer = None

    def take(self) -> list[Event]:
        events, self._ready = self._ready, []
        if self.logits_from is None:
            events, self._held = events + self._held, []
        return events


# MERGED reply: One reply as it grows: its thought, its answer or its calls, and its end.


@dataclass(frozen=True)
class ReplyRules:
    vocabulary: Vocabulary
    permissions: PermittedTokens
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
        self._rules = rules
        self._writes_forced_tokens = settings.forced_tokens
        self._matcher, self._steering = rules.matcher, rules.steering
        self.matcher_cost = CostMeter()
        for matcher in filter(None, [rules.matcher, rules.opener.matcher if rules.opener else None]):
            matcher.charge_to(self.matcher_cost)
        self._thinking = rules.thinking  # None once the answer has begun.
        self._opener = rules.opener  # None once no call can begin any more.
        self._is_calling = False
        self._hooks = hooks
        self._chain = Chain(settings.sampling, rules.vocabulary, len(prompt), hooks)
        self._num_refused = 0  # Draws at this position that steering has turned down.
        self._drafter = drafter
        self._proposal: list[DraftStep] = []
        self._stream = TextStream(settings.stop, self._is_complete_after, rules.begun_with)
        self._was_steered = False
        self._next = self._new_next_tokens()
        self._look_ahead()
        if drafter:
            drafter.observe(None, self.tokens[len(prompt) :])

    @property
    def phase(self) -> tuple[bool, ...]:
        """While this stays the same, the allowed tokens follow from the matcher alone."""
        return self._thinking is None, self._is_thinking, self._opener is None, self._is_calling

    @property
    def can_draw_ahead(self) -> bool:
        """Whether the draws along a draft can be made before it is known how the first one falls."""
        is_undecided = bool(self._thinking or (self._opener and self._matcher)) and not self._is_thinking
        return not is_undecided and not self._chain.has_state

    def draw_request(self, logits: Logits, negative_logits: Logits | None = None) -> DrawRequest:
        """For the next token, from the logits of the last one."""
        scoring = self.output.scorer.scoring if self.output.scorer else None
        allowed = self._next.allowed
        return DrawRequest(self._chain, logits, allowed, self.tokens, (), self._num_refused, negative_logits, scoring)

    def draft_requests(self, rows: Logits, draft: Sequence[int]) -> Iterator[DrawRequest]:
        """For the draws that follow the next one if the reply goes on as proposed. `rows` begin with the next one's."""
        matcher, opener = (None, None) if self._is_thinking else (self._matcher and self._matcher.copy(), self._opener)
        ahead, num_drafted = self._new_next_tokens(), 0
        for step in self._proposal:
            if (num_drafted := num_drafted + len(step.tokens)) > len(draft):
                return
            num_written = self.usage.num_completion_tokens + num_drafted
            try:
                if matcher:
                    for token_id in step.tokens:
                        matcher.consume(token_id)
                if ahead.find(matcher, opener, self._tag_tokens(), text="", num_written=num_written, has_room=True):
                    return
                ahead.allowed.bitmask()  # Before the matcher moves on.
            except GramaryeError:  # A dead end or a limit. If the reply does get there, it says so itself.
                return
            yield DrawRequest(self._chain, rows[num_drafted], ahead.allowed, self.tokens, draft[:num_drafted])

    def take(self, draw: Draw) -> None:
        """Appends the drawn token and whatever it forces. If steering refuses it, the reply is left to draw again."""
        position, thinking, token_id = len(self.tokens), self._thinking, draw.token_id
        self._report_hook_failures()
        self.usage.num_repaired_logits += 0 if self._num_refused else draw.num_repaired_logits
        if thinking and thinking.is_inside and token_id in self._rules.vocabulary.stop_ids and self._owes_an_answer:
            self._think(thinking.close())
        elif self._is_ending(token_id):
            self._count(token_id)
            self._finish("stop")
        elif thinking and thinking.claims(token_id, token_id in self._next.answers):
            self._think(thinking.take(token_id))
        elif self._opener and self._owes_an_answer and (self._opener.is_required or token_id not in self._next.answers):
            self._open_calls(self._opener, self._opener.tokens)
        elif not self._answer(token_id):
            self._num_refused += 1
            return
        self._num_refused = 0
        if draw.logprobs and not self._was_steered and self.tokens[position : position + 1] == [token_id]:
            choice = DrawLogprobs(self._next.fitting, self._next.allowed.count() > 1, self._chain.is_greedy)
            self.output.score_next(draw.logprobs, choice)
        self._look_ahead()
        if self._drafter:
            drawn, *forced = self.tokens[position:] or [token_id]  # Steering may end a reply in its place.
            self._drafter.observe(drawn, forced)
            if self.is_finished:
                self._drafter.finish()

    def propose(self, least_chance: float) -> list[DraftStep]:
        """How the reply may go on. A wrong guess costs only time, since every token is still drawn."""
        matcher = None if self._is_thinking else self._matcher
        if self._drafter is None or self.is_finished or not isinstance(matcher, Matcher | None):
            return []
        self._proposal = self._drafter.propose(matcher, self._writes_forced_tokens, least_chance, self._room - 1)
        return self._proposal

    def stop_drafting(self) -> None:
        self._drafter = None

    def stop(self) -> None:
        self._finish("length")

    def _report_hook_failures(self) -> None:
        for failure in self._hooks.take_failures() if self._hooks else ():
            self.output.add(failure)

    def _new_next_tokens(self) -> NextTokens:
        return NextTokens(self._rules.permissions, self._rules.vocabulary.stop_ids, self._rules.witnesses)

    def _tag_tokens(self) -> list[int]:
        return list(filter(self._rules.permissions.permits, self._thinking.own_tokens())) if self._thinking else []

    @property
    def _is_thinking(self) -> bool:
        return bool(self._thinking and self._thinking.is_inside)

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
        tags = self._tag_tokens()
        if not (self._is_thinking or tags):
            self._thinking = None
            if self._opener and self._opener.is_required:
                self._open_calls(self._opener, self._opener.tokens)
            if self._opener is None:
                self._write_forced_tokens()
        if self.is_finished:
            return
        num_written, has_room = self.usage.num_completion_tokens, bool(self._room)
        matcher, opener = (None, None) if self._is_thinking else (self._matcher, self._opener)
        text = self._stream.text
        if reason := self._next.find(matcher, opener, tags, text=text, num_written=num_written, has_room=has_room):
            self._finish(reason)

    def _is_ending(self, token_id: int) -> bool:
        """A stop token ends the reply, unless the grammar asked for it by name before its own end."""
        return token_id in self._rules.vocabulary.stop_ids and (self._matcher is None or self._matcher.is_accepting)

    def _think(self, thought: TagPassage) -> None:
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

    def _answer(self, token_id: int) -> bool:
        """False if steering wants another token in its place."""
        self._thinking = None
        if self._opener and self._matcher is None:
            self._write_watched(self._opener, token_id)
            return True
        self._opener, steering = None, self._steering
        if steering is None or steering.approve(token_id, self._room - 1):
            self._write(token_id)
            return True
        has_room = self._room - len(steering.ending or ()) >= _SPARE_TOKENS_FOR_REDRAW
        if has_room and self._num_refused < _MAX_REDRAWS and self._next.rule_out(token_id):
            return False
        self._write_ending()
        return True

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
        self.matcher_cost.count_token()

    def _is_complete_after(self, num_bytes: int) -> bool:
        return self._matcher is None or self._matcher.accepts_first(num_bytes)

    def _emit(self, text: str) -> None:
        if text:
            self.output.add(CallText(text) if self._is_calling else TextDelta(text))

    def _finish(self, reason: FinishReason) -> None:
        if self._thinking:
            self._think(TagPassage([], self._thinking.flush()))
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
