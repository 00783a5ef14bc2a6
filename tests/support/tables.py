"""Workbooks made of raw XML, as programs other than openpyxl write them, and views of a table."""

import io
import zipfile

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def values(table):
    """The rows of a table that has no problem."""
    rows = list(table.rows())
    assert [row.problem for row in rows] == [None] * len(rows)
    return [row.values for row in rows]


def problems(table):
    return {row.place: row.problem for row in table.rows() if row.problem}


def zipped(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


def raw_workbook(rows, strings="", settings="", before_rows=""):
    """Its first row is the header `text`."""
    header = '<row><c t="inlineStr"><is><t>text</t></is></c></row>'
    sheets = '<sheets><sheet name="One" r:id="worksheet"/></sheets>'
    return zipped(
        {
            "_rels/.rels": _links(officeDocument="/xl/workbook.xml"),
            "xl/_rels/workbook.xml.rels": _links(worksheet="sheet.xml", sharedStrings="strings.xml"),
            "xl/workbook.xml": f'<workbook {_MAIN} xmlns:r="{_OFFICE}">{sheets}{settings}</workbook>',
            "xl/sheet.xml": f"<worksheet {_MAIN}>{before_rows}<sheetData>{header}{rows}</sheetData></worksheet>",
            "xl/strings.xml": f"<sst {_MAIN}>{strings}</sst>",
        }
    )


def _links(**targets):
    links = (f'<Relationship Id="{kind}" Type="{_OFFICE}/{kind}" Target="{to}"/>' for kind, to in targets.items())
    return f"<Relationships>{''.join(links)}</Relationships>"
