from email.message import EmailMessage

import pytest

from modules.contracts.errors import GramaryeError
from modules.conversation.attachments import read_attachment
from tests.support.documents import pdf


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<style>p {}</style><p>A <b>bo</b>ld\n &amp; <p hidden>no<p>b<br>c<script>no</script>", "A bold &\n\nb\nc"),
        ("<table><tr><td><p>a</p><td><td>c<tr><td><td colspan=2>e<td>f</table>g", "a | | c\n | e | | f\n\ng"),
        ("<ol start=3><li><p>a<li>b<ul><li>c</ul></ol>", "3. a\n\n4. b\n- c"),
        ("<pre>a\n  b</pre>10<sup>2</sup> <del>5</del>", "a\n  b\n\n10^2 ~~5~~"),
        ("<input value=Zoë><input type=checkbox checked><select><option>a<option selected>b</select>", "Zoë ☒ b"),
        ("<div>" * 3000 + "deep</html>after", "deep\nafter"),
        ("<table><tr><td><table><tr><td>a<td>b</table><td>c<svg><title>icon", "a | b\n\n | c"),
    ],
    ids=["text", "table", "lists", "marks", "form", "broken", "nested"],
)
def test_html_is_read_as_a_browser_shows_it(source, text):
    assert read_attachment("a.html", source.encode()).text == text


@pytest.mark.parametrize("encoding", ["iso-8859-15", "utf-8", "utf-8-sig", "utf-16"])
def test_a_declared_encoding_counts_unless_the_page_is_unicode(encoding):
    assert read_attachment("a.htm", '<meta charset="iso-8859-15">5 €'.encode(encoding))[:2] == ("5 €", "")


def test_a_page_in_a_seven_bit_encoding_is_decoded():
    assert read_attachment("a.html", '<meta charset="iso-2022-jp">請求書'.encode("iso-2022-jp")).text == "請求書"


def test_source_stays_source_under_another_suffix():
    source = "<html><p>a</p></html>"
    assert [read_attachment(name, source.encode()).text for name in ("a.txt", "a.php", "a")] == [source, source, "a"]


def message(body, **options):
    mail = EmailMessage()
    mail["From"], mail["Subject"], mail["X-Mailer"] = "Zoë <z@example.com>", "Größe " * 20, "Mailer"
    mail.set_content(body, **options)
    return mail


HEADERS = f"From: Zoë <z@example.com>\nSubject: {'Größe ' * 19}Größe\n\n"


@pytest.mark.parametrize("cte", ["8bit", "base64", "quoted-printable"])
@pytest.mark.parametrize("charset", ["utf-8", "iso-8859-15"])
def test_an_email_is_decoded(cte, charset):
    data = message("Für 5 € = " * 20, cte=cte, charset=charset).as_bytes().replace(b"\n", b"\r\n")
    assert read_attachment("1700000000.M1.host", data)[:2] == (HEADERS + ("Für 5 € = " * 20).strip(), "")


def test_an_email_gives_one_body_and_its_readable_attachments():
    mail = message("Open this in a browser.")
    mail.add_alternative("<p>The body</p>", subtype="html")
    mail.add_attachment(pdf("Invoice 7"), "application", "pdf", filename="Rechnung für.pdf")
    mail.add_attachment(b"\x89PNG", "image", "png", filename="scan.png")
    mail.add_attachment(message("Forwarded"))
    text, warning, _ = read_attachment("a.eml", mail.as_bytes())
    attachments = "Attachment: Rechnung für.pdf\n\nInvoice 7\n\n[scan.png could not be read.]"
    assert text == f"{HEADERS}The body\n\n{attachments}\n\nAttached message:\n\n{HEADERS}Forwarded"
    assert "scan.png was left out, as it is a picture" in warning
    assert "its end is missing" in read_attachment("a.eml", mail.as_bytes()[:-60]).warning


def test_raw_headers_a_wrong_charset_and_flowed_lines_are_read():
    mail = "Subject: Grüße\nContent-Type: text/plain; charset=us-ascii; format=flowed\n\nSchöne \nGrüße\n-- \nZoë"
    assert read_attachment("a.eml", mail.encode()).text == "Subject: Grüße\n\nSchöne Grüße\n-- \nZoë"
    mail = 'Content-Disposition: attachment; filename="Größe.txt"\n\nXL'
    assert read_attachment("a.eml", mail.encode()).text == "Attachment: Größe.txt\n\nXL"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Content-Type: application/pkcs7-mime\n\nAAAA", "encrypted"),
        (b"Content-Type: message/rfc822\n\n" * 2000, "deep"),
    ],
    ids=["encrypted", "nested"],
)
def test_an_unreadable_email_is_refused(data, cause):
    with pytest.raises(GramaryeError, match=cause):
        read_attachment("a.eml", data)
