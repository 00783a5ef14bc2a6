"""Puts a chat's messages into a form that the template renders, so that none is dropped or refused."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from modules.contracts.errors import GramaryeError
from modules.contracts.pictures import with_marks_named
from modules.conversation.chat import Message

# "short" is nine letters and digits, and "named" is functions.NAME:NUMBER.
IdStyle = Literal["given", "short", "named"]
THOUGHT_PART = "a part of the content"
_MARK = "\ue005{}\ue005"
_MAX_NAMED_MESSAGES = 5


@dataclass(frozen=True)
class MessageRules:
    """What a template expects of a message, where templates differ."""

    thought_key: str = "reasoning_content"  # Or THOUGHT_PART.
    needs_thought: bool = False  # Each assistant message must have `thought_key`, even if it is empty.
    has_text_arguments: bool = False
    has_null_content: bool = False  # Calls are rendered only if the content is None.
    names_results: bool = False
    id_style: IdStyle = "given"
    takes_parallel_calls: bool = True


def apply_rules(messages: Sequence[Message], rules: MessageRules) -> list[Message]:
    calls: dict[str, tuple[str, str]] = {}  # Maps each original call id to the new id and the tool's name.
    counter, changed = count(), list[Message]()
    for given in messages if rules.takes_parallel_calls else _one_call_at_a_time(messages):
        message = dict(given)
        if "tool_calls" in message:
            message["tool_calls"] = [_apply_rules_to_call(call, next(counter), rules) for call in given["tool_calls"]]
            for old, new in zip(given["tool_calls"], message["tool_calls"], strict=True):
                calls[old["id"]] = new["id"], new["function"]["name"]
        if message["role"] == "tool":
            call_id = message.get("tool_call_id", "")
            call_id, name = calls.get(call_id) or (_call_id(call_id, "", 0, rules), "")
            message |= {"tool_call_id": call_id} if call_id else {}
            message |= {"name": name} if rules.names_results and "name" not in message else {}
        if thought := message.pop("reasoning_content", None):
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
            message |= {"content": parts} if rules.thought_key == THOUGHT_PART else {rules.thought_key: thought}
        elif rules.needs_thought and message["role"] == "assistant":
            message[rules.thought_key] = ""
        if rules.has_null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        changed.append(message)
    return changed


def _apply_rules_to_call(call: Message, number: int, rules: MessageRules) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if rules.has_text_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "id": _call_id(call["id"], name, number, rules), "function": {"name": name, "arguments": arguments}}


def _call_id(given: str, name: str, number: int, rules: MessageRules) -> str:
    if rules.id_style == "short":
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return f"functions.{name}:{number}" if rules.id_style == "named" and name else given


def _one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Each call becomes a turn of its own, just before its result."""
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        call_id = message.get("tool_call_id")
        if message["role"] != "tool":
            split += waiting
            waiting = []
        elif waiting and not (split and "tool_calls" in split[-1]):
            split.append(waiting.pop(next((i for i, m in enumerate(waiting) if _first_id(m) == call_id), 0)))
        elif (index := next((i for i, m in enumerate(waiting) if _first_id(m) == call_id), None)) is not None:
            # The results came in another order than the calls.
            first = split.pop()
            split.append({**first, "tool_calls": waiting[index]["tool_calls"]})
            waiting[index] = {**waiting[index], "tool_calls": first["tool_calls"]}
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        split.append({**message, "tool_calls": calls[:1]} if calls else message)
    return split + waiting


def _first_id(message: Message) -> str:
    return str(message["tool_calls"][0]["id"])


