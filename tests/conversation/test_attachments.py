import io
import zipfile

import docx
import pypdf
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from modules.contracts.errors import GramaryeError
from modules.conversation.attachments import MAX_ATTACHMENT_CHARACTERS, read_attachment
from tests.support.cards import picture

TEXT = "Grüße\n\tto you\n"


def named(**values):
    return DictionaryObject(
        {NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value for key, value in values.items()}
    )


def pdf(*texts, password=None):
    writer, output = pypdf.PdfWriter(), io.BytesIO()
    for text in texts:
        page, stream = writer.add_blank_page(200, 200), DecodedStreamObject()
        page[NameObject("/Resources")] = named(Font=named(F=named(Subtype="/Type1", BaseFont="/Helvetica")))
        stream.set_data(f"BT /F 12 Tf ({text}) Tj ET".encode())
        page.replace_contents(stream)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(output)
    return output.getvalue()


def word_file():
    document, output = docx.Document(), io.BytesIO()
    paragraph = document.add_paragraph("Before")
    paragraph.paragraph_format.tab_stops.add_tab_stop(1000)
    for change, tag in (("del", "delText"), ("ins", "t")):
        xml = f"<w:{change} {nsdecls('w')}><w:r><w:tab/><w:{tag}>{change}</w:{tag}></w:r></w:{change}>"
        paragraph._p.append(parse_xml(xml))
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Head"
    table.cell(1, 0).text, table.cell(1, 1).text = "a", "b\nc"
    document.add_paragraph("After")
    document.save(output)
    return output.getvalue()


def archive(name, size):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr(name, bytes(size))
    return output.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("file", "line_end"), [("a.TXT", "\r\n"), ("Makefile", "\n"), ("a.unheard", "\r")])
def test_text_as_people_save_it(file, line_end, encoding):
    assert read_attachment(file, TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(("file", "password"), [("a.PDF", None), ("download", None), ("locked.pdf", "")])
def test_a_pdf(file, password):
    assert read_attachment(file, pdf("One", "", "Two", password=password)) == "One\n\nTwo"


def test_a_docx_in_reading_order():
    assert read_attachment("a.DOCX", word_file()) == "Before\tins\n| Head |\n| a | b c |\nAfter"


BAD_FILES = {
    "a picture": lambda: ("a.txt", picture("JPEG")),
    "a binary file": lambda: ("a.bin", b"\x7fELF\2\1" + bytes(range(256))),
    "text is damaged": lambda: ("a.txt", TEXT.encode("utf-16")[:-1]),
    "has no text": lambda: ("a.txt", b" \n"),
    "2,000,000 characters": lambda: ("a.txt", b"x" * (MAX_ATTACHMENT_CHARACTERS + 1)),
    "a scan": lambda: ("a.pdf", picture("PDF")),
    "encrypted": lambda: ("a.pdf", pdf("One", password="secret")),
    "damaged PDF": lambda: ("a.pdf", pdf("One")[:200]),
    "not what its ending says": lambda: ("a.pdf", b"<html>Not found</html>"),
    "damaged DOCX": lambda: ("a.docx", word_file()[:5000]),
    "has a password": lambda: ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(100)),
    "a spreadsheet": lambda: ("a.xlsx", archive("xl/workbook.xml", 10)),
    "unpacks to more": lambda: ("a.docx", archive("word/document.xml", 81 * 2**20)),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_refusal_gives_the_cause(words):
    file, data = BAD_FILES[words]()
    with pytest.raises(GramaryeError, match=f"{file} cannot be used: .*{words}"):
        read_attachment(file, data)
