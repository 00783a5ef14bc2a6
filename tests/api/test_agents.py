"""Requests in the shapes that the coding agents Claude Code and Codex CLI send."""

import json
from typing import NamedTuple

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from modules.api.anthropic import MessagesBody
from modules.api.bodies import ChatBody
from modules.api.responses import ResponsesBody
from modules.contracts.errors import GramaryeError
from tests.support.scripted_loader import script
from tests.support.server import sse_chunks

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "run " /.+/'}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": PATH}


class Translation(NamedTuple):
    chat: ChatBody
    warnings: list[str]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def saying(request, reply):
    """Ends the request with the scripted model's orders."""
    key = "input" if "input" in request else "messages"
    return request | {key: [*request[key], {"role": "user", "content": script(reply)}], "temperature": 0}


def translated(body_type, request):
    body = body_type.model_validate_json(json.dumps(request))
    return Translation(body.for_chat(), body.warnings())


def offered(chat):
    return [tool.function.name for tool in chat.tools]


def turns(chat):
    return [(message.role, message.content) for message in chat.messages]


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def tool(name, **more):
    return {"name": name, "description": f"Does {name}.", "input_schema": PATH, **more}


def used(name, *result):
    """A call and its result."""
    use = {"type": "tool_use", "id": "c1", "name": name, "input": {"path": "a"}}
    return [
        {"role": "assistant", "content": [use]},
        user({"type": "tool_result", "tool_use_id": "c1", "content": result}),
    ]


def claude_request(*later, tools=(), **more):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "model": "any",
        "system": [text("You edit code."), text("Be careful.") | cached],
        "messages": [
            user(text("A reminder."), text("Tidy up.")),
            {"role": "system", "content": "The folder is empty.", "output_config": {"effort": "medium"}},
            *later,
        ],
        "tools": [tool("Find"), tool("Rename", defer_loading=True), tool("Spare", defer_loading=True), *tools],
        "metadata": {"user_id": "someone"},
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        **more,
    }


def from_claude(*later, **more):
    return translated(MessagesBody, claude_request(*later, **more))


def test_a_later_system_message_keeps_its_place_and_sets_the_effort():
    chat, warnings = from_claude()
    assert turns(chat) == [
        ("system", "You edit code.\n\nBe careful."),
        ("user", "A reminder.\n\nTidy up."),
        ("system", "The folder is empty."),
    ]
    assert (chat.reasoning_effort, offered(chat), warnings) == ("medium", ["Find"], [])
    chat, _ = from_claude(user(text("Again.")), {"role": "system", "output_config": {"effort": "low"}})
    assert (chat.reasoning_effort, turns(chat)[-1]) == ("low", ("user", "Again."))


def test_a_system_message_can_be_for_one_turn():
    note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in turns(from_claude(note).chat)[-1][1]
    assert "Hurry." not in str(turns(from_claude(note, *used("Find", text("None."))).chat))


def test_a_tool_that_a_search_found_can_be_called(scripted_server):
    found = used("Find", {"type": "tool_reference", "tool_name": "Rename"})
    chat, _ = from_claude(*found)
    assert (offered(chat), turns(chat)[-1]) == (["Find", "Rename"], ("tool", "You can now call these tools: Rename."))
    request = claude_request(*found, tools=[{"type": "web_search_20250305", "name": "web_search"}], safeguards=[{}])
    reply = scripted_server.http.post("/v1/messages?beta=true", json=saying(request, call("Rename", path="b"))).json()
    assert [(block["name"], block["input"]) for block in reply["content"]] == [("Rename", {"path": "b"})]
    assert [warning.partition(",")[0] for warning in reply["warnings"]] == [
        "The tool web_search was left out",
        "safeguards were not applied",
        "The chat template leaves out text",  # The scripted model's shows only the last message.
    ]
    assert scripted_server.http.post("/v1/messages/count_tokens?beta=true", json=request).json()["input_tokens"] > 0


def change(kind, changed):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": changed}]}


