"""Deleting a model removes its own files, says how much that frees, and touches nothing else."""

import asyncio
import os
from contextlib import aclosing

import pytest
from huggingface_hub import scan_cache_dir

from modules.contracts.errors import GramaryeError
from modules.models.deletion import delete, is_deletable, plan_deletion
from modules.models.downloads.hub import fetch, fetch_projector
from modules.models.downloads.hub_cache import CachedRepo, cached_copy, cached_models, files_in
from modules.models.jobs import ModelJobs
from modules.models.uses import ModelUse
from modules.serving.host import HostSettings, ModelHost, private_engine
from modules.serving.hosted_model import LoadRequest
from tests.support.downloads import MODEL, WEIGHTS
from tests.support.mock_hub import mock_hub
from tests.support.model_files import planner_in, write_files
from tests.support.ollama_store import write_ollama_model
from tests.support.scripted_loader import SPEC, write_scripted_model


def gguf(size):
    return b"GGUF tokenizer.ggml.model".ljust(size)


QUANTS = {"m-Q4_K_M.gguf": gguf(400), "mmproj-F16.gguf": gguf(70)}
QUANTS |= {"Q8_0/m-Q8_0-00001-of-00002.gguf": gguf(500), "Q8_0/m-Q8_0-00002-of-00002.gguf": gguf(300)}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def planner(tmp_path, hub):
    (tmp_path / "models").mkdir()
    return planner_in(tmp_path / "models")


def plan(planner, name, uses=()):
    return plan_deletion(name, planner, uses, planner.models_dir.parent / "data")


def freed_by_deleting(planner, name, uses=()):
    deletion = plan(planner, name, uses)
    delete(deletion, deletion.digest)
    assert name not in planner.available_models()
    return deletion.freed_bytes


def refusal(planner, name, uses=()):
    with pytest.raises(GramaryeError) as raised:
        plan(planner, name, uses)
    return raised.value.message


def test_a_file_goes_with_its_shards_and_with_a_projector_that_is_its_alone(planner):
    files = {f"big-0000{n}-of-00002.gguf": gguf(100) for n in (1, 2)} | {"big-2.gguf": gguf(1)}
    files |= {"seer-Q4_0.gguf": gguf(40), "seer-Q8_0.gguf": gguf(80), "mmproj-seer-F16.gguf": gguf(30)}
    write_files(planner.models_dir, files | {"mmproj-F16.gguf": gguf(30)})
    assert "This frees 200 bytes (2 files in" in plan(planner, "big-00001-of-00002.gguf").question
    names = ("big-00001-of-00002.gguf", "seer-Q4_0.gguf", "seer-Q8_0.gguf")
    assert [freed_by_deleting(planner, name) for name in names] == [200, 40, 110]
    assert sorted(files_in(planner.models_dir)) == ["big-2.gguf", "mmproj-F16.gguf"]


def test_links_are_removed_and_never_followed(planner, tmp_path):
    outside = write_files(tmp_path / "outside", MODEL | {"m.gguf": gguf(50)})
    folder = write_files(planner.models_dir / "own", {"config.json": b"{}", ".git/objects/a.pack": b"123"})
    (folder / "model.safetensors").symlink_to(outside / "model.safetensors")
    (folder / "more").symlink_to(outside)
    for name, target in {"linked": outside, "linked.gguf": outside / "m.gguf", "lost.gguf": tmp_path / "no"}.items():
        (planner.models_dir / name).symlink_to(target)
    os.link(outside / "m.gguf", planner.models_dir / "hard.gguf")
    assert f"what they lead to stays, such as {outside}" in plan(planner, "linked").question
    names = ("own", "linked", "linked.gguf", "lost.gguf", "hard.gguf")
    assert [freed_by_deleting(planner, name) for name in names] == [5, 0, 0, 0, 0]
    assert (sorted(files_in(outside)), os.listdir(planner.models_dir)) == (sorted([*MODEL, "m.gguf"]), [])


