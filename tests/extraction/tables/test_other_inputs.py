import json
import os

import pytest

from modules.contracts.errors import GramaryeError
from modules.extraction.tables import folder, json_rows
from modules.extraction.tables.reading import open_table
from tests.support.tables import problems, raw_workbook, values, zipped


def test_json_lines_keep_their_types_and_may_differ_in_keys(opened):
    text = '\ufeff{"id": 1, "text": "a\u2028b"}\r\n\r\n{"Text ": "c", "tags": [NaN, {"x": true}]}\r\n'
    assert values(opened(text, name="in.ndjson")) == [
        {"id": 1, "text": "a\u2028b", "tags": None},
        {"id": None, "text": "c", "tags": [None, {"x": True}]},
    ]


def test_a_bad_json_line_is_that_rows_problem(opened):
    lines = ["{oops", '{"text": "a"}', "[1]", '{"id": 2}', '{"text": "\\ud83d"}', "[" * 5000, '{"text": "b"}']
    table = opened("\n".join(lines), ["TEXT"], name="in.jsonl")
    found = problems(table)
    assert [row.values["text"] for row in table.rows() if not row.problem] == ["a", "b"]
    assert list(found) == ["line 1", "line 3", "line 4", "line 5", "line 6"]
    assert "not valid JSON" in found["line 1"]
    assert "no key 'text'" in found["line 4"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_json_array_has_a_row_for_each_item(opened, indent, is_wrapped):
    items = [{"id": 10**20, "text": "Süß"}, {"id": 1.5, "text": "b"}]
    text = json.dumps({"total": 2, "items": items} if is_wrapped else items, indent=indent, ensure_ascii=False)
    table = opened(text.encode("utf-16"), ["text"], name="in.json")
    assert (values(table), len(table.notes)) == (items, is_wrapped)


def test_an_item_may_be_a_text_and_anything_else_is_its_rows_problem(opened, monkeypatch):
    table = opened('["a", 5, {"text": "b"}]', name="in.json")
    assert ([row.values["text"] for row in table.rows()], list(problems(table))) == (["a", None, "b"], ["item 2"])
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_BYTES", 4)
    with pytest.raises(GramaryeError, match="too large"):
        opened('["a"]', name="in.json")


@pytest.mark.parametrize("count", [1, 2])
def test_json_lines_may_be_named_json(opened, count):
    row = {"text": "a", "tags": [{"name": "b"}]}
    assert values(opened(f"{json.dumps(row)}\n" * count, ["text"], name="in.json")) == [row] * count


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('{"text": "5"}\n', "in.csv"),
        ("text\n5\n", "in.xlsx"),
        ("text\n5\n", "in.xls"),
        (raw_workbook("<row><c><v>5</v></c></row>"), "in.jsonl"),
    ],
    ids=["JSON Lines", "CSV", "CSV as XLS", "XLSX"],
)
def test_content_counts_for_more_than_the_suffix(opened, content, name):
    assert values(opened(content, name=name)) == [{"text": "5"}]


OTHER_FORMATS = {
    "has a password": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500),
    "no workbook": zipped({"content.xml": "<a/>"}),
    "ZIP archive": zipped({"in.csv": "a\n1\n"}),
    "gzip": b"\x1f\x8b\x08" + bytes(20),
    "binary file": bytes(range(256)),
    "HTML": "<html><table></table></html>",
    "array is empty": "[]",
    "not valid JSON .*line 3": '[\n  {"text": "a"},\n]',
    "belong in an array": '{\n  "text": "a"\n}\n{\n  "text": "b"\n}',
    "name it .csv": "id,text\n1,a\n",
    "empty": "\n",
}


@pytest.mark.parametrize("words", OTHER_FORMATS)
def test_another_format_is_named(opened, words):
    with pytest.raises(GramaryeError, match=f"in.jsonl cannot be used: .*{words}"):
        opened(OTHER_FORMATS[words], name="in.jsonl")


def test_a_missing_file_and_a_pipe_are_named(tmp_path):
    with pytest.raises(GramaryeError, match="No such file"):
        open_table(tmp_path / "in.csv")
    os.mkfifo(tmp_path / "in.csv")
    with pytest.raises(GramaryeError, match="pipe"):
        open_table(tmp_path / "in.csv")


def test_a_folder_is_read_in_natural_order_without_hidden_and_binary_files(tmp_path):
    files = {
        "10.txt": "Grüße\r\n".encode("cp1252"),
        "2.txt": "Grüße".encode("utf-16"),
        "B/1.md": b"",
        "a.txt": b"a",
        ".git/HEAD": b"ref",
        "scan.txt": b"\x89PNG",
        "model.bin": bytes(range(256)),
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    table = open_table(tmp_path)
    texts = {"2.txt": "Grüße", "10.txt": "Grüße\n", "a.txt": "a", "B/1.md": ""}
    assert values(table) == [{"file": name, "text": text} for name, text in texts.items()]
    assert "'.git', 'loop', 'model.bin', 'scan.txt'" in table.notes[0]
    assert "'10.txt' was guessed to be cp1252" in table.notes[1]


def test_a_file_that_is_gone_or_too_long_is_that_rows_problem(tmp_path, monkeypatch):
    with pytest.raises(GramaryeError, match="no text file"):
        open_table(tmp_path)
    monkeypatch.setattr(folder, "MAX_ROW_CHARACTERS", 5)
    for name in ("gone", "longer", "short"):
        (tmp_path / name).write_text(name)
    table = open_table(tmp_path)
    (tmp_path / "gone").unlink()
    found = problems(table)
    assert list(found) == ["gone", "longer"]
    assert "No such file" in found["gone"]
    assert "limit of 5" in found["longer"]
