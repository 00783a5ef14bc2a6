from contextlib import closing

import pytest

from modules.contracts.errors import GramaryeError
from modules.store.chat_records import ChatSetup, MessageBody
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.webui.chat import session


@pytest.fixture
def tree(tmp_path):
    """With three exchanges."""
    with closing(Database(tmp_path / "chats.db")) as database, ChatStore(database, "ann").create(ChatSetup()) as tree:
        for number in "123":
            session.append(tree, tree.read().last_id, MessageBody("user", f"Q{number}"), answer(f"A{number}"))
        yield tree


def answer(text):
    return MessageBody("assistant", text)


def shown(tree):
    return " ".join(message.body.content for message in tree.read().messages)


def take_back(tree):
    return session.take_back(tree, str(tree.read().last_id)).content


def test_taking_back_a_regenerated_turn_keeps_every_version(tree):
    question = tree.read().messages[0]
    tree.add(question.id, answer("other"))
    assert (take_back(tree), shown(tree), len(tree.all_messages())) == ("Q1", "", 7)
    new_id = session.append(tree, None, MessageBody("user", "new"))
    assert (shown(tree), tree.read().taken_back_id) == ("new", None)
    session.swipe(tree, str(new_id), -1)
    assert shown(tree) == "Q1 other"
    session.swipe(tree, str(tree.read().last_id), -1)
    assert shown(tree) == "Q1 A1 Q2 A2 Q3 A3"


def test_taking_back_an_edited_turn_steps_back_and_can_be_undone(tree):
    session.edit(tree, str(tree.read().messages[4].id), "edited")
    assert (take_back(tree), shown(tree)) == ("edited", "Q1 A1 Q2 A2")
    stale_id = str(tree.read().taken_back_id)
    assert (take_back(tree), shown(tree)) == ("Q2", "Q1 A1")
    with pytest.raises(GramaryeError, match="another tab"):
        session.bring_back(tree, stale_id)
    assert [session.bring_back(tree, str(tree.read().taken_back_id)).content for _ in range(2)] == ["Q2", "edited"]
    assert shown(tree) == "Q1 A1 Q2 A2 edited A3"