def test_only_a_listed_model_can_be_deleted_and_only_as_it_was_asked_about(planner, tmp_path):
    files = {"m/m.gguf": gguf(9), "mixed/m.gguf": gguf(9), "mixed/thesis.docx": b"1", "../typed.gguf": gguf(9)}
    write_files(planner.models_dir, files | {"papers/notes.txt": b"1", "papers/old/m.gguf": gguf(9)})
    for name in (str(tmp_path / "typed.gguf"), "../typed.gguf", str(planner.models_dir / "m"), "m/m.gguf", ".", ""):
        assert (is_deletable(name, planner), "is not in the list" in refusal(planner, name)) == (False, True)
    assert "it also holds thesis.docx" in refusal(planner, "mixed")
    assert "not the folder of one model" in refusal(planner, "papers")
    asked = plan(planner, "m")
    write_files(planner.models_dir, {"m/new.gguf": gguf(9)})
    with pytest.raises(GramaryeError, match="changed since you were asked"):
        delete(plan(planner, "m"), asked.digest)
    assert "It holds 2 models: m.gguf, new.gguf." in plan(planner, "m").question
    write_files(planner.models_dir, {"m/old/q.gguf": gguf(9), "m/tuned/adapter_model.safetensors": b"1"})
    assert "It holds 4 models: m.gguf, new.gguf, old/q.gguf, tuned." in plan(planner, "m").question


