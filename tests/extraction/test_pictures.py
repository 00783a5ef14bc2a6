"""Jobs over pictures and scanned pages, on a scripted model that says the size of the picture it was given."""

import asyncio
import io
import json
from contextlib import aclosing
from dataclasses import replace

import pypdf
import pytest
from PIL import Image

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.conversation.pdf_pictures import find_scans
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.extraction import row_runner
from modules.extraction.corrections import Corrections
from modules.extraction.examples import check_examples
from modules.extraction.job import ExtractionJob
from modules.extraction.journal import CannotResumeError, Journal
from modules.extraction.recipe import Example, Recipe
from modules.extraction.tables.picture_files import picture_of
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import ReadOptions
from tests.conversation.test_pictures import flag, saved
from tests.extraction.test_job import SETTINGS
from tests.support import documents
from tests.support.scripted_loader import SPEC, script, write_scripted_model

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SCHEMA = Constraint(ConstraintKind.JSON_SCHEMA, '{"properties": {"size": {"type": "string"}}, "required": ["size"]}')
RECIPE = Recipe("owner/model", "{text}\n" + script('{"size": "$sizes"}'), SCHEMA, SETTINGS, loading=LoadSettings())
TEXT_EXAMPLES = (Example({"text": "It is big."}, {"size": "big"}),)


def pdf(*pages):
    """Each page is a text, a picture, or None for a blank one."""
    writer = pypdf.PdfWriter()
    for page in pages:
        if page is None:
            writer.add_blank_page(200, 200)
        else:
            data = documents.pdf(page) if isinstance(page, str) else saved(page, "PDF")
            writer.add_page(pypdf.PdfReader(io.BytesIO(data)).pages[0])
    return documents.saved(writer)


