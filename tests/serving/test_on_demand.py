"""A request gets the model that it names: loaded on demand for the owner, and refused for anyone else."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.users import OWNER, Identity
from modules.models.inspection.report import MemoryEstimate
from modules.models.matching import best_matches
from modules.models.planner import Planner
from modules.serving.hosted_model import LoadRequest
from modules.serving.request_context import showing_to
from tests.serving.test_host import host_in, says_fine, text_of
from tests.support import server as http
from tests.support.local_engine import request
from tests.support.scripted_loader import script, write_scripted_model

LISTED = ["Story.gguf", "story", "org/Chat-GGUF:Q4_K_M", "org/Chat-GGUF:Q8_0", "llama3:70b", "llama3:latest", "o/tiny"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("story", ["story"]),
        ("story.gguf:latest", ["Story.gguf"]),
        ("STORY", ["Story.gguf", "story"]),
        ("chat-gguf:q8_0", ["org/Chat-GGUF:Q8_0"]),
        ("org/Chat-GGUF", ["org/Chat-GGUF:Q4_K_M", "org/Chat-GGUF:Q8_0"]),
        ("llama3", ["llama3:latest"]),
        ("tiny:latest", ["o/tiny"]),
        *((asked, []) for asked in ("gpt-4o", "llama3:8b", "other/tiny", "./story", "/models/story", "..", ":latest")),
    ],
)
def test_a_name_matches_only_what_is_listed(asked, expected):
    assert best_matches(asked, LISTED) == expected


@pytest.fixture
def folder(tmp_path):
    for name in "abcde":
        write_scripted_model(tmp_path / name)
    write_scripted_model(tmp_path / "huge", load_fault="memory")
    return tmp_path


def as_owner():
    return showing_to(Identity(OWNER))


def states(host):
    return {status.name: status.state for status in host.statuses()}


def leave_room_for_one(monkeypatch, host):
    plan = Planner.plan

    async def plan_in_little_memory(planner, *arguments):
        result, report = await plan(planner, *arguments)
        free = 0 if any(status.worker_pid for status in host.statuses()) else 1
        return result, replace(report, memory=MemoryEstimate(1, free, "cpu", 8192))

    monkeypatch.setattr(Planner, "plan", plan_in_little_memory)


@pytest.mark.anyio
async def test_a_named_model_loads_once_and_the_main_model_stays_main(folder):
    saved = []
    (folder / "settings.json").write_text(json.dumps({"models": {"c": {"aliases": ["writer"]}}}))
    async with host_in(folder, saved.append, aliases={"gpt-4": "d"}) as host:
        await host.load(LoadRequest(str(folder / "a"))).loading
        with as_owner():
            assert await asyncio.gather(*(says_fine(host, name) for name in ("b", "B:latest", "b"))) == ["b"] * 3
            assert [await says_fine(host, name) for name in ("writer", "gpt-4")] == ["c", "d"]
            for name in (None, "a", "gpt-4o", str(folder / "e"), "../e", "http://127.0.0.1:9/e.gguf", "someone/e"):
                assert await says_fine(host, name) == str(folder / "a")
            with pytest.raises(GramaryeError, match="Lower --ctx-size"):
                await host.find("huge")
        assert list(states(host)) == [str(folder / "a"), "b", "c", "d"]
        assert (host.status().state, host.status().error, saved[-1]) == ("ready", None, {"a": "generation"})
        host.make_main("b")
        assert (await says_fine(host), list(saved[-1])) == ("b", ["b", "a"])


@pytest.mark.anyio
async def test_a_listed_name_is_not_answered_by_a_namesake_from_elsewhere(folder):
    other = write_scripted_model(folder / ".elsewhere" / "a")
    async with host_in(folder) as host:
        await host.load(LoadRequest(str(other))).loading
        with showing_to(None):
            assert await says_fine(host, "a") == str(other)  # A guest is shown it under that name.
        with showing_to(Identity(OWNER), is_foreign_page=True), pytest.raises(GramaryeError, match="a is not loaded"):
            await host.find("a")
        with as_owner():
            assert await says_fine(host, "a") == "a"


@pytest.mark.anyio
async def test_a_mistyped_path_does_not_stand_in_for_its_listed_namesake(folder):
    async with host_in(folder) as host:
        await host.load(LoadRequest(str(folder / "typo" / "a"))).loading
        with as_owner():
            assert await says_fine(host, "a") == "a"


@pytest.mark.anyio
async def test_a_guest_who_names_another_tag_is_told_that_it_is_not_loaded(folder):
    for name in ("llama3:70b", "llama3:latest"):
        write_scripted_model(folder / name)
    async with host_in(folder) as host:
        await host.load(LoadRequest("llama3:70b")).loading
        with showing_to(None):
            assert await says_fine(host, "LLAMA3:70B") == "llama3:70b"
            for name in ("llama3", "llama3:latest"):
                with pytest.raises(GramaryeError, match="is not loaded"):
                    await host.find(name)


@pytest.mark.anyio
async def test_the_loaded_model_answers_while_the_models_folder_cannot_be_read(folder, monkeypatch, caplog):
    def unplugged(_):
        raise OSError("Stale file handle")

    async with host_in(folder) as host:
        await host.load(LoadRequest("a")).loading
        monkeypatch.setattr("modules.models.planner.list_models", unplugged)
        assert (await says_fine(host, "gpt-4o"), "Stale file handle" in caplog.text) == ("a", True)


@pytest.mark.anyio
async def test_a_failed_switch_brings_back_only_the_model_that_was_chosen(folder):
    async with host_in(folder) as host:
        await host.load(LoadRequest("a")).loading
        with as_owner():
            await host.find("b")
            await host.load(LoadRequest("huge")).loading
            assert (list(states(host)), await says_fine(host)) == (["a", "huge"], "a")


@pytest.mark.anyio
async def test_making_room_cuts_off_no_reply_and_loses_no_request(folder, monkeypatch):
    flag = folder / ".go-on"
    flag.touch()
    async with host_in(folder, drain_seconds=0) as host:
        leave_room_for_one(monkeypatch, host)
        main = host.load(LoadRequest("a"))
        running = (await host.engine()).generate(request(script("x", loop_while=str(flag), delay=0.02), max_tokens=900))
        await anext(running)
        with as_owner():
            asked = asyncio.create_task(says_fine(host, "b"))
        while not main.supervisor._should_sleep.is_set():
            await anext(running)
        later = asyncio.create_task(says_fine(host))
        for _ in range(5):
            await anext(running)
        assert (states(host), later.done()) == ({"a": "ready", "b": "loading"}, False)
        flag.unlink()
        assert [event async for event in running][-1].reason == "stop"
        assert (await asked, await later) == ("b", "a")
        assert sorted(states(host).values()) == ["idle", "ready"]


@pytest.mark.anyio
async def test_a_cancelled_load_releases_the_requests_that_it_held(folder, monkeypatch):
    async with host_in(folder) as host:
        leave_room_for_one(monkeypatch, host)
        main = host.load(LoadRequest("a"))
        running = (await host.engine()).generate(request(script("x", loop=True, delay=0.02), max_tokens=900))
        await anext(running)
        pid = host.status().worker_pid
        with as_owner():
            asked = asyncio.create_task(host.find("b"))
        while not main.supervisor._should_sleep.is_set():
            await anext(running)
        later = asyncio.create_task(text_of(main.supervisor.generate(request(script("fine")))))
        await anext(running)
        await host.unload("b")
        with pytest.raises(GramaryeError, match="cancelled"):
            await asked
        assert (await later, states(host), host.status().worker_pid) == ("fine", {"a": "ready"}, pid)
        await running.aclose()


@pytest.mark.anyio
async def test_the_least_recently_used_of_too_many_rests_and_only_the_owner_wakes_it(folder, monkeypatch):
    plan = Planner.plan

    async def plan_in_much_memory(planner, *arguments):
        result, report = await plan(planner, *arguments)
        return result, replace(report, memory=MemoryEstimate(1, 100, "cpu", 8192))

    monkeypatch.setattr(Planner, "plan", plan_in_much_memory)
    async with host_in(folder) as host:
        with as_owner():
            assert [await says_fine(host, name) for name in "abcad"] == list("abcad")
            assert await says_fine(host, "gpt-4o") == "a"
        assert states(host) == {"a": "ready", "b": "idle", "c": "ready", "d": "ready"}
        assert ([status.name for status in (await host.offered())[0]], await says_fine(host, "c")) == (list("acd"), "c")
        with pytest.raises(GramaryeError, match="b is not loaded"):
            await host.find("b")
        with as_owner():
            assert await says_fine(host, "b") == "b"
            assert states(host)["d"] == "idle"
            async with host.unloaded():
                with pytest.raises(GramaryeError, match="training"):
                    await host.find("e")
        assert states(host) == {}


def test_only_the_owners_own_requests_load_a_real_model(serve, tmp_path, smollm_gguf, scripted_model, minilm_folder):
    shutil.copy(smollm_gguf("q8_0"), tmp_path / "smol.gguf")
    keys = ("--admin-key", "owner-key-0123456789", "--api-key", "guest-key-0123456789")
    owner, guest = ({"Authorization": f"Bearer {key}"} for key in keys[1::2])
    foreign = owner | {"Origin": "https://app.example"}
    flags = ("--model", scripted_model, "--model-dir", tmp_path, "--allowed-origins", foreign["Origin"], "--nowebui")
    with serve(*flags, *keys, "--ctx-size", "1024") as server:
        server.wait_for("ready")

        def ask(headers):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 12}
            return server.http.post("/v1/chat/completions", json=body, headers=headers)

        def listed(headers):
            return {
                each["id"]: each["status"] for each in server.http.get("/v1/models", headers=headers).json()["data"]
            }

        for headers in (guest, foreign):
            assert http.error_of(response := ask(headers)) == (404, "model_not_found")
            assert ("smol is not loaded" in response.text, list(listed(headers).values())) == (True, ["ready"])
        for route, body in [("model/load", {"model_name": "smol.gguf"}), ("lora/unload", {})]:
            response = server.http.post(f"/v1/internal/{route}", json=body, headers=foreign)
            assert http.error_of(response) == (403, "forbidden")
        assert server.http.get("/v1/models/smol", headers=owner).json()["status"] == "unloaded"
        assert list(listed(owner).items())[:2] == [(str(scripted_model), "ready"), ("smol.gguf", "unloaded")]
        assert listed(owner)[MINILM] == "unloaded"
        for headers in (owner, guest):
            assert ("Paris" in http.text_of(response := ask(headers)), response.json()["model"]) == (True, "smol.gguf")
        assert listed(guest) == {"model": "ready", "smol.gguf": "ready"}
