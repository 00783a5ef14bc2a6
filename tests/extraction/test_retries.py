"""Running a job again asks its failed rows again, on the scripted loader."""

import asyncio
import json
import shutil
import tracemalloc
from dataclasses import replace

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.limits import has_same_samplers, is_widened
from modules.extraction.recipe import digest
from modules.extraction.row_runner import RowRunner
from tests.extraction.test_job import RECIPE, SETTINGS, numbered, outcomes, prepared
from tests.support.scripted_loader import script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

LONG = [12345678]
TIGHT = replace(RECIPE, settings=replace(SETTINGS, max_tokens=5))


@pytest.fixture
def asked(engine, monkeypatch):
    """What each request was told to say."""
    said, generate = [], engine.generate

    def noting(request):
        said.extend(json.loads(line)["say"] for line in request.prompt.split("\n") if line.startswith('{"say"'))
        return generate(request)

    monkeypatch.setattr(engine, "generate", noting)
    return said


async def test_more_tokens_keep_the_good_rows_and_mend_the_others(tmp_path, generator, engine, asked):
    scripts = [script("[0]"), script(str(LONG)), " ", script(str(LONG)), script("[4]")]
    await prepared(tmp_path, scripts, TIGHT).run(generator, engine, limit=4)
    assert outcomes(tmp_path) == [[0], "incomplete", "invalid_parameter", "incomplete"]
    asked.clear()
    job = prepared(tmp_path, scripts, replace(RECIPE, settings=replace(SETTINGS, finish_in_budget=True)))
    assert [job.num_to_ask(limit) for limit in (1, 3, 4, None)] == [0, 1, 2, 3]
    await job.run(generator, engine, limit=3)
    assert outcomes(tmp_path) == [[0], LONG, "invalid_parameter", "incomplete"]
    await (job := prepared(tmp_path, scripts)).run(generator, engine)
    assert outcomes(tmp_path) == [[0], LONG, "invalid_parameter", LONG, [4]]
    assert asked == [str(LONG), "[4]", str(LONG)]
    assert (job.progress.num_failed, job.seconds_left, prepared(tmp_path, scripts).num_to_ask()) == (1, 0, 0)


async def test_a_kill_during_the_retry_loses_no_row(tmp_path, generator, engine, asked):
    (live := tmp_path / "live").mkdir()
    scripts, killed = [script(f"[{10_000 + number}]") for number in range(6)], tmp_path / "killed"
    await prepared(live, scripts, TIGHT).run(generator, engine)
    job = prepared(live, scripts)
    await job.run(generator, engine, on_row=lambda: job.progress.num_failed == 3 and shutil.copytree(live, killed))
    retried = killed / ".out.jsonl.retried"
    saved = retried.read_bytes()
    retried.write_bytes(saved[:-9])
    half = [[10_000], [10_001], *["incomplete"] * 4]
    assert (outcomes(killed), prepared(killed, scripts).num_to_ask()) == (half, 4)
    retried.write_bytes(saved[:-9])  # As after a kill that follows the merge.
    asked.clear()
    await prepared(killed, scripts).run(generator, engine)
    assert (len(asked), retried.exists()) == (4, False)
    assert (killed / "out.jsonl").read_bytes() == (live / "out.jsonl").read_bytes()


@pytest.mark.parametrize("num_left", [1, 0])
async def test_a_cancel_during_the_retry_leaves_its_rows_in_the_output(tmp_path, generator, engine, num_left):
    """With no row left, the cancel comes as the records are merged."""
    scripts = [script(str(LONG))] * 2
    await prepared(tmp_path, scripts, TIGHT).run(generator, engine)
    job = prepared(tmp_path, scripts)
    running = job.run(generator, engine, on_row=lambda: job.progress.num_failed == num_left and task.cancel())
    await asyncio.wait([task := asyncio.create_task(running)])
    assert json.loads((tmp_path / "out.jsonl").read_text().split("\n")[0])["output"] == LONG
    assert (task.cancelled(), (tmp_path / ".out.jsonl.retried").exists()) == (True, False)


