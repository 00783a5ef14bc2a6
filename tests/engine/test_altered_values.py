"""Nothing that the model did not write passes as its answer. The scripted model wants one text, a byte at a time."""

import json

import pytest

from modules.contracts.loader import LoadSettings
from modules.grammar.compiler import compile_constraint
from tests.support.grammars import constraint_of
from tests.support.local_engine import LocalEngine, request
from tests.support.scripted_loader import ScriptedLoader, script

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
COMPLETE, INCOMPLETE = ("stop", "complete"), ("length", "incomplete")


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def list_of(item, **keywords):
    return {"type": "array", "items": item, **keywords}


ORDER = record(quantity=INTEGER, city={"enum": ["Ghent", "Osaka", "Rome"]})
NOTE = record(id=INTEGER, note=STRING) | {"required": ["id"]}


@pytest.fixture(scope="module")
def engine(scripted_model):
    return LocalEngine(ScriptedLoader(scripted_model, LoadSettings(num_slots=1)))


def run(engine, constraint, wanted, max_tokens=200, **options):
    constraint = constraint_of(constraint) if isinstance(constraint, dict) else constraint
    return engine.run(script(wanted) + options.get("begun_with", ""), constraint, max_tokens, **options)


def altered(outcome):
    return {value.path: value.cause for value in outcome.finished.altered_values}


@pytest.mark.parametrize(
    ("schema", "wanted", "closed", "paths"),
    [
        (record(a=STRING), '{"a": "Johannesburg"}', '{"a": "Jo"}', ["/a"]),
        (record(a=STRING), '{"a": "say \\"hi\\" now"}', '{"a": "say \\""}', ["/a"]),
        (record(a=INTEGER), '{"a": 250}', '{"a": 25}', ["/a"]),
        (list_of(INTEGER), "[10, 20, 30]", "[10, 20]", [""]),
        (record(**{"a/b": list_of(STRING)}), '{"a/b": ["x", "yz"]}', '{"a/b": ["x", "y"]}', ["/a~1b/1", "/a~1b"]),
        (NOTE, '{"id": 7, "note": "late"}', '{"id": 7}', [""]),
        ('root ::= "*" [a-z ]+ "*"', "*walks away*", "*walks*", [""]),
        ('root ::= "<a>" [a-z]+ "</a>"', "<a>walking</a>", "<a>walk</a>", [""]),
    ],
)
def test_what_is_open_is_closed_and_named(engine, schema, wanted, closed, paths):
    outcome = run(engine, schema, wanted, len(closed), finish_in_budget=True)
    assert (outcome.text, outcome.ending, outcome.finished.was_steered) == (closed, COMPLETE, True)
    assert altered(outcome) == dict.fromkeys(paths, "max_tokens")


@pytest.mark.parametrize(
    ("schema", "wanted", "max_tokens"),
    [
        (ORDER, '{"quantity": 25, "city": "Ghent"}', 31),
        (record(a=STRING), '{"a": "Jo"}', 9),  # An empty string is a value, and so is an empty list.
        (record(a=list_of(INTEGER)), '{"a": [1]}', 9),
        (record(a={"type": ["string", "null"], "minLength": 6}), '{"a": "Johannes"}', 11),
        (record(a={"enum": ["no", "none"]}), '{"a": "none"}', 11),
        (record(a={"enum": [1, 12]}), '{"a": 12}', 8),
        (record(b=INTEGER, a=STRING) | {"required": ["a"]}, '{"b": 1234567, "a": "x"}', 18),
        ('root ::= "no" | "none"', "none", 3),
        ('root ::= [a-z]+ ": " [0-9]', "walking: 7", 8),
        ('root ::= "[" [a-z]* "]"', "[ab]", 2),
    ],
)
def test_where_closing_is_not_enough_the_model_writes_on_to_the_limit(engine, schema, wanted, max_tokens):
    outcome = run(engine, schema, wanted, max_tokens, finish_in_budget=True)
    assert (outcome.text, outcome.ending, altered(outcome)) == (wanted[:max_tokens], INCOMPLETE, {})


@pytest.mark.parametrize("mode", [True, "fill"])
@pytest.mark.slow
def test_at_any_budget_each_value_is_the_models_own_or_is_named(engine, mode):
    fields = {"name": STRING, "count": INTEGER, "city": ORDER["properties"]["city"], "tags": list_of(STRING)}
    answer = {"name": "Jo é", "count": 250, "city": "Ghent", "tags": ["new", "big"]}
    wanted, causes = json.dumps(answer, ensure_ascii=False), set()
    for max_tokens in range(48, len(wanted) + 3):
        outcome = run(engine, record(**fields), wanted, max_tokens, finish_in_budget=mode)
        causes |= set(altered(outcome).values())
        if outcome.ending == COMPLETE:
            named = {path.split("/")[1] for path in altered(outcome)}
            assert {key for key, value in json.loads(outcome.text).items() if value != answer[key]} <= named
    assert (outcome.text, altered(outcome)) == (wanted, {})
    assert causes == ({"max_tokens", "filled"} if mode == "fill" else {"max_tokens"})


