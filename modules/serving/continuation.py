"""Continues a reply under its constraint, by finding the old text that the prompt ends with.

That text becomes `begun_with`, as on the page. A chat has it as its last message. A plain prompt does not show where
it begins, so the end of the prompt is compared with the user's recent replies.
"""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from modules.compat.hooks import RunGeneration, Submit
from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import MAX_BEGUN_CHARACTERS, EventStream, ReplySettings
from modules.contracts.reply_format import without_whitespace
from modules.conversation.chat import Chat, Prompt
from modules.conversation.reasoning import open_thought, split_reasoning, tags_named_in, unless_in_grammar
from modules.conversation.result import GenerationResult, with_warnings

_MAX_USERS = 256
_MAX_REPLIES_PER_USER = 32
_CONTEXT_CHARACTERS = 200
_CUE_CHARACTERS = 32
_MIN_DISTINCT_CHARACTERS = 16  # A shorter reply may end a prompt by chance.
_MAX_PLACES_TRIED = 32  # In a text that only repeats itself, the search would be quadratic.
_PROMPT_START = "\0"
_VISIBLE = re.compile(r"\S")
_AFRESH = "The constraint starts afresh, so the joined text may not be valid."
_NOT_FOUND = f"{_AFRESH} The prompt does not end with one of your recent replies."


class _PastReply(NamedTuple):
    """A recent reply. It is compared with prompts without white space, since clients trim that."""

    context: str  # The end of the prompt that led to this reply.
    cue: str  # That prompt's last line, such as the speaker's name.
    text: str
    constraint_hash: int = 0
    was_cut: bool = False


class RecentReplies:
    """Keeps each user's recent plain completions in memory. A prompt is only compared with the same user's replies."""

    def __init__(self) -> None:
        self._replies: LRUCache[str, deque[_PastReply]] = LRUCache(_MAX_USERS)

    def around(
        self, run: RunGeneration, prompt: Prompt, settings: ReplySettings, constraint: Constraint | None, submit: Submit
    ) -> EventStream:
        """Calls `run`, with `begun_with` set if the request continues a reply."""
        mode, is_affected = settings.continuation, bool(constraint or settings.sampling.banned_strings)
        if isinstance(prompt, Chat) and mode == "asked" and is_affected:
            return _continue(run, prompt, settings, constraint, submit, _begun_answer(prompt, constraint))
        if isinstance(prompt, str) and mode != "off" and (is_affected or mode != "cut_replies"):
            return self._complete(run, prompt, settings, constraint, submit)
        return run(prompt, settings, constraint, submit)

    async def _complete(
        self, run: RunGeneration, prompt: str, settings: ReplySettings, constraint: Constraint | None, submit: Submit
    ) -> EventStream:
        replies = self._replies.setdefault(settings.user, deque(maxlen=_MAX_REPLIES_PER_USER))
        end = prompt[-MAX_BEGUN_CHARACTERS:] if len(prompt) > MAX_BEGUN_CHARACTERS else _PROMPT_START + prompt
        cue = without_whitespace(end.rstrip().rpartition("\n")[2])[-_CUE_CHARACTERS:]
        fresh = _PastReply(without_whitespace(end)[-_CONTEXT_CHARACTERS:], cue, "")
        old = _find_old_reply(end, replies, settings, hash(constraint))
        warnings = (_NOT_FOUND,) if constraint and settings.continuation == "asked" and not old else ()
        result = GenerationResult()
        events = with_warnings(_continue(run, prompt, settings, constraint, submit, (old or fresh).text), warnings)
        try:
            async with aclosing(events):
                async for event in events:
                    result.add(event)
                    yield event
        finally:  # A reply is also recorded, as truncated, when its client disconnects.
            began_afresh = any(each.startswith(_AFRESH) for each in result.finished.warnings)
            reply, was_cut = old if old and not began_afresh else fresh, result.finished.reason == "length"
            if result.text and len(text := reply.text + result.text) <= MAX_BEGUN_CHARACTERS:
                replies.appendleft(reply._replace(text=text, constraint_hash=hash(constraint), was_cut=was_cut))
                # A client may send the reasoning back before the answer, so that form is recorded too.
                if tags := open_thought(prompt, constraint):
                    thought = (fresh.context + without_whitespace(result.reasoning))[-_CONTEXT_CHARACTERS:]
                    closing = without_whitespace(tags.closing)
                    replies.appendleft(replies[0]._replace(context=thought + closing, cue=closing))


