import pytest

from modules.store.files import UnusableFileError, decode_text

MAC = "id,message\r1,I don’t like the “new” kettle – it’s loud\r2,The café didn’t open\r3,Paid £20 and it’s fine\r"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, "Süß 日本語 😀, said she") for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("mac-roman", MAC),
        ("cp1252", MAC.replace("\r", "\r\n")),
        ("cp1251", "Доставка быстрая, всё работает"),
        ("cp932", "配送が早くて助かりました"),
    ],
)
def test_text_is_read_as_editors_save_it(encoding, text):
    assert decode_text(text.encode(encoding)).text == text


@pytest.mark.parametrize(
    "text",
    ["", "é", "BMW é", "%PDF- é", "\x1b[0m\x1b(B", "+AGE-", "# coding: cp1251\né", "word\0", "a" * 300_000 + "é"],
    ids=lambda text: ascii(text[:20]),
)
def test_utf8_is_never_taken_for_something_else(text):
    assert decode_text(text.encode()).text == text


@pytest.mark.parametrize("data", [bytes(range(256)), "Süß".encode("utf-16")[:-1]])
def test_what_is_not_text_is_refused(data):
    with pytest.raises(UnusableFileError, match="not text, or its text is damaged"):
        decode_text(data)
