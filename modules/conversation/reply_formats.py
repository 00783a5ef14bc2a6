"""Learns a model's reply format: it renders probe chats through the template, and compares what comes out.

A template is a program that may be hostile, so call this in a sandbox.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any, NamedTuple, get_args

from cachetools import LRUCache, cached

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import (
    NAME,
    TAG,
    AnswerMarkup,
    CallLayout,
    ReasoningTags,
    common_end,
    common_start,
    without_whitespace,
)
from modules.conversation.call_layouts import FIRST, PROBE_KEYS, SECOND, Call, learn_layout
from modules.conversation.chat import Message
from modules.conversation.history import THOUGHT_PART, IdStyle, MessageRules
from modules.conversation.reasoning import ends_with, tags_named_in
from modules.conversation.templates import render_chat
from modules.conversation.tool_calls import GENERIC_CALLS, GENERIC_LAYOUT, HERMES_CALLS, TextCalls

_QUESTION, _ANSWER, _THOUGHT, _RESULT = "ProbeQuestion", "ProbeAnswer", "ProbeThought", "ProbeResult"
_DESCRIPTION = "ProbeDescription"
_PROPERTIES = {key: {"type": "string", "description": "Text."} for key in PROBE_KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for call in (FIRST, SECOND)
]
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", THOUGHT_PART)
_SWITCHES = ("enable_thinking", "add_generation_prompt")
_EXAMPLE = Call("a1b2c3d4e", "function_name", {"parameter": "value"})
_MAX_MARKUP_CHARACTERS = 500
_MAX_CACHED_FORMATS = 32


@dataclass(frozen=True)
class ReplyFormat:
    rules: MessageRules
    thought: ReasoningTags | None
    markup: AnswerMarkup
    calls: CallLayout
    restarts_turn: bool = False  # The text that closes the reasoning also ends the generation prompt.
    must_think: bool = False  # The template refuses to switch thinking off.
    lists_tools: bool = False  # The template shows the tools to the model.
    text_calls: TextCalls | None = None  # Set if the template renders no calls, so that they go into the content.
    example: str = ""  # An example call for the prompt, if the template does not describe the tools itself.
    has_native_calls: bool = False


class FormatSummary(NamedTuple):
    """The parts of a reply format that are shown to users."""

    thinks: bool
    has_native_calls: bool


def summarize_format(chat_format: ChatFormat) -> FormatSummary:
    for_tools = replace(chat_format, template=chat_format.tool_template or chat_format.template)
    return FormatSummary(learn_format(chat_format).thought is not None, learn_format(for_tools).has_native_calls)


def _cache_key(chat_format: ChatFormat, variables: Mapping[str, Any] | None = None) -> str:
    return repr((chat_format, _without_switches(variables)))


@cached(LRUCache(_MAX_CACHED_FORMATS), key=_cache_key)
def learn_format(chat_format: ChatFormat, variables: Mapping[str, Any] | None = None) -> ReplyFormat:
    """`variables` are the request's, since one may choose among a template's formats."""
    probe = _Prober(chat_format, _without_switches(variables))
    declared = _declared_fields(chat_format.response_template)
    thought = probe.thought(declared) if chat_format.template else None
    layout = learn_layout(partial(probe.calls, thought)) if probe.renders_calls else None
    markup, lists_tools = probe.answer_markup(thought, layout), _DESCRIPTION in probe.prompt(_TOOLS)
    markup = replace(markup, endings=(*markup.endings, *_literals(declared.get("content", {}), "close")))
    header = _after_question(probe.prompt(None))
    restarts_turn = bool(thought and ends_with(header, thought.closing) and thought.opening.strip() not in header)
    learnt = ReplyFormat(probe.rules, thought, markup, GENERIC_LAYOUT, restarts_turn, probe.must_think())
    if layout:
        example = "" if lists_tools else probe.calls(thought, [_EXAMPLE]) or ""
        layout = replace(layout, endings=probe.call_endings() or markup.endings)
        learnt = replace(learnt, calls=layout, example=example.strip())
        return _with_known_variants(replace(learnt, lists_tools=lists_tools, has_native_calls=True), chat_format)
    if lists_tools and (writer := _text_calls(declared, chat_format, probe.prompt(_TOOLS))):
        return replace(learnt, calls=_text_layout(writer), lists_tools=True, text_calls=writer, has_native_calls=True)
    return replace(learnt, text_calls=GENERIC_CALLS, example=GENERIC_CALLS.write([_EXAMPLE]))


class _Prober:
    """Renders probe chats. Each starts with one user question, and only the text after it is compared."""

    def __init__(self, chat_format: ChatFormat, variables: Mapping[str, Any]) -> None:
        self._chat_format = chat_format
        self._variables = {**variables, "enable_thinking": True}
        self.rules, self.renders_calls = self._find_call_rules()
        self.rules = replace(self.rules, thought_key=self._find_thought_key())
        self._tools = _TOOLS if self._reply({"content": _ANSWER}, _TOOLS) else None
        self._plain = self._reply({"content": _ANSWER}, self._tools)
        self._ending = self._plain.partition(_ANSWER)[2].strip()
        self._late_ending = "" if self._ending else self._tag_after_past_reply()

    def prompt(self, tools: object) -> str:
        return self._render([], self.rules, tools, add_generation_prompt=True)

    def must_think(self) -> bool:
        is_refused = not self._render([], self.rules, None, add_generation_prompt=True, enable_thinking=False)
        return is_refused and bool(self.prompt(None))

    def thought(self, declared: Mapping[str, Any]) -> ReasoningTags | None:
        found = self._rendered_thought()
        field: Mapping[str, Any] = next((declared[key] for key in _THOUGHT_KEYS if key in declared), {})
        for opening, closing in zip(_literals(field, "open"), _literals(field, "close"), strict=False):
            if not (found and without_whitespace(opening) in without_whitespace(found.opening)):
                return ReasoningTags(opening, closing, is_open=False)
        return found or tags_named_in(self._chat_format.template or "")

    def answer_markup(self, thought: ReasoningTags | None, layout: CallLayout | None) -> AnswerMarkup:
        replies = [(self._reply({"content": _ANSWER}, tools), tools) for tools in (None, _TOOLS)]
        with_thought = self._reply({"content": _ANSWER, "reasoning_content": _THOUGHT}, self._tools)
        with_call = self._reply({"content": _ANSWER, "tool_calls": _as_message([FIRST])}, _TOOLS) if layout else ""
        before_call, _, after_text = with_call.partition(FIRST.name)[0].partition(_ANSWER)
        replies += [(with_thought, self._tools), (before_call + _ANSWER if after_text else "", _TOOLS)]
        openings = [
            self._lead(text.partition(_ANSWER)[0], thought, tools) for text, tools in replies if _ANSWER in text
        ]
        endings = [text.partition(_ANSWER)[2].strip() for text, _ in replies[:2]] + [self._late_ending]
        head = layout.heads[0].partition(NAME)[0] if layout else ""
        continuation = after_text.removesuffix(head).strip() if after_text.endswith(head) else ""
        is_thought = bool(
            thought
            and without_whitespace(thought.opening) in without_whitespace(before_call)
            and without_whitespace(continuation)
        )
        return AnswerMarkup(
            _distinct(
                opening
                for opening in openings
                if not thought or without_whitespace(thought.opening) != without_whitespace(opening)
            ),
            _distinct(ending for ending in endings if TAG.match(ending)),
            "" if is_thought or (self._ending and continuation.startswith(self._ending)) else continuation,
        )

    def calls(self, thought: ReasoningTags | None, calls: Sequence[Call]) -> str | None:
        before, text, _ = self._turn_with(calls)
        lead, prompt = self._lead(before, thought, _TOOLS), self.prompt(_TOOLS).rstrip()
        # Some templates put instructions between the chat and the reply's header. They are in `lead` too, and are cut.
        repeated = (tag.end() for tag in TAG.finditer(lead) if prompt.endswith(lead[: tag.end()]))
        return lead[max(repeated, default=0) :] + text if text else None

    def call_endings(self) -> tuple[str, ...]:
        return _distinct([self._turn_with([FIRST, SECOND][: 1 + self.rules.takes_parallel_calls])[2]])

    def _turn_with(self, calls: Sequence[Call]) -> tuple[str, str, str]:
        """Returns the text before the first tool name, the rest of the calls, and any end tag used only after calls."""
        turn = self._reply({"content": "", "tool_calls": _as_message(calls)}, _TOOLS).rstrip()
        before, name, text = turn.partition(calls[0].name)
        text = name + text
        ending = self._ending or self._late_ending
        if ending and (end := text.find(ending, text.rfind(calls[-1].name))) > 0:
            return before, text[:end], ""
        if TAG.search(shared := common_end(text, self._ending)):
            return before, text.removesuffix(shared), ""
        last = re.search(f"(?!</)(?:{TAG.pattern})\\Z", text) if TAG.match(self._ending) else None
        return (before, text[: last.start()], last[0]) if last else (before, text, "")

    def _tag_after_past_reply(self) -> str:
        """Some templates end a reply only when another message follows."""
        messages: list[Message] = [{"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _RESULT}]
        found = TAG.match(self._render(messages, self.rules, self._tools).partition(_ANSWER)[2].lstrip())
        return found[0] if found else ""

    def _lead(self, text: str, thought: ReasoningTags | None, tools: object) -> str:
        """The part of `text`, the start of a turn, that the model generates: after the prompt and any reasoning."""
        after_header = text[len(common_start(text, self._header)) :]
        if thought and (found := re.search(_loosely(thought.closing), after_header)):
            return after_header[found.end() :]
        return text[len(common_start(text, _after_question(self.prompt(tools)))) :]

    @cached_property
    def _header(self) -> str:
        """The assistant header: the prefix that the generation prompt and a past reply share."""
        return common_start(_after_question(self.prompt(self._tools)), self._plain)

    def _rendered_thought(self) -> ReasoningTags | None:
        """Compares turns with and without a thought. The extra text before and after it gives the two tags."""
        call = {"content": "", "tool_calls": _as_message([FIRST])}
        pairs: list[tuple[Message, str]] = [({"content": _ANSWER}, _ANSWER), *[(call, FIRST.name)] * self.renders_calls]
        closings, opening = [], ""
        for message, mark in pairs:
            tools = self._tools if mark == _ANSWER else _TOOLS
            text, plain = self._reply({**message, "reasoning_content": _THOUGHT}, tools), self._reply(message, tools)
            before, found, after = text.partition(_THOUGHT)
            if not found or mark not in after:
                continue
            prompt = _after_question(self.prompt(tools))
            header = common_start(before, plain, prompt)
            gap, lead = after.partition(mark)[0], plain[len(header) :].partition(mark)[0]
            opening = opening or _thought_opening(before, prompt, len(header), gap)
            # The turn without reasoning still has empty tags.
            is_always_there = without_whitespace(gap) in without_whitespace(lead)
            closing = "" if is_always_there or not gap.endswith(lead.lstrip()) else gap.removesuffix(lead.lstrip())
            if closing.strip() and TAG.search(closing) and _first_tag(closing).strip() not in lead:
                return ReasoningTags(opening, closing.rstrip(), is_open=False) if opening else None
            closings.append(gap)
        closing = common_start(*closings) if len(closings) > 1 else _first_tag("".join(closings))
        tags = list(TAG.finditer(closing))
        closing = closing[: tags[-1].end()] if tags else closing.rstrip()
        return ReasoningTags(opening, closing, is_open=False) if opening and closing.strip() else None

    def _find_call_rules(self) -> tuple[MessageRules, bool]:
        """The plainest form of a call and its result that the template renders."""
        flag, reply = (False, True), [{"role": "assistant", "content": _ANSWER}]
        plainest = MessageRules(needs_thought=True)
        if self._render(reply, MessageRules(), _TOOLS) or not self._render(reply, plainest, _TOOLS):
            plainest = MessageRules()
        for id_style, as_text, as_null, is_named in product(get_args(IdStyle), flag, flag, flag):
            rules = replace(
                plainest,
                has_text_arguments=as_text,
                has_null_content=as_null,
                names_results=is_named,
                id_style=id_style,
            )
            if self._shows_calls(rules, [FIRST]):
                rules = replace(rules, names_results=is_named or self._looks_up_names(rules))
                return replace(rules, takes_parallel_calls=self._shows_calls(rules, [FIRST, SECOND])), True
            if "tool_calls" not in (self._chat_format.template or ""):
                break
        return plainest, False

    def _looks_up_names(self, rules: MessageRules) -> bool:
        """Given no name with a result, some templates search the whole chat for it, which takes quadratic time."""
        turn: Message = {"role": "assistant", "content": "", "tool_calls": _as_message([FIRST])}
        messages: list[Message] = [turn, {"role": "tool", "content": _RESULT, "tool_call_id": FIRST.call_id}]
        text = self._render(messages, rules, _TOOLS)
        names_result = _after_question(text).count(FIRST.name) > 1
        return names_result and text == self._render(messages, replace(rules, names_results=True), _TOOLS)

    def _shows_calls(self, rules: MessageRules, calls: Sequence[Call]) -> bool:
        # Ids as long as a real client's.
        calls = [Call(f"call_{call.call_id * 3}", call.name, {PROBE_KEYS[0]: call.call_id[::-1]}) for call in calls]
        results: list[Message] = [{"role": "tool", "content": _RESULT, "tool_call_id": call.call_id} for call in calls]
        turn: Message = {"role": "assistant", "content": "", "tool_calls": _as_message(calls)}
        alone, with_results = (
            _after_question(self._render(messages, rules, _TOOLS)) for messages in ([turn], [turn, *results])
        )
        return bool(with_results) and all(
            call.name in alone and call.arguments[PROBE_KEYS[0]] in alone for call in calls
        )

    def _find_thought_key(self) -> str:
        turns: list[Message] = [{"content": _ANSWER}, {"content": "", "tool_calls": _as_message([FIRST])}]
        for key in _THOUGHT_KEYS:
            for turn, tools in zip(turns, (None, _TOOLS), strict=True):
                message = {"role": "assistant", "reasoning_content": _THOUGHT, **turn}
                text = self._render([message], replace(self.rules, thought_key=key), tools)
                # In quotes, the text is only part of a dump of the whole message.
                if re.search(f"(?<![\"']){_THOUGHT}", text):
                    return key
        return MessageRules.thought_key

    def _reply(self, message: Message, tools: object) -> str:
        # The probes' ids are already short, and must stay unchanged so that they can be found in the text.
        rules = replace(self.rules, takes_parallel_calls=True)
        rules = replace(rules, id_style="given") if rules.id_style == "short" else rules
        return _after_question(self._render([{"role": "assistant", **message}], rules, tools))

    def _render(self, messages: Sequence[Message], rules: MessageRules, tools: object, **switches: bool) -> str:
        variables = {**self._variables, "add_generation_prompt": False, "tools": tools, **switches}
        try:
            return render_chat(
                self._chat_format, [{"role": "user", "content": _QUESTION}, *messages], variables, rules=rules
            )
        except GramaryeError:  # This was only a probe. A broken template fails again on the real chat.
            return ""


def _after_question(text: str) -> str:
    return text.rpartition(_QUESTION)[2] if _QUESTION in text else ""


def _thought_opening(before: str, prompt: str, start: int, closing: str) -> str:
    """The reasoning's opening. If past turns lack one, it is the prompt's extra words, or the header's last tags."""
    if before[start:].strip():
        return before[start:].rstrip()
    if prompt[start:].strip() and not TAG.search(prompt, start):
        return prompt[start:].rstrip()
    endings = (before[tag.start() :].rstrip() for tag in reversed(list(TAG.finditer(before))))
    return next((ending for ending in endings if ending not in closing), "")


