import csv
import io

import pytest

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.tables import decoding, delimited
from modules.extraction.tables.table import column_key
from tests.support.tables import problems, values

HEADER = ["id", "text", "price"]
BODY = [["007", 'Good, "solid"; cheap', "1,50"], ["008", "Two\n\nlines", ""], ["010", "Süß", "3"]]
CLEAN = [dict(zip(HEADER, row, strict=True)) for row in BODY]
with_and_without_names = pytest.mark.parametrize("wanted", [(), ("TEXT ",)])


def saved(rows=(HEADER, *BODY), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


SAME_AS_CLEAN = {
    "clean": saved(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "declared": "sep=^\n" + saved(delimiter="^"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaced": saved(delimiter="^", quoting=csv.QUOTE_ALL).replace("^", ", "),
    "crlf": saved().replace("\n", "\r\n"),
    "cr": saved().replace("\n", "\r"),
    "no last line end": saved().rstrip(),
    "dos end": saved() + "\x1a",
    "zeros guarded for Excel": saved().replace("007", '="007"'),
    "blank rows": saved([[], [" "], HEADER, [], BODY[0], ["", "", ""], *BODY[1:], [""] * 5]),
    "title": "Reviews\n" + saved(),
    "padded title": "Reviews;;\n;;\n" + saved(delimiter=";"),
    "title with commas": "Reviews, north, March 2024\n\n" + saved(),
    "title with another delimiter": "Reviews, north\n" + saved(delimiter=";"),
    "title with an open quote": '"Reviews\n' + saved(),
    "several titles": "Shop\nAuthor,Ann\nExported:,2024-01-05\n# a comment\n\n" + saved(),
    "title that is a name": "Text\n" + saved(),
    "empty columns": saved([["", "", *row, ""] for row in (HEADER, *BODY)]),
    "delimiter after each row": saved([HEADER, *([*row, ""] for row in BODY)]),
    "dropped empty cell": saved([HEADER, BODY[0], BODY[1][:2], BODY[2]]),
    "stray spaces in names": saved([[" id", "text\xa0", "price\u200b "], *BODY]),
    "joined files": saved([HEADER, BODY[0]]) + "\ufeff" + saved([HEADER, *BODY[1:]]),
}


@with_and_without_names
@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_file_as_people_save_it_has_the_values_of_a_clean_one(opened, form, wanted):
    table = opened(SAME_AS_CLEAN[form], wanted)
    assert (table.columns, values(table), values(table)) == (HEADER, CLEAN, CLEAN)


def test_a_clean_file_has_no_notes_and_rows_know_their_first_line(opened):
    table = opened(saved())
    assert (table.notes, [row.place for row in table.rows()]) == ([], ["line 2", "line 3", "line 6"])


@pytest.mark.parametrize(
    ("form", "words"),
    [("title", "line 2; if it is not, set --header-row"), ("dropped empty cell", "fewer"), ("joined files", "repeats")],
)
def test_what_is_skipped_or_filled_in_is_noted(opened, form, words):
    (note,) = opened(SAME_AS_CLEAN[form]).notes
    assert words in note


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("name,2021,2022\nAnn,1,2\nBob,none,none\nCy,3,4\n", ["name", "2021", "2022"]),
        ("name,text\n\nAnn,Good\nBob,Bad\nCy,Fair\n", ["name", "text"]),
        ("Reviews, March 2024\n\nname,text\nAnn,Good\nBob,Bad\n", ["name", "text"]),
        ("Reviews\ntext,label\nGood,\nBad,\nFair,\n", ["text", "label"]),
        ("Who,,What,\nid,name,text,stars\n1,Ann,Good,5\n2,Bob,Bad,1\n", ["id", "name", "text", "stars"]),
        ("Customer reviews\n\ntext\nGood\nBad\n", ["text"]),
        (",text\n0,Good\n1,Bad\n", ["column 1", "text"]),
        ("a,,A,a 2\nw,x,y,z\nw,x,y,z\n", ["a", "column 2", "A 3", "a 2"]),
        ("Why so.,Mail:\nFast,none\n\nSlow,none\nFine,none\nFair,none\n", ["Why so.", "Mail:"]),
        ("id,text\n", ["id", "text"]),
    ],
)
def test_the_header_is_found_without_names(opened, text, columns):
    assert opened(text).columns == columns


def test_a_value_is_not_taken_for_a_name_that_the_header_lacks(opened):
    assert opened("id,kind\n1,review\n2,order\n", ["review"]).columns == ["id", "kind"]


@with_and_without_names
def test_one_column_keeps_its_commas(opened, wanted):
    table = opened('text\nGood, cheap\n"Bad, ""slow""\nand loud"\n"Fine", he said\nSo; so, really\n', wanted)
    texts = ["Good, cheap", 'Bad, "slow"\nand loud', '"Fine", he said', "So; so, really"]
    assert values(table) == [{"text": text} for text in texts]


@pytest.mark.parametrize("later", ["plain", '"quoted, too"'])
def test_an_unclosed_quote_costs_its_own_row(opened, later):
    table = opened(f'id,text\n1,"open\n2,next\n3,{later}\n')
    assert [row.values["id"] for row in table.rows()] == ["1", "2", "3"]
    assert list(problems(table)) == ["line 2"]
    assert "quote that is not closed" in problems(table)["line 2"]


def test_an_unclosed_quote_is_given_up_at_the_limit_and_many_stop_the_file(opened, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_CHARACTERS", 50)
    table = opened('id,text\n1,"open\n' + "2,next\n" * 20 + '3,a 5"\n')
    assert (len(list(table.rows())), list(problems(table))) == (22, ["line 2"])
    monkeypatch.setattr(delimited, "_MAX_REREAD_CHARACTERS", 200)
    with pytest.raises(GramaryeError, match="many of its quotes"):
        opened("id,text\n" + '5","open\n' * 50)


def test_rows_between_two_stray_quotes_are_told_of(opened):
    table = opened('id,text\n1,"Big\n2",small\n3,"a, b"\n4,"b, c"\n')
    assert "runs on to line 3" in problems(table)["line 2"]


def test_a_program_that_quotes_nothing_keeps_its_quotes(opened):
    assert values(opened('id\ttext\n1\t"Great" value\n2\tA 5" nail\n', name="in.tsv")) == [
        {"id": "1", "text": '"Great" value'},
        {"id": "2", "text": 'A 5" nail'},
    ]


def test_too_many_cells_and_a_missing_wanted_one_are_problems_of_their_rows(opened):
    found = problems(opened("id,text,note\n1,a,\n2,b, c,d\n3\n4,e, f,\n5,g,\n6,h,\n7,i,\n", ["text"]))
    assert list(found) == ["line 3", "line 4", "line 5"]
    assert "4 cells, but the header has 3" in found["line 3"]
    assert "none for 'text'" in found["line 4"]


def test_a_long_cell_is_read_up_to_the_limit(opened, monkeypatch):
    text = "word " * 60_000
    assert values(opened(f'id,text\n1,"{text}"\n')) == [{"id": "1", "text": text}]
    monkeypatch.setattr(decoding, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(GramaryeError, match="line 2 is longer") as caught:
        opened(f"id,text\n1,{text}\n")
    assert caught.value.code == ErrorCode.TOO_LARGE


def test_options_replace_the_guesses(opened):
    table = opened("a,b\n\nc\td,e\n1\t2,3\n", delimiter="tab", header_row=3, sheet="One")
    assert (values(table), table.notes) == (
        [{"c": "1", "d,e": "2,3"}],
        ["--sheet does not apply to this kind of input."],
    )
    assert opened("a,b\n1,2\n", delimiter="none").columns == ["a,b"]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", {}, "it is empty"),
        (" \n\n", {}, "it is empty"),
        (",,\n,,\n", {}, "it is empty"),
        ("a\n\nb\n", {"header_row": 2}, "--header-row 2"),
        ("a\nb\n", {"header_row": 0}, "--header-row 0"),
        ("a\nb\n", {"delimiter": "ab"}, "--delimiter 'ab'"),
        ("a\nb\n", {"encoding": "hex"}, "--encoding 'hex'"),
        ("a\nb\n", {"quotes": "odd"}, "--quotes 'odd'"),
        ("a\nb\n", {"header_rows": 0}, "--header-rows must"),
        ("a\nb\n", {"no_header": True, "header_row": 2}, "does not go with"),
        ('"a\n', {}, "its header, line 1"),
        ("a," * 20_000, {}, "16,384 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_of_the_whole_file_names_its_cause(opened, text, options, words):
    with pytest.raises(GramaryeError, match=words):
        opened(text, **options)


def test_names_match_regardless_of_case_spaces_and_composition():
    assert column_key(" Gro\u0308ße\xa0 des\nTexts\u200b") == column_key("GRÖSSE DES TEXTS")


@pytest.mark.parametrize(
    ("content", "name", "row"),
    [
        (
            "Product,Kettle\nExported,2024-01-01\n\nproduct,review\nA,good\n",
            "product",
            {"product": "A", "review": "good"},
        ),
        ("Reviews\n\nreviews\ngood one\n", "reviews", {"reviews": "good one"}),
    ],
)
def test_a_title_that_holds_a_columns_name_is_still_a_title(opened, content, name, row):
    assert values(opened(content, [name])) == [row]


@pytest.mark.parametrize(
    "content", ['id,text\n1,"A TV\n2,fine, ok\n3,it is 55"\n4,x', 'text\n"A TV\nfine\nit is 55"\nx']
)
def test_rows_between_two_stray_quotes_are_pointed_out(opened, content):
    assert "stray quote" in " ".join(opened(content, ["text"]).notes)
