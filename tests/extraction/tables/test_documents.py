from modules.extraction.tables.reading import open_table
from tests.support.documents import paragraph, pdf, word_file


def test_each_document_is_a_row_and_is_parsed_once(tmp_path):
    files = {
        "a.pdf": pdf("One", None, "Three"),
        "b.DOCX": word_file([paragraph("Terms")]),
        "~$b.docx": b"\x05Owner" + bytes(100),
        "c.html": b"<p>Page</p>",
        "d.eml": b"Subject: Hi\n\nBody",
        "e.txt": b"<p>Plain</p>",
        "f.pdf": pdf("Secret", password="x"),
        "g.pdf": pdf(None),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    table = open_table(tmp_path).without_pictures()
    rows = list(table.rows())
    beginnings = ["One", "Terms", "Page", "Subject: Hi", "<p>Plain</p>", "", ""]
    assert [row.values["text"].split("\n")[0] for row in rows] == beginnings
    causes = [None] * 5 + ["It is encrypted", "It has no text, so it is probably a scan"]
    assert [row.problem and row.problem.split(".")[0] for row in rows] == causes
    assert [rows[0].values["text"][start:].split()[0] for start in rows[0].page_starts["text"]] == [
        "One",
        "[Page",
        "Three",
    ]
    assert "no text on page 2" in rows[0].warning
    (tmp_path / "a.pdf").unlink()
    assert list(table.rows()) == rows