def test_fill_names_what_it_made_up(engine):
    outcome = run(engine, ORDER, '{"quantity": 25, "city": "Ghent"}', 31, finish_in_budget="fill")
    assert outcome.text == '{"quantity": 2, "city": "Rome"}'
    assert altered(outcome) == {"/quantity": "max_tokens", "/city": "filled"}
    outcome = run(engine, 'root ::= [a-z]+ ": " [0-9]', "walking: 7", 8, finish_in_budget="fill")
    assert (outcome.text, altered(outcome)) == ("walki: 1", {"": "filled"})


def test_fill_names_a_value_that_the_model_chose_only_because_its_own_was_rejected(engine):
    schema = record(a={"enum": ["x" * 40, "y" * 12, "z"]})
    directions = script('{"a": "' + "x" * 40, logits={ord("y"): 10})
    outcome = engine.run(directions, constraint_of(schema), 30, finish_in_budget="fill")
    assert (json.loads(outcome.text), altered(outcome)) == ({"a": "y" * 12}, {"/a": "filled"})


@pytest.mark.parametrize("options", [{}, {"forced_tokens": False}, {"temperature": 1, "tfs": 0.9}])
@pytest.mark.parametrize(
    ("value", "wanted", "written", "cause"),
    [
        (STRING | {"maxLength": 8}, "Johannesburg", "Johannes", "length_limit"),
        (STRING | {"maxLength": 2}, "東京都", "東京", "length_limit"),
        (STRING | {"maxLength": 2}, "ab\n", "ab", "length_limit"),
        (STRING | {"maxLength": 2}, "US", "US", None),
        ({"type": ["string", "null"], "maxLength": 2}, "USA", "US", "length_limit"),
        (STRING | {"pattern": "^[A-Za-z]{1,8}$"}, "Johannesburg", "Johannes", "length_limit"),
        (STRING | {"pattern": "^[A-Z]{2}$"}, "USA", "US", None),
        ({"anyOf": [{"enum": ["Rome"]}, list_of(STRING | {"maxLength": 4})]}, "Romeo", "Rome", None),
        (INTEGER | {"maximum": 100}, 250, 25, "number_limit"),
        (INTEGER | {"minimum": -100}, -250, -25, "number_limit"),
        (INTEGER | {"maximum": 100}, 25, 25, None),
        (INTEGER | {"minimum": 5, "maximum": 5}, 7, 5, None),
        (list_of(INTEGER, maxItems=2), [1, 2], [1, 2], None),
        (list_of({"const": 1}, maxItems=2), [1, 1, 1], [1, 1], "item_limit"),
        (list_of({"const": 1}, minItems=2, maxItems=2), [1, 1, 1], [1, 1], None),
    ],
)
def test_a_limit_is_named_only_where_it_cut_the_value(engine, value, wanted, written, cause, options):
    outcome = run(engine, record(a=value), json.dumps({"a": wanted}, ensure_ascii=False), **options)
    assert (json.loads(outcome.text), altered(outcome)) == ({"a": written}, {"/a": cause} if cause else {})


def test_a_cut_value_is_found_in_a_begun_reply_and_in_an_incomplete_one(engine):
    schema = list_of(record(a=STRING | {"maxLength": 2}), minItems=3)
    outcome = run(engine, schema, '[{"a": "x"}, {"a": "USA"}]', 8, begun_with='[{"a": "x"}, {"a": "')
    assert (outcome.ending, altered(outcome)) == (INCOMPLETE, {"/1/a": "length_limit"})


def test_a_schema_without_limits_has_no_second_matcher(engine):
    schema = record(a=STRING | {"minLength": 2, "pattern": "^[a-z]{3}$"}, b=INTEGER | {"minimum": 1}, c=list_of(STRING))
    assert compile_constraint(constraint_of(schema)).unbounded == ""
    assert engine.admission.admit(request("hi", constraint_of(schema)))._rules.answer.alterations is None


def test_a_real_model_is_named_for_johannesburg_and_not_for_us(smollm_engine):
    schema = constraint_of(record(country=STRING | {"maxLength": 2}, city=STRING | {"maxLength": 8}))
    prompt = '{"country": "US", "city": "Johannesburg"}\n' * 3
    outcome = smollm_engine.run(prompt, schema)
    assert (outcome.text, altered(outcome)) == ('{"country": "US", "city": "Johannes"}', {"/city": "length_limit"})
