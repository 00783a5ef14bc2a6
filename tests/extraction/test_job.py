"""Jobs on one worker with the scripted loader: each row's cell is its script."""

import asyncio
import json
import resource
import signal
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, ReplySettings
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.contracts.users import OWNER
from modules.extraction.job import ExtractionJob
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.recipe import Recipe
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.probes import Scrape
from tests.support.scripted_loader import script

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SCHEMA = Constraint(ConstraintKind.JSON_SCHEMA, '{"type": "array", "uniqueItems": true}')
SETTINGS = ReplySettings(SamplingParams(temperature=0), 40)
RECIPE = Recipe("owner/model", "{script}", SCHEMA, SETTINGS, loading=LoadSettings())


def numbered(count, **directions):
    return [script(f"[{number}]", **directions) for number in range(count)]


def prepared(folder, scripts, recipe=RECIPE, out="out.jsonl"):
    (folder / "in.jsonl").write_text("".join(json.dumps({"script": each}) + "\n" for each in scripts))
    job = ExtractionJob(open_table(folder / "in.jsonl"), ReadOptions(), recipe, Journal(folder / out))
    job.scan_input()
    job.resume()
    return job


def outcomes(folder):
    return [r["error"]["code"] if r["error"] else r["output"] for r in Journal(folder / "out.jsonl").records()]


async def test_records_keep_the_inputs_order_and_a_failed_row_stops_nothing(tmp_path, generator, engine):
    slow, endless = script('["slow"]', delay=0.02), script("[", loop=True)
    scripts = [
        slow,
        endless,
        script("[[], []]"),
        script("[2]", fault="type_error", at=1),
        " ",
        "x" * 9000,
        script("[1e999]"),
    ]
    job = prepared(tmp_path, [*scripts, *numbered(100)])
    await job.run(generator, engine)
    failures = [
        "incomplete",
        "constraint_violated",
        "generation_failed",
        "invalid_parameter",
        "incomplete",  # It is asked in parts, none of which is a script.
    ]
    assert outcomes(tmp_path) == [["slow"], *failures, ["1e999"], *([number] for number in range(100))]
    assert (job.progress.num_done, job.progress.num_failed, job.seconds_left) == (107, 5, 0)
    first, second, *_ = Journal(tmp_path / "out.jsonl").records()
    assert list(first.pop("fields")) == ["/0"]
    assert first == {"input": {"script": slow}, "output": ["slow"], "error": None}
    assert (second["error"]["text"], second["error"]["place"]) == ("[" * 40, "line 2")


async def test_a_row_fails_if_it_needs_filler_or_a_value_was_cut(tmp_path, generator, engine):
    fields = {
        "tags": {"type": "array", "items": {"const": 1}, "maxItems": 1},
        "n": {"type": "integer", "maximum": 100},
        "city": {"type": "string", "maxLength": 8},
    }
    schema = Constraint(
        ConstraintKind.JSON_SCHEMA, json.dumps({"properties": fields, "required": ["n"], "type": "object"})
    )
    recipe = replace(RECIPE, constraint=schema, settings=replace(SETTINGS, max_tokens=29, finish_in_budget=True))
    answers = [
        '{"n": 25, "city": "Salzburg"}',
        '{"n": 1, "tags": [1,}',
        '{"n": 5, "city": "Johannesburg"}',
        '{"n": 250}',
        '{"n": -2500, "city": "Antwerp"}',
        '{"tags": [1], "city": "Ghent", "n": 25}',
    ]
    job = prepared(tmp_path, map(script, answers), recipe)
    await job.run(generator, engine)
    kept = [{"n": 25, "city": "Salzburg"}, {"n": 1, "tags": [1]}]
    assert outcomes(tmp_path) == [*kept, "cut_short", "cut_short", "incomplete", "incomplete"]
    errors = [record["error"] for record in Journal(tmp_path / "out.jsonl").records()]
    assert ("/city" in errors[2]["message"], errors[2]["text"]) == (True, '{"n": 5, "city": "Johannes"}')
    assert errors[4]["message"].startswith("Closed early to fit max_tokens: /city")
    assert list(job.warnings) == ["Ended by the schema's maxItems while the model had more to list: /tags."]


async def test_a_text_that_only_happens_to_match_at_the_limit_fails(tmp_path, generator, engine):
    recipe = replace(RECIPE, constraint=Constraint(ConstraintKind.REGEX, "[0-9]+"))
    await prepared(tmp_path, [script("25"), script("25", loop=True)], recipe).run(generator, engine)
    assert outcomes(tmp_path) == ["25", "incomplete"]


