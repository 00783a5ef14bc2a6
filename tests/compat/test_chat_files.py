import json
from dataclasses import replace
from datetime import datetime

import pytest

from modules.compat.chat_files import MAX_MESSAGES
from modules.contracts.errors import GramaryeError
from modules.conversation.reasoning import split_reasoning
from modules.store.chat_export import as_json, as_markdown
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ReplyMetadata
from tests.support.chats import import_chat

GREETING = ["<|BEGIN-VISIBLE-CHAT|>", "Welcome."]
CALL = {"tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]}


@pytest.fixture
def upload(store):
    def run(rows, name="20240102-03-04-05.json", **metadata):
        document = {"internal": rows, "visible": [["<b>", "<audio>"]] * len(rows), "metadata": metadata}
        return store.read(import_chat(store, name, json.dumps(document).encode()))

    return run


def said(chat):
    return [(message.body.role[0], message.body.content) for message in chat.messages]


def versions(*texts, current):
    return {"versions": [{"content": text} for text in texts], "current_version_index": current}


def test_greetings_and_empty_sides(upload):
    chat = upload([GREETING, ["a < b", ""], ["Zoë?", "Yes"], ["", "More"], [None, ""]])
    assert said(chat) == [("a", "Welcome."), ("u", "a < b"), ("u", "Zoë?"), ("a", "Yes"), ("a", "More")]
    assert (chat.summary.title, chat.summary.setup.mode) == ("a < b", "chat")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_oldest_form(store, encoding):
    text = json.dumps({"data": [["Zoë", "Hi"]], "data_visible": [["x", "y"]]}, indent=2, ensure_ascii=False)
    chat = store.read(import_chat(store, "Ada_persistent.JSON", text.replace("\n", "\r\n").encode(encoding)))
    assert (said(chat), chat.summary.setup) == ([("u", "Zoë"), ("a", "Hi")], ChatSetup("chat", "Ada"))


def test_the_chat_goes_on_under_the_current_version(upload, store):
    rows = [["Q2", "B, continued"], ["Next", "End"]]
    chat = upload(rows, "Plans.json", user_0=versions("Q1", "Q2", current=1), assistant_0=versions(*"ABB", current=1))
    assert [text for _, text in said(chat)] == ["Q2", "B, continued", "Next", "End"]
    assert [(m.version_ids.index(m.id), len(m.version_ids)) for m in chat.messages] == [(1, 2), (1, 3), (0, 1), (0, 1)]
    with store.open(chat.summary.id) as tree:
        tree.choose(chat.messages[1].version_ids[0])
        assert (said(tree.read()), tree.summary.title) == ([("u", "Q2"), ("a", "A")], "Plans")


@pytest.mark.parametrize(
    ("about", "num_versions"),
    [
        (versions("A", "B", current=0), 2),
        (versions("A", "C", current=1), 3),
        (versions("A", current=7), 2),
        ({"versions": [None, {"content": 3}], "timestamp": 5, "attachments": "x", "tool_sequence": [1]}, 1),
        ([], 1),
    ],
)
def test_the_row_counts_where_its_metadata_is_stale_or_faulty(upload, about, num_versions):
    reply = upload([["Q", "B"]], assistant_0=about).messages[1]
    assert (reply.body.content, len(reply.version_ids)) == ("B", num_versions)


def test_times_models_and_attachments(upload):
    attachments = [
        {"name": "a.pdf", "type": "application/pdf", "content": "Text \ud83d"},
        {"name": "Page", "type": "text/html", "content": "Words", "url": "https://example.com"},
        {"name": "cat.png", "type": "image", "image_data": "data:image/png;base64,AAAA"},
    ]
    about_reply = {"timestamp": "Mar 04, 2025 17:30", "model_name": "m.gguf"}
    chat = upload([["", "A"], ["Q", "B"]], user_0={"attachments": attachments}, assistant_0=about_reply)
    first, reply, later, _ = (message.body for message in chat.messages)
    assert first.attachments == (Attachment("a.pdf", "Text ?"), Attachment("Page", "https://example.com\n\nWords"))
    assert reply.facts == ReplyMetadata(model="m.gguf", warnings=("The image cat.png was not imported.",))
    assert datetime.fromtimestamp(first.created_at) == datetime(2024, 1, 2, 3, 4, 5)
    assert reply.created_at == later.created_at == datetime(2025, 3, 4, 17, 30).timestamp()


def test_tool_use_is_folded_into_the_reply(upload):
    as_rows = upload([["Q", "", "", CALL], ["", "", "2", {"tool_call_id": "1"}], ["", "<think>So</think>Two"]])
    sequence = [CALL, {"role": "tool", "content": "2"}]
    as_metadata = upload([["Q", "<think>So</think>Two"]], assistant_0={"tool_sequence": sequence})
    for chat in (as_rows, as_metadata):
        assert said(chat) == [("u", "Q"), ("a", "Two")]
        assert chat.messages[1].body.reasoning == 'Tool call: add({"a": 1})\n\nTool result: 2\n\nSo'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n<think>\nHm\n</think>\n\nYes", ("Hm", "Yes")),
        ("Hm\n</think>\nYes", ("Hm", "Yes")),
        ("<think>Cut off", ("Cut off", "")),
        ("[THINK]Hm[/THINK]Yes", ("Hm", "Yes")),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes", ("Hm", "Yes")),
        ("<|channel>thought\nHm<channel|>Yes", ("Hm", "Yes")),
        ("Write <think>x</think> first", None),
        ("It ends with `</think>`.", None),
        ('Use text.split("</think>")[-1] for it.', None),
        ("  Plain ", None),
    ],
)
def test_inline_reasoning(text, expected):
    assert split_reasoning(text) == (expected or ("", text))


