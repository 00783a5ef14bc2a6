import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.contracts.errors import GramaryeError
from modules.extraction.tables.reading import open_table
from tests.support.tables import problems, values

BACKSLASHED = r"""1,"Send the \"Deluxe\" kettle"
2,"He wrote \"late\", then left"
3,"A 24\" screen, in C:\new\\"
"""


def cells(table):
    return [list(row.values()) for row in values(table)]


def texts(table):
    return [row["text"] for row in values(table)]


@pytest.mark.parametrize("num_before", [0, 4000])
def test_quotes_may_be_escaped_with_a_backslash_anywhere_in_the_file(opened, num_before):
    table = opened("id,text\n" + '0,"Plain, simple"\n' * num_before + BACKSLASHED)
    expected = ['Send the "Deluxe" kettle', 'He wrote "late", then left', 'A 24" screen, in C:\\new\\']
    assert texts(table)[num_before:] == expected
    assert "--quotes backslash" in table.notes[0]


def test_a_backslashed_quote_is_never_passed_on_as_text(opened):
    assert list(problems(opened("id,text\n" + BACKSLASHED, quotes="doubled")))[:2] == ["line 2", "line 3"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('1,"C:\\a\\"\n2,"{""a"": ""x\\""y""}"\n', ["C:\\a\\", '{"a": "x\\"y"}']),
        ("1,'a, b'\n2,'it''s'\n", ["a, b", "it's"]),
        ("1,'tis good\n2,'quoted'\n3,the dogs'\n", ["'tis good", "'quoted'", "the dogs'"]),
        ("1,a\\, b\n2,c\n", ["a, b", "c"]),
        ('1,"Hello\nthanks, bye"\n2,ok\n', ["Hello\nthanks, bye", "ok"]),
    ],
)
def test_the_reading_without_faults_is_taken(opened, rows, expected):
    assert texts(opened(f"id,text\n{rows}")) == expected


@pytest.mark.parametrize("num_before", [0, 4000])
@pytest.mark.parametrize("last", ['TV 55"', "TV", '"TV"', 'A "TV" set'])
def test_a_quotation_mark_in_tsv_swallows_no_rows(opened, last, num_before):
    expected = [*["Plain and simple"] * num_before, '"Big', "small", last, "more"]
    assert texts(opened("id\ttext\n" + "".join(f"1\t{text}\n" for text in expected))) == expected


def test_tsv_from_a_spreadsheet_keeps_its_quoted_cells_though_it_is_cut_off(opened):
    table = opened('id\ttext\n1\t"A ""TV"""\n2\t"Two\nlines"\n3\t"Cut')
    assert [row.values["text"] for row in table.rows()][:2] == ['A "TV"', "Two\nlines"]
    assert list(problems(table)) == ["line 5"]


@pytest.mark.parametrize(
    ("text", "options", "words", "readings"),
    [
        (
            'id,text\n1,"Big\n2,TV 55"\n',
            {},
            "lines 2 to 3 .* --quotes",
            {("quotes", "doubled"): [["1", "Big\n2,TV 55"]], ("quotes", "none"): [["1", '"Big'], ["2", 'TV 55"']]},
        ),
        (
            "a,b;c\n1,2;3\n",
            {},
            "fit every line. Set --delimiter",
            {("delimiter", ","): [["1", "2;3"]], ("delimiter", ";"): [["1,2", "3"]]},
        ),
        (
            "Hi, Ann\nBye, Bo\n",
            {"no_header": True},
            "part of a sentence. Set --delimiter",
            {("delimiter", ","): [["Hi", "Ann"], ["Bye", "Bo"]], ("delimiter", "none"): [["Hi, Ann"], ["Bye, Bo"]]},
        ),
    ],
)
def test_a_file_that_can_be_read_in_two_ways_stops_until_a_setting_decides(opened, text, options, words, readings):
    with pytest.raises(GramaryeError, match=f"two ways: .*{words}"):
        opened(text, **options)
    for (name, value), expected in readings.items():
        assert cells(opened(text, **options, **{name: value})) == expected


def test_a_column_of_lists_does_not_make_a_title_of_the_header(opened):
    assert cells(opened("id;tags\n" + "1;red,green,blue\n" * 5)) == [["1", "red,green,blue"]] * 5


def test_the_wanted_names_decide_between_two_delimiters(opened):
    assert cells(opened("name;price,eur\nA;1,5\n", ["name"])) == [["A", "1,5"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Send 2 kettles, please.\nIt is late\nSo; so, really\n", [["Send 2 kettles, please."], ["It is late"]]),
        ('1,"Hi, Ann"\n1,"Hi, Ann"\n2,Bye\n', [["1", "Hi, Ann"]] * 2),
        ("1\tHi, Ann\n2\tBye, Bo\n", [["1", "Hi, Ann"], ["2", "Bye, Bo"]]),
        ("sep=;\n1,5;a\n2,5;b\n", [["1,5", "a"], ["2,5", "b"]]),
    ],
)
def test_without_a_header_the_first_line_is_a_row(opened, text, expected):
    table = opened(text, ["column 1"], no_header=True)
    assert cells(table)[:2] == expected
    assert table.columns == ["column 1", "column 2"][: len(expected[0])]


def test_a_header_that_looks_like_data_is_noted(opened):
    (note,) = opened("1,Please send 2 kettles to Ghent.\n2,It came late.\n").notes
    assert "--no-header" in note


@pytest.mark.parametrize(
    ("header", "options", "columns"),
    [
        ("Ticket,Customer,,Text\n,Name,City,", {}, ["Ticket", "Customer Name", "Customer City", "Text"]),
        ("Q1,,Q2,\nin,out,in,out", {}, ["Q1 in", "Q1 out", "Q2 in", "Q2 out"]),
        ("a,b,c,d\nkg,m,s,", {"header_rows": 2}, ["a kg", "b m", "c s", "d"]),
    ],
)
def test_a_csv_file_may_have_a_header_of_two_rows(opened, header, options, columns):
    table = opened(f"{header}\n1,2,3,4\n5,6,7,8\n", **options)
    assert (table.columns, cells(table)) == (columns, [list("1234"), list("5678")])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.text("ab \\\"',;|\t\n", max_size=8), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_a_standard_file_is_read_as_written_or_stops(tmp_path_factory, written, delimiter):
    rows = [[str(number), text, "end"] for number, text in enumerate(written)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["id", "text", "last"], *rows])
    (path := tmp_path_factory.getbasetemp() / "standard.csv").write_text(text.getvalue(), newline="")
    try:
        read = cells(open_table(path, ["text"]))
    except GramaryeError as error:
        read = rows if "two ways" in error.message else None
    assert read == rows
