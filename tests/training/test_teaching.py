"""The chats that teach an extraction job, and the recipe that the adapter carries."""

import json
import random
from dataclasses import replace

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat, ModelInfo, ReplySettings
from modules.extraction.answer_formats import QuoteListFormat
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.record_schema import RecordSchema
from modules.training.job import ExtractionTask, TrainingJob
from modules.training.settings import TrainingSettings
from modules.training.teaching import Augmenter, Teaching
from tests.support.reciting_engine import RecitingEngine, RecitingLoader, open_generator
from tests.support.training import ROWS, SCHEMA

CONSTRAINT = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(SCHEMA))
EXAMPLES = tuple(Example({"text": row["text"]}, {key: row[key] for key in SCHEMA["properties"]}) for row in ROWS)
TASK = ExtractionTask("Who? {text}", ("text",), CONSTRAINT, EXAMPLES)


def varied(pairs, quoted):
    examples = [Example({"text": text}, output) for text, output in pairs]
    augmenter = Augmenter(examples, PromptTemplate("{text}", ["text"]), quoted, random.Random(0))
    return {(new.values["text"], json.dumps(new.output)) for each in examples * 40 for new in [augmenter.vary(each)]}


def test_a_value_is_swapped_in_the_text_and_in_the_answer():
    pairs = [("2 to Rome", {"n": 2, "to": ["Rome"]}), ("New York wants 30.", {"n": 30, "to": ["New York"]})]
    assert varied(pairs, [("to", None)]) == {
        (form.format(n=n, to=to), json.dumps({"n": n, "to": [to]}))
        for form in ("{n} to {to}", "{to} wants {n}.")
        for n in (2, 30)
        for to in ("Rome", "New York")
    }


def test_no_swap_makes_the_rest_of_an_answer_wrong():
    countries = {"Rome": "IT", "Milan": "IT", "Oslo": "NO"}
    pairs = [(f"{city} {n}", {"city": city, "country": countries[city]}) for n, city in enumerate(countries)]
    twice = ("Turin, yes, Turin", {"city": "Turin", "country": "IT"})
    made = {text: json.loads(output) for text, output in varied([*pairs, twice], [("city",)])}
    assert made.pop(twice[0]) == twice[1]
    assert sorted(made) == ["Milan 0", "Milan 1", "Oslo 2", "Rome 0", "Rome 1"]
    assert all(countries[output["city"]] == output["country"] for output in made.values())


def test_the_measured_adapter_has_seen_nothing_of_the_held_out_examples():
    examples = tuple(
        Example({"text": f"cat{n} runs way{n} now{n}"}, {"animal_kind": f"cat{n}", "direction": f"way{n}"})
        for n in range(10, 30)
    )
    teaching = Teaching(replace(TASK, examples=examples), "base", "id")
    samples, snapshot_before = teaching.samples(TrainingSettings(epochs=5))
    early, late = ({w for s in part for w in s.messages[1]["content"].split()} for part in (samples[:70], samples[70:]))
    words = {word for example in teaching.held_out for word in example.values["text"].split()} - {"runs"}
    assert (len(samples), snapshot_before, len(teaching.held_out)) == (100, 70, 5)
    assert not words & early
    assert {word for word in words if word.startswith("now")} <= late
    _, animal, _, direction, _ = samples[0].messages[1]["content"].split()
    assert samples[0].messages[2]["content"] == f'[["{animal}","animal"],["{direction}","direction"]]'


@pytest.mark.anyio
@pytest.mark.parametrize(("can_quote", "shown"), [(True, '[["fox",'), (False, '{"animal_kind":')])
async def test_the_baseline_is_asked_for_quotes_only_if_its_engine_enforces_them(can_quote, shown):
    class Baseline(RecitingEngine):
        async def describe(self):
            return ModelInfo("baseline", "cpu", 10_000, self.chat_format, can_quote=can_quote)

    engine = Baseline(RecitingLoader(), ChatFormat("{% for m in messages %}{{ m.content }}\n{% endfor %}"))
    async with open_generator() as generator:
        await Teaching(TASK, "base", "id").f1(generator, engine, is_taught=False, on_row=lambda: None)
    assert shown in engine.prompt


def test_short_labels_are_distinct():
    names = ["playlist", "playlist_owner", "timeRange", "Name", "name", "größe_cm", "x1", "名前"]
    labels = QuoteListFormat.short_labels(RecordSchema(json.dumps({"properties": dict.fromkeys(names, True)})))
    assert list(labels.values()) == ["playlist", "owner", "time", "Name", "name", "größe", "x1", "名前"]


def test_too_few_examples_are_refused_with_their_number():
    with pytest.raises(GramaryeError, match=r"at least 10 examples .* there are 4"):
        Teaching(replace(TASK, examples=EXAMPLES[:4] * 5), "base", "id")


def test_a_taught_recipe_finds_its_column_and_refuses_what_was_not_taught():
    taught, bare = Teaching(TASK, "base", "id").recipe, Recipe("base", "", CONSTRAINT, ReplySettings())
    assert taught.applied_to(bare, ["id", "Text"]).prompt == "Who? {text}"
    assert taught.applied_to(bare, ["id", "note"]).prompt == "Who? {note}"
    assert taught.applied_to(replace(bare, prompt="Who? {b}"), ["a", "b"]).prompt == "Who? {b}"
    indented = replace(CONSTRAINT, source=json.dumps(SCHEMA, indent=2))
    assert taught.applied_to(replace(bare, constraint=indented), ["text"]).taught == taught.answers
    for change, message in [
        ({"prompt": "What? {text}"}, r"the prompt 'Who\? \{text\}'"),
        ({"constraint": replace(CONSTRAINT, source="{}")}, "another schema"),
        ({"system": "Be brief."}, "no system message"),
        ({"examples": EXAMPLES}, "its examples"),
    ]:
        with pytest.raises(GramaryeError, match=message):
            taught.applied_to(replace(bare, **change), ["text"])


def test_a_stored_job_is_the_same_job(tmp_path):
    odd = Example({"text": "half \ud83d of an emoji"}, {"animal_kind": None}, "in.jsonl, line 1")
    job = TrainingJob("base", "13 examples", replace(TASK, examples=(*EXAMPLES, odd)), values={"threads": 2})
    job.write(tmp_path / "job.json")
    assert TrainingJob.read(tmp_path / "job.json") == job
    assert TrainingJob.read(tmp_path / "job.json").fingerprint() == replace(job, values={}).fingerprint()
