"""Turns an outside server's chunks into the engine's events, and checks them against the request's constraints."""

import json
import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from modules.contracts.errors import ErrorCode
from modules.contracts.generation import (
    AlteredValue,
    ArgumentsDelta,
    CallBegan,
    Candidate,
    ConstraintStatus,
    Event,
    EventStream,
    Finished,
    FinishReason,
    Odds,
    ReasoningDelta,
    TextDelta,
    TokenScore,
    Usage,
)
from modules.conversation.reasoning import USUAL_TAGS
from modules.engine.detokenizer import Detokenizer
from modules.grammar.json_cursor import JsonCursor, Mode
from modules.serving.outside.checked_stream import CheckedStream
from modules.serving.outside.chunks import UNKNOWN_ID, CallPart, ChoicePart, StreamChunk, TokenLogprob
from modules.serving.outside.dialect import Dialect
from modules.serving.outside.request import OutsideRequest

_MAX_CHARACTERS = 8_000_000
_MAX_CALLS = 256
_MAX_WARNINGS = 100
_ENDED_BY_MODEL = ("stop", "tool_calls", "eos", "eos_token", "stop_sequence", "end_turn")

_MAX_GAP_BYTES = 16


@dataclass
class _StreamedCall:
    id: str
    name: str = ""
    pending: str = ""  # Argument text that has not been passed to `stream` yet.
    stream: CheckedStream | None = None  # Set once the call has been announced.


