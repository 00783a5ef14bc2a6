"""Tool calls: each model family's format, the tools in the prompt, the constraint on a call, and its parser."""

import hashlib
import json
import re
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modules.contracts.constraints import CallConstraint, CallLayout, Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ArgumentsDelta, CallBegan
from modules.conversation.chat import Message, Tool, ToolUse
from modules.grammar.diagnostics import SourceError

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

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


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


def with_tools(
    call_format: CallFormat, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """Returns the messages and the `tools` variable for the template."""
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
    if not call_format.is_native:
        return _with_instructions(_in_plain_roles(messages), functions), None
    if call_format.layout.openers == MISTRAL.openers:
        messages = list(map(_with_short_ids, messages))
    return list(messages), [{"type": "function", "function": function} for function in functions] or None


def _in_plain_roles(messages: Sequence[Message]) -> list[Message]:
    """Puts tool results into the user's next message, since many templates require roles to alternate."""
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
    """Adds the tools' description to the first message, since not every template takes a system message."""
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


def constrain_calls(use: ToolUse, call_format: CallFormat) -> CallConstraint:
    names = [tool.name for tool in use.tools]
    for name in names:
        if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
            raise _invalid(f"Each tool needs a name of its own, of up to 128 letters, digits, _ . : or -: {name[:200]}")
    allowed = names if use.allowed_names is None else use.allowed_names
    if unknown := [name for name in allowed if name not in names] or ([] if allowed else ["nothing"]):
        raise _invalid(f"tool_choice names {unknown[0][:200]}, but the tools are: {', '.join(names)}.", "tool_choice")
    schemas = tuple((t.name, _arguments_schema(t, use.extra_properties)) for t in use.tools if t.name in allowed)
    # Forced to call in a format that it was not trained on, a small model repeats one call until max_tokens.
    may_be_parallel = call_format.is_native or not (use.is_required or use.parallel_only_if_native)
    is_parallel = may_be_parallel if use.is_parallel is None else use.is_parallel
    return CallConstraint(call_format.layout, schemas, is_parallel)


async def without_broken_tools(
    use: ToolUse, compile_schema: Callable[[Constraint], Awaitable[object]]
) -> tuple[ToolUse | None, tuple[str, ...]]:
    """Leaves out each tool whose schema does not compile, with a warning. Raises if the request needs that tool."""
    usable: list[Tool] = []
    warnings: list[str] = []
    for tool in use.tools:
        try:
            await compile_schema(_arguments_schema(tool, use.extra_properties))
        except GramaryeError as error:
            if error.code not in (ErrorCode.GRAMMAR_INVALID, ErrorCode.INVALID_PARAMETER):
                raise
            is_none_left = use.is_required and len(warnings) == len(use.tools) - 1
            if tool.name in (use.allowed_names or ()) or is_none_left:
                if isinstance(error, SourceError):
                    raise error.in_tool(tool.name) from None
                raise
            warnings.append(
                f"The tool {tool.name[:200]} was left out, since its schema cannot be used. {error.message}"
            )
        else:
            usable.append(tool)
    return replace(use, tools=usable) if usable else None, tuple(warnings)


def _arguments_schema(tool: Tool, extra_properties: bool) -> Constraint:
    schema: dict[str, Any] = dict(tool.parameters)
    if schema.setdefault("type", "object") != "object":
        raise _invalid(f'The parameters of the tool {tool.name} must have "type": "object".')
    schema.setdefault("properties", {})  # A function that names no parameters takes none.
    if "$ref" in schema:  # Older drafts would ignore the type beside it.
        schema["allOf"] = [{"$ref": schema.pop("$ref")}, {"allOf": schema.get("allOf", [])}]
    return Constraint(ConstraintKind.JSON_SCHEMA, _json(schema), extra_properties=extra_properties)


class CallReader:
    """Parses streamed tool calls into events. The constraint guarantees that the text is well formed."""

    def __init__(self, layout: CallLayout) -> None:
        self._layout = layout
        self._before_name = layout.first
        self._head = ""
        self._name: str | None = None  # Set while its arguments are read.
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def feed(self, text: str) -> Iterator[CallBegan | ArgumentsDelta]:
        delta = ""
        for character in text:
            if self._name is None:
                self._head += character
                if len(self._head) > len(self._before_name) and self._head[len(self._before_name) :].endswith(
                    self._layout.middle
                ):
                    self._name = self._head[len(self._before_name) :].removesuffix(self._layout.middle)
                    yield CallBegan(f"call_{uuid.uuid4().hex[:24]}", self._name)
                continue
            delta += character
            if self._closes_arguments(character):
                yield ArgumentsDelta(delta, is_last=True)
                self._before_name = self._layout.after + (self._layout.between or "")
                self._name, self._head, delta = None, "", ""
        if delta:
            yield ArgumentsDelta(delta, is_last=False)

    def _closes_arguments(self, character: str) -> bool:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_in_string = not self._is_in_string
        elif self._is_in_string:
            self._is_escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
        return self._depth == 0


def _invalid(message: str, param: str = "tools") -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
