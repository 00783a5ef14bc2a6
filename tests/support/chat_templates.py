"""One small chat template for each style of reply format. Their tags belong to no real model."""

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|over|>{% endif %}"
_CALLS = "{% for call in m.tool_calls %}{% set f = call.function %}"
_THOUGHT = "{% if m.reasoning_content %}<ponder>\n{{ m.reasoning_content }}\n</ponder>\n\n{% endif %}"
_NOTATION = (
    "{% macro write(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}"
    "{{ '{' }}{% for k in v %}{{ k }}:{{ write(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for i in v %}{{ write(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def chat_template(reply, header="\n", prompt_end="", tools=_TOOLS, ending="<|over|>"):
    """`reply` writes the assistant's message `m`."""
    source = (
        tools + "{% for m in messages %}<|turn|>{{ m.role }}{% if m.role == 'assistant' %}" + header + reply + ending
        + "{% else %}\n{{ m.content }}<|over|>{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}<|turn|>assistant" + header + prompt_end + "{% endif %}"
    )  # fmt: skip
    return source.replace("%}\n", "%}{{ '\\n' }}")  # Jinja drops a line break after a block.


def _with_calls(call, before="", between="", after="", **options):
    calls = _CALLS + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"
    reply = _THOUGHT + "{{ m.content }}{% if m.tool_calls %}" + before + calls + after + "{% endif %}"
    return chat_template(reply, **options)


def _members(member, between=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        + member
        + "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
    )


_RAW = "{{ v if v is string else v | tojson }}"
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'

STYLES = {
    "json in tags": _with_calls("<use>\n" + _JSON + "\n</use>", "\n", "\n"),
    "json list with ids": _with_calls(
        '{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}', "[USE][", ", ", "]"
    ),
    "name after arguments": _with_calls('<use>{"with": {{ f.arguments | tojson }}, "tool": "{{ f.name }}"}</use>'),
    "compact json": _with_calls("<use>{{ f.name }}<with>{{ f.arguments | tojson(separators=(',', ':')) }}</use>"),
    "numbered calls": _with_calls(
        "<|call_begin|>fn.{{ f.name }}:{{ loop.index0 }}<|call_with|>{{ f.arguments | tojson }}<|call_end|>",
        before="<|calls_begin|>",
        after="<|calls_end|>",
    ),
    "tagged": _with_calls(
        "<use>\n<tool={{ f.name }}>\n" + _members("<arg={{ k }}>\n" + _RAW + "\n</arg>\n") + "</tool>\n</use>",
        before="\n\n",
        between="\n",
        after="\n",
    ),
    "key and value tags": _with_calls(
        "<|use|>{{ f.name }}" + _members("<|key|>{{ k }}<|value|>" + _RAW + "<|value_end|>") + "<|use_end|>"
    ),
    "typed tags": _with_calls(
        '<use tool="{{ f.name }}">'
        + _members('<arg key="{{ k }}" text="{{ (v is string) | tojson }}">' + _RAW + "</arg>")
        + "</use>"
    ),
    "escaped xml": _with_calls(
        "<use><tool>{{ f.name }}</tool>"
        + _members("<{{ k }}>{{ v | e if v is string else v | tojson }}</{{ k }}>")
        + "</use>"
    ),
    "python": _with_calls(
        "{{ f.name }}(" + _members("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", "<|code|>[", ", ", "]<|code_end|>"
    ),
    "own notation": _NOTATION + _with_calls("<|use|>run:{{ f.name }}{{ write(f.arguments) }}<|use_end|>"),
    "channels": chat_template(
        "{% if m.thinking %}<|lane|>notes<|body|>{{ m.thinking }}<|next|><|turn|>assistant{% endif %}"
        "{% if m.content %}<|lane|>user<|body|>{{ m.content }}"
        "{{ '<|next|><|turn|>assistant' if m.tool_calls }}{% endif %}"
        + _CALLS
        + "<|lane|>tool.{{ f.name }}<|body|>{{ f.arguments | tojson }}"
        "{{ '<|next|><|turn|>assistant' if not loop.last }}"
        "{% endfor %}{{ '<|wait|>' if m.tool_calls else '<|over|>' }}",
        header="",
        ending="",
    ),
    "open thought": chat_template(
        "<ponder>{{ m.reasoning_content }}</ponder><|say|>{{ m.content }}<|say_end|>"
        + _CALLS + "<use>" + _JSON + "</use>{% endfor %}",
        prompt_end="<ponder>{{ '</ponder>' if enable_thinking is false }}",
    ),
}  # fmt: skip
BARE_JSON = chat_template(
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}" + _JSON + "{% else %}{{ m.content }}{% endif %}"
)
NO_TOOLS = chat_template("{{ m.content }}", tools="")
