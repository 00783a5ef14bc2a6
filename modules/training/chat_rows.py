"""Reads one row of a data set as a sample, in each of the formats that are in common use."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json

from modules.conversation.chat import Message, Tool
from modules.conversation.reasoning import split_reasoning
from modules.training.samples import Sample

Fields = Mapping[str, Any]  # A row's values, by `column_key`.

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard", "function_call"),
    "tool": ("tool", "function", "observation", "function_response"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MAX_SHOWN_CHARACTERS = 40
_MESSAGE_HINT = 'A message looks like {"role": "user", "content": "..."}.'


class BadRowError(Exception):
    """The message says in whole sentences what is wrong with the row."""


class RowFormat(NamedTuple):
    columns: tuple[str, ...]  # A table that has all of these is in this format.
    name: str  # Completes a description that begins like "120 chats".
    read: Callable[[str, Fields], Sample]


def read_chat(place: str, given: object, row: Fields) -> Sample:
    """`given` are messages in OpenAI's or ShareGPT's form. The row may add a system prompt and tools."""
    if not isinstance(items := _parsed(given, "The list of messages"), list):
        raise BadRowError(f"Its messages are not a list. {_MESSAGE_HINT}")
    messages: list[Message] = []
    unanswered: list[str] = []
    for number, item in enumerate(items, 1):
        try:
            message = _message(item, number)
        except BadRowError as error:
            raise BadRowError(f"Message {number}: {error}") from error
        if message["role"] == "assistant":
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and unanswered:  # A result with no call id goes to the next open call.
            call_id = message.setdefault("tool_call_id", unanswered[0])
            unanswered = [other for other in unanswered if other != call_id]
        messages.append(message)
    for role in ("user", "assistant"):
        if all(message["role"] != role for message in messages):
            raise BadRowError(f"It has no message of the {role}. Add one, or remove the row.")
    if not any(message["content"].strip() for message in messages if message["role"] == "user"):
        raise BadRowError("The user's message is empty. Fill it in, or remove the row.")
    if (system := _cell(row, "system")).strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Sample(place, messages, _tools(row.get("tools") or row.get("functions") or []))


def _message(item: object, number: int) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise BadRowError(f"It is not an object. {_MESSAGE_HINT}")
    speaker = item.get("role") or item.get("from")
    role = next((role for role, names in _ROLES.items() if str(speaker).strip().lower() in names), None)
    if role is None:
        problem = f"Its role {_shown(speaker)} is unknown" if speaker else "It has no role"
        raise BadRowError(f"{problem}. Give one of {', '.join(_ROLES)}.")
    calls = item.get("tool_calls") or item.get("function_call") or []
    if not (calls or "content" in item or "value" in item):
        raise BadRowError(f"It has no content. {_MESSAGE_HINT}")
    content = item.get("value") if item.get("content") is None else item["content"]
    if speaker == "function_call":
        calls, content = content, ""
    is_data = role == "tool" and not _is_text_or_parts(content)
    message = {"role": role, "content": json.dumps(content, ensure_ascii=False) if is_data else _content(content)}
    more = {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    if role != "assistant":
        return message | more
    thought = _content(item.get("reasoning_content") or item.get("reasoning") or item.get("thinking"))
    if not thought:
        thought, message["content"] = split_reasoning(message["content"])
    if (weight := item.get("weight")) not in (None, 0, 1):
        raise BadRowError(f"Its weight is {_shown(weight)}. Give 1 to learn the reply, or 0 not to.")
    own = {"reasoning_content": thought, "tool_calls": _calls(calls, number)}
    return message | more | {key: value for key, value in own.items() if value} | ({"weight": 0} if weight == 0 else {})


def _is_text_or_parts(content: object) -> bool:
    if isinstance(content, list):
        return bool(content) and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    return content is None or isinstance(content, str)


def _content(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise BadRowError(f"Its content is neither a text nor a list of parts. {_MESSAGE_HINT}")
    texts = [part.get("text", part.get("refusal")) if part.get("type") in _TEXT_PARTS else None for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise BadRowError(f"A part of type {_shown(part.get('type'))} has no text. Only text can be learnt.")
    return "\n".join(map(str, texts))


def _calls(given: object, message_number: int) -> list[Message]:
    calls: list[Message] = []
    for number, (call, function) in enumerate(_functions(given, "A tool call"), 1):
        arguments = _parsed(function.get("arguments") or {}, f"The arguments of {_shown(function['name'])}")
        if not isinstance(arguments, dict):
            raise BadRowError(f"The arguments of {_shown(function['name'])} are not a JSON object. Make them one.")
        call_id = str(call.get("id") or f"call_{message_number}_{number}")
        calls.append(
            {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _tools(given: object) -> list[Tool]:
    tools = []
    for _, function in _functions(given, "A tool"):
        parameters = _parsed(function.get("parameters") or {"type": "object", "properties": {}}, "A tool's parameters")
        if not isinstance(parameters, dict):
            raise BadRowError(f"The parameters of {_shown(function['name'])} are not a JSON Schema. Make them one.")
        tools.append(Tool(function["name"], str(function.get("description") or ""), parameters))
    return tools


def _functions(given: object, subject: str) -> list[tuple[Fields, Fields]]:
    """Pairs each call or tool with the object that holds its name: its `function`, or the item itself."""
    parsed = _parsed(given, subject)
    pairs: list[tuple[Any, Fields]] = []
    for item in parsed if isinstance(parsed, list) else [parsed]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
            raise BadRowError(f'{subject} has no name. It looks like {{"function": {{"name": "...", ...}}}}.')
        pairs.append((item, function))
    return pairs


def _parsed(value: object, subject: str) -> object:
    """Parses a string as JSON. Spreadsheet cells hold lists and objects as JSON text, and so do some JSON files."""
    try:
        return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError as error:
        raise BadRowError(f"{subject} cannot be read as JSON ({error}). Correct that.") from error


def _cell(row: Fields, column: str) -> str:
    if isinstance(value := row.get(column), dict | list):
        raise BadRowError(f"Its {column} is not a text. Make it one, or add --schema if these are extraction examples.")
    return value or "" if value is None or isinstance(value, str) else json.dumps(value)


def _shown(value: object) -> str:
    return repr(str(value)[:_MAX_SHOWN_CHARACTERS])


def _chat_format(column: str, name: str) -> RowFormat:
    return RowFormat((column,), name, lambda place, row: read_chat(place, row[column], row))


def _pair_format(question: str, answer: str) -> RowFormat:
    def read(place: str, row: Fields) -> Sample:
        if isinstance(row[question], list) and isinstance(row[answer], list):  # As in TRL, only the answer has loss.
            earlier = [item | {"weight": 0} if isinstance(item, dict) else item for item in row[question]]
            return read_chat(place, [*earlier, *row[answer]], row)
        return _exchange(place, [_cell(row, "context"), _cell(row, question)], _cell(row, answer), row)

    return RowFormat((question, answer), f"as pairs of {question} and {answer}", read)


def _alpaca_format(answer: str) -> RowFormat:
    def read(place: str, row: Fields) -> Sample:
        texts = [_cell(row, column) for column in ("instruction", "input", "context")]
        return _exchange(place, texts, _cell(row, answer), row)

    return RowFormat(("instruction", answer), "in Alpaca's format", read)


def _exchange(place: str, questions: Sequence[str], answer: str, row: Fields) -> Sample:
    if not (question := "\n\n".join(text for text in questions if text.strip())):
        raise BadRowError("Its prompt is empty. Fill it in, or remove the row.")
    history = _parsed(row.get("history") or [], "Its history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRowError('Its history is not a list of pairs. It looks like [["question", "answer"]].')
    # Data for completion models starts each answer with a space, which no reply in a chat has.
    answer = answer[1:] if answer[:1] == " " and not answer[1:2].isspace() else answer
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in [*history, [question, answer]])
    return read_chat(place, [{"role": role, "content": text} for turn in turns for role, text in turn], row)


TEXT_ROWS = RowFormat(("text",), "", lambda place, row: Sample(place, [], [], _cell(row, "text")))
# The first that fits is used. Many tables of chats also have a `text` column, in some model's template.
ROW_FORMATS = (
    _chat_format("messages", "in OpenAI's format"),
    _chat_format("conversations", "in ShareGPT's format"),
    _chat_format("conversation", "in ShareGPT's format"),
    _alpaca_format("output"),
    _alpaca_format("response"),
    _pair_format("prompt", "completion"),
    _pair_format("prompt", "response"),
    _pair_format("question", "answer"),
    _pair_format("input", "output"),
    _pair_format("user", "assistant"),
    TEXT_ROWS,
)
