import json
import logging
import os
import threading
import uuid

import boto3
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from modules.contracts.errors import GramaryeError
from modules.models.downloads import object_store
from modules.models.downloads.transfer import Progress
from modules.models.job_process import download
from modules.models.locate import list_models
from tests.support.downloads import MODEL, WEIGHTS, cancel_when, fill_disk, partial_bytes
from tests.support.mock_hub import mock_hub

BLOCK = 8 * 2**20


class Gate:
    """Records the offsets that are read, and can hold back every read but a file's first."""

    def __init__(self):
        self._app = DomainDispatcherApplication(create_backend_app)
        self.offsets = []
        self.is_open = threading.Event()
        self.is_open.set()

    def __call__(self, environ, start_response):
        if wanted := environ.get("HTTP_RANGE"):
            self.offsets.append(offset := int(wanted.removeprefix("bytes=").partition("-")[0]))
            if offset:
                self.is_open.wait(60)
        return self._app(environ, start_response)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Gate(), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        server.client = boto3.client("s3")
        yield server
    server.app.is_open.set()
    server.shutdown()
    server.server_close()


def upload(s3, prefix, files, bucket=None):
    bucket = bucket or uuid.uuid4().hex
    s3.client.create_bucket(Bucket=bucket)
    for name, data in files.items():
        s3.client.put_object(
            Bucket=bucket, Key=prefix + name, Body=data if isinstance(data, bytes) else json.dumps(data)
        )
    return f"s3://{bucket}"


def fetch(url, models_dir, on_progress=lambda _: None):
    return object_store.fetch(url, models_dir, on_progress, False)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_cancelled_copy_is_hidden_resumes_and_then_needs_no_network(s3, tmp_path):
    weights = os.urandom(BLOCK + 1000)
    url = upload(s3, "team/llama/", MODEL | {"model.safetensors": weights, "optimizer.pt": b"no"}) + "/team/llama/"
    s3.app.is_open.clear()
    await cancel_when(lambda: BLOCK in s3.app.offsets, url, tmp_path)
    assert (list_models(tmp_path), partial_bytes(tmp_path)) == ([], BLOCK)
    s3.app.is_open.set()
    s3.app.offsets, reports = [], []
    folder = await download(url, tmp_path, reports.append)
    assert (s3.app.offsets, list_models(tmp_path), files_in(folder)) == ([BLOCK], ["llama"], sorted(MODEL))
    assert (folder / "model.safetensors").read_bytes() == weights
    total = reports[0].total_bytes
    assert (reports[0], reports[-1]) == (Progress(total - 1000, total), Progress(total, total))
    s3.client.delete_object(Bucket=url.split("/")[2], Key="team/llama/config.json")
    assert await download(url.rstrip("/"), tmp_path, reports.append) == folder


def test_two_versions_of_an_object_are_never_spliced(s3, tmp_path):
    url = upload(s3, "", {"m.gguf": b"1" * (BLOCK + 10)})

    def interrupt(progress):
        if progress.done_bytes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(f"{url}/m.gguf", tmp_path, interrupt)
    assert partial_bytes(tmp_path) == BLOCK
    upload(s3, "", {"m.gguf": b"2" * (BLOCK + 10)}, url.removeprefix("s3://"))
    assert set(fetch(f"{url}/m.gguf", tmp_path).read_bytes()) == set(b"2")
    assert partial_bytes(tmp_path) == 0


def test_a_shard_brings_the_others(s3, tmp_path):
    shards = {"m-00001-of-00002.gguf": b"1", "m-00002-of-00002.gguf": b"2"}
    path = fetch(upload(s3, "", shards | {"other.gguf": b"3"}) + "/m-00002-of-00002.gguf", tmp_path)
    assert (path, files_in(path.parent)) == (tmp_path / "m/m-00001-of-00002.gguf", sorted(shards))


def test_nothing_in_the_models_folder_is_replaced_or_taken_for_another(s3, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"mine")
    first, second = (upload(s3, "", {"m.gguf": data}) + "/m.gguf" for data in (b"first", b"second"))
    fetch(first, tmp_path).unlink()
    assert fetch(second, tmp_path) == tmp_path / "m-2.gguf"
    assert [fetch(url, tmp_path).read_bytes() for url in (first, second)] == [b"first", b"second"]
    assert (tmp_path / "m.gguf").read_bytes() == b"mine"