async def test_the_engine_is_kept_full_and_no_fuller(tmp_path, generator, engine):
    counts, job = [], prepared(tmp_path, numbered(60))
    num_passes = engine.num_passes
    await job.run(generator, engine, on_row=lambda: counts.append(len(engine._jobs)))
    assert 2 <= max(counts) <= 4
    assert engine.num_passes - num_passes < 0.8 * sum(len(f"[{number}]") for number in range(60))


async def test_rows_are_counted_and_leave_half_of_the_queue_free(tmp_path, generator, engine):
    monitor, in_flight = Monitor(4), []
    async with aclosing(Generator(generator._grammars, monitor)) as bounded:
        job = prepared(tmp_path, numbered(20))
        await job.run(bounded, engine, on_row=lambda: in_flight.append(monitor.queue.num_in_flight))
    assert max(in_flight) == 2
    seen = Scrape((await monitor.metrics.render([])).decode())
    assert seen("requests_total", route="extract", outcome="stop") == 20


@pytest.mark.parametrize(("user", "refusal"), [(OWNER, "overloaded"), ("guest", "rate_limited")])
async def test_a_row_waits_for_a_place_in_a_full_queue(tmp_path, generator, engine, monkeypatch, user, refusal):
    monkeypatch.setattr("modules.extraction.row_runner._RETRY_SECONDS", 0.01)
    monitor = Monitor(1 if user == OWNER else 4, max_user_queue=1)
    job = prepared(tmp_path, numbered(2), replace(RECIPE, settings=replace(SETTINGS, user=user)))
    async with aclosing(Generator(generator._grammars, monitor)) as bounded:
        with monitor.queue.admit(user):
            task = asyncio.create_task(job.run(bounded, engine))
            while Scrape((await monitor.metrics.render([])).decode())("requests_total", outcome=refusal) < 5:
                assert not task.done()
        await task
    assert outcomes(tmp_path) == [[0], [1]]


async def test_a_later_run_goes_on_after_a_limit_a_cancel_and_a_torn_line(tmp_path, generator, engine):
    scripts = numbered(30)
    await prepared(tmp_path, scripts).run(generator, engine, limit=3)
    job = prepared(tmp_path, scripts)
    assert (job.progress.num_done, job.num_left(), job.num_left(2)) == (3, 27, 0)
    task = asyncio.create_task(job.run(generator, engine, on_row=lambda: job.progress.num_done == 9 and task.cancel()))
    await asyncio.wait([task])
    assert (task.cancelled(), engine._jobs) == (True, {})
    with (tmp_path / "out.jsonl").open("ab") as file:
        file.write(b'{"input": {"scr')
    await prepared(tmp_path, scripts).run(generator, engine)
    assert outcomes(tmp_path) == [[number] for number in range(30)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": "{script} "}, "The prompt has changed"),
        ({"system": "Be brief."}, "The prompt has changed"),
        ({"constraint": replace(SCHEMA, source="{}"), "model": "other"}, "model and the schema or grammar have"),
        ({"model": "rival/model"}, "The model has"),
        ({"adapters": ("legal",)}, "The model has"),
        ({"loading": LoadSettings(loras=(Path("loras/legal"),))}, "The list of adapters has"),
        ({"loading": LoadSettings(chat_template="{{ messages }}")}, "The chat template has"),
        ({"settings": replace(SETTINGS, sampling=SamplingParams(top_k=3), max_tokens=9)}, "sampling"),
        ({"scripts": numbered(4)}, "The input has changed"),
        ({"scripts": [*numbered(2), "later"]}, "The input has changed"),
    ],
)
async def test_a_change_is_noticed_and_nothing_is_lost(tmp_path, generator, engine, change, words):
    await prepared(tmp_path, numbered(3)).run(generator, engine, limit=2)
    recipe = replace(RECIPE, **{name: value for name, value in change.items() if name != "scripts"})
    with pytest.raises(CannotResumeError, match=words):
        prepared(tmp_path, change.get("scripts", numbered(3)), recipe)
    respelled = replace(
        RECIPE, model="/elsewhere/owner/model", constraint=replace(SCHEMA, source=f" {SCHEMA.source}\r\n")
    )
    assert prepared(tmp_path, numbered(3), respelled).progress.num_done == 2


