"""Jobs of format 1, as the first release left them after --limit, with the grammar below on the scripted model."""

import asyncio
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ReplySettings
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.job import ExtractionJob
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.recipe import Example, Recipe, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions
from tests.support.documents import pdf

pytestmark = pytest.mark.anyio

GRAMMAR = Constraint(ConstraintKind.GBNF, 'root ::= "ok"')
SETTINGS = ReplySettings(SamplingParams(do_sample=False), 1024)
RECIPE = Recipe("owner/model", "{message}", GRAMMAR, SETTINGS, loading=LoadSettings())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("released_jobs"), tmp_path / "jobs")


def journal_of(source):
    return Journal(next(source.parent.glob(f"{source.stem}.out.*")))


def resumed(source, options=ReadOptions(), **changes):
    recipe = replace(RECIPE, **changes)
    job = ExtractionJob(open_table(source, named_columns(recipe.prompt), options), options, recipe, journal_of(source))
    job.scan_input()
    job.resume()
    return job


@pytest.mark.parametrize(
    ("name", "prompt", "asked"),
    [
        ("msgs.csv", "{message}", [["3", "It came late, and the lid was broken. So late!"]]),
        ("mac_en.csv", "{message}", [["3", "Paid £20 and it’s fine"]]),
        ("backslash.csv", "{message}", [["4", "Plain one", "Oslo"]]),
        (
            "quote.tsv",
            "{message}",
            [["3", "Two mugs", "Lima"], ["4", 'A screen of 24"', "Oslo"], ["6", "One rug", "Bern"]],
        ),
        ("merged_down.xlsx", "{product} {review}", [["Umbrella", "Fine"]]),
        ("two_row_header.xlsx", "{Customer} {Complaint}", [["T2", "Bo", "Oslo", "Too loud"]]),
    ],
)
async def test_it_keeps_its_rows_and_is_finished(folder, generator, engine, name, prompt, asked):
    journal = journal_of(folder / name)
    before, kept = journal.path.read_bytes(), list(journal.records())
    for limit in (len(kept) + 1, None):
        job = resumed(folder / name, prompt=prompt)
        await job.run(generator, engine, limit)
        job.write_output()
    new = list(journal.records(len(kept)))
    assert journal.path.read_bytes().startswith(before)
    assert [(list(record["input"].values()), record["output"]) for record in new] == [(row, "ok") for row in asked]
    assert [list(record["input"]) for record in new] == [list(kept[0]["input"])] * len(new)
    assert resumed(folder / name, prompt=prompt).progress.is_finished


@pytest.mark.parametrize(
    ("old", "new"),
    [("2 kettles", "3 kettles"), ("2 kettles", "2 red kettles"), ("1,Please send 2 kettles to Ghent.\n", "")],
)
def test_an_edit_of_its_answered_rows_is_still_refused(folder, old, new):
    source = folder / "msgs.csv"
    source.write_text(source.read_text().replace(old, new))
    with pytest.raises(CannotResumeError, match="The input has changed"):
        resumed(source)
    assert json.loads((folder / ".msgs.out.jsonl.job").read_text())["format"] == 1


def test_another_input_is_refused_though_it_differs_only_beyond_ascii(folder):
    source = folder / "msgs.csv"
    record = {"input": {"id": "1", "message": "Всё сломано"}, "output": "ok", "error": None}
    journal_of(source).path.write_text(json.dumps(record) + "\n")
    source.write_text("id,message\n1,Спасибо большое\n2,Да\n", encoding="utf-8")
    with pytest.raises(CannotResumeError, match="The input has changed"):
        resumed(source)
    source.write_text("id,message\n1,Всё сломано\n2,Да\n", encoding="utf-8")
    assert resumed(source).progress.num_done == 1


async def test_its_failed_row_is_asked_again_with_more_tokens(folder, generator, engine):
    source, journal = folder / "msgs.csv", journal_of(folder / "msgs.csv")
    first, second = journal.path.read_text().splitlines(keepends=True)
    error = {"code": "incomplete", "message": "Cut off.", "place": "line 2"}
    journal.path.write_text(json.dumps(json.loads(first) | {"output": None, "error": error}) + "\n" + second)
    await resumed(source, settings=replace(SETTINGS, max_tokens=2000, finish_in_budget=True)).run(generator, engine)
    assert [record["output"] for record in journal.records()] == ["ok"] * 3
    assert journal.path.read_text().splitlines(keepends=True)[1] == second
    assert resumed(source).num_to_ask() == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"examples": (Example({"message": "Hi"}, "ok"),)}, "The set of examples has changed"),
        ({"quote": True}, "The setting of --quote has changed"),
        ({"settings": ReplySettings(SamplingParams(top_k=3), 1024)}, "The sampling has changed"),
    ],
)
def test_it_cannot_go_on_in_another_way(folder, change, words):
    with pytest.raises(CannotResumeError, match=words):
        resumed(folder / "msgs.csv", **change)


async def test_once_resumed_it_is_checked_like_any_other(folder, generator, engine):
    source = folder / "mac_en.csv"
    await resumed(source).run(generator, engine)
    with pytest.raises(CannotResumeError, match="chat template has changed"):
        resumed(source, loading=LoadSettings(chat_template="{{ messages }}"))
    with pytest.raises(CannotResumeError, match=r"input has changed.* read with no reading options"):
        resumed(source, ReadOptions(encoding="cp1251"))


async def test_a_folder_keeps_its_rows_and_gains_the_documents_that_were_skipped(folder, generator, engine):
    (source := folder / "msgs").mkdir()
    files = {"1.pdf": pdf("One"), "2.html": b"<p>Two</p>", "3.pdf": pdf("Three"), "4.txt": b"Four", "5.htm": b"<p>Five"}
    for name, content in files.items():
        (source / name).write_bytes(content)
    saved = json.loads((job_file := folder / ".msgs.out.jsonl.job").read_text())
    saved["made_from"]["prompt"] = replace(RECIPE, prompt="{text}").prompt_digest
    job_file.write_text(json.dumps(saved))
    kept = [
        {"input": {"file": n, "text": files[n].decode()}, "output": "ok", "error": None} for n in ("2.html", "4.txt")
    ]
    journal_of(source).path.write_text("".join(json.dumps(record) + "\n" for record in kept))
    (source / "4.txt").write_text("Edited")
    with pytest.raises(CannotResumeError, match="The input has changed"):
        await asyncio.to_thread(resumed, source, prompt="{text}")
    (source / "4.txt").write_text("Four")
    for limit in (3, None):
        await (await asyncio.to_thread(resumed, source, prompt="{text}")).run(generator, engine, limit)
    records = list(journal_of(source).records())
    assert records[:2] == kept
    assert [(each["input"]["text"], each["output"]) for each in records[2:]] == [
        (n, "ok") for n in ("One", "Three", "Five")
    ]