async def test_memory_does_not_grow_with_the_failed_rows(tmp_path, generator, engine, monkeypatch):
    async def failing(_, row):
        error = {"code": "incomplete", "message": "Cut off.", "place": row.place}
        return {"input": row.values, "output": None, "error": error}

    monkeypatch.setattr(RowRunner, "_record", failing)
    scripts = [f"{number} {'x' * 10_000}" for number in range(1000)]
    await prepared(tmp_path, scripts).run(generator, engine)
    job, counts = prepared(tmp_path, scripts), []
    tracemalloc.start()
    try:
        await job.run(generator, engine, on_row=lambda: counts.append(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(counts), peak < 4_000_000) == (1000, True)


async def test_a_wider_limit_in_the_schema_mends_the_rows_that_it_cut(tmp_path, generator, engine, asked):
    def recipe(length):
        source = json.dumps({"type": "string", "maxLength": length})
        return replace(RECIPE, constraint=Constraint(ConstraintKind.JSON_SCHEMA, source))

    scripts = [script('"Oslo"'), script('"Johannesburg"')]
    await prepared(tmp_path, scripts, recipe(8)).run(generator, engine)
    assert outcomes(tmp_path) == ["Oslo", "cut_short"]
    await prepared(tmp_path, scripts, recipe(20)).run(generator, engine)
    assert (outcomes(tmp_path), len(asked)) == (["Oslo", "Johannesburg"], 3)
    with pytest.raises(CannotResumeError, match="schema or grammar has changed"):
        prepared(tmp_path, scripts, recipe(8))


async def test_a_failed_row_may_be_corrected_in_the_input_and_a_good_one_may_not(tmp_path, generator, engine, asked):
    first, second, third = numbered(3)
    await prepared(tmp_path, [first, " ", "x" * 9000]).run(generator, engine)
    with pytest.raises(CannotResumeError, match="The input has changed"):
        prepared(tmp_path, [script("[7]"), second, third])
    await prepared(tmp_path, [first, second, third]).run(generator, engine, limit=2)
    await prepared(tmp_path, [first, second, third]).run(generator, engine)
    assert (outcomes(tmp_path), asked) == ([[0], [1], [2]], ["[0]", "[1]", "[2]"])
    assert [record["input"]["script"] for record in Journal(tmp_path / "out.jsonl").records()] == numbered(3)


@pytest.mark.parametrize(
    ("old", "new", "is_wider"),
    [
        ({"items": {"maximum": 5, "minimum": 1}}, {"items": {"maximum": 9.5, "minimum": 0}}, True),
        ({"anyOf": [{"type": "string", "maxLength": 5}]}, {"anyOf": [{"type": "string"}]}, True),
        ({"pattern": "^[A-Z]{2}[0-9]{1,4}$"}, {"pattern": "^[A-Z]{2,3}[0-9]{1,9}$"}, True),
        ({"pattern": "^[A-Z]{2}$"}, {"pattern": "^[A-Z]{3}$"}, False),
        ({"pattern": "^a$"}, {"pattern": "^b$"}, False),
        ({"minimum": 1}, {"minimum": 2}, False),
        ({}, {"maxLength": 5}, False),
        ({"maxItems": 2}, {"maxItems": 5}, False),
        ({"not": {"maximum": 5}}, {"not": {"maximum": 9}}, False),
        ({"properties": {"maximum": {}, "b": {}}}, {"properties": {"b": {}}}, False),
        ({"maximum": 5, "description": "Age"}, {"maximum": 9, "description": "Size"}, False),
    ],
)
def test_only_wider_limits_count_as_the_same_schema(old, new, is_wider):
    assert is_widened(old, new) is is_wider


@pytest.mark.parametrize("limit", [[37, True], [100_000, False]])
def test_the_token_limit_that_a_released_job_did_not_record_is_found(limit):
    settings = ReplySettings(SamplingParams(do_sample=False), 2048)
    assert has_same_samplers(settings, digest([{"do_sample": False}, *limit]), None)
