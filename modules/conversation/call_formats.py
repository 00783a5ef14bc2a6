"""How each family of models is told of tools, and writes its calls."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.constraints import CallLayout
from modules.conversation.chat import Message, Tool

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = CallLayout(("<tool_call>",), f"\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", f"\n<tool_call>\n{_NAME}")
LLAMA = CallLayout(
    ('{"name":', '{"type": "function", "name":'), ' "', '", "parameters": ', "}", None, is_only_at_start=True
)
MISTRAL = CallLayout(("[TOOL_CALLS]",), f"[{_NAME}", _ARGUMENTS, "}", f", {_NAME}", "]")
MISTRAL_TOKENS = CallLayout(
    ("[TOOL_CALLS]",), "", "[ARGS]", "", "[TOOL_CALLS]", special_tokens=("[ARGS]", "[TOOL_CALLS]")
)

_XML_ARGUMENTS = ("<function=", "<arg_key>")
_INSTRUCTIONS = """You may call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result comes back in <tool_response> tags. If no function is needed, just answer."""


class CallFormat(NamedTuple):
    layout: CallLayout
    is_native: bool  # The template itself renders tools, calls and results.


def choose_format(template: str, has_constraint: bool) -> CallFormat:
    if "tools" in template:
        if "<tool_call>" in template and not any(sign in template for sign in _XML_ARGUMENTS):
            return CallFormat(HERMES, is_native=True)
        if "[TOOL_CALLS]" in template and "[ARGS]" in template:
            return CallFormat(MISTRAL_TOKENS, is_native=True)
        if "[TOOL_CALLS]" in template:
            return CallFormat(replace(MISTRAL, first=" " * ("[TOOL_CALLS] [" in template) + MISTRAL.first), True)
        # Llama's calls begin like any JSON, so the first token could not tell one from a constrained answer.
        if "<|start_header_id|>" in template and '"parameters"' in template and not has_constraint:
            return CallFormat(LLAMA, is_native=True)
    return CallFormat(HERMES, is_native=False)


def prepare(
    call_format: CallFormat, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages and the `tools` for the template."""
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
    if not call_format.is_native:
        return _with_instructions(_in_plain_roles(messages), functions), None
    if call_format.layout.openers == MISTRAL.openers:
        messages = list(map(_with_short_ids, messages))
    return list(messages), [{"type": "function", "function": function} for function in functions] or None


def _in_plain_roles(messages: Sequence[Message]) -> list[Message]:
    """Results become the user's words, in one turn with what the user says next, as many templates demand."""
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
        if follows_result and message["role"] in ("tool", "user"):
            text = f"{plain.pop()['content']}\n{text}"
        plain.append(
            {"role": "user", "content": text} if is_result else _with_calls_as_text({**message, "content": text})
        )
        follows_result = is_result
    return plain


def _with_calls_as_text(message: Message) -> Message:
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_instructions(messages: list[Message], functions: Sequence[object]) -> list[Message]:
    """They join the first message, since not every template takes a system message."""
    if not functions:
        return messages
    instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, functions)))
    first = messages[0]
    parts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *messages[1:]]


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    changed = dict(message)
    if "tool_calls" in message:
        changed["tool_calls"] = [{**call, "id": short(call["id"])} for call in message["tool_calls"]]
    if "tool_call_id" in message:
        changed["tool_call_id"] = short(message["tool_call_id"])
    return changed


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