def test_object_names_cannot_leave_the_folder(s3, tmp_path):
    strays = ["additional_chat_templates/../../../../../out.jinja", "..\\..\\out.json", "/out.json", "C:out.json"]
    url = upload(s3, "m/", MODEL | dict.fromkeys(strays, b"stray"))
    assert len(s3.client.list_objects_v2(Bucket=url.removeprefix("s3://"))["Contents"]) == len(MODEL) + len(strays)
    assert files_in(fetch(f"{url}/m", tmp_path / "models")) == sorted(MODEL)
    assert not [name for name in files_in(tmp_path) if "out" in name]


def test_failures_are_explained(s3, tmp_path, monkeypatch):
    url = upload(s3, "m/", MODEL)
    for missing in (f"{url}/nothing", "s3://no-such-bucket/m"):
        with pytest.raises(GramaryeError, match=f"There is nothing at {missing}"):
            fetch(missing, tmp_path)
    with pytest.raises(GramaryeError, match="Nothing reads s4://"):
        fetch("s4://bucket/m", tmp_path)
    fill_disk(monkeypatch)
    with pytest.raises(GramaryeError, match="disk space"):
        fetch(f"{url}/m", tmp_path)
    assert list_models(tmp_path) == []


@pytest.mark.anyio
async def test_a_missing_driver_names_its_extra(s3, tmp_path, monkeypatch):
    (tmp_path / "s3fs.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(GramaryeError, match=r"start\.py --install s3 \(or pip install s3fs\)"):
        await download("s3://bucket/m", tmp_path / "models", lambda _: None)


def test_a_signed_web_address_is_copied_and_its_signature_not_shown(tmp_path):
    with mock_hub(tmp_path) as hub:
        commit = hub.add("o/m", {"a b.gguf": WEIGHTS})
        hub.drop_after = 200_000
        url = f"http://127.0.0.1:{hub.storage.server_port}/{commit}/a%20b.gguf?Signature=secret"
        assert fetch(url, tmp_path / "models").read_bytes() == WEIGHTS
        assert list_models(tmp_path / "models") == ["a_b.gguf"]
        hub.drop_after = 0
        with pytest.raises(GramaryeError, match="could not be copied") as refusal:
            fetch(url, tmp_path / "others")
        assert "secret" not in refusal.value.message


def test_any_other_driver_works(tmp_path):
    (shelf := tmp_path / "shelf").mkdir()
    (shelf / "m-Q8_0.gguf").write_bytes(b"8")
    (shelf / "blob").write_bytes(b"4")
    os.utime(shelf / "blob", (0, 0))
    (shelf / "m-Q4_K_M.gguf").symlink_to("blob")
    path = fetch(shelf.as_uri(), tmp_path / "models")
    assert (path, path.read_bytes()) == (tmp_path / "models/m-Q4_K_M.gguf", b"4")


def test_an_object_that_changes_during_the_copy_is_not_kept(tmp_path):
    (source := tmp_path / "m.gguf").write_bytes(b"1")
    os.utime(source, (0, 0))
    with pytest.raises(GramaryeError, match=r"changed .* while it was being copied"):
        fetch(source.as_uri(), tmp_path / "models", lambda _: source.write_bytes(b"2"))
    assert list_models(tmp_path / "models") == []


@pytest.mark.parametrize(("ending", "others"), [("seer-4b-Q8_0.gguf", ["x-7b.gguf", "mmproj-x-7b-f16.gguf"]), ("", [])])
def test_a_projector_is_copied_beside_its_model_once(s3, tmp_path, ending, others):
    files = dict.fromkeys(others, b"other") | {"seer-4b-Q8_0.gguf": b"model", "mmproj-seer-4b-f16.gguf": b"projector"}
    url = f"{upload(s3, 'all/', files)}/all/{ending}"
    model = fetch(url, tmp_path)
    assert object_store.may_lack_projector(url, model, tmp_path)
    object_store.fetch_projector(url, model, tmp_path, lambda _: None)
    assert (tmp_path / "mmproj-seer-4b-Q8_0.gguf").read_bytes() == b"projector"
    assert (list_models(tmp_path), object_store.may_lack_projector(url, model, tmp_path)) == ([model.name], False)
