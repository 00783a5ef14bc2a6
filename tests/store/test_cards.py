import base64
import io
import json
import zlib

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from modules.contracts.errors import GramaryeError
from modules.store.cards import read_card, read_persona, write_json_card, write_png_card, write_yaml_card
from modules.store.character import Character, LoreEntry, UserPersona
from modules.store.profiles import CharacterLibrary
from tests.support.cards import CARD, ENTRY, FIELDS, SAMPLES, encoded, exif_card, picture, png_card
from tests.support.documents import archive

YAML = "name: Zoë\ncontext: |-\n  One\n  Two\ngreeting: Hi\n"
CARD_JSON = json.dumps(CARD, ensure_ascii=False)
PLAIN = Character("Zoë", "One\nTwo", greeting="Hi")


def with_last_chunk(png, kind, body):
    putchunk(chunk := io.BytesIO(), kind, body)
    return png[:-12] + chunk.getvalue() + png[-12:]


@pytest.mark.parametrize(
    ("file", "data"),
    [
        ("Z.YAML", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("Z.yml", YAML.encode("utf-16")),
        ("Z.yaml", YAML.replace("name", "Name").encode()),
        ("Z.yaml", b"name: ''\nbot: Zo\xc3\xab\ncontext: [One, Two]\ngreeting: Hi\npersonality:"),
        (
            "Z.Json",
            json.dumps({"char_name": "Zoë", "char_persona": "One\nTwo", "char_greeting": "Hi"}).encode("utf-16"),
        ),
        ("Z.txt", '{"name": "Zoë", "description": "One\r\nTwo", "first_mes": "Hi", "tags": []}'.encode()),
    ],
    ids=range(6),
)
def test_a_character_as_people_save_it(file, data):
    assert read_card(file, data) == PLAIN


@pytest.mark.parametrize("name", ["No", "007", "12:30", "1.10", "2024-01-02", "47"])
def test_an_unquoted_name_stays_as_written(name):
    assert read_card("Z.yaml", f"name: {name}".encode()).name == name


@pytest.mark.parametrize(
    "data",
    [
        png_card(),
        png_card(keyword="Chara", zip=True),
        png_card(keyword="CCV3", add=PngInfo.add_itxt, lang="en"),
        png_card(add=PngInfo.add_itxt, zip=True),
        with_last_chunk(png_card({"name": "Older"}), b"tEXt", b"ccv3\0" + encoded(CARD).rstrip("=").encode()),
        with_last_chunk(picture(), b"tEXt", b"chara\0" + json.dumps(FIELDS).encode()) + b"trailing",
        json.dumps({"name": "Stale copy", **CARD}).encode(),
        exif_card(b"ASCII\0\0\0" + CARD_JSON.encode()),
        exif_card(b"UNICODE\0" + CARD_JSON.encode("utf-16-be"), "JPEG"),
        exif_card(b"UNICODE\0" + CARD_JSON.encode("utf-16-le")),
        exif_card(bytes(8) + encoded(CARD).encode()),
        exif_card(b"ASCII\0\0\0" + ",".join(map(str, CARD_JSON.encode())).encode()),
        archive({"card.json": CARD_JSON}),
        archive({"__MACOSX/Z/._card.json": "x", "Z/card.json": CARD_JSON}),
        picture("JPEG") + archive({"card.json": CARD_JSON}),
    ],
    ids=[
        *("tEXt", "zTXt", "iTXt", "packed iTXt", "ccv3 after the pixels", "no base64", "JSON"),
        *("WebP", "JPEG", "UTF-16 EXIF", "base64 EXIF", "byte list", "CHARX", "packed again", "CHARX behind a JPEG"),
    ],
)
def test_a_tavern_card_in_every_wrapping(data):
    card = read_card("card.PNG", data)
    assert (card.name, card.greeting, card.alternate_greetings) == ("Zoë", "Come in, {{user}}.", ("Shut the door.",))
    assert (card.personality, card.lorebook.entries[0].keys, card.extra["tags"]) == ("dry", ("lamp",), ["sea"])


def test_no_format_loses_anything():
    card = read_card("card.png", png_card())
    assert read_card("Z.yaml", write_yaml_card(card)) == read_card("Z.json", write_json_card(card)) == card
    texts = Image.open(io.BytesIO(write_png_card(card, png_card({"name": "Older"})))).text
    for keyword, spec in {"chara": "chara_card_v2", "ccv3": "chara_card_v3"}.items():
        written = json.loads(base64.b64decode(texts[keyword]))
        book = written["data"]["character_book"]
        assert (written["spec"], book["name"], ENTRY.items() <= book["entries"][0].items()) == (spec, "Coast", True)
        assert (FIELDS | {"character_book": book}).items() <= written["data"].items()


def test_lorebooks_as_editors_write_them():
    entry = {"key": "sea, tide", "content": "Salt \ud83d", "priority": "", "case_sensitive": None, "position": 0}
    card = read_card("Z.json", json.dumps({"name": "Z", "character_book": {"entries": {"0": entry}}}).encode())
    (read,) = card.lorebook.entries
    assert (read.keys, read.content, read.comes_first) == (("sea", "tide"), "Salt \ufffd", True)


@pytest.mark.parametrize("file", ["mira.charx", "mira.webp"])
def test_a_card_comes_with_its_picture(tmp_path, file):
    library = CharacterLibrary(tmp_path)
    name = library.import_card(file, (SAMPLES / file).read_bytes())
    assert (name, library.read(name).greeting) == ("Mira", "Come in, {{user}}.")
    assert library.avatar(name).startswith(b"\x89PNG")


def test_a_webp_in_the_folder_counts_only_if_it_holds_a_card(tmp_path):
    (tmp_path / "mira.webp").write_bytes((SAMPLES / "mira.webp").read_bytes())
    (tmp_path / "holiday.webp").write_bytes(picture("WEBP"))
    assert CharacterLibrary(tmp_path).names() == ["mira"]


@pytest.mark.parametrize("defaults", [{}, {"enabled": True, "insertion_order": 100}], ids=["as given", "as once saved"])
def test_sillytaverns_own_names_for_lore_survive_export(defaults):
    entry = {"key": ["a"], "disable": True, "order": 7, "caseSensitive": True, "selectiveLogic": 2} | defaults
    card = read_card("Z.json", json.dumps({"name": "Z", "character_book": [entry]}).encode())
    (read,) = card.lorebook.entries
    assert (read.enabled, read.insertion_order, read.is_case_sensitive, read.setting("selectiveLogic")) == (
        False,
        7,
        True,
        2,
    )
    assert read_card("Z.json", write_json_card(card)) == card
    switched_on = LoreEntry.model_validate(read.model_dump() | {"enabled": True})
    assert switched_on.enabled


BAD_CARDS = [
    ("Z.yaml", YAML.encode("utf-16")[:-1], "text is damaged"),
    ("Z.yaml", b"name: {a: b}", "name is not a text"),
    ("Z.yaml", b"greeting: {{user}}", "line 1 is not valid YAML"),
    ("Z.yaml", b"name: !!timestamp x", "not valid YAML"),
    ("Z.yaml", b"greeting: *waves", "quote the"),
    ("Z.yaml", b"title: Z", "describes no character"),
    ("Z.yaml", b"name: " + b"x" * 1001, "limit of 1,000"),
    ("Z.json", b'{"name": "Z",}', "not valid JSON.*line 1"),
    ("Z.json", b"[]", "no named values"),
    ("Z.json", b'{"a":' * 50 + b"1" + b"}" * 50, "nested"),
    ("Z.json", b'{"name": "World", "entries": {}}', "lorebook without a character"),
    ("Z.json", b'{"name": "Z", "character_book": {"entries": [{"enabled": 5}]}}', "entries, number 1, enabled"),
    ("Z.png", picture(), "no character in it"),
    ("Z.webp", picture("WEBP"), "picture with no character"),
    ("Z.jpg", exif_card(b"ASCII\0\0\0A holiday", "JPEG"), "with no character"),
    ("Z.webp", exif_card(b"{}")[:40], "damaged picture"),
    ("Z.zip", archive({"notes.txt": "x"}), "without card.json"),
    ("Z.charx", archive({"card.json": bytes(21 * 2**20)}), "card.json unpacks to more"),
    ("Z.png", png_card()[:200], "incomplete PNG"),
    ("Z.png", with_last_chunk(picture(), b"zTXt", b"chara\0\0" + zlib.compress(bytes(41 * 2**20), 1)), "unpacks"),
    ("Z.charx", b"PK\3\4", "CHARX"),
]


@pytest.mark.parametrize(("file", "data", "words"), BAD_CARDS, ids=[words for *_, words in BAD_CARDS])
def test_a_bad_card_is_explained(file, data, words):
    with pytest.raises(GramaryeError, match=f"{file} cannot be used.*{words}"):
        read_card(file, data)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_persona_as_people_save_it(encoding):
    text = "Name: René\r\nuser_bio: |-\r\n  One\r\n  Two\r\n"
    assert read_persona("R.YML", text.encode(encoding)) == UserPersona("René", "One\nTwo")


@pytest.mark.slow
def test_a_card_that_is_too_large_for_pillow_comes_with_its_picture(tmp_path):
    card = encoded({"name": "Z", "description": "lore " * 300_000}).encode()
    data = with_last_chunk(picture(), b"zTXt", b"chara\0\0" + zlib.compress(card))
    with pytest.raises(ValueError, match="too large"):  # If Pillow comes to read it, our chunk reader may go.
        Image.open(io.BytesIO(data)).load()
    library = CharacterLibrary(tmp_path)
    name = library.import_card("Z.png", data)
    assert len(read_card("Z.png", library.export(name, "png")).description) == 1_500_000
    assert library.avatar(name).startswith(b"\x89PNG")
