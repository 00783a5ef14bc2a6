import io
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.tables import sheet_cells, sheets, xlsx
from modules.extraction.tables.reading import open_table
from tests.support.tables import problems, raw_workbook, values, zipped

FILES = Path(__file__).parent / "files"
DATA = [["id", "text"], [1, "Good"], [2, "Bad"]]
SHOWN = [
    (5.0, "General", "5"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (4006381333931, "General", "4006381333931"),
    ("007", "@", "007"),
    (501, "00000", "00501"),
    (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
    (612345678, "\\0#", "0612345678"),
    (612345678, '"0"0', "0612345678"),
    (-501, "00000", "-00501"),
    (12345678, "000\\-00\\-0000", "012-34-5678"),
    (7, '"No. "000', "No. 007"),
    (1234.5, '#,##0.00\\ "USD"', "1234.50"),
    (1.2345, "0.00", "1.2345"),
    (12, "#,##0 USD", "12"),
    (0.15, "0%", "15%"),
    (1500, "0.00E+00", "1500"),
    (True, "General", "TRUE"),
    ("#N/A", "General", "#N/A"),
    (date(2024, 3, 5), "dd/mm/yyyy", "2024-03-05"),
    (datetime(2024, 3, 5, 9, 30), "m/d/yy h:mm:ss", "2024-03-05 09:30:00"),
    (time(9, 30), "h:mm AM/PM", "09:30"),
    (timedelta(hours=26, seconds=5), "[h]:mm:ss", "26:00:05"),
    (10**12, "yyyy-mm-dd", "1000000000000"),
]


def book_of(**rows_by_sheet):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize("setting", [{}, {"epoch": MAC_EPOCH}, {"iso_dates": True}])
def test_cells_have_the_text_of_a_csv_twin(opened, setting):
    book = book_of(One=[["text"], *([value] for value, _, _ in SHOWN)])
    for name, value in setting.items():
        setattr(book, name, value)
    for number, (_, code, _) in enumerate(SHOWN, 2):
        book["One"].cell(number, 1).number_format = code
    assert values(opened(saved(book), name="in.xlsx")) == [{"text": text} for _, _, text in SHOWN]


@pytest.mark.parametrize("wanted", [(), ("Text",)])
def test_titles_margins_and_blank_rows_are_passed_over(opened, wanted):
    rows = [[None, "Reviews"], [None, "Exported", date(2024, 1, 1)], [], *([None, *row] for row in DATA), [], [" "]]
    table = opened(saved(book_of(One=rows)), wanted)
    assert values(table) == values(opened("id,text\n1,Good\n2,Bad\n", name="twin.csv"))
    assert [row.place for row in table.rows()] == ["row 5", "row 6"]


def test_the_sheet_is_chosen_by_the_wanted_names_or_by_the_option(opened):
    data = saved(book_of(Empty=[], Hidden=[["text"], ["old"]], Codes=[["code"], ["x"]], Data=DATA))
    assert opened(data).columns == ["id", "text"]
    assert opened(data, ["Code"]).columns == opened(data, sheet="3").columns == ["code"]
    assert values(opened(data, sheet=" hidden")) == [{"text": "old"}]
    table = opened(data, ["text"])
    assert table.columns == ["id", "text"]
    assert "'Data' was read, and not 'Empty', 'Hidden', 'Codes'" in table.notes[0]
    with pytest.raises(GramaryeError, match=r"no sheet 'Other'.*'Data'"):
        opened(data, sheet="Other")
    with pytest.raises(GramaryeError, match="hidden one with --sheet: 'Hidden'"):
        opened(saved(book_of(Empty=[], Hidden=DATA)))


def test_a_value_in_a_column_without_a_name_is_never_dropped(opened, monkeypatch):
    data = saved(book_of(One=[*DATA, [3, "Fair"], [4, "Odd", "aside"]]))
    assert values(opened(data))[-1] == {"id": "4", "text": "Odd", "column 3": "aside"}
    monkeypatch.setattr(sheets, "_MAX_SCANNED_ROWS", 2)
    assert "without a name" in problems(opened(data))["row 5"]


def test_a_formula_gives_its_stored_value_or_a_problem(opened):
    cells = ["<c><f>1+1</f><v>2</v></c>", '<c t="str"><f>A1</f><v>text!</v></c>', "<c><f>1+1</f><v/></c>"]
    cells += ['<c t="str"><f>""</f><v/></c>', "<c><f>1+1</f><v>0</v></c>"]
    rows = "".join(f"<row>{cell}</row>" for cell in cells)
    table = opened(raw_workbook(rows))
    assert [row.values["text"] for row in table.rows()] == ["2", "text!", "", "0"]
    assert "formula in A4 has no stored value" in problems(table)["row 4"]
    assert list(problems(opened(raw_workbook(rows, settings='<calcPr fullCalcOnLoad="1"/>')))) == ["row 4", "row 6"]


def test_shared_strings_are_read_whatever_the_dimension_says(opened):
    strings = "<si><r><t>Bo</t></r><r><t>ld</t></r><rPh><t>x</t></rPh></si><si><t>a_x000D_\nb_x005F_x0041_</t></si>"
    rows = '<row r="2"><c r="A2" t="s"><v>0</v></c></row><row r="900"><c r="A900" t="s"><v>1</v></c></row>'
    table = opened(raw_workbook(rows, strings, before_rows='<dimension ref="A1"/>'))
    assert values(table) == [{"text": "Bold"}, {"text": "a\nb_x0041_"}]


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (xlsx, "MAX_SHEET_BYTES", "unpacks to more"),
        (xlsx, "_SMALL_PART_BYTES", "times its size"),
        (xlsx, "MAX_ROW_CHARACTERS", "one entry"),
    ],
)
def test_a_zip_bomb_is_refused(opened, monkeypatch, module, limit, words):
    monkeypatch.setattr(module, limit, 100_000)
    with pytest.raises(GramaryeError, match=words) as caught:
        opened(raw_workbook(f"<row>{'<c/>' * 500_000}</row>"))
    assert caught.value.code == ErrorCode.TOO_LARGE


