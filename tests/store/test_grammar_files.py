import json

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.store.grammar_files import GrammarLibrary, parse_constraint, read_constraint
from modules.store.paths import BUNDLED_GRAMMARS
from tests.support.grammars import assert_verdicts, matcher_for

SOURCE = 'root ::= w\r\nw ::= "süß"\r\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "Sweet.GBNF").write_bytes(SOURCE.encode(encoding))
    assert_verdicts(matcher_for(GrammarLibrary(tmp_path).read("Sweet.GBNF").source), ["süß"])


def test_damaged_text_is_named(tmp_path):
    (tmp_path / "a.gbnf").write_bytes(SOURCE.encode("utf-16")[:-1])
    with pytest.raises(GramaryeError, match="text is damaged"):
        GrammarLibrary(tmp_path).read("a.gbnf")


def test_an_empty_file_is_not_taken_for_no_constraint(tmp_path):
    (tmp_path / "a.gbnf").write_text("\n", encoding="utf-8-sig")
    with pytest.raises(GramaryeError, match="is empty"):
        GrammarLibrary(tmp_path).read("a.gbnf")


def test_the_users_file_hides_the_bundled_one(tmp_path):
    (tmp_path / "json.gbnf").write_text('root ::= "mine"')
    assert GrammarLibrary(BUNDLED_GRAMMARS, tmp_path).read("json.gbnf").source == 'root ::= "mine"'


def test_a_name_cannot_leave_the_folder(tmp_path):
    (tmp_path / "grammars").mkdir()
    (tmp_path / "canary.gbnf").write_text(SOURCE)
    with pytest.raises(GramaryeError, match="no grammar named"):
        GrammarLibrary(tmp_path / "grammars").read("../canary.gbnf")


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        *((text, r"a\.") for text in ("a\\. \n", "a\\. ", "a\\.\t\r\n \r\n", "\n \na\\.\u00a0\n")),
        (" a\n", " a"),
        ("a[ ] \n", "a[ ]"),
        ("a\\  \n", "a\\ "),
        ("a\\\\ \n", "a\\\\"),
        ("a (?:) \n", "a "),
        ("a\r\nb\r\n", "a\nb"),
    ],
)
def test_white_space_around_a_regex_counts_only_where_it_can_be_seen(text, pattern):
    assert parse_constraint("a.regex", text.encode()).source == pattern
    assert parse_constraint("a.txt", text.encode(), ConstraintKind.REGEX).source == pattern


@pytest.mark.parametrize("pattern", ["a ", " a", "a\n", "\na\t ", " ", "a\\ ", "a(?:)"])
def test_a_saved_regex_is_read_as_it_was_typed(tmp_path, pattern):
    library, constraint = GrammarLibrary(tmp_path), Constraint(ConstraintKind.REGEX, pattern)
    name = library.save("a", constraint)
    assert library.read(name) == read_constraint(tmp_path / name) == constraint


@pytest.mark.parametrize(("saved", "pattern"), [("Answer: ", "Answer: "), ("Answer: \n", "Answer:")])
def test_a_space_that_an_earlier_release_saved_stays(tmp_path, saved, pattern):
    (tmp_path / "a.regex").write_text(saved)
    assert GrammarLibrary(tmp_path).read("a.regex").source == pattern


@pytest.mark.parametrize("text", ['["[x] yes", "no"] \r\n', "[x] yes \r\n\r\nno\t\r\n"])
def test_choices_are_a_json_list_or_one_on_each_line(text):
    assert json.loads(parse_constraint("a.txt", text.encode(), ConstraintKind.CHOICE).source) == ["[x] yes", "no"]
