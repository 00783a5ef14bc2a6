"""Scores worked out by hand, and answers that find their rows."""

import json
from dataclasses import astuple, replace

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ReplySettings
from modules.extraction.answers import Answers
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.record_schema import RecordSchema
from modules.extraction.scoring import Score, hold_out, num_to_hold_out
from modules.extraction.tables.table import Row

TEXT = {"type": "string"}
LINE = {"properties": {"name": TEXT, "count": {"type": "number"}}}
FIELDS = {
    "to": {"properties": {"city": TEXT}},
    "size": {"enum": ["S", "XL"]},
    "lines": {"type": "array", "items": LINE},
}
TEMPLATE = PromptTemplate("{text}", ["id", "text"])
RECIPE = Recipe(
    "model",
    "{text}",
    Constraint(ConstraintKind.JSON_SCHEMA, json.dumps({"properties": {"city": TEXT, "day": TEXT}})),
    ReplySettings(),
)


def record(output, text="", error=None, id="1", **confidences):
    fields = {f"/{name}": {"confidence": confidence, "span": None} for name, confidence in confidences.items()}
    return {"input": {"id": id, "text": text}, "output": output, "error": error, "fields": fields}


def scored(*pairs):
    score = Score(TEMPLATE, RecordSchema(json.dumps({"properties": FIELDS})))
    for number, (result, answer) in enumerate(pairs):
        score.add(result, Example({}, answer, f"row {number}"))
    return score


def test_pairs_are_counted_in_nested_fields_and_lists():
    pens, cups = {"name": "pens", "count": 0}, {"name": "cups", "count": 2}
    score = scored(
        (
            record(
                {"to": {"city": " GHENT"}, "size": "XL", "lines": [cups | {"count": 2.0}, pens]}, "Ghent: cups, pens"
            ),
            {"to": {"city": "Ghent"}, "size": "XL", "lines": [pens, cups]},
        ),
        (
            record({"to": {"city": "Paris"}, "size": None, "lines": [cups, cups]}, "2 cups"),
            {"lines": [cups], "size": "S"},
        ),
        (record(None, error={"code": "incomplete"}), {"to": {"city": "Oslo"}}),
        (record({"to": {"city": ""}, "lines": []}), {"to": None}),
    )
    counts = {name: astuple(each) for name, each in score.fields.items()}
    assert counts == {"size": (1, 1, 2), "to.city": (1, 2, 2), "lines.name": (3, 4, 3), "lines.count": (3, 4, 3)}
    assert (score.overall.precision, score.overall.recall, score.overall.f1) == (8 / 11, 8 / 10, 16 / 21)
    assert (score.num_rows, score.num_wholly_right, score.num_failed) == (4, 2, 1)
    assert (score.num_not_in_text, score.num_free_strings, score.auc) == (1, 6, None)


def test_a_row_whose_items_have_swapped_values_is_not_wholly_right():
    def lines(*counts):
        return {"lines": [{"name": name, "count": count} for name, count in zip("ab", counts, strict=True)]}

    assert scored((record(lines(1, 2)), lines(2, 1))).num_wholly_right == 0


def test_confidence_is_judged_on_the_written_values():
    right, wrong = [0.2, 0.6, *[0.9] * 14], [0.1, 0.2, 0.6, 0.95]
    rows = [(record({"size": "S"}, size=each), {"size": "S"}) for each in right]
    rows += [(record({"size": "S"}, size=each), {"size": "XL"}) for each in wrong]
    rows += [(record({}, to=each), {"to": {"city": "Oslo"}}) for each in (0.7, 0.01)]
    score = scored(*rows)
    wins = sum((one > other) + (one == other) / 2 for one in right for other in wrong)
    assert (score.auc, score.tenth_size, score.errors_in_tenth) == (wins / 64, 2, 1.5)
    assert [(each.confidence, each.wrong, each.missed) for each in score.worst_mistakes] == [
        (0.95, ["S"], ["XL"]),
        (0.7, [], ["Oslo"]),
        *((each, ["S"], ["XL"]) for each in (0.6, 0.2, 0.1)),
    ]


def test_an_estimate_from_few_rows_is_rough_even_if_all_are_right():
    estimate = scored(*[(record({"size": "S"}), {"size": "S"})] * 10).as_estimate()
    assert (estimate.f1, estimate.low, estimate.high) == pytest.approx((1, 0.722, 1), abs=0.001)


def test_no_copy_of_a_held_out_example_stays():
    examples = [Example({"text": text}, {}) for n in range(12) for text in (f"Day {n}", f"day  {n}")]
    held_out, others = hold_out(examples, TEMPLATE, 5)
    held, kept = ({each.values["text"].split()[1] for each in part} for part in (held_out, others))
    assert (len(held), len(kept), len(others), held & kept) == (5, 7, 14, set())
    assert [num_to_hold_out(examples, TEMPLATE, rows) for rows in (9, 10, 10**6)] == [0, 5, 6]


def answers_for(folder, table, rows, recipe=RECIPE):
    (folder / "answers.csv").write_text(table)
    answers = Answers(folder / "answers.csv", recipe, TEMPLATE)
    for number, (key, text) in enumerate(rows, 2):
        answers.see(Row(f"line {number}", {"id": key, "text": text}))
    return answers


@pytest.mark.parametrize(
    "table",
    [
        "Text,ID,city,day\nHome,3,Rome,\nIn  Oslo,7,Oslo,\nHome,2,Bern,\n",
        "text,city,day\nHome,Bern,\nHome,Rome,\nIn Oslo,Oslo,\n",
        "id,city,day\n3,Rome,\n1,Oslo,\n2,Bern,\n",
    ],
)
def test_answers_find_their_rows_by_text_or_by_other_columns(tmp_path, table):
    rows = [(1, "In Oslo"), (2, "Home"), (3, "Home")]
    answers = answers_for(tmp_path, table, rows)
    cities = zip(rows, ["Oslo", "Bern", "Rome"], strict=True)
    score = answers.score(record({"city": city}, text, id=key) for (key, text), city in cities)
    assert (answers.check(), score.num_wholly_right) == ([], 3)


def test_answers_that_fit_in_part_say_so(tmp_path):
    recipe = replace(RECIPE, examples=(Example({"text": "b"}, {}),))
    warnings = answers_for(tmp_path, "text,city\nb,Oslo\nz,Bern\nb,Rome\n", enumerate("abc"), recipe).check(limit=1)
    parts = [
        "1 of the 3 answers",
        "line 4 gives another",
        "answers 1 of the 3 rows",
        "past the limit",
        "too high",
        "nothing for 'day'",
    ]
    assert [part in warning for part, warning in zip(parts, warnings, strict=True)] == [True] * 6


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("text,city,day\nz,Oslo,\n", "matches no row of the input in 'text'"),
        ("city,day\nOslo,Monday\n", "has no column of the input"),
        ("id,city,day\n1,Oslo,\n", "line 3 has the same as another row"),
    ],
)
def test_answers_that_fit_no_rows_are_refused(tmp_path, table, words):
    with pytest.raises(GramaryeError, match=words):
        answers_for(tmp_path, table, [(1, "a"), (1, "b")]).check()