@pytest.mark.parametrize(
    ("later", "more", "names"),
    [
        ([user({"type": "tool_reference", "tool_name": "Spare"})], {}, ["Find", "Spare"]),
        ([change("addition", {"type": "tool_reference", "name": "Spare"})], {}, ["Find", "Spare"]),
        ([change("addition", {"type": "tool_definition", "definition": tool("New")})], {}, ["Find", "New"]),
        ([*used("Rename"), change("removal", {"type": "tool_reference", "name": "Find"})], {}, ["Rename"]),
        ([], {"tool_choice": {"type": "tool", "name": "Spare"}}, ["Find", "Spare"]),
        ([], {"tools": [{"type": "tool_search_tool_bm25_20251119", "name": "s"}]}, ["Find", "Rename", "Spare"]),
    ],
)
def test_which_deferred_tools_are_offered(later, more, names):
    assert offered(from_claude(*later, **more).chat) == names


def test_a_hosted_tool_that_is_asked_for_is_refused():
    with pytest.raises(GramaryeError, match="needs the tool web"):
        from_claude(tools=[{"type": "web_search_20250305", "name": "web"}], tool_choice={"type": "tool", "name": "web"})


def function(name, **more):
    return {
        "type": "function",
        "name": name,
        "description": f"Does {name}.",
        "strict": False,
        "parameters": PATH,
        **more,
    }


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"The {name} kit.", "tools": tools}


def message(role, words):
    return {"type": "message", "id": "msg_1", "role": role, "content": [text(words, "input_text")]}


def codex_request(*later, tools=(), added=(), **more):
    return {
        "model": "any",
        "input": [
            *([{"type": "additional_tools", "id": "at_1", "role": "developer", "tools": added}] if added else []),
            message("developer", "You edit code."),
            message("user", "Tidy up."),
            *later,
        ],
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "key",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
        **more,
    }


def from_codex(*later, **more):
    return translated(ResponsesBody, codex_request(*later, **more))


def stream(server, request):
    with server.http.stream("POST", "/v1/responses", json=request | {"stream": True}) as reply:
        chunks = list(sse_chunks(reply))
    for chunk in chunks:
        EVENT.validate_python(chunk, strict=True)
    return chunks


def done_items(chunks):
    return [chunk["item"] for chunk in chunks if chunk["type"] == "response.output_item.done"]


def called(chat):
    return [
        (c.function.name, c.function.for_template()["arguments"]) for m in chat.messages for c in m.tool_calls or ()
    ]


def test_calls_in_namespaces_go_out_and_come_back(scripted_server):
    tools = [namespace("disk", function("open")), namespace("web", function("open")), function("disk__open")]
    tools.append({"type": "web_search", "external_web_access": False})
    names = ["disk__open_2", "web__open", "disk__open"]
    chunks = stream(scripted_server, saying(codex_request(tools=tools), "\n".join(call(n, path="a") for n in names)))
    items = done_items(chunks)
    expected = [("disk", "open"), ("web", "open"), (None, "disk__open")]
    assert [(item.get("namespace"), item["name"]) for item in items] == expected
    response = chunks[-1]["response"]
    assert (response["output"], len(response["tools"])) == (items, 3)
    assert response["warnings"][0].startswith("The tool web_search was left out")
    chat, _ = from_codex(*items, tools=tools)
    assert (offered(chat), called(chat)) == (names, [(name, {"path": "a"}) for name in names])
    assert "The web kit." in chat.tools[1].function.description


def test_long_names_stay_apart():
    names = offered(from_codex(tools=[namespace(first + "n" * 200, function("f")) for first in "ab"]).chat)
    assert len(set(names)) == 2
    assert max(map(len, names)) <= 128


def test_a_custom_tool_takes_raw_text(scripted_server):
    added = [namespace("functions", {"type": "custom", "name": "script", "format": LARK}, function("pause"))]
    source = 'run "é"\n\\ 🦊\x01'
    request = saying(codex_request(added=added), call("script", input=source))
    chunks = stream(scripted_server, request)
    [item] = done_items(chunks)
    assert [item[key] for key in ("type", "namespace", "name", "input")] == [
        *("custom_tool_call", "functions", "script", source)
    ]
    assert "".join(c["delta"] for c in chunks if c["type"] == "response.custom_tool_call_input.delta") == source
    whole = Response.model_validate(scripted_server.http.post("/v1/responses", json=request).json(), strict=True)
    assert (whole.output[0].input, "not enforced" in whole.warnings[0]) == (source, True)
    parts = [text(words, "input_text") for words in ("Output:\n", "1", "2")]
    chat, _ = from_codex(item, {"type": "custom_tool_call_output", "call_id": "1", "output": parts}, added=added)
    assert (called(chat), turns(chat)[-1]) == ([("script", {"input": source})], ("tool", "Output:\n1\n2"))
    assert LARK["definition"] in chat.tools[0].function.parameters["properties"]["input"]["description"]