@pytest.mark.parametrize(
    "data",
    [raw_workbook("")[:-30], raw_workbook("<row>"), raw_workbook('<row><c t="s"><v>5</v></c></row>')],
    ids=["cut off", "bad XML", "no such string"],
)
def test_damage_is_named(opened, data):
    with pytest.raises(GramaryeError, match="damaged workbook"):
        opened(data)


@pytest.mark.parametrize("name", ["orders.xls", "orders.ods"])
def test_xls_and_ods_are_read_whatever_their_suffix(opened, name):
    table = opened((FILES / name).read_bytes(), name="in.xlsx")
    assert values(table) == [
        {"product": "Süß", "code": "007", "count": "2", "day": "2024-03-05"},
        {"product": "Süß", "code": "12", "count": "1.5", "day": "2024-03-06"},
    ]
    assert {name: cell.value for name, cell in next(table.rows()).typed.items()} == {
        "count": 2,
        "day": date(2024, 3, 5),
    }


def test_an_ods_file_that_repeats_a_cell_without_end_is_refused(opened):
    with zipfile.ZipFile(FILES / "orders.ods") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    blank = b'<table:table-cell table:number-columns-repeated="1024"/>'
    assert blank in parts["content.xml"]
    parts["content.xml"] = parts["content.xml"].replace(
        blank, blank[:-2] + b' office:value-type="float" office:value="1"/>'
    )
    with pytest.raises(GramaryeError, match="Save it as XLSX or CSV"):
        opened(zipped(parts))


def merged(rows, *ranges):
    book = book_of(One=rows)
    for cells in ranges:
        book["One"].merge_cells(cells)
    return saved(book)


def test_a_cell_that_is_merged_down_is_in_each_of_its_rows():
    rows = values(open_table(FILES / "merged_down.xlsx"))
    assert [row["product"] for row in rows] == ["Kettle", "Kettle", "Umbrella"]


def test_a_cell_that_is_merged_across_is_in_each_named_column_unless_it_is_a_heading(opened):
    rows = [["id", "a", "b"], ["Kitchen"], [1, "both"], [2, "x", "y"], [3, "tall", "too"], []]
    table = opened(merged(rows, "A2:C2", "B3:D3", "A5:A6", "B5:B6", "C5:C6"))
    expected = [["Kitchen", "", ""], ["1", "both", "both"], ["2", "x", "y"], ["3", "tall", "too"]]
    assert [list(row.values()) for row in values(table)] == expected


def test_merged_cells_have_limits(opened, monkeypatch):
    monkeypatch.setattr(sheet_cells, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(GramaryeError, match="merged cells of row 2"):
        opened(merged(DATA, "B2:D2"))
    monkeypatch.setattr(sheet_cells, "MAX_MERGES", 1)
    with pytest.raises(GramaryeError, match="limit of 1 merged"):
        opened(merged(DATA, "B2:C2", "B3:C3"))


@pytest.mark.parametrize(
    ("wanted", "options", "middle"),
    [
        ((), {}, ["Customer Name", "Customer City"]),
        (["complaint", "customer city"], {}, ["Customer Name", "Customer City"]),
        (["city"], {}, ["Customer Name", "City"]),
        ((), {"header_row": 3}, ["Customer Name", "Customer City"]),
        ((), {"header_rows": 2}, ["Customer Name", "Customer City"]),
        ((), {"header_row": 4}, ["Name", "City"]),
    ],
)
def test_a_header_of_two_rows_names_each_column_once(opened, wanted, options, middle):
    table = opened((FILES / "two_row_header.xlsx").read_bytes(), wanted, **options)
    assert table.columns == ["Ticket", *middle, "Complaint"]
    assert [list(row.values()) for row in values(table)] == [
        ["T1", "Ana", "Ghent", "Lid broke"],
        ["T2", "Bo", "Oslo", "Too loud"],
    ]


@pytest.mark.parametrize(
    ("header", "ranges", "columns"),
    [
        ([["Report"], ["id", "a", "b"]], ["A1:C1"], ["id", "a", "b"]),
        ([["id", "Name"]], ["B1:C1"], ["id", "Name", "column 3"]),
        ([[None, "Sales"], ["id", "a", "b"]], ["B1:C1"], ["id", "Sales a", "Sales b"]),
        ([["id", "Sales"], [None, 2023, 2024]], ["B1:C1"], ["id", "Sales 2023", "Sales 2024"]),
        (
            [["id", "Sales"], [None, "Q1"], [None, "a", "b"]],
            ["A1:A3", "B1:C1", "B2:C2"],
            ["id", "Sales Q1 a", "Sales Q1 b"],
        ),
    ],
)
def test_groups_of_columns_are_told_from_titles_and_from_data(opened, header, ranges, columns):
    table = opened(merged([*header, [1, "Ana", "Berg"], [2, "Bo", "Lund"]], *ranges))
    assert (table.columns, len(values(table))) == (columns, 2)


def test_a_sheet_may_have_no_header(opened):
    table = opened(saved(book_of(One=[[None, 1, "Good"], [None, 2, "Bad"]])), no_header=True)
    assert values(table) == [{"column 2": "1", "column 3": "Good"}, {"column 2": "2", "column 3": "Bad"}]