@pytest.fixture
def branched(store):
    facts = ReplyMetadata("stopped", "m", "incomplete", num_tokens=3, seconds=0.5, warnings=("Careful",))
    with store.create(ChatSetup("chat-instruct", "Ada", "Me", "Be brief.")) as tree:
        question = tree.add(None, MessageBody("user", "Q", attachments=(Attachment("a_b.md", "```\nx\n```"),)))
        first = tree.add(question, MessageBody("assistant", "A", "Hm\n\nSo", facts=facts))
        second = tree.add(question, MessageBody("assistant", "B"))
        hidden = tree.add(second, MessageBody("user", "Hidden, and chosen"))
        tree.add(second, MessageBody("user", "Hidden"))
        tree.choose(hidden)
        tree.choose(first)
        tree.rename("Zoë <b>")
        return tree.read(), as_json(tree)


def test_an_export_comes_back_whole(store, branched):
    original, exported = branched
    with store.open(import_chat(store, "x.json", exported)) as tree:
        copy = tree.read()
        assert json.loads(as_json(tree)) | {"updated_at": 0} == json.loads(exported) | {"updated_at": 0}
        assert [message.body for message in copy.messages] == [message.body for message in original.messages]
        assert (copy.summary.title, copy.summary.setup) == (original.summary.title, original.summary.setup)
        tree.choose(copy.messages[1].version_ids[1])
        assert said(tree.read())[-1] == ("u", "Hidden, and chosen")


def test_markdown_has_the_chosen_versions(branched):
    chat = replace(branched[0], summary=replace(branched[0].summary, setup=ChatSetup()))
    assert as_markdown(chat, "Me", "*Ada*").decode().split("\n\n") == [
        *(r"# Zoë \<b\>", "## Me", "Q", r"*Attached: a\_b.md*", "````\n```\nx\n```\n````"),
        *(r"## \*Ada\*", "*Written by m*", "> *Reasoning*\n>\n> Hm\n>\n> So", "A\n"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"version": 1', b'"version": 3', "format version is 3"),
        (b'"parent": 0', b'"parent": 4', r"messages\.1\.parent"),
        (b'"role": "user"', b'"role": "king"', r"messages\.0\.body\.role"),
        (b'"seconds": 0.5', b'"seconds": NaN', "finite"),
        (b'"created_at": ', b'"created_at": 999', "created_at"),
    ],
)
def test_a_damaged_export_is_refused_and_leaves_nothing(store, branched, old, new, words):
    with pytest.raises(GramaryeError, match=f"x.json cannot be used.*{words}"):
        import_chat(store, "x.json", branched[1].replace(old, new))
    assert len(store.search("", 9)) == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"internal": [["a", "b"]', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        ('{"internal": [["ë", "b"]]}'.encode("utf-16")[:-1], "text is damaged"),
        (b'{"name": "Ada"}', "holds no chat"),
        (b'{"internal": [["a", "b"], ["c"]]}', "row 2"),
        (b'{"internal": []}', "no messages"),
        (json.dumps({"internal": [["a", "b"]] * (MAX_MESSAGES + 1)}).encode(), "limit of 50,000"),
    ],
    ids=lambda value: value[:20],
)
def test_another_file_is_refused_with_the_cause(store, content, words):
    with pytest.raises(GramaryeError, match=words):
        import_chat(store, "x.json", content)
