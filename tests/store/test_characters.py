import io
from dataclasses import replace

import pytest
from PIL import Image

from modules.contracts.errors import GramaryeError
from modules.store.cards import read_card
from modules.store.character import Character, UserPersona
from modules.store.profiles import MAX_VERSIONS, CharacterLibrary, PersonaLibrary
from tests.support.cards import picture, png_card


@pytest.fixture
def library(tmp_path):
    return CharacterLibrary(tmp_path)


def opened(png):
    return Image.open(io.BytesIO(png), formats=["PNG"])


def test_a_name_clash_never_overwrites(library):
    assert [library.add(Character(name)) for name in ("zoë", "../a/b")] == ["zoë", "_a_b"]
    assert [library.import_card("card.png", png_card()) for _ in range(2)] == ["Zoë 2", "Zoë 3"]
    assert (library.read("zoë"), library.read("Zoë 3").name) == (Character("zoë"), "Zoë")


def test_only_the_same_card_gets_the_name_of_a_removed_one(library):
    library.remove(library.import_card("card.png", png_card()))
    assert library.add(Character("zoë", "Somebody else")) == "zoë 2"
    assert (library.import_card("card.png", png_card()), library.removed_names()) == ("Zoë", [])


def test_a_removed_one_comes_back_with_its_last_picture(library, tmp_path):
    (removed := tmp_path / ".removed").mkdir()
    (removed / "1700000000000000000 Ada.jpg").write_bytes(picture("JPEG", (10, 10)))
    (removed / "1700000060000000000 Ada.yaml").write_text("name: Ada\ngreeting: Hi")
    (removed / "1700000060000100000 Ada.png").write_bytes(picture())
    assert library.removed_names() == ["Ada"]
    library.restore("Ada")
    assert (library.read("Ada").greeting, opened(library.avatar("Ada")).size) == ("Hi", (40, 60))
    assert library.removed_names() == []
    with pytest.raises(GramaryeError, match="no removed character"):
        library.restore("Ada")


def test_a_replaced_text_or_picture_can_be_had_back(library, tmp_path):
    (tmp_path / "A.png").write_bytes(png_card())
    card = library.read("A")
    for _ in range(2):
        library.save("A", Character("Overwritten"))
    library.set_avatar("A", None)
    for version in library.versions("A"):
        library.restore_version("A", version.nanoseconds)
    assert (library.read("A"), opened(library.avatar("A")).size) == (card, (40, 60))
    assert len(library.versions("A")) == 3
    for number in range(MAX_VERSIONS + 1):
        library.save("A", Character("A", str(number)))
    library.restore_version("A", library.versions("A")[-1].nanoseconds)
    assert (library.read("A").description, len(library.versions("A"))) == ("0", MAX_VERSIONS)


@pytest.mark.parametrize("card_format", ["yaml", "json", "png"])
def test_what_is_exported_is_what_was_imported(library, card_format):
    name = library.import_card("card.png", png_card())
    assert read_card(f"Z.{card_format}", library.export(name, card_format)) == read_card("card.png", png_card())


def test_a_card_dropped_into_the_folder_survives_a_new_picture(library, tmp_path):
    (tmp_path / "Dropped.PNG").write_bytes(png_card())
    (tmp_path / "Only a picture.png").write_bytes(picture())
    card = library.read("Dropped")
    assert (library.names(), opened(library.avatar("Dropped")).text) == (["Dropped"], {})
    library.set_avatar("Dropped", picture("JPEG", (1000, 500)))
    assert (library.read("Dropped"), opened(library.avatar("Dropped")).size) == (card, (384, 192))
    library.remove("Dropped")
    assert (library.names(), library.avatar("Dropped"), len(list(tmp_path.glob(".removed/*")))) == ([], None, 2)
    assert [file.path.read_bytes() for file in library.versions("Dropped")] == [png_card()]


@pytest.mark.parametrize(
    ("file", "text"), [("A.YML", "name: A\nMy Note: 1"), ("A.json", '{"name": "A", "My Note": 1}')]
)
def test_an_edit_keeps_the_file_and_its_other_fields(library, tmp_path, file, text):
    (tmp_path / file).write_text(text)
    library.save("A", replace(library.read("A"), greeting="Hi"))
    assert ([path.name for path in tmp_path.glob("[!.]*")], library.read("A").extra) == ([file], {"My Note": 1})
    assert read_card("A.png", library.export("A", "png")).greeting == "Hi"


@pytest.mark.parametrize("file", ["A.yaml", "A.json"])
def test_a_damaged_file_is_left_as_it_is(library, tmp_path, file):
    (tmp_path / file).write_text("{broken")
    with pytest.raises(GramaryeError, match="left as it is"):
        library.save("A", Character("A"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{broken"]


def test_a_photo_is_turned_upright_and_loses_its_metadata(tmp_path):
    personas, exif = PersonaLibrary(tmp_path), Image.Exif()
    exif[0x0112] = 6
    name = personas.add(UserPersona("Bo", "A sailor."), picture("JPEG", exif=exif))
    avatar = opened(personas.avatar(name))
    assert (personas.read(name).bio, avatar.size, dict(avatar.getexif())) == ("A sailor.", (60, 40), {})


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"<svg onload='x()'/>", "not a PNG"), (picture("JPEG")[:-20], "damaged"), (b"", "not a PNG")],
    ids=["svg", "cut", "empty"],
)
def test_a_bad_picture_leaves_the_old_one(library, data, words):
    name = library.add(Character("A"), picture())
    with pytest.raises(GramaryeError, match=words):
        library.set_avatar(name, data)
    assert opened(library.avatar(name)).size == (40, 60)