class InlineThought:
    """Splits off the thought that a server with no reasoning parser leaves at the start of the text."""

    def __init__(self, is_possible: bool) -> None:
        self._state = "start" if is_possible else "answer"
        self._held = ""

    def split(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer in `text`. Text that may be the start of a tag is held back."""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start":
            if USUAL_TAGS.opening.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            is_thought = text.lstrip().startswith(USUAL_TAGS.opening)
            self._state, text = ("thought", text.partition(USUAL_TAGS.opening)[2]) if is_thought else ("answer", text)
        if self._state == "thought":
            thought, closing, text = text.partition(USUAL_TAGS.closing)
            if closing:
                self._state = "gap"
            elif not is_last and (start := thought.rfind("<")) >= 0 and USUAL_TAGS.closing.startswith(thought[start:]):
                thought, self._held = thought[:start], thought[start:]
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return thought, text


class OutsideReply:
    """Builds one reply. Feed it chunks with `add`, read events from `advance`, and read the last from `finish`."""

    def __init__(
        self,
        request: OutsideRequest,
        dialect: Dialect,
        answer: CheckedStream | None,
        arguments_of: Callable[[str], Awaitable[CheckedStream]],
    ) -> None:
        self._request, self._settings = request, request.settings
        self._dialect, self._connection = dialect, dialect.connection
        self._answer = answer
        self._arguments_of = arguments_of
        is_ours = dialect.is_gramarye
        self._stops = Detokenizer(() if is_ours else request.settings.stop, begun_with=request.settings.begun_with)
        # Servers apply a grammar from the first token, so under a grammar a think tag is part of the answer.
        may_think = not is_ours and request.is_chat and (request.constraint is None or request.constraint.is_json)
        self._thought = InlineThought(may_think)
        self._ready: list[Event] = []
        self._held_text = ""  # Text that came after a tool call began. It is sent at the end.
        self._has_text = False
        self._calls: list[_StreamedCall] = []
        self._calls_by_index: dict[int | None, _StreamedCall] = {}
        self._num_finished_calls = 0
        self._scores: list[TokenScore] = []
        self._num_characters = self._num_chunks = 0
        self._ending = ChoicePart()
        self._usage: Usage | None = None
        self._warnings: dict[str, None] = {}

    @property
    def has_stopped(self) -> bool:
        """Whether we have found a stop string that the server did not stop at."""
        return self._stops.has_stopped or bool(self._answer and self._answer.latest.stop_string)

    def add(self, chunk: StreamChunk) -> None:
        choice = chunk.choice
        self._usage = chunk.usage.usage() if chunk.usage else self._usage
        self._warnings |= dict.fromkeys(
            map(self._connection.quote, chunk.warnings[: _MAX_WARNINGS - len(self._warnings)])
        )
        self._ending = choice if choice.finish_reason else self._ending
        if self._stops.has_stopped:
            return
        inline, text = self._thought.split(choice.delta.content or choice.text)
        reasoning = (choice.delta.reasoning or choice.reasoning_content) + inline
        self._num_chunks += bool(text or reasoning or choice.delta.tool_calls)
        self._count(text, reasoning)
        self._ready += choice.token_scores
        self._add_scores(choice, is_other=not text and bool(reasoning or choice.delta.tool_calls or self._calls))
        self._add_texts(reasoning, text)
        for part in choice.delta.tool_calls:
            self._add_to_call(part)

    async def advance(self) -> AsyncIterator[Event]:
        """The events for all that has been added."""
        ready, self._ready = self._ready, []
        for event in ready:
            yield event
        if self._answer and (text := await self._answer.release()):
            yield TextDelta(text)
        async for event in self._advance_calls(is_last=False):
            yield event

    async def finish(self, was_stopped: bool) -> EventStream:
        """`was_stopped` says that the user has ended the reply."""
        given = "stop" if self.has_stopped else "length" if was_stopped else self._ending.finish_reason or "stop"
        if given not in ("length", *_ENDED_BY_MODEL):
            if given in ("abort", "error"):
                raise self._connection.broken(f"finish_reason {given}")
            problem = f"ended the reply with the finish_reason {self._connection.quote(given)}. See its log."
            raise self._connection.error(ErrorCode.GENERATION_FAILED, problem)
        was_cut = given == "length"
        self._add_texts(*self._thought.split("", is_last=True))
        self._ready += [TextDelta(rest)] if (rest := self._stops.flush()) else []
        async for event in self.advance():
            yield event
        async for event in self._advance_calls(is_last=True, was_cut=was_cut):
            yield event
        self._require_call(was_cut)
        rest = await self._answer.finish(was_cut) if self._answer and not self._calls else ""
        for score in await self._final_scores():
            yield score
        if rest := rest or self._held_text:
            yield TextDelta(rest)
        yield self._finished(was_cut)

    def _count(self, *texts: str) -> None:
        self._num_characters += sum(map(len, texts))
        if self._num_characters > _MAX_CHARACTERS or len(self._calls) > _MAX_CALLS:
            problem = (
                f"wrote more than the limit of {_MAX_CHARACTERS:,} characters or {_MAX_CALLS} calls. Set max_tokens."
            )
            raise self._connection.error(ErrorCode.GENERATION_FAILED, problem)

    def _add_texts(self, reasoning: str, text: str) -> None:
        self._ready += [ReasoningDelta(reasoning)] if reasoning else []
        self._has_text |= bool(text)
        if self._answer:
            self._answer.text += text
        elif self._calls:
            self._held_text += text if self._held_text or text.strip() else ""
        elif released := self._stops.feed(text.encode()):
            self._ready.append(TextDelta(released))

    def _add_scores(self, choice: ChoicePart, is_other: bool) -> None:
        if (scoring := self._settings.scoring) is None:
            return
        is_ending = choice.finish_reason == "stop" and not (choice.delta.content or choice.text)
        role: Literal["text", "stop", "other"] = "other" if is_other else "stop" if is_ending else "text"
        scores = [_token_score(entry, role, scoring.num_top) for entry in choice.logprobs.entries()]
        self._scores += scores
        # The probabilities under the constraint are computed once the text is whole.
        self._ready += () if scoring.with_odds else scores

    async def _final_scores(self) -> Sequence[TokenScore]:
        scoring = self._settings.scoring
        if scoring is None or self._dialect.is_gramarye:
            return ()
        if not self._scores and self._has_text and not scoring.skips_forced:
            raise self._dialect.unsupported("log-probabilities", "Leave logprobs out.", "logprobs")
        if not (scoring.with_odds and self._scores):
            return ()
        if self._answer is None:
            return [with_odds(score, [True] * len(score.top)) for score in self._scores]
        scores = _aligned_to_text(self._answer.released, [score for score in self._scores if score.role == "text"])
        scores = list(map(with_odds, scores, await self._answer.allowed_alternatives(scores)))
        is_json = self._request.constraint and self._request.constraint.is_json
        return list(_ignoring_white_space(scores)) if is_json and scoring.skips_forced else scores

    def _add_to_call(self, part: CallPart) -> None:
        """If a server gives its calls no index, or gives them all index 0, a name starts the next call."""
        name, arguments = part.function.name, part.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        call = self._calls_by_index.get(part.index)
        if call is None or (name and call.name and (part.index is None or part.id not in ("", call.id))):
            self._calls.append(call := _StreamedCall(part.id))
            self._calls_by_index[part.index] = call
        call.name, call.pending = call.name or name, call.pending + text
        self._count(name, text)

    async def _advance_calls(self, is_last: bool, was_cut: bool = False) -> AsyncIterator[Event]:
        """Yields the calls one after the other, however the server interleaves them."""
        use = self._request.chat and self._request.chat.tool_use
        calls = self._calls[: 1 if use and use.is_parallel is False else None]
        for call in calls[self._num_finished_calls :]:
            if not (call.name or is_last):
                return
            if call.stream is None:
                call.stream = await self._arguments_of(call.name)
                yield CallBegan(f"call_{uuid.uuid4().hex[:24]}", call.name)
            stream = call.stream
            stream.text, call.pending = stream.text + call.pending, ""
            if is_last and not was_cut and not stream.text.strip():
                stream.text += "{}"
            text = await stream.release()
            if is_last or stream.latest.is_complete:
                text += await stream.finish(was_cut)
            if text or stream.latest.is_complete:
                yield ArgumentsDelta(text, stream.latest.is_complete)
            if not stream.latest.is_complete:
                return
            self._num_finished_calls += 1

    def _require_call(self, was_cut: bool) -> None:
        if self._request.calls and self._request.calls.is_required and not (self._calls or was_cut):
            problem = "ignored tool_choice: it called no tool. Check that its tool calling is switched on."
            raise self._connection.error(ErrorCode.CONSTRAINT_VIOLATED, problem)

    def _finished(self, was_cut: bool) -> Finished:
        ending, checked = self._ending, self._answer and self._answer.latest
        status: ConstraintStatus | None = ending.status if self._dialect.is_gramarye else None
        if self._calls:
            is_whole = self._num_finished_calls == len(self._calls) or not was_cut
            status = "complete" if is_whole else "incomplete"
        elif checked:
            status, was_cut = "complete" if checked.is_complete else "incomplete", was_cut and not checked.is_over
        elif self._request.calls and self._request.calls.is_required:
            status = "incomplete"
        if self._dialect.is_gramarye and ending.finish_reason:
            was_cut = ending.finish_reason == "length"
        reason: FinishReason = "length" if was_cut else "tool_calls" if self._calls else "stop"
        named = ending.stop_reason if ending.stop_reason in self._settings.stop else None
        return Finished(
            reason,
            status,
            self._usage or Usage(num_completion_tokens=self._num_chunks),
            tuple(self._warnings),
            ending.was_steered,
            self._stops.stop_string or (checked.stop_string if checked else None) or (str(named) if named else None),
            altered_values=tuple(
                AlteredValue(each.path, each.cause, each.tool_call)
                for each in ending.altered_values
                if each.tool_call is None or 0 <= each.tool_call < len(self._calls)
            ),
        )


def _token_score(entry: TokenLogprob, role: Literal["text", "stop", "other"], num_top: int) -> TokenScore:
    top = sorted((each.candidate() for each in entry.top_logprobs), key=lambda each: -(each.logprob or 0))
    return TokenScore(entry.candidate(), tuple(top[:num_top]), role)


def _aligned_to_text(text: str, scores: Sequence[TokenScore]) -> list[TokenScore]:
    """Scores whose pieces make up exactly the text.

    Servers also score tokens that are no part of it, and leave out some that are, such as the start of a character.
    """
    data, end, found = text.encode(), 0, []
    # The bytes before the text, such as a Markdown fence.
    num_before = b"".join(score.token.piece for score in scores).find(data)
    for score in scores:
        if (num_before := num_before - len(score.token.piece)) >= 0:
            continue
        piece = score.token.piece
        if piece and (start := data.find(piece, end, end + _MAX_GAP_BYTES + len(piece))) >= 0:
            found += [*_unscored(data[end:start]), score]
            end = start + len(piece)
    return found + _unscored(data[end:])


def with_odds(score: TokenScore, fits: Sequence[bool]) -> TokenScore:
    """Renormalizes over the top tokens that the constraint allows (`fits`). The samplers' effect is not known."""
    if score.token.logprob is None:
        return score
    chosen = score.token.piece
    tokens = {each.piece: (each, fit or each.piece == chosen) for each, fit in zip(score.top, fits, strict=True)}
    tokens.setdefault(chosen, (score.token, True))
    before = {piece: math.exp(token.logprob or 0) for piece, (token, _) in tokens.items()}
    total = sum(before[piece] for piece, (_, fit) in tokens.items() if fit) or 1.0
    odds = [
        Odds(token.token_id, piece, before[piece], fit * before[piece] / total, fit * before[piece] / total, fit)
        for piece, (token, fit) in tokens.items()
    ]
    origin: Literal["free", "overruled"] = "free" if odds[0].fits else "overruled"
    return TokenScore(score.token, score.top, score.role, origin, tuple(sorted(odds, key=lambda each: -each.weight)))


def _ignoring_white_space(scores: Sequence[TokenScore]) -> Iterator[TokenScore]:
    """For JSON. An alternative that differs from the text only in white space adds its probability to the chosen token.

    An alternative that is only white space is left out.
    """
    cursor, visible = JsonCursor(), b"".join(_visible(score.token.piece) for score in scores)
    start = 0
    for score in scores:
        chosen, odds = score.token.piece, score.odds
        if cursor.mode not in (Mode.KEY, Mode.STRING):
            alternatives = [each for each in odds if each.piece != chosen and _visible(each.piece)]
            alike = [each for each in alternatives if each.fits and visible.startswith(_visible(each.piece), start)]
            votes = sum(each.before for each in alike)
            own = (each._replace(before=each.before + votes) for each in odds if each.piece == chosen)
            odds = (*own, *(each for each in alternatives if each not in alike))
        yield replace(score, odds=odds)
        cursor.advance(chosen)
        start += len(_visible(chosen))


def _visible(piece: bytes) -> bytes:
    return b"".join(piece.split())


def _unscored(piece: bytes) -> list[TokenScore]:
    return [TokenScore(Candidate(UNKNOWN_ID, piece, None), (), "text", "forced")] if piece else []
