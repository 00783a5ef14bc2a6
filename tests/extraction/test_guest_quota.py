"""An extraction's input and results count against a guest's quota."""

import pytest

from modules.store.quota import Quota, QuotaError, charging
from modules.webui.extract.jobs import JobFolders
from modules.webui.extract.results import prepare_download
from modules.webui.extract.runs import Run
from modules.webui.extract.uploads import store_upload, stored_input
from modules.webui.routes import File

RECORD = {"input": {"text": "x" * 100_000}, "output": 1, "error": None}


@pytest.mark.anyio
async def test_a_full_quota_stops_uploads_and_rows_but_no_download_or_deletion(tmp_path):
    jobs = JobFolders(tmp_path)
    run = Run(jobs, folder := jobs.open_folder)

    def upload(name, num_bytes):
        store_upload(folder, [File(name, b"x" * num_bytes)])
        run.accept_upload()

    with charging(Quota(2**20, [tmp_path], lambda: 0)):
        upload("first.csv", 600_000)
        with pytest.raises(QuotaError):
            upload("second.csv", 1_100_000)
        assert stored_input(folder).name == "first.csv"

        run.journal.clear()
        with run.journal.appending(0) as append, pytest.raises(QuotaError):
            [append(RECORD) for _ in range(5)]
        run = Run(jobs, folder)
        assert run.progress.num_done == 4

        await prepare_download(run, "jsonl")
        assert (folder / "download.jsonl").read_bytes() == run.journal.path.read_bytes()
        run.set_aside()
        with pytest.raises(QuotaError):
            upload("third.csv", 700_000)
        jobs.delete(jobs.find(jobs.listed()[0].key))
        upload("third.csv", 700_000)
        assert stored_input(folder).name == "third.csv"