async def test_a_model_whose_own_template_has_changed_is_noticed(tmp_path, generator, engine, monkeypatch):
    await prepared(tmp_path, numbered(3)).run(generator, engine, limit=2)
    monkeypatch.setattr(engine, "info", replace(engine.info, chat_format=ChatFormat("{{ messages }}")))
    with pytest.raises(CannotResumeError, match="model's chat template has changed"):
        await prepared(tmp_path, numbered(3)).run(generator, engine)
    assert outcomes(tmp_path) == [[0], [1]]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.split("\n", 1)[1],
        lambda text: text + "?\n",
        lambda text: text + "checked",
        lambda text: text.replace('"output": [1]', '"output": [7]'),
        lambda text: text.replace('"output": [2]', '"output": [7]').rstrip(),
    ],
)
async def test_an_edited_output_is_noticed_and_kept(tmp_path, generator, engine, edit):
    await prepared(tmp_path, numbered(4)).run(generator, engine, limit=3)
    out = tmp_path / "out.jsonl"
    out.write_text(edited := edit(out.read_text()))
    with pytest.raises(CannotResumeError, match="edited"):
        prepared(tmp_path, numbered(4))
    assert out.read_text() == edited


def save_a_copy(path):
    path.with_name("copy").write_bytes(path.read_bytes())
    path.with_name("copy").replace(path)


def edit_in_place(path):
    path.write_bytes(path.read_bytes().replace(b'"output": [0]', b'"output": [7]'))


@pytest.mark.parametrize("when", [2, 6])
@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("disturb", [Path.unlink, save_a_copy, lambda path: path.write_text(""), edit_in_place])
async def test_records_that_are_disturbed_mid_run_are_no_success(tmp_path, generator, engine, disturb, out, when):
    job, path = prepared(tmp_path, numbered(6), out=out), Journal(tmp_path / out).path
    with pytest.raises(CannotResumeError, match=r"during the run|edited"):
        await job.run(generator, engine, on_row=lambda: job.progress.num_done == when and disturb(path))
    if disturb is not edit_in_place:
        await prepared(tmp_path, numbered(6), out=out).run(generator, engine)
        assert [record["output"] for record in Journal(tmp_path / out).records()] == [[n] for n in range(6)]


async def test_a_table_that_is_made_during_the_run_is_not_overwritten(tmp_path, generator, engine):
    job, out = prepared(tmp_path, numbered(3), out="t.csv"), tmp_path / "t.csv"
    await job.run(generator, engine, on_row=lambda: out.write_text("precious"))
    with pytest.raises(GramaryeError, match="made or changed during the run"):
        job.write_output()
    assert out.rename(tmp_path / "mine.csv").read_text() == "precious"
    prepared(tmp_path, numbered(3), out="t.csv").write_output()
    assert out.read_text().count("say") == 3


async def test_a_full_disk_is_named_and_the_job_goes_on_once_there_is_room(tmp_path, generator, engine):
    job, limits = prepared(tmp_path, numbered(9)), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN  # So a write past the limit fails, as on a full disk.
    try:
        with pytest.raises(GramaryeError, match=r"out\.jsonl cannot be written: .* has room"):
            await job.run(generator, engine, on_row=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1])))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < job.progress.num_done == len(outcomes(tmp_path)) < 9
    await prepared(tmp_path, numbered(9)).run(generator, engine)
    assert outcomes(tmp_path) == [[number] for number in range(9)]


async def test_an_input_that_changes_during_the_run_is_noticed(tmp_path, generator, engine):
    job = prepared(tmp_path, numbered(3))
    (tmp_path / "in.jsonl").write_text(json.dumps({"script": script("[9]")}))
    with pytest.raises(GramaryeError, match="changed while"):
        await job.run(generator, engine)


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("has_begun", [False, True])
def test_someone_elses_file_is_not_overwritten(tmp_path, out, has_begun):
    if has_begun:
        prepared(tmp_path, numbered(1), out=out)
    (tmp_path / out).write_text("precious")
    with pytest.raises(CannotResumeError, match="exists already"):
        prepared(tmp_path, numbered(1), out=out)
    assert (tmp_path / out).read_text() == "precious"


async def test_a_table_that_was_edited_is_not_overwritten(tmp_path, generator, engine):
    out = tmp_path / "out.csv"
    job = prepared(tmp_path, numbered(3), out=out.name)
    await job.run(generator, engine, limit=2)
    job.write_output()
    assert prepared(tmp_path, numbered(3), out=out.name).num_left() == 1
    out.write_bytes(out.read_bytes() + b"corrected")
    with pytest.raises(CannotResumeError, match="Move it away"):
        prepared(tmp_path, numbered(3), out=out.name)
    out.unlink()
    assert prepared(tmp_path, numbered(3), out=out.name).num_left() == 1