def results_as_user_text(messages: Sequence[Message]) -> list[Message]:
    """Puts tool results into the user's next message, since many templates require roles to alternate."""
    runs: list[list[Message]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
        if not (follows_result and message["role"] in ("tool", "user")):
            runs.append([])
        runs[-1].append({"role": "user", "content": text} if is_result else message)
        follows_result = is_result
    return [{**run[-1], "content": "\n".join(_contents(run))} for run in runs]


def merged_by_role(messages: Sequence[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if not (runs and runs[-1][-1]["role"] == message["role"] != "tool" and "tool_calls" not in runs[-1][-1]):
            runs.append([])
        runs[-1].append(message)
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _merged(run: Sequence[Message]) -> Message:
    fields = {key: value for message in run for key, value in message.items()}
    return fields | {"content": "\n\n".join(_contents(run))}


def _contents(messages: Iterable[Message]) -> list[str]:
    return [message["content"] for message in messages]


def fitted(messages: Sequence[Message], render: Callable[[list[Message]], str]) -> tuple[list[Message], list[str]]:
    """Changes the messages as little as needed for the template to render them all. Warns if text is still lost.

    Trial renders use a short marker in place of each text. If the template refuses every form, nothing is changed.
    """
    marked = [{**m, "content": _MARK.format(i)} if m["content"] else m for i, m in enumerate(messages)]
    indexes = [index for index, message in enumerate(messages) if message["content"]]

    def find_lost(trial: list[Message]) -> list[int] | None:
        try:
            shown = set(render(trial).split(_MARK[0]))
        except GramaryeError:  # If no repair helps, the real render raises it again.
            return None
        return [index for index in indexes if str(index) not in shown]

    changed, lost = list(messages), find_lost(marked)
    for repair in _REPAIRS:
        if lost == []:
            break
        if (trial := repair(marked)) != marked:
            still_lost = find_lost(trial)
            if lost is None or (math.inf if still_lost is None else len(still_lost)) < len(lost):
                marked, changed, lost = trial, repair(changed), still_lost
    if lost is None:
        return list(messages), []
    return changed, [_describe_loss([messages[index] for index in lost])] if lost else []


def _describe_loss(lost: Sequence[Message]) -> str:
    named = ", ".join(f"the {m['role']}'s {with_marks_named(m['content'])[:30]!r}" for m in lost[:_MAX_NAMED_MESSAGES])
    more = f" and {len(lost) - _MAX_NAMED_MESSAGES:,} more" * (len(lost) > _MAX_NAMED_MESSAGES)
    return f"The chat template leaves out text, so the model has not read it: {named}{more}."


def _later_system_text_moved(messages: Sequence[Message], first: int | None = None) -> list[Message]:
    """Merges each later system message into the adjacent user or tool message, so the prefix cache stays valid."""
    if first is None:
        first = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    runs, is_moved = [[message] for message in merged_by_role(messages[:first])], False
    for message in messages[first:]:
        is_system, last_role = message["role"] == "system", runs[-1][0]["role"] if runs else None
        if (is_system and last_role in ("user", "tool")) or (is_moved and message["role"] == last_role == "user"):
            runs[-1].append(message)
        else:
            runs.append([{**message, "role": "user"} if is_system else message])
        is_moved = is_system
    return [{**run[0], "content": "\n\n".join(filter(None, _contents(run)))} for run in runs]


def _all_system_text_moved(messages: Sequence[Message]) -> list[Message]:
    return _later_system_text_moved(messages, first=0)


def _text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Some templates render an assistant's text or its calls, but not both."""
    split: list[Message] = []
    for message in messages:
        has_both = message["content"] and "tool_calls" in message
        split += (
            [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]
            if has_both
            else [message]
        )
    return split


def _user_first(messages: Sequence[Message]) -> list[Message]:
    """Puts an empty user message before an opening greeting, for templates that need the user to begin."""
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
    if messages[first]["role"] != "assistant":
        return list(messages)
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


_REPAIRS: tuple[Callable[[Sequence[Message]], list[Message]], ...] = (
    _later_system_text_moved,
    merged_by_role,
    _text_before_calls,
    _user_first,
    _all_system_text_moved,
    results_as_user_text,
)
