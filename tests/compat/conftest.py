from contextlib import closing

import pytest

from modules.contracts.users import OWNER
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.store.paths import UserData


@pytest.fixture
def data(tmp_path):
    return UserData(tmp_path / "data")


@pytest.fixture
def store(data):
    with closing(Database(data.database)) as database:
        yield ChatStore(database, OWNER)
