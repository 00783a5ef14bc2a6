import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.conversation.templates import render_chat
from modules.store.prompts import read_template_file
from tests.support.installations import TURN_TEMPLATE, write_files

MESSAGES = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]


def rendered(folder, fields, messages):
    return render_chat(ChatFormat(read_template_file(write_files(folder, {"T.yaml": fields}) / "T.yaml")), messages)


@pytest.mark.parametrize(
    ("fields", "messages", "expected"),
    [
        (TURN_TEMPLATE, MESSAGES, "s\n\nUSER: u\nBOT: a</s>\nUSER: u\nBOT:"),
        (TURN_TEMPLATE, MESSAGES[3:], "Help.\n\nUSER: u\nBOT:"),
        ({"user": "Q", "bot": "A", "context": "Always.\n"}, MESSAGES[:2], "Always.\ns\n\nQ\nu\nA\n"),
        ({"turn_template": r"[I] <|user-message|> [/I]\n<|bot-message|>;"}, MESSAGES[1:], "[I] u [/I]\na;[I] u [/I]\n"),
        ({"user": '{{ "x" }} $a \\ 😀', "bot": "{% 問"}, MESSAGES[3:], '{{ "x" }} $a \\ 😀\nu\n{% 問\n'),
    ],
)
def test_a_turn_template_writes_the_same_prompt_as_jinja(tmp_path, fields, messages, expected):
    assert rendered(tmp_path, fields, messages) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"turn_template": "<|bot-message|><|user-message|>"}, "and then"), ({"user": ["a"], "bot": "b"}, "not a text")],
)
def test_a_faulty_one_is_explained(tmp_path, fields, words):
    with pytest.raises(GramaryeError, match=f"T.yaml cannot be used.*{words}"):
        rendered(tmp_path, fields, MESSAGES)
