import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from modules.contracts.errors import GramaryeError
from modules.store.chat_export import as_json
from modules.store.chat_records import Attachment, ChatDraft, ChatSetup, MessageBody, ReplyMetadata
from modules.store.chats import KEPT_DAYS, ChatStore, ChatTrash
from modules.store.database import MIGRATIONS, Database, Preferences


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "chats.db")) as opened:
        yield opened


def new_chat(store, *texts, title="Title"):
    with store.create(ChatSetup()) as tree:
        tree.add(None, *(MessageBody("user", text) for text in texts))
        tree.rename(title)
        return tree.summary.id


def texts(chat):
    return [message.body.content for message in chat.messages]


def test_each_version_keeps_what_followed_it(database):
    store = ChatStore(database, "ann")
    with store.open(new_chat(store, "a", "b", "c")) as tree:
        first, second, _ = tree.read().messages
        body = MessageBody("assistant", "B\0", "hm", (Attachment("f", "é"),), ReplyMetadata(warnings=("w",)))
        other = tree.add(first.id, body)
        assert [message.body for message in tree.read().messages] == [first.body, body]
        assert tree.read().messages[1].version_ids == (second.id, other)
        tree.choose(second.id)
        assert texts(tree.read()) == ["a", "b", "c"]
        tree.remove(second)
        assert texts(tree.read()) == ["a", "B\0"]
        assert len(tree.all_messages()) == 2


def test_a_very_long_chat_can_be_cut_and_deleted(database):
    store = ChatStore(database, "ann")
    chat_id = new_chat(store, *map(str, range(3000)))
    with store.open(chat_id) as tree:
        tree.remove(tree.read().messages[1500])
    assert len(store.read(chat_id).messages) == 1500
    store.delete(chat_id)
    ChatTrash(store).erase_chat(chat_id)
    with database.transaction() as connection:
        assert connection.execute("SELECT count(*) FROM messages").fetchone()[0] == 0


def test_deleted_messages_come_back_in_any_order_beside_what_replaced_them(database):
    trash = ChatTrash(store := ChatStore(database, "ann"))
    with store.open(chat_id := new_chat(store, "a", "b", "secret")) as tree:
        first, second, third = tree.read().messages
        earlier, _ = tree.remove(third), tree.remove(second)
        tree.add(first.id, MessageBody("user", "new"))
        assert b"secret" not in as_json(tree)
    assert ({item.beginning for item in trash.items(9)}, store.search("secret", 9)) == ({"b", "secret"}, [])
    trash.restore_messages(chat_id, earlier)
    chat = store.read(chat_id)
    assert (texts(chat), len(chat.messages[1].version_ids), trash.items(9)) == (["a", "b", "secret"], 2, [])

    with store.open(chat_id) as tree:
        earlier, later = tree.remove(third), tree.remove(second)
    trash.erase_messages(chat_id, later)
    with pytest.raises(GramaryeError, match="no longer"):
        trash.restore_messages(chat_id, earlier)
    assert texts(store.read(chat_id)) == ["a", "new"]


def test_a_deleted_chat_is_restored_by_its_user_alone(database):
    ann, bob = ChatStore(database, "ann"), ChatStore(database, "bob")
    ann.delete(chat_id := new_chat(ann, "a"))
    ChatTrash(bob).erase_chat(chat_id)
    with pytest.raises(GramaryeError, match="no longer"):
        ChatTrash(bob).restore_chat(chat_id)
    assert (ann.find(chat_id), ann.search("", 9), ChatTrash(bob).items(9)) == (None, [], [])
    ChatTrash(ann).restore_chat(chat_id)
    ChatTrash(ann).erase_chat(chat_id)
    assert texts(ann.read(chat_id)) == ["a"]


def test_only_what_was_deleted_or_never_used_expires(database):
    store = ChatStore(database, "ann")
    store.delete(new_chat(store, "deleted"))
    with store.open(new_chat(store, "kept", "deleted")) as tree:
        tree.remove(tree.read().messages[1])
    for draft in (ChatDraft("unsent"), ChatDraft()):
        with store.create(ChatSetup()) as tree:
            tree.save_draft(draft)
    assert len(ChatTrash(store).items(9)) == 2
    with database.transaction() as connection:
        age = {"age": KEPT_DAYS * 86400 + 60}
        connection.execute("UPDATE chats SET updated_at = updated_at - :age, deleted_at = deleted_at - :age", age)
        connection.execute("UPDATE messages SET deleted_at = deleted_at - :age", age)
        new_chat(store, "new")
        assert [row["content"] for row in connection.execute("SELECT * FROM messages")] == ["kept", "new"]
        assert connection.execute("SELECT count(*) FROM chats").fetchone()[0] == len(store.search("", 9)) == 3


