import pytest

from modules.contracts.errors import GramaryeError
from modules.store.drafts import MAX_DRAFT_CHARACTERS, MAX_DRAFTS, UnsavedDraft, UnsavedDrafts


@pytest.fixture
def drafts(tmp_path):
    return UnsavedDrafts(tmp_path)


def keep(drafts, text, key=""):
    return drafts.keep(UnsavedDraft(text=text), key)


def texts(drafts):
    return [listed.draft.text for listed in drafts.all()]


def test_each_window_has_one_draft_and_no_text_is_kept_twice(drafts):
    assert [keep(drafts, *each) for each in [("a", "one"), ("b", "two"), ("ab", "one"), ("b", "three")]] == [1, 1, 1, 0]
    assert texts(drafts) == ["ab", "b"]
    assert drafts.read(drafts.all()[1].id).text == "b"
    drafts.discard("abc", "one")
    assert texts(drafts) == ["b"]


def test_a_text_that_was_set_aside_outlasts_the_window_that_wrote_it(drafts):
    for text, key in [("first", "window"), ("first", ""), ("second", "window")]:
        keep(drafts, text, key)
    assert texts(drafts) == ["second", "first"]


def test_the_limits_hold_and_a_damaged_draft_hides_no_other(drafts, tmp_path):
    for number in range(MAX_DRAFTS + 1):
        keep(drafts, str(number))
    with pytest.raises(GramaryeError, match="more than"):
        keep(drafts, "a" * (MAX_DRAFT_CHARACTERS + 1))
    with pytest.raises(GramaryeError, match="changed or saved"):
        drafts.read("../*")
    max(tmp_path.rglob("*.json")).write_text("{")
    assert texts(drafts) == [str(number) for number in range(MAX_DRAFTS - 1, 0, -1)]