def _first_tag(text: str) -> str:
    found = TAG.search(text)
    return text[: found.end()] if found else text


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for text in texts if text.strip() and len(text) <= _MAX_MARKUP_CHARACTERS))


def _as_message(calls: Sequence[Call]) -> list[Message]:
    return [
        {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]


def _without_switches(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (variables or {}).items() if name not in _SWITCHES}


def _declared_fields(response_template: str) -> dict[str, Mapping[str, Any]]:
    """The fields of transformers' `response_template`. Only those with literal delimiters can drive a token mask."""
    document = json.loads(response_template or "{}")
    fields = document.get("fields") if isinstance(document, dict) else None
    return (
        {name: field for name, field in fields.items() if isinstance(field, dict)} if isinstance(fields, dict) else {}
    )


def _literals(field: Mapping[str, Any], key: str) -> tuple[str, ...]:
    given = field.get(key)
    return _distinct(text for text in (given if isinstance(given, list) else [given]) if isinstance(text, str))


def _text_calls(declared: Mapping[str, Any], chat_format: ChatFormat, prompt: str) -> TextCalls | None:
    """Infers the call format from other clues, for a template that lists tools but renders no calls."""
    field = declared.get("tool_calls", {})
    opening, closing = _literals(field, "open")[:1], _literals(field, "close")[:1]
    if opening and closing and field.get("content") in ("json", "python-call-list"):
        style = "python" if field["content"] != "json" else "json" if field.get("repeats") else "json_list"
        return TextCalls(opening[0], closing[0], style)  # type: ignore[arg-type]
    if "<tool_call>" in prompt:
        return HERMES_CALLS
    if "<|tool_call|>" in prompt:
        return TextCalls("<|tool_call|>", "", "json_list")
    if {"<|tool_call_start|>", "<|tool_call_end|>"} <= set(chat_format.tool_tokens):
        return TextCalls("<|tool_call_start|>", "<|tool_call_end|>", "python")
    return None


@lru_cache(maxsize=_MAX_CACHED_FORMATS)
def _text_layout(writer: TextCalls) -> CallLayout:
    return learn_layout(writer.write) or GENERIC_LAYOUT


def _with_known_variants(learnt: ReplyFormat, chat_format: ChatFormat) -> ReplyFormat:
    """Adds spellings that models write although their templates never do."""
    layout, markup = learnt.calls, learnt.markup
    if "<|channel|>final<|message|>" in markup.openings:  # OpenAI's Harmony format.
        kinds = [f"{kind}<|message|>" for kind in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")]
        channels, recipient = ("<|channel|>commentary", "<|channel|>analysis"), f"to=functions.{NAME}"
        heads = [f"{channel} {recipient}{kind}" for channel in channels for kind in kinds]
        heads += [f" {recipient}{channel}{kind}" for channel in channels for kind in kinds]
        openings = (*markup.openings, "<|channel|>final" + kinds[0], "<|channel|>commentary<|message|>")
        markup = replace(markup, openings=openings, continuation="<|end|><|start|>assistant")
        spellings = _distinct([*heads, *layout.heads])
        next_heads = tuple(markup.continuation + head for head in spellings if layout.next_heads)
        return replace(learnt, calls=replace(layout, heads=spellings, next_heads=next_heads), markup=markup)
    if layout.heads[0].startswith('{"name"'):  # A bare JSON object, as Llama 3 writes it.
        heads = [*layout.heads, '{"type": "function", ' + layout.heads[0][1:]]
        heads += [f"<|python_tag|>{head}" for head in heads if "<|python_tag|>" in (chat_format.template or "")]
        return replace(learnt, calls=replace(layout, heads=tuple(heads)))
    return learnt
