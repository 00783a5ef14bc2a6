import pytest

from modules.contracts.errors import GramaryeError
from modules.conversation.attachments import MAX_ATTACHMENT_CHARACTERS, read_attachment
from tests.support.cards import picture
from tests.support.documents import archive, form_field, paragraph, pdf, pdf_form, run, word_file

TEXT = "Grüße\n\tto you\n"


def text_of(file, data):
    return read_attachment(file, data).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("file", "line_end"), [("a.TXT", "\r\n"), ("Makefile", "\n"), ("a.unheard", "\r")])
def test_text_as_people_save_it(file, line_end, encoding):
    assert text_of(file, TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(("file", "password"), [("a.PDF", None), ("download", None), ("locked.pdf", "")])
def test_a_pdf(file, password):
    assert text_of(file, pdf("One", "Two", password=password)) == "One\n\nTwo"


def test_a_guessed_encoding_is_named():
    text = "Grüße aus München, schön. " * 20
    assert read_attachment("a.txt", text.encode("cp1252")).warning.startswith("The encoding of a.txt was guessed")
    assert "guessed" in read_attachment("a.txt", text.encode() + b"\xff" + text.encode()).warning
    for data in (b"Plain", text.encode(), text.encode("utf-8-sig"), text.encode("utf-16")):
        assert read_attachment("a.txt", data).warning == ""


def test_pages_without_text_are_named_to_the_model_and_the_user():
    text, warning, _ = read_attachment("a.pdf", pdf("One", None, None, "Four", None, ("Scanned by an app",)))
    assert [line[:20] for line in text.split("\n") if line] == [
        *("One", "[Page 2 has no text.", "[Page 3 has no text.", "Four", "[Page 5 has no text."),
        *("[Page 6 has little t", "Scanned by an app"),
    ]
    assert warning.startswith("a.pdf has no text on pages 2 to 3, 5, and little text beside a picture on page 6.")
    assert read_attachment("a.pdf", pdf("One", "Two")).warning == ""


def test_a_forms_answers_follow_their_page():
    assert text_of("a.pdf", pdf_form()).split("\n") == [
        *("Application", "Your name: Zoë", "home.city: Bergen", "agrees: Yes", "smokes: not ticked", "size: Large"),
        *(
            "country: Norway",
            "days: Monday, Friday",
            "Written on the page: 4 May",
            "Comment: Is this right?",
            "",
            "Two",
        ),
    ]


def test_the_answers_of_an_xfa_form():
    datasets = b'<x:datasets xmlns:x="urn:x"><x:data><form><city>Bergen</city><zip/></form></x:data></x:datasets>'
    assert text_of("a.pdf", pdf("Please wait", xfa=datasets)) == "Please wait\ncity: Bergen"


def lines_of(data):
    return [line.strip().removeprefix("- ") for line in text_of("a.DOCX", data).split("\n") if line]


def test_a_docx_in_reading_order_with_the_numbers_that_word_shows():
    assert lines_of(word_file()) == [
        *("Article I Terms", "1. Goods", "2. Payment", "2.1 Price", "It is 5_000 * 2 < x[^1]", "2.2 Delay"),
        *("(a) Interest", "Pay within thirty days", "1. Sign", "2. Send", "Beside", "In a box", "7. File"),
        *("| Part | Count |", "| --- | --- |", "| Bolt<br>M8 | 12 |", "Filled in"),
        "End[^2] (Comment by A: Is this agreed?)",
        *("Page header:", "Confidential draft", "Page footer:", "Reference 77-B"),
        *("[^1]: Without tax.", "[^2]: See the annex."),
    ]


def control(content):
    return f"<w:sdt><w:sdtPr><w:text/></w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


CHOICES = '<w:listEntry w:val="tea"/><w:listEntry w:val="milk"/>'
CELLS = control(f"<w:tc>{paragraph('A')}</w:tc>") + f"<w:tc>{paragraph('B')}</w:tc>"
RUBY = f"<w:r><w:ruby><w:rt>{run('とう')}</w:rt><w:rubyBase>{run('灯')}</w:rubyBase></w:ruby></w:r>"
WORD_PARTS = {
    "10-12": paragraph("10", more="<w:r><w:noBreakHyphen/><w:t>12</w:t></w:r>"),
    "A ☒": paragraph("A ", more=form_field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>')),
    "A ☐": paragraph("A ", more=form_field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>')),
    "A milk": paragraph("A ", more=form_field(f'<w:ddList><w:result w:val="1"/>{CHOICES}</w:ddList>')),
    "A tea": paragraph("A ", more=form_field(f"<w:ddList>{CHOICES}</w:ddList>")),
    "A typed": paragraph("A ", more=form_field('<w:textInput><w:default w:val="x"/></w:textInput>', run("typed"))),
    "A 灯": paragraph("A ", more=RUBY),
    "| A | B |": f"<w:tbl>{control(f'<w:tr>{CELLS}</w:tr>')}</w:tbl>",
}


@pytest.mark.parametrize("line", WORD_PARTS)
def test_the_rarer_parts_of_a_docx(line):
    assert line in lines_of(word_file([WORD_PARTS[line]]))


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
    "damaged DOCX": lambda: ("a.docx", word_file()[:1000]),
    "damaged DOCX .*line 1": lambda: ("a.docx", word_file(footnotes=("footnotes", "<a"))),
    "has a password": lambda: ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(100)),
    "a spreadsheet": lambda: ("a.xlsx", archive({"xl/workbook.xml": "x"})),
    "unpacks to more": lambda: ("a.docx", archive({"word/document.xml": bytes(81 * 2**20)})),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_refusal_gives_the_cause(words):
    file, data = BAD_FILES[words]()
    with pytest.raises(GramaryeError, match=f"{file} cannot be used: .*{words}"):
        text_of(file, data)
