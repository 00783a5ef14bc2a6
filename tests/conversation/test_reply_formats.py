"""What a template writes for a message, a model may write too, and it is read back as that message."""

import json
import re
from dataclasses import replace

import pytest

from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import TAG
from modules.conversation.chat import Chat, Tool, ToolUse
from modules.conversation.prompt import render_prompt
from modules.conversation.reply_formats import learn_format, summarize_format
from modules.conversation.templates import render_chat
from modules.conversation.tool_calls import as_functions
from tests.support.chat_templates import BARE_JSON, NO_TOOLS, STYLES, chat_template
from tests.support.grammars import constraint_of
from tests.support.reciting_engine import RecitingEngine, RecitingLoader, open_generator

pytestmark = pytest.mark.anyio

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
PROPERTIES = {
    "path": TEXT,
    "code": TEXT,
    "digits": TEXT,
    "mode": {"enum": ["read", "read_all"]},
    "line": {"type": "integer", "minimum": 1},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "edits": {"type": "array", "items": {"properties": {"old": TEXT, "count": INTEGER}, "required": ["old"]}},
    "extra": {"type": "object"},
}
TOOLS = [Tool("edit", "Edits.", {"properties": PROPERTIES, "required": ["path"]}), Tool("edit_nothing", "Rests.", {})]
ARGUMENTS = {
    "line": 12,
    "path": "a b/é.py",
    "code": '  if a < b & c:\n\tprint("it\'s </p>\\n", {1: [2]})\n',
    "digits": "007",
    "mode": "read_all",
    "ratio": -0.5,
    "force": True,
    "note": None,
    "edits": [{"count": 2, "old": "x, y}"}, {"old": ""}],
    "extra": {"deep": [1, {"er": False}]},
}
CALLS = [("edit", ARGUMENTS), ("edit_nothing", {}), ("edit", {"path": "12", "note": "twelve"})]
ASK = [{"role": "user", "content": "Go on."}]
TAG_KINDS = ("special", "visible", "spelled")


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def generator():
    async with open_generator() as opened:
        yield opened


def engine_for(template, tags="special", stops=("<|over|>",), **more):
    names = [tag for tag in TAG.findall(template) if not re.search(r"[{}=]", tag)]
    loader = RecitingLoader(names * (tags == "special"), names * (tags == "visible"), stops)
    return RecitingEngine(loader, ChatFormat(template, **more))


def native_text(template, content="", thought="", calls=()):
    """What the template puts after the prompt for this reply."""
    message = {"role": "assistant", "content": content, "reasoning_content": thought, "thinking": thought}
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    message["tool_calls"] = [{"id": f"id{index}", "function": function} for index, function in enumerate(functions)]
    variables = {"tools": as_functions(TOOLS)}
    whole = render_chat(ChatFormat(template), [*ASK, message], variables | {"add_generation_prompt": False})
    return whole.removeprefix(render_chat(ChatFormat(template), ASK, variables))


def parts_of(result):
    return result.reasoning, result.text, [(call.name, json.loads(call.arguments)) for call in result.complete_calls]


