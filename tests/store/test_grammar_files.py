import pytest

from modules.contracts.errors import GramaryeError
from modules.store.grammar_files import GrammarLibrary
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
