import json
from datetime import UTC, datetime

import pytest

from modules.cli.main import main
from modules.compat.chat_files import MAX_MESSAGES
from modules.contracts.errors import GramaryeError
from modules.store.chat_records import Attachment
from modules.store.profiles import CharacterLibrary
from tests.support.cards import SAMPLES
from tests.support.chats import import_chat

HEADER = {"user_name": "unused", "character_name": "unused", "chat_metadata": {}}
SAMPLE = (SAMPLES / "st_chat.jsonl").read_text()


def mira(text, **fields):
    return {"name": "Mira", "is_user": False, "mes": text, **fields}


def sam(text, **fields):
    return {"name": "Sam", "is_user": True, "mes": text, **fields}


@pytest.fixture
def upload(store):
    def run(*lines):
        data = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode()
        return store.read(import_chat(store, "Mira - 2026-03-01@10h00m00s.jsonl", data))

    return run


def versions(store, chat):
    with store.open(chat.summary.id) as tree:
        texts = {message.id: message.body.content for message in tree.all_messages()}
    return [[texts[each] + "*" * (each == shown.id) for each in shown.version_ids] for shown in chat.messages]


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", " \r")])
def test_swipes_become_versions(store, encoding, line_end):
    chat = store.read(import_chat(store, "Storm.JSONL", SAMPLE.replace("\n", line_end).encode(encoding)))
    assert versions(store, chat) == [["Come in.*"], ["Thanks.*"], ["Sit.", "Tea?*"]]
    assert [message.body.role for message in chat.messages] == ["assistant", "user", "assistant"]
    assert (chat.summary.title, chat.summary.setup.mode, chat.summary.setup.character) == ("Storm", "chat", "Mira")
    assert chat.messages[0].body.created_at == datetime(2026, 3, 1, 10).timestamp()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"swipes": ["Before the edit", "A"], "swipe_id": 0}, ["B*", "A"]),
        ({"swipes": ["A"], "swipe_id": 1}, ["A", "B*"]),
        ({"swipes": [None, "B", "Hi, {{user}}"]}, ["B*", "Hi, Sam"]),
    ],
)
def test_the_chat_goes_on_under_the_swipe_in_view(upload, store, fields, expected):
    chat = upload(HEADER, mira("B", **fields), sam("Next\u2028line"))
    assert versions(store, chat) == [expected, ["Next\u2028line*"]]
    assert (chat.summary.title, chat.summary.setup.character) == ("Next line", "Mira")


def test_what_the_model_did_not_see_is_folded_away(upload):
    files = {"file": {"name": "a.txt", "text": "Tides"}, "media": [{"url": "/user/images/map.png"}]}
    extra = {"reasoning": "Hm", "model": "m"}
    chat = upload(
        HEADER,
        sam("Secret", is_system=True),
        sam("Look", extra=files, send_date=1772359200000),
        mira("Yes", extra=extra, send_date="2026-03-01T10:05:00.000Z"),
    )
    question, reply = (message.body for message in chat.messages)
    assert (question.attachments, question.created_at) == ((Attachment("a.txt", "Tides"),), 1772359200)
    assert (reply.content, reply.reasoning) == ("Yes", "Hidden message of Sam: Secret\n\nHm")
    assert (reply.facts.model, reply.facts.warnings) == ("m", ("The file map.png was not imported.",))
    assert reply.created_at == datetime(2026, 3, 1, 10, 5, tzinfo=UTC).timestamp()


def test_in_a_group_each_reply_names_its_speaker(upload):
    chat = upload(mira("Hi"), mira("Ho", name="Bo"), sam("Hey"))
    assert [message.body.content for message in chat.messages] == ["Mira: Hi", "Bo: Ho", "Hey"]
    assert chat.summary.setup.character == ""


def test_a_guest_or_another_spelling_makes_no_group(upload):
    chat = upload({"character_name": "Mira"}, mira("Hi", name="MIRA "), mira("Ho", name="Bo"))
    assert [message.body.content for message in chat.messages] == ["Hi", "Bo: Ho"]
    assert chat.summary.setup.character == "Mira"


BAD_CHATS = {
    "is empty": " \n",
    "no messages": json.dumps(HEADER),
    "not valid JSON.*line 4": SAMPLE.rstrip()[:-5],
    "message 4 has no text": SAMPLE + "\n[]",
    "not a chat of SillyTavern": '{"text": "a"}\n{"text": "b"}',
    "limit of 50,000": json.dumps(mira("a", swipes=["b"] * MAX_MESSAGES)),
}


@pytest.mark.parametrize("words", BAD_CHATS)
@pytest.mark.slow
def test_a_refusal_gives_the_cause(store, words):
    with pytest.raises(GramaryeError, match=f"a.jsonl cannot be used: .*{words}"):
        import_chat(store, "a.jsonl", BAD_CHATS[words].encode())


@pytest.mark.parametrize("card", ["mira.charx", "mira.webp"])
def test_the_command_imports_cards_and_their_chats_once(tmp_path, data, store, card):
    user = tmp_path / "SillyTavern" / "data" / "default-user"
    for name, folder in {card: "characters", "st_chat.jsonl": "chats/mira"}.items():
        (user / folder).mkdir(parents=True)
        (user / folder / name).write_bytes((SAMPLES / name).read_bytes())
    for _ in range(2):
        assert main(["import", str(tmp_path / "SillyTavern"), "--user-data-dir", str(data.root)]) == 0
    library, [summary] = CharacterLibrary(data.characters), store.search("", 9)
    assert library.names() == list(library.pictures()) == [summary.setup.character] == ["mira"]
    assert versions(store, store.read(summary.id))[-1] == ["Sit.", "Tea?*"]