@pytest.mark.parametrize("tags", TAG_KINDS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
async def test_a_reply_comes_back_in_its_parts(generator, style, tags):
    engine, chat = engine_for(STYLES[style], tags), Chat(ASK, tool_use=ToolUse(TOOLS))
    for content, thought, calls in [
        ("Let me see.", "Hm <b>.\nSo.", CALLS),
        ("", "", CALLS[1:2]),
        ("1 < 2\n\nYes", "Hm", []),
    ]:
        text = native_text(STYLES[style], content, thought, calls)
        result = await engine.recite(generator, text, chat, forced_tokens=tags != "spelled")
        assert parts_of(result) == (thought, content, calls)
        assert (result.finished.reason, result.finished.warnings) == ("tool_calls" if calls else "stop", ())
        assert text.startswith(engine.written)  # No mask overruled the model.


@pytest.mark.parametrize("tags", TAG_KINDS)
@pytest.mark.parametrize("style", ["tagged", "channels", "open thought"])
async def test_a_constraint_begins_where_the_answer_does(generator, style, tags):
    engine, schema = engine_for(STYLES[style], tags), constraint_of({"properties": {"a": INTEGER}, "required": ["a"]})
    chat = Chat(ASK, tool_use=ToolUse(TOOLS))
    for thought, content, calls in [("{ no JSON", '{"a": 1}', []), ("", '{"a": 1}', []), ("Hm", "", CALLS[2:])]:
        result = await engine.recite(generator, native_text(STYLES[style], content, thought, calls), chat, schema)
        assert (parts_of(result), result.finished.constraint_status) == ((thought, content, calls), "complete")


@pytest.mark.parametrize("style", STYLES)
async def test_special_tokens_are_written_whole_and_only_where_they_belong(generator, style):
    engine = engine_for(STYLES[style])
    text = native_text(STYLES[style], calls=[("edit", {"path": "a<|turn|>b"})])
    result = await engine.recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS, is_required=True)))
    assert parts_of(result)[2] == [("edit", {"path": "a<|turn|>b"})]
    assert ("<|turn|>" in engine.special_tokens, len(engine.special_tokens) > 0) == (False, True)


@pytest.mark.parametrize("style", ["tagged", "typed tags", "python", "own notation"])
@pytest.mark.parametrize(
    "wrong", [{"path": "a", "mode": "write"}, {"path": "a", "line": 0}, {"path": "a", "colour": 1}, {"line": 3}]
)
async def test_arguments_obey_the_schema_in_the_native_syntax(generator, style, wrong):
    engine, text = engine_for(STYLES[style]), native_text(STYLES[style], calls=[("edit", wrong)])
    await engine.recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS)), max_tokens=120)
    assert not text.startswith(engine.written)


@pytest.mark.parametrize("style", ["tagged", "python", "own notation", "numbered calls"])
async def test_a_value_that_a_limit_cuts_is_named(generator, style):
    tools = [Tool("edit", "", {"properties": {"path": {"type": "string", "maxLength": 3}}, "required": ["path"]})]
    text = native_text(STYLES[style], calls=[("edit", {"path": "abcdef"})]).replace("'", '"')
    result = await engine_for(STYLES[style]).recite(
        generator, text, Chat(ASK, tool_use=ToolUse(tools, is_parallel=False))
    )
    assert parts_of(result)[2] == [("edit", {"path": "abc"})]
    assert "/path in the call of edit" in result.finished.warnings[0]


@pytest.mark.parametrize("style", ["tagged", "key and value tags", "python", "numbered calls"])
async def test_a_call_can_be_closed_in_time(generator, style):
    text = native_text(STYLES[style], calls=[("edit", {"path": "a" * 500})]).replace("'", '"')
    chat = Chat(ASK, tool_use=ToolUse(TOOLS))
    result = await engine_for(STYLES[style]).recite(generator, text, chat, max_tokens=80, finish_in_budget="fill")
    ((_, arguments),) = parts_of(result)[2]
    assert (set(arguments["path"]), result.finished.reason, len(result.finished.warnings)) == ({"a"}, "tool_calls", 1)


async def test_a_raw_string_can_be_held_to_a_quote(generator):
    tools = [Tool("edit", "", {"properties": {"path": {"type": "string", "x-quote": True}}, "required": ["path"]})]
    chat = Chat([{"role": "user", "content": 'Open "my\nfile" now'}], tool_use=ToolUse(tools))
    engine = engine_for(STYLES["key and value tags"])
    for path, is_quote in (('"my\nfile"', True), ("your file", False)):
        result = await engine.recite(
            generator, native_text(engine.chat_format.template, calls=[("edit", {"path": path})]), chat
        )
        assert (parts_of(result)[2] == [("edit", {"path": path})]) == is_quote


