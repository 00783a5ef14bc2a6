import json
from dataclasses import replace

import pytest

from modules.contracts.errors import GramaryeError
from modules.store.character import Character, LoreEntry
from modules.store.profiles import CharacterLibrary
from modules.webui.characters.forms import entry_form
from modules.webui.characters.tab import ProfileEditor
from modules.webui.routes import File
from tests.support.cards import SAMPLES, picture, png_card


@pytest.fixture
def editor(tmp_path):
    return ProfileEditor("characters", CharacterLibrary(tmp_path), Character(""))


def saved_entry(editor, entry, **edits):
    row = entry_form(entry).model_dump() | {"original": entry.model_dump_json()} | edits
    return editor.save("", "", json.dumps({"name": "A", "entries": [row]})).profile.lorebook.entries[0]


def test_an_entry_changes_only_where_it_was_edited(editor):
    entry = LoreEntry(keys=["a, b"], secondary_keys=["c"], position="4", id=7, extensions={"case_sensitive": True})
    assert saved_entry(editor, entry, content="New") == entry.model_copy(update={"content": "New"})
    new = saved_entry(editor, entry, keys="x ,/a{1,2}/i,, ", secondary_keys="y", case_sensitive=False, comes_first=True)
    assert (new.keys, new.selective, new.is_case_sensitive, new.comes_first) == (("x", "/a{1,2}/i"), True, False, True)


def test_edits_from_two_places_are_both_kept(editor):
    opened = editor.open(editor.library.import_card("card.png", png_card()))
    editor.library.save("Zoë", replace(opened.profile, greeting="Theirs"))
    form = json.dumps({"name": "Zoë", "greeting": "Mine"})
    with pytest.raises(GramaryeError, match="changed or removed elsewhere"):
        editor.save("Zoë", opened.version, form)
    copy = editor.save_copy("Zoë", form)
    assert [editor.library.read(name).greeting for name in ("Zoë", copy.name)] == ["Theirs", "Mine"]
    assert (copy.profile.extra, editor.library.avatar(copy.name)) == (
        opened.profile.extra,
        editor.library.avatar("Zoë"),
    )


def test_two_cards_of_one_name_are_both_imported(editor):
    files = [File(name, (SAMPLES / name).read_bytes()) for name in ("mira.charx", "mira.webp")]
    assert editor.import_files(files) == (["Mira", "Mira 2"], [])


def test_a_picture_is_imported_with_the_file_of_its_name(editor):
    files = [File("a.JPG", picture("JPEG")), File("b.png", picture()), File("a.yaml", b"name: Ada")]
    names, (problem,) = editor.import_files(files)
    assert (names, list(editor.library.pictures()), problem.startswith("b.png")) == (["Ada"], ["Ada"], True)
