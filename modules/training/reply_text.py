"""The text that a model must write after its prompt for the server to return a given message.

A template renders only past replies, and may render them differently from a new one. A template is a program
that may be hostile, so call this in a process that can be killed.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import (
    PLACEHOLDER,
    TAG,
    ReasoningTags,
    common_end,
    common_start,
    layout_pattern,
    may_follow_text,
    without_whitespace,
)
from modules.contracts.vocabulary import Vocabulary
from modules.conversation.chat import Chat, Message
from modules.conversation.prompt import RenderedChat, render_prompt
from modules.conversation.reasoning import USUAL_TAGS
from modules.conversation.templates import broken_template

# Placeholders for the real texts while a template runs. Letters and digits pass unchanged through its filters.
_ANSWER, _THOUGHT, _HISTORY_END, _NEXT = "Answer7f3a9c", "Thought7f3a9c", "History7f3a9c", "Next7f3a9c"
TOKEN_BREAK = "Break7f3a9c"  # No token may span this mark.
_MAX_ENDING_CHARACTERS = 100
_END_OF_TEXT = re.compile(r"end.?of.?text", re.IGNORECASE)


class ReplyText(NamedTuple):
    text: str  # With the token that ends the turn. It may hold TOKEN_BREAK.
    closing: str = ""  # Goes before `text`, to close a reasoning block that the prompt opens although thinking is off.
    lost_thought: bool = False  # Thinking is switched off, or the prompt has closed the thought.
    lost_text: bool = False  # The model's syntax has no place for text beside calls.


class ReplyWriter:
    def __init__(self, chat_format: ChatFormat, vocabulary: Vocabulary) -> None:
        self._chat_format = chat_format
        self._special_token = _any_of(list(vocabulary.special_tokens.values()))
        stops = [vocabulary.written(token_id).decode(errors="replace") for token_id in sorted(vocabulary.stop_ids)]
        self._stop_token = _any_of(stops)
        eos = chat_format.special_tokens.get("eos_token")
        # It must be a stop token, since the engine would keep generating after any other.
        self.end_of_text = min(stops, key=lambda name: (not _END_OF_TEXT.search(name), name != eos), default="")

    def names_special_token(self, text: str) -> bool:
        return self._special_token.search(text) is not None

    def as_plain_text(self, value: Any) -> Any:
        """Splits special tokens' names in any JSON value with TOKEN_BREAK, so that they are tokenized as plain text."""
        if isinstance(value, str):
            return self._special_token.sub(lambda name: name[0][0] + TOKEN_BREAK + name[0][1:], value)
        if isinstance(value, dict):
            return {key: self.as_plain_text(item) for key, item in value.items()}
        return list(map(self.as_plain_text, value)) if isinstance(value, list) else value

    def write(self, chat: Chat, prompt: RenderedChat, reply: Message, is_last: bool) -> ReplyText:
        """`prompt` is the rendered `chat`, which `reply` answers."""
        content, thought = reply["content"], (reply.get("reasoning_content") or "").strip()
        is_switched_off = chat.variables.get("enable_thinking") is False
        tags = prompt.thought or (USUAL_TAGS if prompt.may_open_turn else None)
        may_think = tags is not None and not is_switched_off
        # The content's outer white space is kept, so that the template decides whether to trim it.
        marked = {"role": "assistant", "content": content.replace(content.strip(), _ANSWER) if content.strip() else ""}
        if calls := reply.get("tool_calls"):
            marked["tool_calls"] = self.as_plain_text(list(calls))
        thinks_in, lost_text = tags if may_think and thought else None, False
        text = self._turn(chat, prompt, marked, thinks_in)
        if calls and marked["content"] and not self._has_text_and_calls(text, marked, prompt):
            marked["content"] = ""
            text = _with_text_before_calls(self._turn(chat, prompt, marked, thinks_in), prompt)
            lost_text = _ANSWER not in text
        if (data_end := _data_end(text, marked)) is None:
            raise broken_template("leaves a reply out, so it cannot be learnt", self._chat_format.origin)
        if self._chat_format.template:
            text = text[:data_end] + self._ending(chat, prompt, marked, text[data_end:])
        else:  # Earlier replies end in a stop string, so that the whole transcript stays one sequence.
            text = text.rpartition(prompt.stops[1])[0] + (self.end_of_text if is_last else prompt.stops[0])
        closing = ""
        if is_switched_off and prompt.thought:
            text = _after_thought(text, marked, prompt.thought) or text
            closing = prompt.thought.closing * prompt.thought.is_open
            text = text if closing else text.lstrip("\n")
        texts = {_ANSWER: content.strip(), _THOUGHT: thought}
        text = re.sub("|".join(texts), lambda mark: self.as_plain_text(texts[mark[0]]), text)
        return ReplyText(text, closing, bool(thought) and not may_think, lost_text)

    def _turn(self, chat: Chat, prompt: RenderedChat, reply: Message, thinks_in: ReasoningTags | None) -> str:
        """The reply, and whatever the template writes after it."""
        tags = prompt.reply_format.thought
        if thinks_in and tags:
            text, follows_prompt = self._past_turn(chat, prompt, {**reply, "reasoning_content": _THOUGHT})
            if _THOUGHT in text and (follows_prompt or not thinks_in.is_open):
                return text
        text, follows_prompt = self._past_turn(chat, prompt, reply)
        answer = _after_thought(text, reply, tags) if tags else None
        spaced = text if prompt.markup.openings else f"\n\n{text.lstrip()}"  # The usual spacing after reasoning.
        if thinks_in:
            opening = "" if thinks_in.is_open else thinks_in.opening
            if answer is None:
                return opening + "\n" * bool(opening) + f"{_THOUGHT}\n{thinks_in.closing.lstrip()}{spaced}"
            return f"{opening}{_THOUGHT}{thinks_in.closing}{answer}"
        if prompt.thought and prompt.thought.is_open and not (follows_prompt and answer):
            return prompt.thought.closing.lstrip() + (answer or spaced)
        if follows_prompt or prompt.thought or answer is None:
            return text
        return answer if prompt.markup.follows_thought else answer.lstrip("\n")  # The prompt has an empty thought.

    def _past_turn(self, chat: Chat, prompt: RenderedChat, reply: Message) -> tuple[str, bool]:
        """Returns the rendered reply from where it diverges from the prompt, and whether that is the prompt's end."""
        turn, follows_prompt = self._after_history(chat, prompt.text, reply)
        if not any("tool_calls" in message for message in chat.messages) or _begins_calls(turn, reply, prompt):
            return turn, follows_prompt
        # Some templates write the tag that begins the calls only once in a chat.
        chat = replace(chat, messages=[{"role": "user", "content": _NEXT}])
        return self._after_history(chat, render_prompt(self._chat_format, chat).text, reply)[0], False

    def _after_history(self, chat: Chat, prompt: str, reply: Message) -> tuple[str, bool]:
        whole = self._transcript(chat, [reply])
        if whole.startswith(prompt):
            return whole[len(prompt) :], True
        # The history may differ too, as when the system prompt moves to the last message.
        *earlier, last = chat.messages
        chat = replace(chat, messages=[*earlier, {**last, "content": last["content"] + _HISTORY_END}])
        header = render_prompt(self._chat_format, chat).text.rpartition(_HISTORY_END)[2]
        turn = self._transcript(chat, [reply]).rpartition(_HISTORY_END)[2]
        # Some templates put other white space after a message that is not the last.
        shared = common_start(without_whitespace(header), without_whitespace(turn))
        header, turn = _after_visible(header, len(shared)), _after_visible(turn, len(shared))
        # Some put instructions between the chat and the reply's header, which the turn then repeats.
        repeated = max((tag.end() for tag in TAG.finditer(turn) if header.endswith(turn[: tag.end()])), default=0)
        return turn[repeated or len(common_start(header, turn)) :], not header.strip()

    def _transcript(self, chat: Chat, more: Sequence[Message]) -> str:
        variables = {**chat.variables, "add_generation_prompt": False}
        return render_prompt(
            self._chat_format, replace(chat, messages=[*chat.messages, *more], variables=variables)
        ).text

    def _has_text_and_calls(self, text: str, reply: Message, prompt: RenderedChat) -> bool:
        """Whether the engine would parse both the answer and the tool calls from this turn."""
        before, answer, after = text.partition(_ANSWER)
        between, name, _ = after.partition(reply["tool_calls"][0]["function"]["name"])
        tags = prompt.reply_format.thought
        is_thought = tags and tags.opening.strip() in before and tags.closing.strip() not in before
        leads_on = prompt.markup.continuation and between.lstrip().startswith(prompt.markup.continuation)
        ends = self._stop_token.search(between) or any(ending in between for ending in prompt.markup.endings)
        return bool(answer and name and not is_thought and _THOUGHT not in after and (leads_on or not ends))

    def _ending(self, chat: Chat, prompt: RenderedChat, reply: Message, rest: str) -> str:
        """Cuts `rest`, the text after the answer or the last call's name, at the end of the turn."""
        if stop := self._stop_token.search(rest):
            # Some templates leave a call's turn open, and go on with the instructions that end every prompt.
            shared = common_end(rest[: stop.start()], prompt.text.rpartition(stop[0])[0])
            tag = TAG.search(shared) if len(shared) > _MAX_ENDING_CHARACTERS else None
            return rest[: stop.start() - (len(shared) - tag.start() if tag else 0)] + stop[0]
        # Some templates end a reply only when another message follows.
        calls = reply.get("tool_calls", ())
        following: list[Message] = [{"role": "tool", "tool_call_id": c["id"], "content": _NEXT} for c in calls]
        text = self._transcript(chat, [reply, *(following or [{"role": "user", "content": _NEXT}])]).partition(_NEXT)[0]
        later = text[_data_end(text, reply) or len(text) :]
        if stop := self._stop_token.search(later):
            return later[: stop.end()]
        for ending in (*prompt.reply_format.calls.endings * bool(calls), *prompt.markup.endings):
            # The engine stops at these, although the model does not list them as stop tokens.
            if found := next((text for text in (rest, later) if ending in text), None):
                return found[: found.rindex(ending) + len(ending)]
        text, closing = common_start(rest, later).rstrip(), prompt.reply_format.calls.closing * bool(calls)
        return text + closing * (without_whitespace(closing) not in without_whitespace(text)) + self.end_of_text


