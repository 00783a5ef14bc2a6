import pytest

from modules.contracts.errors import GramaryeError
from modules.store.prompts import MAX_PROMPT_CHARACTERS, PromptLibrary


def test_a_prompt_is_saved_exactly_replaced_and_removed(tmp_path):
    library, text = PromptLibrary(tmp_path / "prompts"), "\n  Q:\tÉ 😀 \n\nA: "
    assert (library.names(), library.save("QA.TXT", "old"), library.save("QA", text)) == ([], "QA", "QA")
    assert (library.names(), library.read("QA")) == (["QA"], text)
    library.remove("QA")
    with pytest.raises(GramaryeError, match="no prompt named 'QA'"):
        library.read("QA")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_windows_editors_file_reads_the_same(tmp_path, encoding):
    (tmp_path / "Story.TXT").write_bytes("süß \r\nA:".encode(encoding))
    assert PromptLibrary(tmp_path).read("Story") == "süß \nA:"


def test_what_cannot_be_kept_is_refused_and_a_damaged_file_stays(tmp_path):
    library = PromptLibrary(tmp_path)
    (tmp_path / "old.txt").write_bytes(damaged := "süß".encode("utf-16")[:-1])
    too_long = "a" * (MAX_PROMPT_CHARACTERS + 1)
    for name, text, words in [("old", "", "damaged"), ("../out", "", "file's name"), ("long", too_long, "limit")]:
        with pytest.raises(GramaryeError, match=words):
            library.save(name, text)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [damaged]
