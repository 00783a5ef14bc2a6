"""A request's tools: their description in the prompt if the template has none, and the constraint on a call."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from modules.contracts.constraints import CallConstraint, Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.reply_format import NAME, CallLayout
from modules.conversation.call_layouts import Call
from modules.conversation.chat import Message, Tool, ToolUse
from modules.conversation.history import results_as_user_text
from modules.grammar.diagnostics import SourceError

# Do not mention the tool result tags here, or small models write them. Measure any change with
# benchmarks/tool_calls.py.
_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>

When one of them fits the request, call it like this:
{example}

General knowledge needs no function, so answer such questions yourself, in plain words. \
When you get a function's result, tell the user what it says."""
_ANSWER_NOW = "Answer my message from this, in plain words."

_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class TextCalls(NamedTuple):
    """Writes tool calls as text, for a template that does not render them."""

    opening: str
    closing: str
    style: Literal["json", "json_list", "python"]

    def write(self, calls: Sequence[Call]) -> str:
        items = [_python_call(call) if self.style == "python" else _json_call(call) for call in calls]
        if self.style == "json":
            return "\n".join(self.opening + item + self.closing for item in items)
        return f"{self.opening}[{', '.join(items)}]{self.closing}"


HERMES_CALLS = TextCalls("<tool_call>\n", "\n</tool_call>", "json")
GENERIC_CALLS = TextCalls("<tool_call>", "</tool_call>", "json_list")

_NAME_MEMBER = f'{{"name": "{NAME}", "arguments": '
_HEADS = tuple(f"<tool_call>{gap}{_NAME_MEMBER}" for gap in ("[", "[\n", "\n[", "\n", ""))
# The model's trained format is unknown, so both a JSON list and one object per pair of tags are accepted.
GENERIC_LAYOUT = CallLayout(
    heads=_HEADS,
    tails=(*(f"}}{gap}</tool_call>" for gap in ("]", "\n]", "]\n", "\n", "")), "},"),
    next_heads=(f" {_NAME_MEMBER}", _NAME_MEMBER, *_HEADS),
)


def _json_call(call: Call) -> str:
    return _json({"name": call.name, "arguments": call.arguments})


def _python_call(call: Call) -> str:
    if not isinstance(call.arguments, dict):
        return f"{call.name}({call.arguments})"
    pairs = (f"{key}={_json(value) if isinstance(value, str) else value}" for key, value in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def as_functions(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """The `tools` variable of a template."""
    functions = ({"name": tool.name, "description": tool.description, "parameters": tool.parameters} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def calls_as_text(messages: Sequence[Message], writer: TextCalls, keeps_results: bool) -> list[Message]:
    def with_text(message: Message) -> Message:
        calls = [Call(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], writer.write(calls)]))}

    plain = [with_text(message) if "tool_calls" in message else message for message in messages]
    return plain if keeps_results else results_as_user_text(plain)


def results_in_question(messages: Sequence[Message]) -> list[Message]:
    """Quotes the last calls' results in the user's message. A small model that sees its own calls only repeats them."""
    earlier, texts = list(messages), list[str]()
    results: dict[str, str] = {}
    while earlier and (earlier[-1]["role"] == "tool" or "tool_calls" in earlier[-1]):
        if (message := earlier.pop())["role"] == "tool":
            results[message["tool_call_id"]] = message["content"]
        for call in reversed(message.get("tool_calls", ())):
            name, arguments = call["function"]["name"], _json(call["function"]["arguments"])
            texts.insert(0, f"The result of {name} for {arguments}:\n{results.get(call['id'], '')}")
    if not texts:
        return earlier
    question = [earlier.pop()["content"]] if earlier and earlier[-1]["role"] == "user" else []
    return [*earlier, {"role": "user", "content": "\n\n".join([*question, *texts, _ANSWER_NOW])}]


def with_instructions(messages: Sequence[Message], functions: Sequence[dict[str, Any]], example: str) -> list[Message]:
    """Adds the tools' description to the system message. If the template has no system role, `fitted` moves it."""
    tools = "\n".join(_json(function["function"]) for function in functions)
    instructions = _INSTRUCTIONS.format(tools=tools, example=example)
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *messages[1:]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def constrain_calls(use: ToolUse, layout: CallLayout, is_native: bool) -> CallConstraint:
    names = [tool.name for tool in use.tools]
    for name in names:
        if not _TOOL_NAME.fullmatch(name) or names.count(name) > 1:
            raise _invalid(f"Each tool needs a name of its own, of up to 128 letters, digits, _ . : or -: {name[:200]}")
    allowed = names if use.allowed_names is None else use.allowed_names
    if unknown := [name for name in allowed if name not in names] or ([] if allowed else ["nothing"]):
        raise _invalid(f"tool_choice names {unknown[0][:200]}, but the tools are: {', '.join(names)}.", "tool_choice")
    schemas = tuple((t.name, _arguments_schema(t, use.extra_properties)) for t in use.tools if t.name in allowed)
    # Forced to call in a format that it was not trained on, a small model repeats one call until max_tokens.
    may_be_parallel = is_native or not (use.is_required or use.parallel_only_if_native)
    is_parallel = may_be_parallel if use.is_parallel is None else use.is_parallel
    return CallConstraint(layout, schemas, is_parallel)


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
    if "$ref" in schema:  # Older JSON Schema drafts would ignore a `type` beside `$ref`.
        schema["allOf"] = [{"$ref": schema.pop("$ref")}, {"allOf": schema.get("allOf", [])}]
    return Constraint(ConstraintKind.JSON_SCHEMA, _json(schema), extra_properties=extra_properties)


def _invalid(message: str, param: str = "tools") -> GramaryeError:
    return GramaryeError(ErrorCode.INVALID_PARAMETER, message, param)