def test_ollamas_and_lm_studios_files_stay_even_if_their_folder_is_the_models_folder(planner, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("LM_STUDIO_MODELS", str(tmp_path / "lm"))
    write_ollama_model(tmp_path / "ollama", "tiny/1b", model="GGUF")
    write_files(tmp_path / "lm", {"acme/tiny/tiny.gguf": gguf(30)})
    for name in ("tiny:1b", "acme/tiny/tiny.gguf"):
        assert (name in planner.available_models(), is_deletable(name, planner)) == (True, False)
        assert "Ollama's or LM Studio's" in refusal(planner, name)
    (tmp_path / "link").symlink_to(tmp_path / "lm/acme/tiny")
    places = [("lm", "acme", "LM Studio"), ("link", "tiny.gguf", "LM Studio"), ("", "lm", "LM Studio")]
    for folder, name, program in (*places, ("ollama", "blobs", "Ollama")):
        assert not is_deletable(name, planner_in(tmp_path / folder))
        assert f"its files are {program}'s" in refusal(planner_in(tmp_path / folder), name)


def test_one_quantization_leaves_its_siblings_their_projector_and_an_interrupted_download(hub, planner):
    hub.add("o/g", QUANTS | MODEL)
    fetch_projector(fetch("o/g:Q8_0"))
    hub.add("o/g", QUANTS | MODEL | {"README.md": b"new"})  # Main moves on, so Q8_0 is in the commit before.
    fetch_projector(small := fetch("o/g:Q4_K_M"))
    fetch("o/g")
    assert freed_by_deleting(planner, "o/g:Q8_0", [ModelUse("o/g:Q4_K_M", "loaded"), ModelUse("o/g", "loaded")]) == 800
    assert freed_by_deleting(planner, "o/g", [ModelUse("o/g:Q4_K_M", "loaded")]) > len(WEIGHTS)
    assert (small.read_bytes(), small.with_name("mmproj-F16.gguf").read_bytes()) == (gguf(400), gguf(70))
    scanned = scan_cache_dir(CachedRepo("o/g").folder.parent)
    assert (scanned.warnings, scanned.size_on_disk) == ([], 470)
    write_files(CachedRepo("o/g").folder, {"blobs/abc.incomplete": b"half"})
    assert freed_by_deleting(planner, "o/g:Q4_K_M") == 470
    assert files_in(CachedRepo("o/g").folder) == ["blobs/abc.incomplete"]
    assert fetch("o/g:Q4_K_M").read_bytes() == gguf(400)


def test_a_blob_goes_with_the_last_revision_that_has_it(hub, planner):
    hub.add("o/m", MODEL | {"tokenizer.json": b"older"})
    fetch("o/m")
    hub.branches["o/m"]["tag"] = newer = hub.add("o/m", MODEL)
    hub.add("o/m", MODEL | {"model.safetensors": b"small"}, "small")
    for name in ("o/m:tag", "o/m:small"):
        fetch(name)
    CachedRepo("o/m").save_ref("main", newer)
    assert "293.0 KiB stays, since another model or revision shares it" in plan(planner, "o/m:tag").question
    assert [freed_by_deleting(planner, name) for name in ("o/m:tag", "o/m")] == [0, len(WEIGHTS) + len("older")]
    assert sorted(files_in(cached_copy("o/m:small"))) == sorted(MODEL)
    freed_by_deleting(planner, "o/m:small")
    assert not CachedRepo("o/m").folder.exists()


def test_a_second_name_for_the_same_files_hides_no_quantization_and_stays_while_it_is_loaded(hub, planner):
    hub.branches["o/g"]["v1"] = hub.add("o/g", QUANTS | MODEL)
    for name in ("o/g", "o/g:v1", "o/g:Q4_K_M"):
        fetch(name)
    assert "o/g:v1 has the same files" in refusal(planner, "o/g")
    assert "it is loaded" in refusal(planner, "o/g:v1", [ModelUse("o/g:v1", "loaded")])
    assert [freed_by_deleting(planner, name) > len(WEIGHTS) for name in ("o/g:v1", "o/g")] == [False, True]
    assert cached_models() == ["o/g:Q4_K_M"]


def test_the_store_that_repositories_share_keeps_a_file_until_the_last_goes(hub, planner, tmp_path):
    store = write_files(tmp_path / "home/hub/blobs", {".huggingface-shared-blobs": "1\n", f"aa/{'a' * 64}": gguf(60)})
    stored, users = store / "aa" / ("a" * 64), []
    for repo in ("o/a", "o/b"):
        hub.add(repo, {"m-Q4_0.gguf": gguf(60)})
        (blob := fetch(repo).resolve()).unlink()
        blob.symlink_to(os.path.relpath(stored, blob.parent))
        users.append(f"{blob.relative_to(store.parent)}\n")
    stored.with_suffix(".refs").write_text("".join(users))
    assert (freed_by_deleting(planner, "o/a:Q4_0"), cached_copy("o/b").read_bytes()) == (0, gguf(60))
    assert (freed_by_deleting(planner, "o/b:Q4_0"), stored.exists()) == (60, False)


def test_no_link_is_followed_out_of_the_cache(hub, planner, tmp_path):
    hub.add("o/g", QUANTS)
    own = write_files(tmp_path / "own", {"m.gguf": gguf(400)}) / "m.gguf"
    (link := fetch("o/g:Q4_K_M")).unlink()
    link.symlink_to(own)
    (folder := fetch("o/g:Q8_0").parents[3] / "blobs").rename(tmp_path / "moved")
    folder.symlink_to(tmp_path / "moved")
    assert f"a link leads its files to {tmp_path / 'moved'}" in refusal(planner, "o/g:Q8_0")
    assert (freed_by_deleting(planner, "o/g:Q4_K_M"), own.is_file(), cached_models()) == (0, True, ["o/g:Q8_0"])


def test_a_model_that_is_in_use_under_another_name_stays(hub, planner, tmp_path):
    hub.add("o/g", QUANTS)
    (planner.models_dir / "alias.gguf").symlink_to(path := fetch("o/g:Q4_K_M"))
    for name in ("o/g", "https://huggingface.co/o/g/blob/main/m-Q4_K_M.gguf", str(path.resolve()), "alias.gguf"):
        assert "shares its files, is loaded" in refusal(planner, "o/g:Q4_K_M", [ModelUse(name, "loaded")])
    others = [ModelUse(name, "loaded") for name in ("o/g:Q4_K_M", "http://127.0.0.1:1/v1", "no such model")]
    assert freed_by_deleting(planner, "alias.gguf", others) == 0


@pytest.mark.anyio
async def test_the_server_knows_what_is_loaded_set_aside_or_downloading(hub, planner):
    planner.registry.specs.append(SPEC)
    write_scripted_model(planner.models_dir / "a")
    hub.add("o/g", QUANTS)
    await asyncio.to_thread(fetch, "o/g:Q4_K_M")
    async with aclosing(ModelHost(planner, HostSettings(), lambda _: None)) as host:
        model = host.load(LoadRequest("a"))
        assert "it is being loaded" in refusal(planner, "a", host.uses())
        await model.loading
        assert "it is loaded. Unload it first" in refusal(planner, "a", host.uses())
        async with host.unloaded():
            assert "loaded again after the training" in refusal(planner, "a", host.uses())
        await host.unload()
        async with private_engine(planner, "a", {}):
            assert "loaded for an extraction" in refusal(planner, "a", host.uses())
        async with aclosing(ModelJobs(planner)) as jobs:
            jobs.download("o/g:Q8_0")
            await asyncio.sleep(0)
            assert "o/g:Q8_0, which shares its files, is being downloaded" in refusal(
                planner, "o/g:Q4_K_M", host.uses()
            )
        assert host.uses() == []
