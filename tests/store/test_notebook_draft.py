from contextlib import closing

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.users import OWNER
from modules.store.database import Database, Preferences
from modules.store.drafts import (
    DraftVersion,
    GeneratedSpan,
    NotebookDraft,
    NotebookDraftStore,
    UnsavedDraft,
    UnsavedDrafts,
)
from modules.store.prompts import MAX_PROMPT_CHARACTERS, PromptLibrary


@pytest.fixture
def store(tmp_path):
    with closing(Database(tmp_path / "test.db")) as database:
        yield NotebookDraftStore(
            Preferences(database, OWNER), PromptLibrary(tmp_path / "prompts"), UnsavedDrafts(tmp_path)
        )


def write(store, text, stamp, basis=None):
    return store.write(NotebookDraft(text=text, stamp=stamp), basis and DraftVersion(*basis))


def test_a_draft_is_there_after_the_database_is_opened_again(store):
    draft = NotebookDraft(
        text="\n a\t \n", name="n", passage=GeneratedSpan(match=1, start=2, end=3, is_open=True), stamp=(1, 1)
    )
    assert store.read() is None
    store.write(draft, None)
    store.preferences.database.close()
    assert store.read() == draft


def test_a_late_or_too_long_draft_does_not_replace_a_good_one(store):
    write(store, "new", (1, 2))
    write(store, "old", (1, 1))
    with pytest.raises(GramaryeError, match="limit"):
        write(store, "a" * (MAX_PROMPT_CHARACTERS + 1), (1, 3))
    assert store.read().text == "new"


def test_a_text_that_a_window_never_saw_is_kept_as_one_draft_for_each_window(store):
    write(store, "laptop", (1, 1))
    assert not write(store, "laptop, phone", (2, 1), basis=(1, 1))
    for count in (2, 3):
        assert write(store, f"laptop {count}", (1, count))
        assert write(store, f"phone {count}", (2, count), basis=(1, 1))
    assert [listed.draft.text for listed in store.unsaved.all()] == ["laptop 3", "phone 2"]
    assert store.read().text == "phone 3"


def test_only_a_text_that_is_in_no_prompt_is_set_aside(store):
    store.prompts.save("story", "Once")
    for text in ("Once", " \n", "Once upon"):
        store.keep_unsaved(UnsavedDraft(text=text, name="story"))
    assert [listed.draft.text for listed in store.unsaved.all()] == ["Once upon"]
