import pytest

from modules.contracts.errors import GramaryeError
from modules.store.presets import MAX_PRESET_BYTES, PresetLibrary

SOURCE = "# Süß\ntemperature: 0.8\nrep_pen: 1.1\nnum_beams: 1\nsampler_priority:\n  - min_p\n  - temperature\n"
VALUES = {"temperature": 0.8, "repetition_penalty": 1.1, "sampler_priority": ("min_p", "temperature")}


def read(folder, data):
    (folder / "Mine.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
    return PresetLibrary(folder).read("Mine")


@pytest.mark.parametrize(
    "data",
    [
        SOURCE,
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.encode("utf-16"),
        SOURCE.replace("  ", "\t").replace(": ", ":\t"),
        SOURCE.replace(" ", "\N{NO-BREAK SPACE}"),
        SOURCE.replace("0.8", "8e-1").replace("1.1", "'1.1'").replace("rep_pen", "Rep-Pen"),
        f"---\n{SOURCE}top_k:\n",
        "temperature: .8\nrep_pen: 1.1\nsampler_priority: |-\n  min_p\n  temperature",
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    assert read(tmp_path, data) == VALUES


@pytest.mark.parametrize("data", ["", "{}\n", "# Nothing yet\n"])
def test_a_file_without_settings_is_neutral(tmp_path, data):
    assert read(tmp_path, data) == {}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("temperature: 0,8", "temperature cannot be '0,8'"),
        ("top_p: 90", "top_p cannot be 90.*less than or equal to 1"),
        ("penalty_alpha: 0.6", "penalty_alpha.*not supported"),
        ("temperature=0.8", "one setting on each line"),
        ("top_k: 1\ntop_p: 1: 2", "line 2"),
        ("saved: 2024-13-45", "not valid YAML"),
        ("top_k: !!python/name:math.pi", "not valid YAML"),
        ("a: &a [1]\nb: [*a, *a]", "alias"),
        pytest.param("[" * 5000 + "]" * 5000, "nested", id="deep"),
        (SOURCE.encode("utf-16")[:-1], "text is damaged"),
        pytest.param("#" * (MAX_PRESET_BYTES + 1), "limit", id="large"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, data, words):
    with pytest.raises(GramaryeError, match=f"Mine.yaml.*{words}") as refusal:
        read(tmp_path, data)
    assert refusal.value.param == "preset"


def test_the_users_file_hides_a_built_in_preset(tmp_path):
    library = PresetLibrary(tmp_path / "presets")
    built_in = {name: library.read(name) for name in library.names()}
    assert built_in["Greedy"] == {"do_sample": False}
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets/Greedy.yml").write_text("top_k: 1")
    assert {name: library.read(name) for name in library.names()} == built_in | {"Greedy": {"top_k": 1}}


def test_an_unknown_name_lists_the_presets(tmp_path):
    with pytest.raises(GramaryeError, match=r"no preset named 'Bold'.*Balanced, Greedy"):
        PresetLibrary(tmp_path).read("Bold")
