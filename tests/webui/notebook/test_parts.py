import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import Odds, ReasoningDelta, ReplySettings, TextDelta, Token
from modules.webui.generation import GenerationInput, LiveGeneration
from modules.webui.notebook.routes import progress_message
from modules.webui.notebook.tab import MAX_TOKENS_SHOWN, render_chart, render_tokens, visible_parts, whole_text


@pytest.mark.parametrize(
    ("piece", "parts", "text"),
    [
        (" süß\r\n".encode(), [("␣", True), ("süß", False), (r"\r↵", True)], " süß\r\n"),
        (b"a\xf0\x9f", [("a", False), (r"\xF0\x9F", True)], ""),
        (rb"\xF0", [(r"\xF0", False)], r"\xF0"),
        ("\u200b\u202e".encode(), [("U+200BU+202E", True)], "\u200b\u202e"),
    ],
)
def test_a_piece_is_shown_truly_and_can_be_added_only_if_it_is_whole(piece, parts, text):
    assert (visible_parts(piece), whole_text(piece)) == (parts, text)


def test_the_token_view_counts_all_and_shows_the_last():
    html = render_tokens([Token(7, b"first", False), *[Token(8, b"<s>", True)] * MAX_TOKENS_SHOWN])
    assert ("4,001 tokens" in html, "first" in html, "<s>" in html, "[7, 8, " in html) == (True, False, False, True)
    assert html.count("chip special") == MAX_TOKENS_SHOWN


def test_the_chart_never_rounds_to_certain_or_impossible():
    html = render_chart([Odds(1, b"<i>'", 0.99999, 0, 0, False), Odds(2, b"b", 1e-9, 1, 1, True)], True, False)
    places = [html.index(f">{share}<") for share in ("&lt;0.1%", "100%", "&gt;99.9%", "ruled out")]
    assert (places, "<i>'" in html) == (sorted(places), False)


def test_a_thought_that_the_text_opened_is_closed_before_the_answer():
    generation = LiveGeneration(
        GenerationInput("Q <think>", ReplySettings(), Constraint(ConstraintKind.REGEX, r"a\r\n"))
    )
    generation.add(ReasoningDelta("Hm."))
    assert progress_message(generation)["thought"] == "Hm."
    generation.add(TextDelta("a\r\n"))
    assert [progress_message(generation)[key] for key in ("thought", "answer", "is_open")] == [
        "Hm.</think>\n\n",
        "a␍\n",
        True,
    ]


def test_an_empty_thought_is_closed_too_but_only_where_the_engine_took_its_tag():
    for constraint, thought in ((Constraint(ConstraintKind.REGEX, "a"), "</think>\n\n"), (None, "")):
        generation = LiveGeneration(GenerationInput("Q <think>", ReplySettings(), constraint))
        generation.add(TextDelta("a"))
        assert progress_message(generation)["thought"] == thought
