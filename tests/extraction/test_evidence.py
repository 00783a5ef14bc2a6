"""A record's values, confidences and spans, from a reply's tokens and their odds."""

import json

import pytest

from modules.contracts.generation import Candidate, Odds, TokenScore
from modules.extraction.answer_formats import QuoteListFormat, RecordFormat
from modules.extraction.evidence import doubtful_fields, field_evidence, find_span
from modules.extraction.record_schema import RecordSchema
from tests.support.grammars import constraint_of

TEXT = {"type": "string"}
TRIP = {"type": "object", "properties": {"city": TEXT, "country": TEXT, "day": TEXT}, "required": ["day"]}
QUOTED = [("city",), ("country",), ("day",)]
CELLS = {"text": "To Ghent on Monday"}


def scores(*tokens):
    """A text is forced. A dictionary holds the model's odds, with the chosen token first; `!` marks a masked one."""
    for token in tokens:
        odds = {token: 1.0} if isinstance(token, str) else token
        listed = tuple(Odds(0, piece.encode(), p, 0, 0, not piece.startswith("!")) for piece, p in odds.items())
        yield TokenScore(
            Candidate(0, listed[0].piece, None), (), "text", "forced" if odds is not token else "free", listed
        )


def read(answer_format, *tokens, cells=CELLS):
    given = list(scores(*tokens))
    output, confidences = answer_format.read(json.loads(b"".join(s.token.piece for s in given)), given, cells)
    return output, {pointer: round(p, 2) for pointer, p in confidences.items()}


def record_format(schema=TRIP, quoted=QUOTED, has_examples=True):
    return RecordFormat(constraint_of(schema), RecordSchema(json.dumps(schema)), quoted, has_examples)


def test_a_value_has_the_odds_of_its_key_and_its_words_among_the_allowed_tokens():
    tokens = (
        '{"',
        {"city": 0.6, "country": 0.4},
        '": "',
        {"Ghent": 0.1, "To": 0.1, "!Paris": 0.8},
        {'"}': 0.8, '",': 0.2},
    )
    output, confidences = read(record_format(), *tokens)
    assert output == {"city": "Ghent", "day": ""}  # The schema requires a day.
    assert confidences == {"/city": 0.3, "/country": 0.54, "/day": 0.9}


def test_other_cuts_of_the_same_text_are_no_doubt():
    tokens = '{"day": "', {"Mon": 0.5, "Monday": 0.5}, "day", {'"': 0.5, '"}': 0.5}, "}"
    assert read(record_format(), *tokens)[1]["/day"] == 1


def test_nested_values_and_numbers_have_their_own_pointers():
    item = {"type": "object", "properties": {"n": {"type": "integer"}, "a/b": TEXT}}
    schema = {"type": "object", "properties": {"lines": {"type": "array", "items": item}}}
    tokens = '{"lines": [{"n": ', {"1": 0.8, "2": 0.2}, {"}": 0.5, "0": 0.5}, "]}"
    assert read(record_format(schema, []), *tokens)[1] == {"/lines/0/n": 0.4, "/lines/0/a~1b": 0.5}


def test_a_list_of_quotes_becomes_the_record():
    quotes = QuoteListFormat(constraint_of(TRIP), RecordSchema(json.dumps(TRIP)))
    tokens = '[["', {"Ghent": 0.9, "To": 0.1}, '", "', {"city": 0.7, "country": 0.3}, '"], ["', {"To": 0.07, "on": 0.93}
    output, confidences = read(quotes, *tokens, '", "city"]]')
    assert (output, confidences) == ({"city": "Ghent", "day": ""}, {"/city": 0.57, "/country": 0.37, "/day": 0.53})


@pytest.mark.parametrize(
    ("changes", "fits"),
    [
        ({}, True),
        ({"properties": TRIP["properties"] | {"day": TEXT | {"maxLength": 3}}}, False),
        ({"properties": TRIP["properties"] | {"n": {"type": "integer"}}}, False),
        ({"dependentRequired": {"city": ["country"]}}, False),
        ({"anyOf": [{"required": ["city"]}, {"required": ["country"]}]}, False),
        ({"required": ["day", "unlisted"]}, False),
    ],
)
def test_quotes_are_listed_only_where_any_choice_of_them_is_valid(changes, fits):
    assert QuoteListFormat.fits(RecordSchema(json.dumps(TRIP | changes)), QUOTED) == fits


@pytest.mark.parametrize(
    ("text", "odds", "country"),
    [("To Ghent", 0.6, None), ("To Ghent", 0.95, "Ghent"), ("From Ghent to Ghent", 0.6, "Ghent")],
)
def test_without_examples_a_field_does_not_borrow_the_words_of_a_surer_one(text, odds, country):
    tokens = '{"city": "Ghent", "country": "', {"Ghent": odds, "To": 1 - odds}, '", "day": null}'
    output, confidences = read(record_format(has_examples=False), *tokens, cells={"text": text})
    assert (output.get("country"), output["day"], confidences["/country"]) == (country, "", odds if country else 0.4)


@pytest.mark.parametrize(
    ("value", "cell", "found"),
    [
        ("art", "start art", (6, 9)),
        ("Oslo", "oslo or Oslo", (8, 12)),
        ("Oslo", "  OSLO", (2, 6)),
        ("a\nb", "😀 a\r\nb", (2, 6)),
        ("é", "e\u0301", (0, 2)),
        ("東京", "明日東京へ", (2, 4)),
        ("東京", "JR東京", (2, 4)),
        ("да", "когда да", (6, 8)),
        ("Ghent", "❤️Ghent", (2, 7)),
        ("café über 5 \u03a9", "a cafe\u0301 über 5 \u2126.", (2, 16)),
        (2, "12 or 2.5 or 2", (13, 14)),
        (2.5, "costs 2.50", (6, 10)),
        (True, "true", None),
        ("Paris", "Ghent", None),
    ],
)
def test_a_span_counts_the_characters_of_the_stored_cell(value, cell, found):
    span = find_span(value, {"text": cell})
    assert (span and span[1:]) == found


def test_each_field_gets_its_own_occurrence_and_an_empty_one_gets_none():
    output, cells = {"owner": "my", "list": "my mix"}, {"id": "1", "text": "my mix is my own"}
    fields = field_evidence(output, {"/owner": 0.9, "/list": 0.2, "/song": 0.4}, cells)
    assert [(each["span"], each.get("column")) for each in fields.values()] == [
        ([10, 12], "text"),
        ([0, 6], "text"),
        (None, None),
    ]
    assert doubtful_fields(fields) == ["/list", "/song"]
