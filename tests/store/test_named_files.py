from pathlib import Path

import pytest

from modules.contracts.errors import GramaryeError
from modules.store.named_files import (
    find_named,
    list_named,
    list_removed,
    remove_named,
    replace_named,
    restore_named,
    safe_file_name,
    save_named,
)
from modules.store.presets import read_preset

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


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b", "a\\b", "/root", ".hidden", "end.", "C:x", "nul", "a\0", "é" * 200]
)
def test_no_name_is_saved_outside_its_folder_and_each_can_be_made_fit(tmp_path, name):
    with pytest.raises(GramaryeError, match="cannot be a file's name"):
        save_named(tmp_path / "folder", name, (".txt",), b"", Path.read_bytes)
    assert list(tmp_path.iterdir()) == []
    assert save_named(tmp_path, safe_file_name(name), (".txt",), b"", Path.read_bytes).parent == tmp_path


def test_a_damaged_file_is_not_replaced_and_a_removed_one_is_kept(tmp_path):
    (tmp_path / "mine.YML").write_bytes(b"top_k: [")
    with pytest.raises(GramaryeError, match=r"not valid YAML.*left as it is"):
        save_named(tmp_path, "mine", (".yaml", ".yml"), b"top_k: 1", read_preset)
    remove_named(tmp_path / "mine.YML")
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"top_k: ["]
    assert list_named(tmp_path, (".yml",)) == []


def test_a_name_in_another_case_replaces_the_file_and_every_version_can_be_restored(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("*.txt")}

    for name, data in [("pets", b"cat"), ("PETS", b"dog"), ("Pets", b"dog")]:
        assert replace_named(tmp_path, name, (".txt",), data, Path.read_bytes).name == "pets.txt"
    [cat] = list_removed(tmp_path)
    restore_named(tmp_path, cat.id)
    assert files() == {"pets.txt": b"cat"}
    for gone in (cat.id, "../pets.txt"):
        with pytest.raises(GramaryeError, match="no longer"):
            restore_named(tmp_path, gone)
    restore_named(tmp_path, list_removed(tmp_path)[0].id)
    assert files() == {"pets.txt": b"dog"}


def test_of_two_files_that_differ_only_by_case_each_keeps_its_name(tmp_path):
    for name in ("PETS", "pets"):
        (tmp_path / f"{name}.txt").write_text(name)
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("This file system cannot hold both.")
    replace_named(tmp_path, "pets", (".txt",), b"new", Path.read_bytes)
    remove_named(tmp_path / "pets.txt")
    restore_named(tmp_path, list_removed(tmp_path)[0].id)
    assert [(tmp_path / f"{name}.txt").read_text() for name in ("PETS", "pets")] == ["PETS", "new"]
