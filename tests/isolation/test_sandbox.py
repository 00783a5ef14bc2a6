import asyncio
import itertools
import operator
import os
import signal
import time
from contextlib import aclosing

import psutil
import pytest

from modules.contracts.errors import GramaryeError
from modules.isolation.child import cancel_all
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits
from tests.support.fork_server import ForkServer

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def _fresh_interpreters(monkeypatch):
    """How a child starts, and how much memory it starts with, are under test here."""
    monkeypatch.setattr(ForkServer, "can_fork", lambda _: False)


@pytest.mark.parametrize(
    ("call", "limits", "words"),
    [
        ((sum, range(10**12)), SandboxLimits(0.3), "longer than the limit"),
        ((operator.mul, b"a", 2**30), SandboxLimits(60, 2**27), "more than the limit of 128 MiB"),
        ((os.abort,), SandboxLimits(60), "crashed"),
        ((int, "x"), SandboxLimits(60), "ValueError"),
    ],
)
async def test_a_failed_call_costs_only_its_process(call, limits, words):
    async with aclosing(Sandbox(limits)) as sandbox:
        pid = await sandbox.run(os.getpid)
        with pytest.raises(SandboxError, match=words):
            await sandbox.run(*call)
        assert not psutil.pid_exists(pid)
        assert await sandbox.run(max, 1, 2) == 2


async def test_a_cancelled_call_is_killed_and_holds_up_no_other():
    async with aclosing(Sandbox(SandboxLimits(60))) as sandbox:
        pid = await sandbox.run(os.getpid)
        slow = asyncio.create_task(sandbox.run(time.sleep, 60))
        await asyncio.sleep(0)
        assert await sandbox.run(os.getpid) != pid
        slow.cancel()
        await asyncio.wait([slow])
        assert not psutil.pid_exists(pid)


async def test_an_abandoned_call_keeps_its_process_unless_it_goes_on(monkeypatch):
    async def abandon(seconds):
        call = asyncio.create_task(sandbox.run(time.sleep, seconds))
        await asyncio.sleep(0)
        await cancel_all([call])
        return await sandbox.run(os.getpid)  # It waits for the only turn.

    async with aclosing(Sandbox(SandboxLimits(60, num_processes=1, finishes_abandoned=True))) as sandbox:
        pid = await sandbox.run(os.getpid)
        assert await abandon(0.01) == pid
        monkeypatch.setattr("modules.isolation.sandbox._ABANDONED_SECONDS", 0.01)
        assert await abandon(60) != pid
        assert not psutil.pid_exists(pid)


async def test_the_oldest_idle_process_takes_the_next_call():
    async with aclosing(Sandbox(SandboxLimits(60))) as sandbox:
        oldest = await sandbox.run(os.getpid)
        pids = await asyncio.gather(sandbox.run(os.getpid), sandbox.run(os.getpid))
        assert (len(set(pids)), await sandbox.run(os.getpid)) == (2, oldest)


async def test_sandboxes_share_idle_processes_but_not_turns_or_limits():
    async with aclosing(Sandbox(SandboxLimits(60, num_processes=1, stall_seconds=60))) as patient:
        hasty = patient.with_limits(SandboxLimits(0.3))
        pid = await patient.run("os:getpid")
        assert await hasty.run(os.getpid) == pid
        slow = asyncio.create_task(patient.run(time.sleep, 60))
        await asyncio.sleep(0)
        with pytest.raises(SandboxError, match="longer than the limit"):
            await hasty.run(sum, range(10**12))
        assert psutil.pid_exists(pid)
        slow.cancel()
        await asyncio.wait([slow])


@pytest.mark.slow
async def test_time_spent_waiting_for_the_cpu_does_not_count():
    async with aclosing(Sandbox(SandboxLimits(0.2))) as sandbox:
        assert await sandbox.run(time.sleep, 0.8) is None


@pytest.mark.slow
async def test_a_call_survives_the_loss_of_its_process():
    """The cases run side by side, since they mostly wait."""

    async def strike(blow, is_idle):
        async with aclosing(Sandbox(SandboxLimits(60, stall_seconds=1))) as sandbox:
            pid = await sandbox.run(os.getpid)
            await all_started.wait()
            call = asyncio.create_task(sandbox.run(time.sleep, 0.4))
            if not is_idle:
                await asyncio.sleep(0.1)
            os.kill(pid, blow)
            assert await call is None, (blow, is_idle)
            assert not psutil.pid_exists(pid), (blow, is_idle)

    cases = list(itertools.product([signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP], [True, False]))
    all_started = asyncio.Barrier(len(cases))
    await asyncio.gather(*itertools.starmap(strike, cases))


@pytest.mark.parametrize(("blow", "code"), [(signal.SIGKILL, "worker_crashed"), (signal.SIGSTOP, "worker_stalled")])
@pytest.mark.slow
async def test_a_process_that_is_lost_each_time_is_the_servers_fault(blow, code):
    async with aclosing(Sandbox(SandboxLimits(60, stall_seconds=0.5))) as sandbox:
        with pytest.raises(GramaryeError, match="not at fault") as caught:
            await sandbox.run(signal.raise_signal, blow)
    assert (caught.value.code, caught.value.code.status) == (code, 503)


async def test_no_call_waits_behind_another_users_or_behind_larger_ones():
    async with aclosing(Sandbox(SandboxLimits(60, num_processes=1, stall_seconds=60))) as sandbox:
        large = "import time; time.sleep(60) #".ljust(10_000)
        slow = [asyncio.create_task(sandbox.run(exec, large, user="a")) for _ in range(3)]
        same_lane = asyncio.create_task(sandbox.run(len, large, user="a"))
        await asyncio.sleep(0)
        assert [await sandbox.run(len, large, user="b"), await sandbox.run(len, "small", user="a")] == [10_000, 5]
        assert not any(call.done() for call in (*slow, same_lane))
        await cancel_all(slow)
        assert await same_lane == 10_000
