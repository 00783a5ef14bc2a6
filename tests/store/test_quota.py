"""What a guest can store, through the stores that the page uses."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.users import OWNER, Identity
from modules.store.chat_records import Attachment, ChatSetup, MessageBody
from modules.store.chats import ChatStore, ChatTrash
from modules.store.database import MeteredDatabase, Preferences
from modules.store.paths import REMOVED_FOLDER, UserData
from modules.store.profiles import ProfileHistory
from modules.store.prompts import PromptLibrary
from modules.store.quota import QuotaError, charging
from modules.webui.routes import Quotas

LIMIT = 2**20
LARGE = "x" * 400_000
REFUSAL = "1 MiB that you may store"


@pytest.fixture(params=[Identity("user:bob", "bob"), Identity(OWNER, "ann", "user:zed")], ids=["guest", "former owner"])
def guest(request, tmp_path):
    data, user = UserData(tmp_path), request.param.user
    with closing(MeteredDatabase(data.database)) as database:
        quota, folder = Quotas(LIMIT, data, database).of(request.param), data.of(user).prompts
        with charging(quota):
            yield SimpleNamespace(
                quota=quota,
                chats=ChatStore(database, user),
                settings=Preferences(database, user),
                prompts=PromptLibrary(folder),
                folder=folder,
            )


def add_chat(store, *bodies):
    with store.create(ChatSetup()) as tree:
        tree.add(None, *bodies)
        return tree.summary.id


def erase(store, chat_id):
    store.delete(chat_id)
    ChatTrash(store).erase_chat(chat_id)


def test_chats_settings_and_files_share_one_quota(guest):
    chat_id = add_chat(guest.chats, MessageBody("user", "", attachments=(Attachment("a.txt", LARGE),)))
    guest.prompts.save("first", LARGE)
    with pytest.raises(QuotaError, match=REFUSAL):
        add_chat(guest.chats, MessageBody("user", LARGE))
    with pytest.raises(QuotaError, match=REFUSAL):
        guest.settings.write({"system": LARGE})
    with pytest.raises(GramaryeError, match=REFUSAL):
        guest.prompts.save("second", LARGE)
    assert (guest.settings.read(), [path.name for path in guest.folder.iterdir()]) == ({}, ["first.txt"])

    erase(guest.chats, chat_id)
    for number in range(5):  # Replacing takes no further room.
        guest.settings.write({"system": f"{LARGE}{number}"})
    assert guest.quota.row_bytes() == guest.chats.database.bytes_of(guest.chats.user)


def test_removed_files_give_way_only_when_that_makes_room(guest):
    for name in ("older", "newer"):
        guest.prompts.save(name, LARGE)
        guest.prompts.remove(name)
    with pytest.raises(QuotaError):
        guest.settings.write({"system": LARGE * 3})
    assert len(list((guest.folder / REMOVED_FOLDER).iterdir())) == 2
    guest.prompts.save("third", LARGE)
    assert [path.name.split()[1] for path in (guest.folder / REMOVED_FOLDER).iterdir()] == ["newer.txt"]


def test_earlier_versions_give_way_too(guest):
    guest.folder.mkdir(parents=True)
    history = ProfileHistory(guest.folder)
    for _ in range(4):
        history.save_version("Mira.yaml", LARGE.encode())
    assert len(history.versions("Mira")) == 2


def test_a_guest_far_past_the_quota_can_open_the_page_and_delete(guest):
    with charging(None):
        chat_id = add_chat(guest.chats, MessageBody("user", LARGE * 10))
    with pytest.raises(QuotaError):
        guest.settings.write({"system": "x"})
    add_chat(guest.chats, MessageBody("assistant", "A greeting."))
    with pytest.raises(QuotaError):
        [add_chat(guest.chats, MessageBody("user", "x" * 50_000)) for _ in range(6)]
    erase(guest.chats, chat_id)
    guest.settings.write({"system": LARGE})
    assert guest.settings.read() == {"system": LARGE}


def test_many_tiny_files_count_as_the_blocks_that_they_take(guest):
    guest.settings.write({"system": "x" * (LIMIT - 20_000)})
    with pytest.raises(GramaryeError, match=REFUSAL):
        [guest.prompts.save(str(number), "x") for number in range(5)]
    assert len(guest.prompts.names()) == 4
