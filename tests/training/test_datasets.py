"""Each format of training data is detected, and a bad row is named."""

import csv
import json
from contextlib import closing

import pytest
from pydantic import TypeAdapter

from modules.contracts.errors import GramaryeError
from modules.contracts.pictures import Picture
from modules.contracts.users import OWNER
from modules.conversation.chat import Tool
from modules.extraction.tables.table import ReadOptions
from modules.store.character import Character
from modules.store.chat_export import as_json
from modules.store.chat_pictures import PreparedPicture
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ReplyMetadata, ToolCall, ToolStep
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary
from modules.training import datasets
from modules.training.datasets import read_dataset, saved_chats
from modules.training.encoding import target_replies
from modules.training.samples import Sample

SYSTEM, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?\n\nHere"}
ANSWER = {"role": "assistant", "content": "There."}
SHAREGPT = [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": "There."}]
PARTS = [{"type": "text", "text": "Où?\n"}, {"type": "text", "text": "Here"}]
ROWS = [
    ({"messages": [SYSTEM, ASK, ANSWER], "text": "<s>"}, "in OpenAI's format"),
    ({"messages": [SYSTEM | {"role": "developer"}, ASK | {"content": PARTS}, ANSWER]}, "in OpenAI's format"),
    ({"conversations": SHAREGPT, "system": "Be brief."}, "in ShareGPT's format"),
    ({"Instruction": "Où?", "Input": "Here", "Output": "There.", "System": "Be brief."}, "in Alpaca's format"),
    ({"prompt": ASK["content"], "completion": " There.", "system": "Be brief."}, "as pairs of prompt and completion"),
]


def write_rows(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            cells = ([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def checked(dataset):
    adapter = TypeAdapter(Sample)
    assert [adapter.validate_json(adapter.dump_json(sample)) for sample in dataset.samples] == dataset.samples
    return dataset


def read_rows(tmp_path, *rows, name="data.jsonl"):
    return checked(read_dataset(write_rows(tmp_path / name, rows)))


def learnt(sample):
    return [sample.messages[index]["content"] for index in target_replies(sample.messages)]


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "data.csv", "data.txt"])
@pytest.mark.parametrize(("row", "kind"), ROWS)
def test_every_format_gives_the_same_chat(tmp_path, row, kind, name):
    dataset = read_rows(tmp_path, row, row, name=name)
    assert [sample.messages for sample in dataset.samples] == [[SYSTEM, ASK, ANSWER]] * 2
    assert (dataset.description, dataset.notes) == (f"2 chats {kind}", [])


@pytest.mark.parametrize("document", [[ASK, ANSWER], {"messages": [ASK, ANSWER]}])
def test_a_file_may_be_one_chat(tmp_path, document):
    (tmp_path / "chat.json").write_text(json.dumps(document, indent=2))
    assert [sample.messages for sample in read_dataset(tmp_path / "chat.json").samples] == [[ASK, ANSWER]]


def test_tools_and_calls_take_the_form_that_templates_read(tmp_path):
    function, call = {"name": "look", "parameters": {"type": "object"}}, {"name": "look", "arguments": '{"at": 1}'}
    openai = [ASK, {"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": {"a": 2}}]
    legacy = [ASK, {"role": "assistant", "function_call": call}, {"role": "function", "content": '{"a": 2}'}]
    sharegpt = [ASK, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": '{"a": 2}'}]
    dataset = read_rows(
        tmp_path,
        {"messages": openai, "tools": [{"type": "function", "function": function}]},
        {"messages": legacy, "functions": [function]},
        {"messages": sharegpt, "tools": json.dumps([function])},
    )
    made = {"id": "call_2_1", "type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    result = {"role": "tool", "content": '{"a": 2}', "tool_call_id": "call_2_1"}
    expected = [ASK, {"role": "assistant", "content": "", "tool_calls": [made]}, result]
    assert [(s.messages, s.tools) for s in dataset.samples] == [(expected, [Tool("look", "", {"type": "object"})])] * 3


def test_weights_and_thoughts_are_kept(tmp_path):
    thinking = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    (weighted,) = read_rows(tmp_path, {"messages": [ASK, ANSWER | {"weight": 0}, ASK, thinking]}).samples
    (paired,) = read_rows(tmp_path, {"prompt": [ASK, ANSWER, ASK], "completion": [thinking]}).samples
    assert weighted == paired
    assert (learnt(paired), paired.messages[-1]["reasoning_content"]) == (["Yes."], "Hm.")


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("[{'role'", "cannot be read as JSON"),
        (None, "not a list"),
        ([ASK], "no message of the assistant"),
        ([ASK | {"content": None}, ANSWER], "user's message is empty"),
        ([ASK, "Yes"], "Message 2: It is not an object"),
        ([ASK, {"role": "narrator", "content": "x"}], "Message 2: Its role 'narrator' is unknown"),
        ([ASK, {"role": "assistant", "text": "x"}], "It has no content"),
        ([ASK | {"content": [{"type": "image_url"}]}, ANSWER], "'image_url' has no text"),
        ([ASK, ANSWER | {"weight": 0.5}], "weight is '0.5'"),
        ([ASK, ANSWER | {"tool_calls": [{"name": "f", "arguments": '{"a": "\\ud800"}'}]}], "arguments of 'f' cannot"),
        ([ASK, ANSWER | {"tool_calls": [{"function": 3}]}], "A tool call has no name"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, messages, problem):
    with pytest.raises(GramaryeError, match=rf"^data\.jsonl, line 2: .*{problem}"):
        read_rows(tmp_path, {"messages": [ASK, ANSWER]}, {"messages": messages})


def test_several_bad_rows_are_named_at_once(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}\n\n' + "{oops\n" * 7)
    with pytest.raises(GramaryeError, match=r"(?s)line 3: It is not valid JSON.*line 7: .*\n2 more cannot"):
        read_dataset(tmp_path / "data.jsonl")


def test_rows_with_nothing_to_learn_are_counted(tmp_path):
    dataset = read_rows(tmp_path, *({"question": "Sum?", "answer": answer} for answer in (0, "", None)))
    assert list(map(learnt, dataset.samples)) == [["0"]]
    assert dataset.notes == ["Skipped, since there is no reply or text to learn (data.jsonl, line 2, and 1 more)."]
    with pytest.raises(GramaryeError, match=r"data\.jsonl has nothing to learn"):
        read_rows(tmp_path, {"text": " "})


@pytest.mark.parametrize(
    "row",
    [{"text": "Rain in Oslo", "city": "Oslo"}, {"review": "Fine", "stars": 3}, {"input": "a", "output": {"b": 1}}],
)
def test_extraction_examples_need_a_schema(tmp_path, row):
    with pytest.raises(GramaryeError, match=r"[Aa]dd --schema"):
        read_rows(tmp_path, row)


def test_a_folder_gives_its_tables_and_its_texts(tmp_path):
    (tmp_path / "more").mkdir()
    write_rows(tmp_path / "more" / "a.jsonl", [{"text": "One.", "id": 1, "source_url": "x"}])
    write_rows(tmp_path / "b.csv", [{"prompt": "Why?", "completion": "So."}])
    (tmp_path / "c.md").write_bytes("# Café, bar\r\n\r\n[a](b), c\r\n".encode("utf-16"))
    (tmp_path / "README.md").write_text("About the data.")
    (tmp_path / "d.png").write_bytes(b"\x89PNG\0")
    dataset = checked(read_dataset(tmp_path))
    places = [("b.csv, line 2", ""), ("c.md", "# Café, bar\n\n[a](b), c\n"), ("more/a.jsonl, line 1", "One.")]
    assert [(sample.place, sample.text) for sample in dataset.samples] == places
    assert dataset.description == "1 chat as pairs of prompt and completion and 2 texts"
    assert dataset.notes == ["Skipped as hidden, linked or no data: 'd.png', 'README.md'."]
    for name, problem in [("d.png", "it is a picture"), ("none.txt", "No such file")]:
        with pytest.raises(GramaryeError, match=f"{name} cannot be used: {problem}"):
            read_dataset(tmp_path / name)


def test_prose_that_names_columns_is_no_table(tmp_path):
    (tmp_path / "notes.txt").write_text(text := "The roles are system, user, assistant, and tool.\nEach has text.\n")
    assert [sample.text for sample in read_dataset(tmp_path / "notes.txt").samples] == [text]


def test_a_web_page_is_one_text(tmp_path):
    (tmp_path / "page.html").write_text("<!doctype html><html><body><p>One <b>two</b>.</p></body></html>")
    (sample,) = read_dataset(tmp_path / "page.html").samples
    assert (sample.place, sample.text.strip()) == ("page.html", "One two.")


@pytest.mark.parametrize(("limit", "value"), [("MAX_SAMPLES", 2), ("MAX_CHARACTERS", 25)])
def test_too_much_data_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(datasets, limit, value)
    with pytest.raises(GramaryeError, match="line 3, the data passes the limit"):
        read_rows(tmp_path, *[{"text": "0123456789"}] * 4)


@pytest.fixture
def store(tmp_path):
    with closing(Database(UserData(tmp_path).database)) as database:
        yield ChatStore(database, OWNER)


def save(store, *bodies, **setup):
    with store.create(ChatSetup(**setup)) as tree:
        tree.add(None, *bodies)
        tree.rename("Mine")
        return tree.summary.id


def test_a_saved_chat_gives_its_shown_branch_as_its_export_does(tmp_path, store):
    question = MessageBody("user", "Sum it.", attachments=(Attachment("a.txt", "1 2"),))
    chat_id = save(
        store, MessageBody("assistant", "Hi."), question, MessageBody("assistant", "4"), system_prompt="Add."
    )
    with store.open(chat_id) as tree:
        tree.add(tree.read().messages[1].id, MessageBody("assistant", "3", reasoning="1 + 2"))
        (tmp_path / "chat.json").write_bytes(as_json(tree))
    save(ChatStore(store.database, "user:ann"), question, MessageBody("assistant", "Private."))
    for dataset in (saved_chats(UserData(tmp_path)), read_dataset(tmp_path / "chat.json")):
        (sample,) = checked(dataset).samples
        assert sample.messages == [
            {"role": "system", "content": "Add."},
            {"role": "user", "content": '<file name="a.txt">\n1 2\n</file>\n\nSum it.'},
            {"role": "assistant", "content": "3", "reasoning_content": "1 + 2"},
        ]


def test_a_chat_is_learnt_up_to_its_first_picture(tmp_path, store):
    store.pictures.put([picture := PreparedPicture(Picture(bytes(3 * 2**20), 1, 1), b"")])
    shown = MessageBody("user", "And this?", attachments=(Attachment("a.png", "", (picture.saved_as("a.png"),)),))
    said = [MessageBody("user", "Hi."), MessageBody("assistant", "Hello."), shown, MessageBody("assistant", "A cat.")]
    with store.open(save(store, *said)) as tree:
        (tmp_path / "chat.json").write_bytes(as_json(tree))
    for dataset in (saved_chats(UserData(tmp_path)), read_dataset(tmp_path / "chat.json")):
        assert [message["content"] for message in dataset.samples[0].messages] == ["Hi.", "Hello."]
        assert "only up to its first picture" in str(dataset)


def test_only_replies_that_ended_well_are_learnt(tmp_path, store):
    step = ToolStep("Wait.", (ToolCall("1", "clock", "{}", "done", "noon"),))
    endings = [{"state": "stopped"}, {"state": "failed"}, {"reached_limit": True}, {"constraint": "incomplete"}]
    replies = [MessageBody("assistant", "Half", facts=ReplyMetadata(**facts)) for facts in endings]
    replies += [MessageBody("assistant", text, steps=(step,), facts=ReplyMetadata()) for text in ("", "Noon.")]
    replies += [MessageBody("assistant", text) for text in ("", "Edited.")]
    save(store, *(body for reply in replies for body in (MessageBody("user", "Time?"), reply)))
    unanswered = save(store, MessageBody("user", "Hello?"))
    dataset = checked(saved_chats(UserData(tmp_path)))
    assert list(map(learnt, dataset.samples)) == [["Noon.", "Edited."]]
    assert [note.split()[0] for note in dataset.notes] == ["A", "Tool", "Skipped,"]
    with pytest.raises(GramaryeError, match="No saved chat has a finished reply"):
        saved_chats(UserData(tmp_path), chat_ids=[unanswered])


def test_a_character_becomes_the_system_prompt(tmp_path, store):
    CharacterLibrary(UserData(tmp_path).characters).save("Mira", Character("Mira", description="{{char}} sails."))
    bodies = [MessageBody("assistant", "Ahoy."), MessageBody("user", "Where to?"), MessageBody("assistant", "West.")]
    save(store, *bodies, mode="chat-instruct", character="Mira", system_prompt="Be {{char}}.")
    (sample,) = saved_chats(UserData(tmp_path)).samples
    assert [m["content"] for m in sample.messages] == ["Mira sails.\n\nBe Mira.", "Ahoy.", "Where to?", "West."]
    assert learnt(sample) == ["West."]


def test_the_options_that_notes_name_apply_to_tables_and_texts(tmp_path):
    (table := tmp_path / "pairs.txt").write_bytes("old|older\nprompt|completion\nČí?|Řeka".encode("iso8859_2"))
    (sample,) = read_dataset(table, ReadOptions("iso8859_2", "|", header_row=2)).samples
    assert [message["content"] for message in sample.messages] == ["Čí?", "Řeka"]
    (text := tmp_path / "story.txt").write_bytes("Žluťoučký".encode("iso8859_2"))
    dataset = read_dataset(text, ReadOptions("iso8859_2"))
    assert (dataset.samples[0].text, dataset.notes) == ("Žluťoučký", [])
