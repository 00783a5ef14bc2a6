import pytest

from modules.contracts.errors import GramaryeError
from tests.support.tables import problems, values


def one_row(text):
    return f"id;text\r\n1;{text}\r\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_with_or_without_a_mark(opened, encoding, mark):
    text = "Süß 日本語 😀"
    assert values(opened((mark + one_row(text)).encode(encoding))) == [{"id": "1", "text": text}]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Café"),
        ("cp1252", "It’s “fine” – £5 or €6"),
        ("cp1252", "Dear, at €€€€"),
        ("cp1252", "Señor Muñoz"),
        ("cp1252", "Très bon produit, livré à temps, mais l’emballage était abîmé"),
        ("cp1252", "Søren Ågård"),
        ("cp1250", "Přišlo to včas a všechno funguje, děkuji"),
        ("cp1250", "Przesyłka dotarła szybko, dziękuję, wszystko działa"),
        ("cp1251", "Доставка быстрая, всё работает"),
        ("cp1253", "Η παράδοση ήταν γρήγορη"),
        ("cp1254", "Kargo çok hızlı geldi, teşekkür ederim"),
        ("cp932", "配送が早くて助かりました"),
        ("gbk", "发货很快，质量也很好"),
        ("cp949", "배송이 빠르고 품질이 좋아요"),
    ],
)
def test_a_code_page_is_guessed_and_noted(opened, encoding, text):
    table = opened(one_row(text).encode(encoding))
    assert values(table) == [{"id": "1", "text": text}]
    assert "guessed" in table.notes[0]


def test_a_file_from_an_old_mac_keeps_its_apostrophes(opened):
    texts = ["I don’t like the “new” kettle – it’s loud", "The café didn’t open", "Paid £20 and it’s fine"]
    table = opened("\r".join(["id,message", *(f"1,{text}" for text in texts), ""]).encode("mac-roman"))
    assert [row["message"] for row in values(table)] == texts


@pytest.mark.parametrize(("encoding", "name"), [("cp1251", "Иван Петров"), ("cp1252", "Zoë")])
def test_a_name_among_english_is_enough(opened, encoding, name):
    text = f"{name} says that the delivery arrived two days late, and that the box was damaged"
    assert values(opened(one_row(text).encode(encoding)))[0]["text"] == text


def test_the_first_byte_beyond_ascii_may_come_late(opened):
    table = opened(("id,text\n" + f"1,{'plain ' * 100}\n" * 2000 + "2,Grüße\n").encode("cp1252"))
    assert values(table)[-1]["text"] == "Grüße"


@pytest.mark.parametrize(
    ("start", "num_plain", "encoding"), [("BMI,text\n", 1, "cp1252"), ("id,text\n0,padded\0\n", 2000, "utf-8")]
)
def test_the_start_of_a_file_does_not_hide_its_encoding(opened, start, num_plain, encoding):
    table = opened((start + "1,plain\n" * num_plain + "2,Schöne Grüße\n").encode(encoding))
    assert values(table)[-1]["text"] == "Schöne Grüße"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_bad_byte_in_utf8_spoils_its_row_alone(opened, mark):
    table = opened(mark + "id,text\n1,Süß\n".encode() + "2,Süß\n".encode("cp1252"))
    assert [row.values["text"] for row in table.rows()] == ["Süß", "S\ufffd\ufffd"]
    assert list(problems(table)) == ["line 3"]
    assert "--encoding" in problems(table)["line 3"]


@pytest.mark.parametrize(("given", "encoding"), [("CP850", "cp850"), ("utf-16", "utf-16-be"), ("cp850", "utf-8-sig")])
def test_a_given_encoding_yields_only_to_a_mark(opened, given, encoding):
    assert values(opened(one_row("Süß").encode(encoding), encoding=given))[0]["text"] == "Süß"


def test_utf16_that_is_cut_off_is_named(opened):
    with pytest.raises(GramaryeError, match="cut off, or it is not utf-16"):
        opened(one_row("Süß").encode("utf-16")[:-1])