@pytest.mark.parametrize("code", [ErrorCode.OUT_OF_MEMORY, ErrorCode.GENERATION_FAILED, ErrorCode.MODEL_INVALID])
async def test_a_model_that_fails_every_prompt_stops_the_job(tmp_path, generator, engine, monkeypatch, code):
    def generate(_):
        raise GramaryeError(code, "broken")

    monkeypatch.setattr(engine, "generate", generate)
    with pytest.raises(GramaryeError, match="broken"):
        await prepared(tmp_path, numbered(9)).run(generator, engine)
    assert outcomes(tmp_path) == []


async def test_a_sandbox_that_stays_down_stops_the_job(tmp_path, generator, engine, monkeypatch):
    async def compile_(*_, **__):
        raise GramaryeError(ErrorCode.WORKER_CRASHED, "no sandbox")

    monkeypatch.setattr(generator._grammars, "compile", compile_)
    with pytest.raises(GramaryeError, match="no sandbox"):
        await prepared(tmp_path, numbered(9)).run(generator, engine)
    assert outcomes(tmp_path) == []


@pytest.mark.parametrize("code", [ErrorCode.WORKER_CRASHED, ErrorCode.WORKER_STALLED, ErrorCode.OUT_OF_MEMORY])
async def test_a_fault_of_the_server_is_never_a_rows_last_word(tmp_path, generator, engine, monkeypatch, code):
    generate, scripts = engine.generate, numbered(6)

    def failing(request):
        if "[1]" in request.prompt:
            raise GramaryeError(code, "down")
        return generate(request)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "generate", failing)
        await (job := prepared(tmp_path, scripts)).run(generator, engine, limit=4)
    assert (outcomes(tmp_path), job.progress.num_to_retry) == ([[0], code, [2], [3]], 1)
    await (job := prepared(tmp_path, scripts)).run(generator, engine)
    assert (outcomes(tmp_path), job.progress.num_failed) == ([[number] for number in range(6)], 0)
    assert prepared(tmp_path, scripts).progress.is_finished


async def test_rows_that_a_stop_request_cuts_short_are_asked_again(tmp_path, generator, engine):
    job = prepared(tmp_path, numbered(9, delay=0.01))
    await job.run(generator, engine, on_row=lambda: job.progress.num_done == 1 and engine.stop_replies(OWNER))
    assert outcomes(tmp_path) == [[number] for number in range(9)]


def test_two_runs_cannot_share_an_output(tmp_path):
    first, second = (Journal(tmp_path / "out.csv") for _ in range(2))
    with first.locked(), pytest.raises(GramaryeError, match="Another run"), second.locked():
        pass


async def test_a_row_that_kills_the_worker_takes_no_other_with_it(tmp_path, generator, engine):
    await prepared(tmp_path, [script("[0]", fault="abort", at=1), *numbered(5)]).run(generator, engine)
    assert outcomes(tmp_path) == ["worker_crashed", *([number] for number in range(5))]


async def test_a_job_shows_the_schema_for_all_of_its_rows_or_for_none(tmp_path, generator, engine, monkeypatch):
    prompts, generate = [], engine.generate
    monkeypatch.setattr(engine, "generate", lambda request: prompts.append(request.prompt) or generate(request))
    shown = replace(RECIPE, constraint=Constraint(ConstraintKind.JSON_SCHEMA, '{"description": "Numbers"}'))
    hidden = replace(shown, settings=replace(SETTINGS, show_schema=False))
    await prepared(tmp_path, numbered(3), hidden).run(generator, engine, 1)
    for limit in (2, 3):
        job = prepared(tmp_path, numbered(3), shown)
        await job.run(generator, engine, limit)
        assert "begun without showing" in str(job.warnings)
    await prepared(tmp_path, numbered(3), shown, "other.jsonl").run(generator, engine, 1)
    assert ["Numbers" in prompt for prompt in prompts] == [False, False, False, True]
    with pytest.raises(CannotResumeError, match="was shown the schema"):
        prepared(tmp_path, numbered(3), hidden, "other.jsonl")


async def test_a_model_that_is_gone_stops_the_job_and_blames_no_row(tmp_path, generator, engine):
    """It closes the shared engine, so it must be the last test."""
    """Last, since it closes the engine."""
    job, closing = prepared(tmp_path, numbered(200)), []
    with pytest.raises(GramaryeError, match="unloaded"):
        await job.run(generator, engine, on_row=lambda: closing.append(asyncio.create_task(engine.aclose())))
    await asyncio.wait(closing)
    assert 0 < job.progress.num_done < 200
    assert outcomes(tmp_path) == [[number] for number in range(job.progress.num_done)]