def test_an_escape_in_a_custom_tools_text_is_streamed_whole(scripted_server):
    said = call("script", input="X").replace("X", r"a\u00e9\ud83e\udd8a")
    chunks = stream(scripted_server, saying(codex_request(tools=[{"type": "custom", "name": "script"}]), said))
    assert [chunk["delta"] for chunk in chunks if "delta" in chunk] == ["a", "é", "🦊"]


@pytest.mark.parametrize("pattern", ["[a-c]{2}|x", "^[a-c]{2}$"])
def test_a_custom_tools_regex_is_enforced(scripted_server, pattern):
    tools = [{"type": "custom", "name": "code", "format": LARK | {"syntax": "regex", "definition": pattern}}]
    request = codex_request(tools=tools, tool_choice={"type": "custom", "name": "code"})
    reply = scripted_server.http.post("/v1/responses", json=saying(request, call("code", input="abc"))).json()
    assert [item["input"] for item in reply["output"]] == ["ab"]


@pytest.mark.parametrize(("name", "key"), [("script", "input"), ("tool_search", "path")])
def test_a_call_cut_short_is_never_done(scripted_server, name, key):
    said = call(name, **{key: "remove old/notes"})
    request = codex_request(tools=[{"type": "custom", "name": "script"}, SEARCH], max_output_tokens=said.index("notes"))
    chunks = stream(scripted_server, saying(request, said))
    assert (done_items(chunks), chunks[-1]["type"], chunks[-1]["response"]["output"]) == ([], "response.incomplete", [])


def test_the_clients_search_loads_deferred_tools(scripted_server):
    hidden = namespace("disk", function("open", defer_loading=True))
    [item] = done_items(stream(scripted_server, saying(codex_request(tools=[SEARCH]), call("tool_search", path="a"))))
    assert (item["type"], item["execution"], item["arguments"]) == ("tool_search_call", "client", {"path": "a"})
    assert offered(from_codex(tools=[SEARCH, hidden]).chat) == ["tool_search"]
    chat, warnings = from_codex(tools=[{"type": "tool_search"}, hidden])
    assert (offered(chat), "tool_search was left out" in warnings[0]) == (["disk__open"], True)
    found = {"type": "tool_search_output", "call_id": item["call_id"], "execution": "client", "tools": [hidden]}
    chat, _ = from_codex(item, found, item, found, tools=[SEARCH])
    assert (offered(chat), called(chat)[0]) == (["tool_search", "disk__open"], ("tool_search", {"path": "a"}))
    assert turns(chat)[-1] == ("tool", "You can now call these tools: disk__open.")


def task(payload):
    parts = [text("From the lead: ", "input_text"), {"type": "encrypted_content", "encrypted_content": payload}]
    return {"type": "agent_message", "author": "/lead", "recipient": "/lead/reader", "content": parts}


def test_another_agents_message_is_read():
    chat, _ = from_codex(message("developer", "You are the reader."), task("Count the files."))
    assert turns(chat)[-2:] == [("system", "You are the reader."), ("user", "From the lead: Count the files.")]


def test_a_file_from_a_tool_is_named_to_the_model_and_the_caller():
    result = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_file", "file_data": "data:,"}],
    }
    document = used("Find", {"type": "document", "source": {}})
    for kind, (chat, warnings) in {"input_file": from_codex(result), "document": from_claude(*document)}.items():
        assert f"{kind} was left out" in turns(chat)[-1][1]
        assert f"{kind}, which was left out" in warnings[0]


@pytest.mark.parametrize(
    ("later", "more", "complaint"),
    [
        ([], {"tools": [function("f"), namespace("functions", function("f"))]}, "two are named f"),
        ([], {"tools": [namespace("a", namespace("b"))]}, "In a namespace, a tool of type namespace"),
        ([], {"tools": [namespace(n, *(function(f"f{i}") for i in range(300))) for n in "ab"]}, "600 tools"),
        ([task("gAAAAABsecret")], {}, "encrypted message"),
    ],
)
def test_what_codex_could_get_wrong_is_named(later, more, complaint):
    with pytest.raises(GramaryeError, match=complaint):
        from_codex(*later, **more)
