import html
import json
import random
import re

import pytest

from modules.webui.json_layout import render_json

UNUSUAL = r'{"z":1.50,"a":[1E+400,-0.0,12345678901234567890123],"z":"\u00e9\/\n <b>é, {\"","e":{ },"f":[[],null,true]}'


def lines_of(text):
    lines = re.findall("<div style.*?>(.*?)</div>", str(render_json(text)))
    return [html.unescape(re.sub("<.*?>", "", line)) for line in lines]


def test_numbers_escapes_and_repeated_keys_stay_as_written():
    assert lines_of(UNUSUAL) == [
        *("{", '  "z": 1.50,', '  "a": [', "    1E+400,", "    -0.0,", "    12345678901234567890123", "  ],"),
        *(r'  "z": "\u00e9\/\n <b>é, {\"",', '  "e": {},', '  "f": [', "    [],", "    null,", "    true", "  ]", "}"),
    ]
    classes = re.findall('class="hl-(.*?)"', render_json('{"a": ["a", 1, null]}'))
    assert (classes, "<b>" in render_json(UNUSUAL)) == (["nt", "s", "m", "nb"], False)


def test_a_growing_reply_only_adds_to_what_is_shown_and_a_cut_one_is_not_closed():
    whole = "\n".join(lines_of(UNUSUAL))
    for length in range(2, len(UNUSUAL)):
        shown = "\n".join(lines_of(UNUSUAL[:length]))
        assert whole.startswith(shown)
        assert "".join(shown.split()) == "".join(UNUSUAL[:length].split())


def test_the_layout_is_the_usual_one():
    def value(depth):
        members = [value(depth - 1) for _ in range(chance.randrange(4))] if depth else []
        containers = [members, {f'"{index}:': each for index, each in enumerate(members)}]
        return chance.choice([*containers, *containers, -1.5e-9, "\\ü ]", None, False])

    chance = random.Random(0)
    for data in ([value(4)] for _ in range(100)):
        text = json.dumps(data, indent=chance.choice([None, 0, "\t"]))
        assert lines_of(f" {text}\r\n") == json.dumps(data, indent=2).splitlines()


@pytest.mark.parametrize(
    "text",
    [
        *("", "[", "42", '"a"', "[1] is a note", "[a link](x)", "{{char}}", "{} {}", "[1,]", "[01]", "[1}", "[tru ]"),
        *('{"a" 1}', "{1: 2}", '["a\nb"]', r'["\x"]', "[NaN]", "[\u0661]"),
        pytest.param("[" * 100_000, id="deep"),
        pytest.param(json.dumps([0] * 100_000), id="long"),
    ],
)
@pytest.mark.slow
def test_other_text_is_left_alone(text):
    assert render_json(text) is None
