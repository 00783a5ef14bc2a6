import json

import pytest

from modules.contracts.errors import GramaryeError
from modules.store.paths import UserData
from modules.store.prompt_files import read_character, read_instruction_template

SOURCE = "name: Zoë\ncontext: |-\n  One\n  Two\ngreeting: Hi\n"
CHARACTER = {"bot_name": "Zoë", "context": "One\nTwo", "greeting": "Hi"}


def saved(root, relative, data):
    (root / relative).parent.mkdir()
    (root / relative).write_bytes(data.encode() if isinstance(data, str) else data)
    return UserData(root)


@pytest.mark.parametrize(
    ("file", "data"),
    [
        ("Z.YAML", SOURCE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("Z.yml", SOURCE.encode("utf-16")),
        ("Z.yaml", SOURCE.replace("name", "Name")),
        ("Z.json", json.dumps({"char_name": "Zoë", "char_persona": "One\nTwo", "greeting": "Hi"}).encode("utf-16")),
    ],
)
def test_a_character_as_people_save_it(tmp_path, file, data):
    assert read_character(saved(tmp_path, f"characters/{file}", data), "Z") == CHARACTER


@pytest.mark.parametrize(
    ("file", "data", "words"),
    [
        ("Z.yaml", SOURCE.encode("cp1252"), "line 1 is not UTF-8"),
        ("Z.yaml", SOURCE.encode("utf-16")[:-1], "damaged UTF-16"),
        ("Z.yaml", SOURCE.encode("utf-32"), "UTF-32"),
        ("Z.yaml", "name: No", "name is not a text"),
        ("Z.yaml", "name: !!timestamp x", "not valid YAML"),
        ("Z.yaml", "title: Zoë", "describes no character"),
        ("Z.json", '{"name": "Zoë",}', "not valid JSON.*line 1"),
        ("Z.json", "[]", "no named values"),
    ],
)
def test_a_bad_character_is_explained(tmp_path, file, data, words):
    with pytest.raises(GramaryeError, match=f"{file} cannot be used.*{words}"):
        read_character(saved(tmp_path, f"characters/{file}", data), "Z")


@pytest.mark.parametrize(
    ("file", "text"),
    [("T.jinja", "{{ a }}\r\n{{ b }}"), ("T.yaml", "instruction_template: |-\r\n {{ a }}\r\n {{ b }}")],
)
def test_windows_line_ends_do_not_reach_the_prompt(tmp_path, file, text):
    data = saved(tmp_path, f"instruction-templates/{file}", text.encode("utf-16"))
    assert read_instruction_template(data, "T") == "{{ a }}\n{{ b }}"