def test_a_file_of_version_1_opens_whole(database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "chats.db")) as connection:
        connection.executescript(Path(__file__).with_name("version_1.sql").read_text(encoding="utf-8"))
    ann, bob = ChatStore(database, "owner"), ChatStore(database, "user:bob")
    draft, saved = ann.search("", 9)
    with ann.open(saved.id) as tree:
        question, answer = tree.read().messages
        assert (saved.title, saved.setup) == ("Größe", ChatSetup("chat", "Ada", "Me", "Be brief."))
        assert (question.body.attachments, answer.body.facts.model) == ((Attachment("a.txt", "sent"),), "m")
        assert [message.body.content for message in tree.all_messages()] == ["Q", "A", "Later", "B"]
        assert (answer.body.content, tree.draft()) == ("B", ChatDraft())
        ChatTrash(ann).restore_messages(saved.id, tree.remove(question))
        assert tree.read().messages == [question, answer]
    with ann.open(draft.id) as tree:
        assert tree.draft() == ChatDraft("", (Attachment("unsent.txt", "süß"),))
    assert (Preferences(database, "owner").read(), ChatTrash(ann).items(9)) == ({"mode": "chat"}, [])
    assert [texts(bob.read(chat.id)) for chat in bob.search("", 9)] == [["Mine"]]


def test_a_user_reaches_only_their_own(database):
    ann, bob = ChatStore(database, "ann"), ChatStore(database, "bob")
    chat_id = new_chat(ann, "canary-41")
    message = ann.read(chat_id).messages[0]
    Preferences(database, "ann").write({"mode": "chat"})
    bob.delete(chat_id)
    with bob.open(new_chat(bob, "mine")) as tree:
        tree.update_message(message.id, MessageBody("user", "changed"))
        tree.remove(message)
        tree.take_back(message)
        tree.erase(message)
    with pytest.raises(GramaryeError, match="deleted"):
        bob.read(chat_id)
    assert (bob.search("canary", 10), Preferences(database, "bob").read()) == ([], {})
    assert texts(ann.read(chat_id)) == ["canary-41"]


@pytest.mark.parametrize(("words", "count"), [("", 2), ("STRASSE", 1), ("50%", 1), ("%", 1), ("_", 0), ("' OR 1", 0)])
def test_search_takes_its_words_as_they_are(database, words, count):
    store = ChatStore(database, "ann")
    new_chat(store, "Straße")
    new_chat(store, "x", title="50% off")
    assert len(store.search(words, 10)) == count


def test_a_failed_change_leaves_nothing_behind(database):
    store = ChatStore(database, "ann")
    chat_id = new_chat(store, "a")
    with pytest.raises(GramaryeError), store.open(chat_id) as tree:
        tree.add(tree.add(None, MessageBody("user", "b")) + 100, MessageBody("user", "orphan"))
    assert texts(store.read(chat_id)) == ["a"]


def test_a_migration_is_whole_or_not_at_all(database, tmp_path):
    chat_id, path = new_chat(ChatStore(database, "ann"), "a"), tmp_path / "chats.db"
    database.close()
    with pytest.raises(GramaryeError, match="no such table"):
        ChatStore(Database(path, [*MIGRATIONS, ("DELETE FROM messages", "DROP TABLE missing")]), "ann").read(chat_id)
    with closing(Database(path, [*MIGRATIONS, ("CREATE TABLE later (x)",)])) as newer:
        assert texts(ChatStore(newer, "ann").read(chat_id)) == ["a"]
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    before = path.read_bytes()
    with pytest.raises(GramaryeError, match="Update Gramarye"):
        ChatStore(database, "ann").read(chat_id)
    assert path.read_bytes() == before


def test_a_damaged_file_is_reported_and_left_alone(database, tmp_path):
    (tmp_path / "chats.db").write_bytes(b"not a database" * 100)
    with pytest.raises(GramaryeError, match=r"chats\.db cannot be used: file is not a database"):
        Preferences(database, "ann").write({"mode": "chat"})
    assert (tmp_path / "chats.db").read_bytes() == b"not a database" * 100
