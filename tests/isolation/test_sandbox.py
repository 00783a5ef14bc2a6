import asyncio
import operator
import os
import time
from contextlib import aclosing

import psutil
import pytest

from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("call", "limits", "words"),
    [
        ((time.sleep, 60), SandboxLimits(0.3), "longer than the limit"),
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


async def test_sandboxes_share_idle_processes_but_not_turns_or_limits():
    async with aclosing(Sandbox(SandboxLimits(60, num_processes=1))) as patient:
        hasty = patient.with_limits(SandboxLimits(0.3))
        pid = await patient.run("os:getpid")
        assert await hasty.run(os.getpid) == pid
        slow = asyncio.create_task(patient.run(time.sleep, 60))
        await asyncio.sleep(0)
        with pytest.raises(SandboxError, match="longer than the limit"):
            await hasty.run(time.sleep, 60)
        assert psutil.pid_exists(pid)
        slow.cancel()
        await asyncio.wait([slow])
