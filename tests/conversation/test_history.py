"""Every message reaches the prompt, in a form that the template takes."""

import re

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.conversation.chat import Chat, Tool, ToolUse
from modules.conversation.prompt import render_prompt
from tests.support.chat_templates import BARE_JSON, NO_TOOLS, STYLES

EACH = "{% for m in messages %}BODY{% endfor %}"
LINE = "{{ m.role }}: {{ m.content }}|"
ALTERNATING = "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('alternate') }}{% endif %}"
USE = ToolUse([Tool("get", "", {})])


def only_if(condition):
    return "{% if " + condition + " %}" + LINE + "{% endif %}"


def said(*texts):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


def calling(*ids, content="", **more):
    calls = [{"id": i, "type": "function", "function": {"name": "get", "arguments": {"n": i}}} for i in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(call_id):
    return {"role": "tool", "content": f"result {call_id}", "tool_call_id": call_id}


def rendered(template, messages, use=None):
    return render_prompt(ChatFormat(template), Chat(messages, tool_use=use))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH.replace("BODY", LINE), "system: s1|user: u1|system: s2|"),
        (EACH.replace("BODY", only_if("loop.first or m.role != 'system'")), "system: s1|user: u1\n\ns2|"),
        (
            "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}|"
            + EACH.replace("BODY", LINE).replace("messages", "messages if m.role != 'system'"),
            "s1|user: u1\n\ns2|",
        ),
        (EACH.replace("BODY", ALTERNATING + LINE), "user: s1\n\nu1\n\ns2|"),
        (EACH.replace("BODY", only_if("m.role != 'system'")), "user: s1\n\nu1\n\ns2|"),
    ],
    ids=["anywhere", "only first", "only last", "refused", "never"],
)  # fmt: skip
def test_a_system_message_goes_where_the_template_shows_it(template, expected):
    chat = rendered(template, said("s1", "u1", "s2"))
    assert (chat.text, chat.warnings) == (expected, ())


def test_roles_are_made_to_alternate_only_for_a_template_that_asks():
    messages = said("a0", "u1", "u2", "a1", "s1", "u3")
    assert rendered(EACH.replace("BODY", LINE), messages).text.count("|") == 6
    expected = "user: |assistant: a0|user: u1\n\nu2|assistant: a1|user: s1\n\nu3|"
    assert rendered(EACH.replace("BODY", ALTERNATING + LINE), messages).text == expected


def test_text_that_no_form_shows_is_named():
    (warning,) = rendered("{{ messages[-1].content }}", said("u1", "a1", "u2")).warnings
    assert "the user's 'u1', the assistant's 'a1'." in warning


def test_a_refusal_that_no_form_avoids_is_the_templates_own():
    with pytest.raises(GramaryeError, match="refuses these messages: got 2"):
        rendered("{{ raise_exception('got ' ~ messages | length) }}", said("s1", "u1"))


@pytest.mark.parametrize("style", STYLES)
def test_a_tool_loop_keeps_its_thoughts_texts_calls_and_results(style):
    messages = [*said("u1"), calling("x1", "x2", content="a1", reasoning_content="Hm"), result("x1"), result("x2")]
    chat = rendered(STYLES[style], messages, USE)
    assert re.findall(r"Hm|a1|result x.", chat.text) == ["Hm", "a1", "result x1", "result x2"]
    assert (chat.warnings, "You may call" in chat.text) == ((), False)


@pytest.mark.parametrize("order", [("x1", "x2", "x3"), ("x3", "x1", "x2")])
def test_a_template_for_single_calls_gets_each_with_its_result(order):
    messages = [*said("u1"), calling("x1", "x2", "x3", content="a1"), *map(result, order)]
    found = re.findall(r'a1|"n": "x."|result x.', rendered(BARE_JSON, messages, USE).text)
    assert found == ["a1", *(text for i in order for text in (f'"n": "{i}"', f"result {i}"))]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("{{ c.function.name + c.function.arguments }}", 'get{"n": "call_1"}'),
        ("{{ c.function | tojson }}{{ raise_exception('') if c.id | length != 9 }}", '{"name": "get"'),
        ("{{ c.id }}<with>{{ c.function.arguments | tojson }}", "functions.get:0<with>"),
    ],
    ids=["arguments as text", "short ids", "the name in the id"],
)  # fmt: skip
def test_past_calls_take_the_form_that_the_template_needs(call, expected):
    calls = "{% for c in m.tool_calls %}<use>" + call + "</use>{% endfor %}"
    chat = rendered(
        "{{ tools }}" + EACH.replace("BODY", LINE + calls), [*said("u1"), calling("call_1"), result("call_1")], USE
    )
    assert (f"<use>{expected}" in chat.text, chat.reply_format.has_native_calls) == (True, True)


def test_a_template_that_knows_no_tools_gets_them_as_text():
    text = rendered(NO_TOOLS, [*said("u1"), calling("x1"), result("x1"), *said("u2")], USE).text
    assert text.startswith('<|turn|>system\nYou may call these functions:\n<tools>\n{"name": "get"')
    assert text.endswith(
        'assistant\n<tool_call>[{"name": "get", "arguments": {"n": "x1"}}]</tool_call><|over|>'
        "<|turn|>user\n<tool_response>\nresult x1\n</tool_response>\nu2<|over|><|turn|>assistant\n"
    )


@pytest.mark.parametrize("body", [ALTERNATING + LINE, only_if("m.role != 'system'")], ids=["refused", "dropped"])
def test_without_a_system_message_the_tools_go_before_the_users_text(body):
    chat = rendered(EACH.replace("BODY", body), said("u1"), USE)
    assert re.fullmatch(r"(?s)user: You may call these functions:[^|]*\n\nu1\|", chat.text)
    assert chat.warnings == ()


def test_a_template_for_tools_is_used_only_with_tools():
    chat_format = ChatFormat(NO_TOOLS, tool_template=STYLES["tagged"])
    texts = [render_prompt(chat_format, Chat(said("u1"), tool_use=use)).text for use in (None, USE)]
    assert [text.startswith("<|turn|>tools") for text in texts] == [False, True]


def test_a_template_that_loops_over_tools_also_chats_without_them():
    assert rendered("{% for t in tools %}{% endfor %}" + EACH.replace("BODY", LINE), said("u1")).text == "user: u1|"


def test_a_template_that_changes_its_lists_does_not_change_the_chat():
    assert rendered("{{ messages.pop().content }}{{ messages | length }}", said("u1")).text == "u10"
