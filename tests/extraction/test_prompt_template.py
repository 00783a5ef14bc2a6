import pytest

from modules.contracts.errors import GramaryeError
from modules.extraction.recipe import MAX_PROMPT_CHARACTERS, PromptTemplate, named_columns

ROW = {"Customer Name ": "Zoë", "note": "{Customer Name} \\1", "Size: mm": 7, "tags": ["é", None], "blank": None}


@pytest.mark.parametrize(
    ("prompt", "filled"),
    [
        ("Hi {customer name}, { CUSTOMER  NAME }!", "Hi Zoë, Zoë!"),
        ("{note}", "{Customer Name} \\1"),
        ("{size: MM} {tags}{blank}", '7 ["é", null]'),
        ('Like {"a": {"b": 1}} or {} or {...}: {size: mm}', 'Like {"a": {"b": 1}} or {} or {...}: 7'),
        ("{{note}} is {tags}", '{note} is ["é", null]'),
        ('{"who": "{customer name}"}', '{"who": "Zoë"}'),
    ],
)
def test_a_prompt_is_filled(prompt, filled):
    assert PromptTemplate(prompt, list(ROW)).fill(ROW) == filled


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("{nmae}", r"\{nmae\}, which is no column.*\{Name\}, \{name\}, \{city\}"),
        ("{city} {Ann's note}", "no column"),
        ("{NAME}", "fits several"),
        ("no braces", "names no column"),
        ("{{city}}", "names no column"),
        ("{city.__class__}", "no column"),
        pytest.param("{city}" + "x" * MAX_PROMPT_CHARACTERS, "at most", id="long"),
    ],
)
def test_a_prompt_that_cannot_be_meant_is_refused(prompt, words):
    with pytest.raises(GramaryeError, match=words):
        PromptTemplate(prompt, ["Name", "name", "city"])


def test_an_exact_name_wins_and_a_row_may_spell_its_keys_otherwise():
    assert PromptTemplate("{name}", ["Name", "name"]).fill({"Name": "a", "name": "b"}) == "b"
    assert PromptTemplate("{city}", ["city"]).fill({" City": "Ghent\ud800"}) == "Ghent?"


def test_the_model_reads_the_same_however_a_cell_was_saved():
    assert PromptTemplate("<{a}>", ["a"]).fill({"a": " Zoe\u0308\r\nx "}) == "<Zo\u00eb\nx>"


def test_either_apostrophe_matches():
    assert PromptTemplate("{ann's}", ["Ann’s"]).fill({"Ann’s": "x"}) == "x"


def test_a_row_with_nothing_to_read_is_not_put_to_the_model():
    with pytest.raises(GramaryeError, match=r"nothing in \{a\}, \{b\}"):
        PromptTemplate("{a} {b}", ["a", "b", "c"]).fill({"a": " ", "c": "x"})


def test_the_names_are_known_before_the_columns_are():
    assert named_columns('{a} {{b}} {"c": 1} { d e }') == ["a", " d e "]