@pytest.mark.parametrize("constraint", [None, {"type": "object"}])
async def test_bare_json_is_a_call_only_with_the_name_of_a_tool(generator, constraint):
    engine, chat = engine_for(BARE_JSON), Chat(ASK, tool_use=ToolUse(TOOLS))
    for text, expected in [
        ('{"name": "edit", "arguments": {"path": "a"}}', ("", "", [("edit", {"path": "a"})])),
        ('{"name": "editor"}', ("", '{"name": "editor"}', [])),
    ]:
        assert (
            parts_of(await engine.recite(generator, text, chat, constraint and constraint_of(constraint))) == expected
        )
        assert "You may call" not in engine.prompt


@pytest.mark.parametrize(
    "spelling",
    [
        "<tool_call>[A, B]</tool_call>",
        "<tool_call>[\nA,\nB\n]</tool_call>",
        "<tool_call>\n[A,B]\n</tool_call>",
        "<tool_call>\nA\n</tool_call>\n<tool_call>\nB\n</tool_call>",
        "<tool_call>A</tool_call><tool_call>B</tool_call>",
    ],
)
async def test_generic_calls_may_be_a_list_or_single_objects(generator, spelling):
    engine, calls = engine_for(NO_TOOLS), [("edit", {"path": "a"}), ("edit", {"path": "b"})]
    first, second = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    text = spelling.replace("A", first).replace("B", second)
    result = await engine.recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS)))
    assert (parts_of(result), result.finished.reason) == (("", "", calls), "tool_calls")
    assert engine.written.startswith(text)  # No mask overruled the model.
    alone = await engine.recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS, is_parallel=False)))
    assert (parts_of(alone), alone.finished.reason) == (("", "", calls[:1]), "tool_calls")


async def test_an_ending_stops_the_reply_although_the_model_does_not_list_it(generator):
    for tags in TAG_KINDS:
        result = await engine_for(NO_TOOLS, tags, stops=()).recite(generator, "Hi<|over|><|turn|>user", Chat(ASK))
        assert (result.text, result.finished.reason) == ("Hi", "stop")


async def test_a_tag_that_ends_every_part_ends_only_the_thought(generator):
    template = STYLES["channels"].replace("<|next|>", "<|over|>")
    result = await engine_for(template).recite(generator, native_text(template, "Yes", "Hm"), Chat(ASK))
    assert parts_of(result) == ("Hm", "Yes", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\nHm\n</think>\n\nYes", ("Hm", "Yes")),
        ("\n<thin ice", ("", "\n<thin ice")),
        ("Write <think>x</think>", ("", "Write <think>x</think>")),
        ("<thi", ("", "<thi")),
    ],
)
async def test_a_model_may_think_although_its_template_does_not_say_so(generator, text, expected):
    assert parts_of(await engine_for(NO_TOOLS).recite(generator, text, Chat(ASK)))[:2] == expected


@pytest.mark.parametrize("style", ["tagged", "channels"])
async def test_a_thought_that_is_switched_off_is_closed_at_once(generator, style):
    engine, text = engine_for(STYLES[style]), native_text(STYLES[style], "Yes", "Hm")
    result = await engine.recite(generator, text, Chat(ASK, {"enable_thinking": False}))
    assert (result.reasoning, "Hm" in engine.written, "<" in result.text) == ("", False, False)


async def test_a_template_that_comes_with_the_request_is_learnt(generator):
    template = STYLES["python"]
    engine, chat = engine_for(template), Chat(ASK, tool_use=ToolUse(TOOLS), template=template)
    engine.chat_format = ChatFormat(NO_TOOLS)
    result = await engine.recite(generator, native_text(template, calls=CALLS), chat)
    assert parts_of(result)[2] == CALLS