def filled(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
async def seeing(tmp_path_factory):
    plan = LoadPlan(
        SPEC, write_scripted_model(tmp_path_factory.mktemp("model") / "sees", sees=True), LoadSettings(num_slots=1)
    )
    async with aclosing(Supervisor(plan, SupervisorSettings())) as supervisor:
        yield supervisor


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    files = {
        "a.jpg": saved(flag((40, 20)), "JPEG"),
        "b.txt": b"Some words",
        "c.pdf": pdf("A letter", flag((64, 32)), None),
        "d.pdf": pdf(flag((32, 64)), None),
        "e.tif": saved(flag((10, 12)), "TIFF", save_all=True, append_images=[flag((14, 16))]),
        "f.heic": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        "g.png": saved(flag())[:-40],
    }
    folder = filled(tmp_path_factory.mktemp("input") / "mixed", files)
    list((table := open_table(folder)).rows())
    return folder, table


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {f"{number}.png": saved(flag((number, 8))) for number in range(10, 18)}
    list((table := open_table(filled(tmp_path_factory.mktemp("input") / "photos", files))).rows())
    return table


async def prepared(table, folder, recipe=RECIPE):
    job = ExtractionJob(table, ReadOptions(), recipe, Journal(folder / "out.jsonl"))
    await asyncio.to_thread(job.scan_input)
    job.resume()
    return job


def results(folder):
    records = Journal(folder / "out.jsonl").records()
    return {r["input"]["file"]: r["error"]["message"] if r["error"] else r["output"]["size"] for r in records}


async def test_each_picture_and_scanned_page_gives_a_record(tmp_path, mixed, generator, seeing):
    folder, table = mixed
    await (job := await prepared(table, tmp_path)).run(generator, seeing)
    found = results(tmp_path)
    assert "format HEIC" in found.pop("f.heic")
    assert "incomplete PNG" in found.pop("g.png")
    assert list(found.items()) == [
        *(("a.jpg", "40x20"), ("b.txt", ""), ("c.pdf", ""), ("c.pdf#page=2", "1024x512")),
        *(("d.pdf#page=1", "512x1024"), ("e.tif#page=1", "10x12"), ("e.tif#page=2", "14x16")),
    ]
    assert "c.pdf has 1 scanned page. Each has a record of its own, after that of the text." in job.warnings
    assert (tmp_path / "out.jsonl").stat().st_size < 2500
    for record in Journal(tmp_path / "out.jsonl").records():
        if not record["error"]:
            picture = await picture_of(record["input"], folder, generator.pictures, "ann")
            assert record["output"]["size"] == (f"{picture.width}x{picture.height}" if picture else "")


async def test_a_model_that_cannot_see_fails_only_the_pictures(tmp_path, mixed, photos, generator, engine):
    await (await prepared(mixed[1], tmp_path)).run(generator, engine)
    found = results(tmp_path)
    assert (found["b.txt"], found["c.pdf"]) == ("", "")
    assert all("cannot see" in found[name] for name in ("a.jpg", "c.pdf#page=2", "d.pdf#page=1"))
    (only := tmp_path / "only").mkdir()
    with pytest.raises(GramaryeError, match="cannot see"):
        await (await prepared(photos, only)).run(generator, engine)
    assert not results(only)


async def test_a_changed_picture_is_a_changed_input(tmp_path, generator, seeing):
    (path := tmp_path / "one.png").write_bytes(saved(flag()))
    await (await prepared(await asyncio.to_thread(open_table, path), tmp_path)).run(generator, seeing)
    assert results(tmp_path) == {"one.png": "64x32"}
    path.write_bytes(saved(Image.new("RGB", (64, 32))))
    with pytest.raises(CannotResumeError, match="input has changed"):
        await prepared(await asyncio.to_thread(open_table, path), tmp_path)
    (record,) = Journal(tmp_path / "out.jsonl").records()
    with pytest.raises(GramaryeError, match=r"one\.png cannot be used: it has changed"):
        await picture_of(record["input"], path, generator.pictures, "ann")
    assert await picture_of(record["input"] | {"file": "../one.png"}, tmp_path, generator.pictures, "ann") is None


async def test_a_job_from_before_pictures_were_read_goes_on_without_them(tmp_path, mixed, generator, engine):
    await (await prepared(mixed[1].without_pictures(), tmp_path)).run(generator, engine, limit=1)
    job_file = json.loads((path := tmp_path / ".out.jsonl.job").read_text())
    del job_file["reads_pictures"]
    path.write_text(json.dumps(job_file))
    await (job := await prepared(mixed[1], tmp_path)).run(generator, engine)
    assert list(results(tmp_path)) == ["b.txt", "c.pdf", "d.pdf"]
    assert any("still leaves out pictures" in warning for warning in job.warnings)
    assert (await prepared(mixed[1], tmp_path)).num_to_ask() == 0


async def test_only_the_running_rows_hold_their_pixels(tmp_path, photos, generator, seeing, monkeypatch):
    read, num_held = row_runner.read_picture, []

    async def counting(*arguments):
        num_held.append(len(num_held) + 1 - job.progress.num_done)
        return await read(*arguments)

    monkeypatch.setattr(row_runner, "read_picture", counting)
    await (job := await prepared(photos, tmp_path)).run(generator, seeing)
    assert list(results(tmp_path).values()) == [f"{number}x8" for number in range(10, 18)]
    assert max(num_held) <= 4  # Two run, and two may have finished without being saved yet.


async def test_beside_texts_a_picture_is_asked_without_quotes_and_examples(tmp_path, mixed, generator, seeing):
    job = await prepared(mixed[1], tmp_path, replace(RECIPE, quote=True, examples=TEXT_EXAMPLES))
    await job.run(generator, seeing, limit=1)
    assert results(tmp_path) == {"a.jpg": "40x20"}
    assert any("without the examples" in warning for warning in job.warnings)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quote": True}, "no text to quote"),
        ({"examples": TEXT_EXAMPLES}, "Only texts can be examples"),
        ({"constraint": replace(SCHEMA, source='{"type": "string", "x-quote": true}')}, "has x-quote"),
    ],
)
async def test_what_needs_a_text_is_refused_for_pictures(tmp_path, photos, generator, seeing, changes, cause):
    with pytest.raises(GramaryeError, match=cause):
        await (await prepared(photos, tmp_path, replace(RECIPE, **changes))).run(generator, seeing)


async def test_a_picture_is_no_example(tmp_path, photos):
    values = next(photos.rows()).values
    with pytest.raises(GramaryeError, match="line 1: it is a picture"):
        await check_examples([Example(values, {"size": "a"}, "line 1")], SCHEMA, None, "ann")
    corrections = Corrections(tmp_path)
    for each in (values, {"text": "Words"}):
        corrections.save(each, {"output": {}, "fields": {}, "corrected": [], "columns": [], "is_accepted": True})
    assert [example.values for example in corrections.examples()] == [{"text": "Words"}]


def test_a_stamped_scan_is_a_scan_and_a_page_with_a_logo_is_not():
    writer = documents.pdf_writer(["Scanned by me", "Page 2", "Many words. " * 10])
    for page, side in zip(writer.pages, (200, 20, 200), strict=True):
        page.merge_page(pypdf.PdfReader(io.BytesIO(saved(flag((side, side)), "PDF"))).pages[0])
    assert find_scans(documents.saved(writer)) == ([1], 3)
