"""Downloads and conversions as jobs of the server."""

import asyncio
import shutil
from contextlib import aclosing

import pytest

from modules.contracts.errors import GramaryeError
from modules.models.conversion.convert import convert
from modules.models.jobs import MAX_UNFINISHED_JOBS, ModelJobs
from tests.support.downloads import WEIGHTS
from tests.support.fork_server import child_processes
from tests.support.mock_hub import mock_hub
from tests.support.model_files import planner_in, write_gguf

pytestmark = pytest.mark.anyio


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
async def jobs(tmp_path):
    before = child_processes()
    async with aclosing(ModelJobs(planner_in(tmp_path / "models"))) as jobs:
        yield jobs
    assert not child_processes() - before


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_download_is_cancelled_and_resumed_and_gets_its_name_in_the_list(hub, jobs, tmp_path):
    model = write_gguf(tmp_path / "m.gguf").read_bytes() + WEIGHTS
    hub.add("o/g", {"m-Q4_K_M.gguf": model, "m-Q8_0.gguf": b"8"})
    hub.stall_at = 100_000
    job = jobs.download("o/g")
    assert jobs.download("o/g") is job
    await until(lambda: job.progress)
    await jobs.cancel(job.id)
    assert (job.state, job.progress.total_bytes, "Taking Q4_K_M" in job.notes[0]) == ("cancelled", len(model), True)
    hub.stall_at = None
    again = jobs.retry(job.id)
    await again.task
    assert (jobs.all(), again.state, again.result) == ([again], "done", "o/g:Q4_K_M")
    jobs.dismiss(again.id)
    assert jobs.all() == []


async def test_jobs_are_bounded_and_end_with_the_server(hub, jobs):
    started = [jobs.download(f"o/m{number}") for number in range(MAX_UNFINISHED_JOBS)]
    with pytest.raises(GramaryeError, match="Wait for one"):
        jobs.download("o/more")
    await asyncio.sleep(0)
    assert [job.state for job in started[1:3]] == ["running", "waiting"]
    await jobs.aclose()
    assert {job.state for job in started} == {"cancelled"}


@pytest.mark.parametrize(("name", "words"), [("", "1 to 4096"), ("x" * 5000, "1 to 4096"), ("word", "owner/name")])
async def test_what_cannot_be_downloaded_is_refused_at_once(jobs, name, words):
    with pytest.raises(GramaryeError, match=words):
        jobs.download(name)


async def test_a_cancelled_conversion_leaves_nothing(jobs, smollm_folder, tmp_path):
    job = jobs.convert(str(smollm_folder), "q4_k_m")
    await until(lambda: job.progress or job.is_finished)
    assert list((tmp_path / "models").glob(".convert-*/f16.gguf"))
    await jobs.cancel(job.id)
    assert (job.state, list((tmp_path / "models").iterdir())) == ("cancelled", [])


def test_quantizing_reports_each_tensor(tiny_model, tmp_path):
    reports = []
    convert(shutil.copytree(tiny_model(), tmp_path / "m"), "q8_0", tmp_path / "m.gguf", reports.append)
    for stage in ("Writing", "Quantizing"):
        done = [report.done_bytes for report in reports if report.stage == stage]
        assert (done == sorted(set(done)), len(done) > 20, done[-1]) == (True, True, reports[0].total_bytes)
