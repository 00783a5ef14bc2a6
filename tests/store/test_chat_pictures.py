"""A picture is stored once for each user, and for as long as anything of theirs could still show it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.pictures import Picture
from modules.store.chat_pictures import PreparedPicture
from modules.store.chat_records import Attachment, ChatDraft, ChatSetup, MessageBody, ToolCall, ToolStep
from modules.store.chats import KEPT_DAYS, ChatStore, ChatTrash
from modules.store.database import MeteredDatabase, Preferences
from modules.store.quota import Quota, QuotaError, charging

RED, BLUE = (PreparedPicture(Picture(letter * 600_000, 4, 3), b"small") for letter in (b"r", b"b"))


@pytest.fixture
def database(tmp_path):
    with closing(MeteredDatabase(tmp_path / "chats.db")) as opened:
        yield opened


def attached(*pictures):
    return tuple(Attachment("a.png", "", (picture.saved_as("a.png"),)) for picture in pictures)


def new_chat(store, *pictures):
    with store.create(ChatSetup()) as tree:
        tree.pictures.put(pictures)
        tree.add(None, *(MessageBody("user", "", attachments=attached(picture)) for picture in pictures))
        tree.rename("Title")
        return tree.summary.id


def stored(database):
    with database.transaction(writes=False) as connection:
        return sorted(
            f"{user} {data[:1].decode()}" for user, data in connection.execute("SELECT user, data FROM pictures")
        )


def erase(store, chat_id):
    store.delete(chat_id)
    ChatTrash(store).erase_chat(chat_id)


def test_a_picture_goes_with_its_users_last_chat(database):
    ann, bob = ChatStore(database, "ann"), ChatStore(database, "bob")
    first, second, _ = new_chat(ann, RED, RED, BLUE), new_chat(ann, RED), new_chat(bob, RED)
    assert stored(database) == ["ann b", "ann r", "bob r"]
    with pytest.raises(GramaryeError, match="not stored here"), bob.create(ChatSetup()) as tree:
        tree.add(None, MessageBody("user", "", attachments=attached(BLUE)))
    erase(ann, first)
    ann.delete(second)
    assert stored(database) == ["ann r", "bob r"]
    ChatTrash(ann).restore_chat(second)
    assert ann.pictures.read(ann.read(second).messages[0].body.pictures[0].digest) == RED.picture
    erase(ann, second)
    assert stored(database) == ["bob r"]


def test_deleted_messages_keep_their_pictures_until_they_are_erased_or_expire(database):
    store = ChatStore(database, "ann")
    with store.open(chat_id := new_chat(store, RED, BLUE)) as tree:
        blue, _ = map(tree.remove, reversed(tree.read().messages))
    assert stored(database) == ["ann b", "ann r"]
    ChatTrash(store).erase_messages(chat_id, blue)
    assert stored(database) == ["ann r"]
    with database.transaction() as connection:
        connection.execute("UPDATE messages SET deleted_at = deleted_at - ?", (KEPT_DAYS * 86400 + 60,))
    new_chat(store)
    assert stored(database) == []


def test_a_draft_keeps_its_pictures_until_they_are_sent_or_removed(database):
    with ChatStore(database, "ann").create(ChatSetup()) as tree:
        tree.pictures.put([RED, BLUE])
        tree.save_draft(ChatDraft("", attached(RED, BLUE)))
        tree.save_draft(ChatDraft("Typed", attached(BLUE, RED)))
        assert (stored(database), tree.draft().attachments) == (["ann b", "ann r"], attached(BLUE, RED))
        tree.add(None, MessageBody("user", "", attachments=attached(RED)))
        tree.save_draft(ChatDraft())
    assert stored(database) == ["ann r"]


def test_a_picture_counts_once_in_the_quota(database):
    store, quota = ChatStore(database, "bob"), Quota(2**20, [], lambda: database.bytes_of("bob"))
    with charging(quota):
        chats = [new_chat(store, RED) for _ in range(3)]
        with pytest.raises(QuotaError):
            new_chat(store, BLUE)
        assert (stored(database), quota.row_bytes()) == (["bob r"], database.bytes_of("bob"))
        for chat_id in chats:
            erase(store, chat_id)
        assert quota.row_bytes() == 0
        new_chat(store, BLUE)


def test_a_file_of_version_2_opens_whole_and_takes_pictures(database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as connection:
        connection.executescript(Path(__file__).with_name("version_2.sql").read_text(encoding="utf-8"))
    store = ChatStore(database, "owner")
    [saved], [deleted] = store.search("", 9), ChatTrash(store).items(9)
    ChatTrash(store).restore_messages(saved.id, deleted.deletion)
    with store.open(saved.id) as tree:
        question, answer, restored = (message.body for message in tree.read().messages)
        assert (saved.title, question.attachments, restored.content) == (
            "Kept",
            (Attachment("a.txt", "sent"),),
            "Deleted",
        )
        assert answer.steps == (ToolStep("Wait.", (ToolCall("1", "clock", "{}", "done", "noon"),)),)
        assert tree.draft() == ChatDraft("unsent", (Attachment("b.txt", "süß"),))
        tree.pictures.put([RED])
        tree.add(tree.read().last_id, MessageBody("user", "", attachments=attached(RED)))
    assert (Preferences(database, "owner").read(), stored(database)) == ({"mode": "chat"}, ["owner r"])