async def test_the_tokenizers_response_template_fills_in_what_the_template_does_not_show(generator):
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|muse_end|>"},
        "tool_calls": {"open": "<|run|>", "close": "<|run_end|>", "content": "python-call-list"},
    }
    template = chat_template("{{ m.content }}") + "{# <|muse|> <|muse_end|> <|run|> <|run_end|> #}"
    engine = engine_for(template, response_template=json.dumps({"fields": fields}))
    call = {"id": "1", "type": "function", "function": {"name": "edit", "arguments": {"path": "a", "force": True}}}
    history = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    text = "<|muse|>Hm<|muse_end|><|run|>[edit(path='b', line=2)]<|run_end|>"
    result = await engine.recite(generator, text, Chat(history, tool_use=ToolUse(TOOLS)))
    assert parts_of(result) == ("Hm", "", [("edit", {"path": "b", "line": 2})])
    assert '<|run|>[edit(path="a", force=True)]<|run_end|><|over|><|turn|>tool\nDone' in engine.prompt


async def test_an_item_cannot_be_repeated_in_tagged_arguments(generator):
    tools = [Tool("edit", "", {"properties": {"edits": {"type": "array", "items": INTEGER, "uniqueItems": True}}})]
    text = native_text(STYLES["tagged"], calls=[("edit", {"edits": [1, 1]})])
    result = await engine_for(STYLES["tagged"]).recite(generator, text, Chat(ASK, tool_use=ToolUse(tools)))
    [(_, arguments)] = parts_of(result)[2]
    assert (arguments["edits"][0], arguments["edits"].count(1)) == (1, 1)


async def test_a_key_cannot_be_repeated_in_tagged_arguments(generator):
    text = native_text(STYLES["tagged"], calls=[("edit", {"one": 1, "two": 2})]).replace("two", "one")
    chat = Chat(ASK, tool_use=ToolUse([Tool("edit", "", {"additionalProperties": INTEGER})]))
    result = await engine_for(STYLES["tagged"]).recite(generator, text, chat)
    keys = [key for key, _ in json.loads(result.calls[0].arguments, object_pairs_hook=list)]
    assert (keys[0], keys.count("one")) == ("one", 1)


async def test_text_that_looks_like_the_start_of_a_tag_is_kept_before_a_call(generator):
    engine, text = engine_for(STYLES["python"]), native_text(STYLES["python"], "1 <", calls=CALLS[1:2])
    assert parts_of(await engine.recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS)))) == ("", "1 <", CALLS[1:2])


async def test_a_required_call_that_is_cut_in_its_first_tag_leaves_no_text(generator):
    engine, chat = engine_for(STYLES["python"], "spelled"), Chat(ASK, tool_use=ToolUse(TOOLS, is_required=True))
    result = await engine.recite(generator, native_text(STYLES["python"], calls=CALLS), chat, max_tokens=3)
    assert (result.text, result.finished.constraint_status) == ("", "incomplete")


async def test_a_tag_that_ends_every_part_ends_only_the_first_call(generator):
    template = (
        STYLES["channels"].replace("<|over|>' }}", "<|next|><|over|>' }}").replace("<|wait|>", "<|next|><|over|>")
    )
    text = native_text(template, calls=CALLS[1:])
    result = await engine_for(template).recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS)))
    assert (parts_of(result)[2], result.finished.reason) == (CALLS[1:], "tool_calls")


async def test_a_reply_may_begin_inside_a_thought_that_words_open(generator):
    reply = "{% if m.reasoning_content %}{{ m.reasoning_content }}\n[THE ANSWER]\n{% endif %}{{ m.content }}"
    engine = engine_for(chat_template(reply, prompt_end="I reason:\n"))
    assert parts_of(await engine.recite(generator, "Hm\n[THE ANSWER]\nYes", Chat(ASK))) == ("Hm", "Yes", [])


async def test_an_ending_that_only_past_replies_have_stops_the_reply(generator):
    engine = engine_for(chat_template("{{ m.content }}", ending="{{ '<|done|>' if not loop.last }}"))
    result = await engine.recite(generator, "Hi<|done|><|turn|>user", Chat(ASK))
    assert (result.text, engine.written) == ("Hi", "Hi<|done|>")


