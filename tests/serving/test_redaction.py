"""What is left of a message or a model's name for anyone but the owner."""

import pytest

from modules.api.errors import error_body
from modules.contracts.errors import as_coded
from modules.contracts.users import OWNER, Identity
from modules.serving.request_context import model_name, redact, showing_to
from modules.webui.markup import notice

GUEST = Identity("user:bob", "bob")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("{}/gramarye.db cannot be used: disk full.", "gramarye.db cannot be used: disk full."),
        ("No such file: '{}/My Models (old)/a b.gguf'", "No such file: 'a b.gguf'"),
        ("Give a name in {}/models, or owner/name.", "Give a name in models, or owner/name."),
        ("Copy {0}/a.txt to file://{0}/b/c.txt", "Copy a.txt to c.txt"),
        ("/v1/models failed at '{}/a'", "/v1/models failed at 'a'"),
        ("~/private/x.gguf is damaged", "x.gguf is damaged"),
        ("At /properties/a/type and #/usr/a, see https://a.test/usr/b or 1/2/3.", None),
        (r"'a:\n' does not match '\\d\\w'.", None),
    ],
)
def test_a_guest_gets_only_the_last_part_of_a_path(tmp_path, message, shown):
    message = message.format(tmp_path)
    for identity, wanted in ((GUEST, shown or message), (None, shown or message), (Identity(OWNER), message)):
        with showing_to(identity):
            assert redact(message) == wanted


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("/srv/ann/a.gguf", "a.gguf"),
        ("../ann/model/", "model"),
        (r"D:\ann\a.gguf", "a.gguf"),
        ("s3://bucket/ann/model", "model"),
        ("maker/model-GGUF:Q8_0", "maker/model-GGUF:Q8_0"),
    ],
)
def test_a_models_name_loses_its_folders(name, shown):
    with showing_to(GUEST):
        assert model_name(name) == shown
    assert model_name(name) == name


def test_an_unexpected_error_shows_no_path_in_the_api_or_the_page(tmp_path):
    error = as_coded(PermissionError(13, "Permission denied", str(tmp_path / "a.txt")))
    with showing_to(GUEST):
        for text in (str(error_body(error)), notice(error.message), notice(error.message, "warning")):
            assert "a.txt" in text
            assert tmp_path.name not in text
