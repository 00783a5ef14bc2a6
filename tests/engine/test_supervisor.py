"""Real worker processes that crash, hang and raise."""

import asyncio
import os
import signal
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import pytest

from loaders.transformers.loader import TransformersLoader
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import TextDelta
from modules.contracts.loader import LoadPlan, LoadSettings
from modules.engine.supervisor import Supervisor, SupervisorSettings
from tests.support.back_ends import BACK_ENDS, plan_for
from tests.support.fork_server import child_processes
from tests.support.local_engine import request
from tests.support.scripted_loader import SPEC, script, write_scripted_model
from tests.support.server import is_running

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def supervised(plan, stall_timeout=60):
    before = child_processes()
    async with aclosing(Supervisor(plan, SupervisorSettings(stall_timeout))) as engine:
        yield engine
    assert not child_processes() - before


def scripted(tmp_path, stall_timeout=60, num_slots=1, **config):
    model = write_scripted_model(tmp_path / "model", **config)
    return supervised(LoadPlan(SPEC, model, LoadSettings(num_slots=num_slots)), stall_timeout)


async def text_of(events):
    return "".join([event.text async for event in events if isinstance(event, TextDelta)])


async def say(engine, *arguments, **options):
    return await text_of(engine.generate(request(*arguments, **options)))


async def failure(awaitable):
    with pytest.raises(GramaryeError) as raised:
        await awaitable
    return raised.value


@pytest.mark.parametrize("back_end", BACK_ENDS)
async def test_a_killed_worker_fails_its_reply_at_once_and_queued_ones_go_on(tiny_model, back_end):
    async with supervised(plan_for(back_end, tiny_model(), num_slots=1)) as engine:
        running = engine.generate(request("hi", max_tokens=1000, ignore_eos=True))
        await anext(running)
        os.kill(engine.worker_pid, signal.SIGSTOP)
        queued = asyncio.create_task(say(engine, "hi", 'root ::= [ab] "!"'))
        await asyncio.sleep(0.05)
        os.kill(engine.worker_pid, signal.SIGKILL)
        killed_at = time.monotonic()
        assert (await failure(text_of(running))).code == "worker_crashed"
        assert time.monotonic() - killed_at < 2
        assert await queued in ("a!", "b!")
        assert await engine.decode(await engine.tokenize("süß 🦊")) == "süß 🦊"


async def test_a_forward_that_always_raises_is_caught_at_load(tmp_path):
    async with scripted(tmp_path, forward_fault="type_error") as engine:
        error = await failure(engine.describe())
        assert (error.code, "TypeError" in error.message) == ("generation_failed", True)
        assert (await failure(say(engine, "hi"))).message == error.message


async def test_a_forward_that_raises_later_costs_one_request_and_no_other_in_its_batch(tmp_path):
    async with scripted(tmp_path, num_slots=2) as engine:
        error = await failure(say(engine, script("abcdef", fault="type_error", at=3)))
        pid = engine.worker_pid
        assert error.code == "generation_failed"
        assert all(part in error.message for part in ("TypeError", "seen_tokens", "numpy 2.", "torch 2."))
        assert (await failure(say(engine, script(fault="memory")))).code == "out_of_memory"
        assert "gave 0 rows of logits" in (await failure(say(engine, script(rows=0)))).message
        assert (await say(engine, script("fine")), engine.worker_pid) == ("fine", pid)
        healthy = engine.generate(request(script("0123456789", delay=0.05)))
        await anext(healthy)
        assert (await failure(say(engine, script(fault="memory")))).code == "out_of_memory"
        assert await text_of(healthy) == "0123456789"


async def test_a_poisoned_device_or_an_abort_gets_a_new_worker_and_leaves_no_child(tmp_path):
    async with scripted(tmp_path) as engine:
        assert "device-side assert" in (await failure(say(engine, script(fault="device_assert")))).message
        assert await say(engine, script("fine")) == "fine"
        error = await failure(say(engine, script("abcdef", fault="abort", at=3)))
        assert (error.code, "GGML_ASSERT(scripted)" in error.message) == ("worker_crashed", True)
        assert await say(engine, script("fine")) == "fine"
        assert (await failure(say(engine, script(fault="abandon_child")))).code == "worker_crashed"
        assert await say(engine, script("fine")) == "fine"
        assert not is_running(int((tmp_path / "model/child.pid").read_text()))


@pytest.mark.parametrize(("fault", "code"), [("hang", "worker_stalled"), ("abort", "worker_crashed")])
@pytest.mark.slow
async def test_a_load_that_hangs_or_aborts_ends_in_an_error(tmp_path, fault, code):
    async with scripted(tmp_path, stall_timeout=1, load_fault=fault) as engine:
        assert (await failure(say(engine, "hi"))).code == code


@pytest.mark.slow
async def test_a_worker_that_stalls_in_a_step_or_while_it_prepares_a_request_is_replaced(tmp_path):
    async with scripted(tmp_path, stall_timeout=1) as engine:
        for fault in ("hang", "freeze"):
            assert (await failure(say(engine, script("abcdef", fault=fault, at=3)))).code == "worker_stalled", fault
            assert await say(engine, script("fine")) == "fine"
        assert "could not prepare" in (await failure(say(engine, "hang"))).message
        assert await say(engine, script("fine")) == "fine"
        pid = engine.worker_pid
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(say(engine, "hang"), 0.3)
        async with asyncio.timeout(30):  # Its client has left, and yet the stuck thread is cleared away.
            while engine.worker_pid == pid:
                await asyncio.sleep(0.1)


@pytest.mark.slow
async def test_slow_prefill_and_idleness_are_not_stalls_and_unloading_ends_replies_with_a_cause(tmp_path):
    async with scripted(tmp_path, stall_timeout=1, seconds_per_token=0.02) as engine:
        await engine.describe()
        pid = engine.worker_pid
        await asyncio.sleep(1.4)
        assert await say(engine, script("ok", padding="x" * 70)) == "ok"  # One pass of two seconds.
        assert engine.worker_pid == pid
        running = engine.generate(request(script("a", loop=True, delay=0.05), max_tokens=900))
        await anext(running)
        await engine.aclose()
        assert (await failure(text_of(running))).code == "model_unloaded"


class AssertingLoader(TransformersLoader):
    """Indexes past the embedding when it meets token 7, as a buggy back end would."""

    def forward(self, batch):
        return super().forward([replace(item, tokens=[10**6 if t == 7 else t for t in item.tokens]) for item in batch])


@pytest.mark.gpu
async def test_a_real_device_assert_costs_one_request(tiny_model):
    plan = plan_for("cuda", tiny_model())
    plan = replace(plan, spec=replace(plan.spec, factory="tests.engine.test_supervisor:AssertingLoader"))
    async with supervised(plan) as engine:
        await engine.describe()
        pid = engine.worker_pid
        error = await failure(say(engine, (5, 7)))
        assert (error.code, "CUDA" in error.message) == ("generation_failed", True)
        assert await say(engine, (5, 6), "root ::= [ab]") in ("a", "b")
        assert engine.worker_pid != pid