def _with_text_before_calls(turn: str, prompt: RenderedChat) -> str:
    """Inserts the answer for a template that renders only the calls, unless the engine could not parse both."""
    markup = prompt.markup
    starts = [PLACEHOLDER.split(head)[0].split() for head in prompt.reply_format.calls.heads]
    pattern = "|".join(r"\s*".join(map(re.escape, words)) for words in starts if may_follow_text("".join(words)))
    # Without a continuation tag, the tag that closes the answer also ends the turn, so no call can follow.
    if (markup.openings and not markup.continuation) or not (head := re.search(pattern or "(?!)", turn)):
        return turn
    before, calls = turn[: head.start()], turn[head.start() :]
    if markup.continuation:  # The last of `openings` is the tag for text that comes before calls.
        space = before[len(before.rstrip(" ")) :]
        return f"{before.rstrip(' ')}{''.join(markup.openings[-1:])}{_ANSWER}{markup.continuation}{space}{calls}"
    return before + _ANSWER + calls


def _begins_calls(text: str, reply: Message, prompt: RenderedChat) -> bool:
    """Whether the reply's calls, if it has any, begin as the engine expects."""
    names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    heads = map(without_whitespace, prompt.reply_format.calls.heads)
    return not names or re.search(layout_pattern(heads, names), without_whitespace(text)) is not None


def _data_end(text: str, reply: Message) -> int | None:
    """The position after the answer, or after the last call's name."""
    mark = reply["tool_calls"][-1]["function"]["name"] if "tool_calls" in reply else _ANSWER
    return text.rindex(mark) + len(mark) if mark in text else None


def _after_thought(text: str, reply: Message, tags: ReasoningTags) -> str | None:
    """What follows the thought, if one ends before the answer and the calls."""
    mark = _ANSWER if reply["content"] else reply["tool_calls"][0]["function"]["name"]
    closing = re.search(r"\s*".join(map(re.escape, tags.closing.split())), text.partition(mark)[0])
    return text[closing.end() :] if closing else None


def _after_visible(text: str, count: int) -> str:
    """The text after the first `count` characters that are not white space."""
    positions = [index + 1 for index, character in enumerate(text) if not character.isspace()]
    return text[positions[count - 1] :] if count else text


def _any_of(names: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)")