async def _continue(
    run: RunGeneration, prompt: Prompt, settings: ReplySettings, constraint: Constraint | None, submit: Submit, old: str
) -> EventStream:
    """Continues `old`, or starts afresh if the engine rejects it as a prefix. That happens before any output."""
    try:
        async with aclosing(run(prompt, replace(settings, begun_with=old), constraint, submit)) as events:
            async for event in events:
                yield event
        return
    except GramaryeError as error:
        if not old or error.param != "begun_with":
            raise
        warning = f"{_AFRESH} {error.message}"
    async with aclosing(with_warnings(run(prompt, settings, constraint, submit), [warning])) as events:
        async for event in events:
            yield event


def _begun_answer(chat: Chat, constraint: Constraint | None) -> str:
    """The text of the assistant message to continue, without its reasoning unless the grammar covers that too."""
    last = chat.messages[-1]
    if not chat.continues or last["role"] != "assistant" or last.get("tool_calls"):
        return ""
    text = str(last["content"])
    return split_reasoning(text)[1] if unless_in_grammar(tags_named_in(text), constraint) else text


def _find_old_reply(
    prompt: str, replies: Sequence[_PastReply], settings: ReplySettings, constraint_hash: int
) -> _PastReply | None:
    """The recent reply that the prompt ends with. Its text is cut to the part that is in the prompt."""
    visible, mode = without_whitespace(prompt), settings.continuation
    if mode != "asked" and any(visible.endswith(reply.context) for reply in replies):
        return None  # The client sent the same prompt again to regenerate the reply.
    if mode == "cut_replies":
        replies = [reply for reply in replies if reply.was_cut and reply.constraint_hash == constraint_hash]
    lengths = [(_num_repeated(visible, reply, needs_context=mode == "cut_replies"), reply) for reply in replies]
    length, found = max(lengths, key=lambda pair: pair[0], default=(0, None))
    if found and length:  # Keeps the model's own white space inside the reply, since the constraint has accepted that.
        return found._replace(text=found.text[: _end_of_visible(found.text, length)] + prompt[len(prompt.rstrip()) :])
    if mode == "cut_replies":
        return None
    edited = (_as_edited(prompt, visible, reply, settings.stop, is_asked=mode == "asked") for reply in replies)
    return next(filter(None, edited), None)


def _num_repeated(visible: str, reply: _PastReply, needs_context: bool) -> int:
    """How many characters of the reply, not counting white space, are at the end of the prompt.

    The match is loose, since clients drop an unfinished sentence and move notes around in the prompt.
    """
    text, before = without_whitespace(reply.text), reply.context if needs_context else reply.cue
    if not needs_context and len(text) >= _MIN_DISTINCT_CHARACTERS and visible.endswith(text):
        return len(text)
    start = max(0, len(visible) - len(text) - len(before))
    for _ in range(_MAX_PLACES_TRIED):
        if (start := visible.find(before, start)) < 0:
            break
        if text.startswith(rest := visible[start + len(before) :]):
            return len(rest)
        start += 1
    return 0


def _as_edited(prompt: str, visible: str, reply: _PastReply, stops: Iterable[str], is_asked: bool) -> _PastReply | None:
    """Treats different text after the reply's prompt as the user's edit of the reply, unless it starts a new turn."""
    _, context, rest = visible.rpartition(reply.context)
    if not (context and rest) or reply.cue in rest:
        return None
    text = prompt[len(prompt) - _end_of_visible(prompt[::-1], len(rest)) :]
    has_new_turn = any(stop.strip() and stop in text for stop in stops)
    may_have_one = text.count("\n") > reply.text.strip().count("\n") or text.rstrip(" ").endswith((":", "\n"))
    if has_new_turn or (may_have_one and not is_asked):
        return None
    return reply._replace(text=reply.text[: len(reply.text) - len(reply.text.lstrip())] + text)


def _end_of_visible(text: str, count: int) -> int:
    """The position after the first `count` characters that are not white space."""
    return next(islice(_VISIBLE.finditer(text), count - 1, None)).end()
