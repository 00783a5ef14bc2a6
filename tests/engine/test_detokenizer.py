import random

import pytest

from modules.engine.detokenizer import Detokenizer


def released(pieces, stops=()):
    stream, output = Detokenizer(stops), []
    for piece in pieces:
        output.append(stream.feed(piece))
        if stream.has_stopped:
            break
    return [*output, stream.flush()]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b"fine", b"@", b"@E", b"ND."], ["fine", "", "", "", ""]),
        ([b"fine", b"@", b"@E"], ["fine", "", "", "@@E"]),
        ([b"a@@", b"@END"], ["a", "@", ""]),
        ([b"\xf0\x9f", b"\xa6\x8a"], ["", "🦊", ""]),
        ([b"a\xf0\x9f"], ["a", ""]),
        ([b"\x80a"], ["\ufffda", ""]),
    ],
)
def test_what_is_released_when(pieces, expected):
    assert released(pieces, ["@@END"]) == expected


def test_the_text_does_not_depend_on_where_tokens_end():
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("abé", k=rng.randrange(14)))
        stops = ["".join(rng.choices("abé", k=rng.randrange(2, 5))) for _ in range(rng.randrange(3))]
        found = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
        data = text.encode()
        cuts = [0, *sorted(rng.choices(range(len(data) + 1), k=4)), len(data)]
        pieces = [data[cuts[index] : cuts[index + 1]] for index in range(5)]
        assert "".join(released(pieces, stops)) == (text[: found[0][1]] if found else text)
