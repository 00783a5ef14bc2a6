"""Turns samples into tokens, and marks the tokens that the loss is computed on.

Each reply is trained with exactly the prompt tokens that the engine would feed the model. This runs the model's
template, so call it in a process that can be killed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.vocabulary import Vocabulary
from modules.conversation.chat import Chat, Message, ToolUse
from modules.conversation.history import MessageRules, apply_rules
from modules.conversation.prompt import render_prompt, without_oldest_turns
from modules.conversation.reply_formats import learn_format
from modules.grammar.token_table import TokenTable
from modules.training.reply_text import TOKEN_BREAK, ReplyWriter
from modules.training.samples import CountedNotes, Sample, TokenSequence

_MIN_LENGTH = 2
_SHORTENED = "Too long for --max-length, so the later replies are learnt without the oldest turns"
_SEVERAL = "The template writes a past reply differently from a new one, so replies are learnt in separate sequences"
_LOST_THOUGHT = "A thought is left out, since the prompt does not let the model think"
_LOST_TEXT = "The text beside a tool call is left out, since the model's own syntax has no place for it"
_THINKS = "A chat with thoughts is learnt with enable_thinking on, which is not the default. Send it with each request"
_SPECIAL_IN_PROMPT = "A prompt holds the name of a special token, which is read as that token, as it is in a request"
_SPECIAL_IN_TARGET = "The name of a special token is learnt as plain text, so that it ends nothing"


def target_replies(messages: Sequence[Message]) -> list[int]:
    """The indexes of the replies to train on. A greeting before the first user message is not one of them."""
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
    return [
        index
        for index, message in enumerate(messages[first:], first)
        if message["role"] == "assistant"
        and message.get("weight", 1)
        and (message["content"].strip() or message.get("tool_calls"))
    ]


class _Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]
    notes: list[str]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


class SampleEncoder:
    def __init__(
        self, chat_format: ChatFormat, tokenize: Callable[[str], list[int]], vocabulary: Vocabulary, max_length: int
    ) -> None:
        """`tokenize` adds no special tokens, like a loader's."""
        if max_length < _MIN_LENGTH:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--max-length must be at least {_MIN_LENGTH}.")
        self._chat_format = chat_format
        self._tokenize = tokenize
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._writer = ReplyWriter(chat_format, vocabulary)
        self._notes = CountedNotes()

    @property
    def notes(self) -> list[str]:
        """What was changed or left out in the samples so far."""
        return self._notes.sentences()

    def encode(self, sample: Sample, variables: Mapping[str, Any] = MappingProxyType({})) -> list[TokenSequence]:
        """`variables` are for the template, as in a request. An error names the sample's place."""
        notes: list[str] = []
        try:
            if sample.messages:
                sequences = self._encode_chat(sample, variables, notes)
            else:
                sequences = list(self._encode_text(sample.text, notes))
            self._check_token_ids(sequences)
        except GramaryeError as error:
            raise GramaryeError(error.code, f"{sample.place}: {error}") from error
        self._notes.add(sample.place, notes)
        return sequences

    def _encode_text(self, text: str, notes: list[str]) -> Iterator[TokenSequence]:
        notes += [_SPECIAL_IN_TARGET] * self._writer.names_special_token(text)
        first, *others = self._writer.as_plain_text(text).split(TOKEN_BREAK)
        tokens = self._tokenize(first) + self._exact_tokens([*others, self._writer.end_of_text])
        bos = self._vocabulary.with_bos([])
        # Without BOS, nothing predicts a window's first token, so consecutive windows overlap by one token.
        for start in range(1 - len(bos), len(tokens), self._max_length - 1):
            end = min(start + self._max_length - 1, len(tokens))
            # The last window is filled with earlier tokens as context, so that the text's end is not trained alone.
            window = bos + tokens[max(0, end - self._max_length + len(bos)) : end]
            yield TokenSequence(np.array(window, np.int32), np.arange(len(window)) >= len(window) - (end - start))

    def _encode_chat(self, sample: Sample, variables: Mapping[str, Any], notes: list[str]) -> list[TokenSequence]:
        """Encodes a chat. If the template's default would drop the reasoning, thinking is switched on."""
        found: list[str] = []
        sequences = self._encode_replies(sample, variables, found)
        if _LOST_THOUGHT in found and "enable_thinking" not in variables:
            again = [_THINKS]
            thinking = self._encode_replies(sample, {**variables, "enable_thinking": True}, again)
            if again.count(_LOST_THOUGHT) < found.count(_LOST_THOUGHT):
                sequences, found = thinking, again
        notes += found
        return sequences

    def _encode_replies(self, sample: Sample, variables: Mapping[str, Any], notes: list[str]) -> list[TokenSequence]:
        chat = Chat([], variables, ToolUse(sample.tools) if sample.tools else None)
        messages = self._in_turns(sample, variables)
        if not (replies := target_replies(messages)):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "It has no reply to learn. Add one, or remove it.")
        sequences: list[TokenSequence] = []
        for start, index in zip([0, *replies], replies, strict=False):
            added = [{key: value for key, value in m.items() if key != "weight"} for m in messages[start:index]]
            chat = replace(chat, messages=[*chat.messages, *added])
            num_messages = len(chat.messages)
            chat, exchange = self._fit(chat, messages[index], is_last=index == replies[-1])
            notes += exchange.notes
            token_ids = np.array(exchange.prompt + exchange.reply, np.int32)
            is_target = np.arange(exchange.length) >= len(exchange.prompt)
            if sequences and exchange.prompt[: len(sequences[-1].token_ids)] == sequences[-1].token_ids.tolist():
                earlier = sequences.pop().is_target
                is_target[: len(earlier)] = earlier
            elif len(chat.messages) < num_messages:
                notes.append(_SHORTENED)
            elif sequences:
                notes.append(_SEVERAL)
            sequences.append(TokenSequence(token_ids, is_target))
        return sequences

    def _in_turns(self, sample: Sample, variables: Mapping[str, Any]) -> Sequence[Message]:
        """Splits parallel tool calls into separate replies, if the model makes only one call at a time."""
        if all(len(message.get("tool_calls", ())) < 2 for message in sample.messages):
            return sample.messages
        template = (self._chat_format.tool_template if sample.tools else None) or self._chat_format.template
        rules = learn_format(replace(self._chat_format, template=template), variables).rules
        return apply_rules(sample.messages, MessageRules(takes_parallel_calls=rules.takes_parallel_calls))

    def _fit(self, chat: Chat, reply: Message, is_last: bool) -> tuple[Chat, _Exchange]:
        """Drops the oldest turns, as the engine does, until the reply fits."""
        while (exchange := self._exchange(chat, reply, is_last)).length > self._max_length:
            if (shorter := without_oldest_turns(chat)) is None:
                raise GramaryeError(
                    ErrorCode.CONTEXT_LENGTH_EXCEEDED,
                    f"One exchange has {exchange.length:,} tokens with its prompt, and the limit is "
                    f"{self._max_length:,}. Raise --max-length, or shorten or remove it.",
                )
            chat = shorter
        return chat, exchange

    def _exchange(self, chat: Chat, reply: Message, is_last: bool) -> _Exchange:
        rendered = render_prompt(self._chat_format, chat)
        written = self._writer.write(chat, rendered, reply, is_last)
        prompt, (first, *others) = self._tokenize(rendered.text), written.text.split(TOKEN_BREAK)
        closing: list[int] = []
        if written.closing:  # Tokenized as the engine does when it forces the closing tag at a reasoning budget of 0.
            closing = self._table.encode_markup(written.closing.encode(), self._table.markers_in([written.closing]))
        # The reply is tokenized together with the prompt, unless a token would then span the boundary between them.
        before, together = prompt + closing, self._tokenize(rendered.text + written.closing + first)
        tokens = together[len(before) :] if together[: len(before)] == before else self._exact_tokens([first])
        has_special = any(self._writer.names_special_token(m["content"]) for m in chat.messages)
        findings = {
            _LOST_THOUGHT: written.lost_thought,
            _LOST_TEXT: written.lost_text,
            _SPECIAL_IN_TARGET: bool(others),
            _SPECIAL_IN_PROMPT: has_special,
        }
        # A warning quotes the chat after its colon. That part is cut, so that equal warnings become one note.
        notes = [warning.partition(":")[0].removesuffix(".") for warning in rendered.warnings]
        notes += [note for note, is_found in findings.items() if is_found]
        return _Exchange(prompt, closing + tokens + self._exact_tokens(others), notes)

    def _exact_tokens(self, texts: Sequence[str]) -> list[int]:
        """Tokenizes each text alone, without SentencePiece's leading space."""
        tokens: list[int] = []
        for text in filter(None, texts):
            exact = self._table.encode(text.encode(), with_special=True)
            tokens += exact if max(exact) < self._vocabulary.width else self._tokenize(text)
        return tokens

    @cached_property
    def _table(self) -> TokenTable:
        return TokenTable(self._vocabulary, self._tokenize)

    def _check_token_ids(self, sequences: Sequence[TokenSequence]) -> None:
        """On a GPU, an id without an embedding would end the training with a device assert."""
        highest = max((int(sequence.token_ids.max()) for sequence in sequences), default=0)
        if highest >= self._vocabulary.num_embeddings:
            raise GramaryeError(
                ErrorCode.TOKEN_OUT_OF_RANGE,
                f"It holds the token id {highest}, but the model has embeddings only for 0 to "
                f"{self._vocabulary.num_embeddings - 1}. The tokenizer and the weights may come from different models.",
            )