async def test_a_call_that_begins_with_its_name_may_follow_text(generator):
    parts = "{% if m.content %}=>user\n{{ m.content }}{% endif %}{% for c in m.tool_calls %}=>{{ c.function.name }}\n"
    template = chat_template(parts + "{{ c.function.arguments | tojson }}{% endfor %}", prompt_end="=>")
    result = await engine_for(template).recite(
        generator, native_text(template, "One moment.", calls=CALLS), Chat(ASK, tool_use=ToolUse(TOOLS))
    )
    assert parts_of(result) == ("", "One moment.", CALLS)


@pytest.mark.parametrize(
    ("style", "right", "careless"),
    [
        ("python", "{{ ([v] | string)[1:-1] }}", "{{ v }}"),
        ("python", "{% if not loop.last %}, {% endif %}{% endfor %})", "{% endfor %})"),
        ("numbered calls", "%}<|call", "%}    <|call"),
    ],
    ids=["no quotes", "no commas", "indentation"],
)
async def test_a_model_need_not_copy_a_careless_template(generator, style, right, careless):
    template = STYLES[style].replace(right, careless)
    assert template != STYLES[style]
    text = native_text(STYLES[style], calls=CALLS)
    result = await engine_for(template).recite(generator, text, Chat(ASK, tool_use=ToolUse(TOOLS)))
    assert parts_of(result)[2] == CALLS


def test_a_template_may_demand_a_thought_of_every_reply():
    refusal = "{{ raise_exception('Think.') if m.reasoning_content is undefined }}"
    chat_format = ChatFormat(
        STYLES["tagged"].replace("{% if m.reasoning_content", refusal + "{% if m.reasoning_content")
    )
    rendered = render_prompt(chat_format, Chat([*ASK, {"role": "assistant", "content": "Well?"}, *ASK]))
    assert ("Well?" in rendered.text, rendered.reply_format.has_native_calls) == (True, True)


def test_a_template_that_cannot_stop_thinking_is_used_with_a_warning():
    template = "{{ raise_exception('Think.') if enable_thinking is false }}" + STYLES["open thought"]
    rendered = render_prompt(ChatFormat(template), Chat(ASK, {"enable_thinking": False}))
    assert (rendered.thought.is_open, len(rendered.warnings)) == (True, 1)


def test_a_template_that_only_strips_past_thoughts_shows_their_tags():
    template = chat_template("{{ m.content.split('<channel|>')[-1].split('<|channel>')[0] }}")
    assert learn_format(ChatFormat(template)).thought.closing == "<channel|>"


def test_a_template_that_writes_calls_but_lists_no_tools_gets_them_with_its_own_example():
    template = STYLES["numbered calls"].replace("{% if tools %}", "{% if false %}")
    text = render_prompt(ChatFormat(template), Chat(ASK, tool_use=ToolUse(TOOLS))).text
    assert '"name": "edit_nothing"' in text
    assert '<|calls_begin|><|call_begin|>fn.function_name:0<|call_with|>{"parameter": "value"}<|call_end|>' in text


def test_a_variable_may_choose_the_format():
    template = "{% if xml %}" + STYLES["tagged"] + "{% else %}" + STYLES["json in tags"] + "{% endif %}"
    layouts = [learn_format(ChatFormat(template), {"xml": is_xml}).calls for is_xml in (True, False)]
    assert [layout.arguments is not None for layout in layouts] == [True, False]


def test_the_summary_says_what_was_learnt():
    assert summarize_format(ChatFormat(STYLES["channels"])) == (True, True)
    assert summarize_format(ChatFormat(NO_TOOLS)) == summarize_format(ChatFormat()) == (False, False)
    assert summarize_format(replace(ChatFormat(NO_TOOLS), tool_template=BARE_JSON)) == (False, True)
