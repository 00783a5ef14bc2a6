import io

import pytest

from modules.cli.main import main


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, source, *flags):
        (tmp_path / name).write_text(source, encoding="utf-8")
        return main(["grammar", "check", name, *flags]), capsys.readouterr().out.splitlines()

    return run


def test_an_error_is_shown_as_a_compiler_would(check):
    assert check("a.gbnf", 'root ::= vlaue\nvalue ::= "b"') == (
        1,
        [
            "a.gbnf:1:10: error: The rule vlaue is not defined. Did you mean value?",
            "    root ::= vlaue",
            "             ^",
            "a.gbnf: failed (read as gbnf)",
        ],
    )


def test_a_regex_loses_its_trailing_space_and_any_console_can_show_the_result(check, monkeypatch):
    monkeypatch.setattr("sys.stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert check("a.regex", "süß \n", "--text", "süß")[0] == 0
    assert b"'s\\xfc\\xdf': complete" in console.buffer.getvalue()


def test_a_warning_is_no_failure(check):
    status, lines = check("a.json", '{"uniqueItems": true}')
    assert (status, lines[0].startswith("a.json#/uniqueItems: warning:")) == (0, True)


def test_texts_are_judged_with_what_may_follow(check):
    assert check("a.txt", 'start: "n" ("o" | /[0-3]/)?', "--text", "no", "--text", "nx") == (
        1,
        [
            "a.txt: ok (read as lark)",
            "'no': complete",
            "'nx': invalid",
            "    after 'n' comes 'o' or '0' to '3' or the end",
        ],
    )


def test_examples_are_printed(check):
    assert check("a.regex", "ok\n", "--examples", "3") == (0, ["a.regex: ok (read as regex)", "example: 'ok'"])


def test_a_schemas_own_verdict_comes_first(check):
    status, lines = check("a.json", '{"type": "array"}', "--text", "[1, 2]", "--text", "[1,2]\n", "--text", "[")
    assert (status, [line for line in lines[1:] if not line.startswith(" ")]) == (
        0,
        [
            "'[1, 2]': valid and complete",
            r"'[1,2]\n': valid, but a model would write it differently",
            "'[': not valid yet, but a prefix",
        ],
    )
    assert check("a.json", '{"type": "array"}', "--text", "{}")[0] == 1
