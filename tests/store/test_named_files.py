import pytest

from modules.contracts.errors import GramaryeError
from modules.store.named_files import find_named, list_named

SUFFIXES = (".yml", ".json")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "cards [old]"
    (folder / "inner.yml").mkdir(parents=True)
    for name in ("ann.json", "ann.yml", "Dr. Bo.JSON", "notes.txt", ".hidden.yml", "../canary.yml", "inner.yml/a.yml"):
        (folder / name).touch()
    return folder


def test_names_are_listed_once_without_endings(folder):
    assert list_named(folder, SUFFIXES) == ["ann", "Dr. Bo"]
    assert list_named(folder / "missing", SUFFIXES) == []


@pytest.mark.parametrize(("name", "file"), [("ann", "ann.yml"), ("ann.json", "ann.json"), ("Dr. Bo", "Dr. Bo.JSON")])
def test_the_earliest_ending_wins_unless_one_is_given(folder, name, file):
    assert find_named(folder, name, SUFFIXES, "card") == folder / file


def test_no_other_file_can_be_named(folder):
    outside = ["../canary", "..\\canary", str(folder.parent / "canary.yml")]
    for name in [*outside, "inner", "inner.yml/a", "notes.txt", ".hidden", "*", "", "ann\0", "a" * 5000]:
        with pytest.raises(GramaryeError, match=r"no card named .{,110}\. Choose from ann, Dr\. Bo\."):
            find_named(folder, name, SUFFIXES, "card")
