"""The number of threads follows the CPU quota and other processes' load."""

import os
import time
from types import SimpleNamespace

import llama_cpp
import psutil
import pytest
import torch

from loaders import cores
from loaders.cores import AdaptiveThreads, CpuUse, cpu_quotas, measure_cpu_use, num_usable_cores
from modules.contracts.loader import ForwardItem, ThreadSetter
from modules.engine import worker
from tests.support.back_ends import open_loader, plan_for


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 50000"}, [4]),
        ("0::/a", {}, []),
        ("0::/../../host", {"cpu.max": "200000 100000"}, [2]),
        ("4:cpuacct,cpu:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [0.5]),
        ("4:cpu:/\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_are_read_from_every_level(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path, tmp_path / "membership")) == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 8), ([0.5], 1), ([6, 2.5], 3), ([64], 8)])
def test_a_quota_lowers_the_threads(monkeypatch, quotas, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cores, "cpu_quotas", lambda: quotas)
    assert num_usable_cores() == expected


@pytest.mark.parametrize(
    ("num_cpus", "max_threads", "loads", "expected"),
    [
        (2, 2, [0.1, 1, 0.7, 0.2, 2], [1, 2, 1]),
        (16, 8, [3, 8, 11, 16, -0.1], [5, 1, 8]),  # Hyperthreads take the first eight.
    ],
)
def test_threads_follow_the_load(num_cpus, max_threads, loads, expected):
    counts, now, used = [], 0, 0
    threads = AdaptiveThreads(
        [SimpleNamespace(set_threads=counts.append)], max_threads, lambda: CpuUse(num_cpus, used), lambda: now
    )
    for load in loads:
        now, used = now + 1, used + load
        threads.adapt()
        threads.adapt()
    assert counts == expected


@pytest.mark.parametrize(
    ("affinity", "expected"),
    [({0, 2}, (2, 35)), ({4, 5, 9}, (3, 236)), ({1, 7}, (3, 236))],  # LXC renumbers the last two's CPUs.
)
def test_only_other_processes_on_our_cpus_count(monkeypatch, affinity, expected):
    cpus = [SimpleNamespace(user=user, system=1, nice=50) for user in (10, 200, 30)]
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: cpus)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity)
    monkeypatch.setattr(os, "nice", lambda _: 0)
    monkeypatch.setattr(time, "process_time", lambda: 7)
    assert measure_cpu_use() == expected


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp"])
def test_the_cpu_loaders_change_their_threads_between_passes(tiny_model, back_end, monkeypatch):
    loader, counts = open_loader(back_end, tiny_model()), []
    assert isinstance(loader, ThreadSetter)
    decode = llama_cpp.llama_decode
    monkeypatch.setattr(
        llama_cpp, "llama_decode", lambda c, batch: counts.append(llama_cpp.llama_n_threads(c)) or decode(c, batch)
    )
    for count in (2, 1):
        loader.set_threads(count)
        loader.forward([ForwardItem(0, [5], 1)])
        counts += [torch.get_num_threads()] * (back_end == "transformers")
    assert counts == [2, 1]


def test_a_draft_model_on_transformers_has_its_threads_beside_llama_cpp(tiny_model, monkeypatch):
    plan, counts, given = plan_for("transformers", tiny_model(), num_threads=2), [], [1]
    # On a busy machine, real threads would spin for seconds in the load's trial passes.
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: given[-1])
    draft = worker._open_draft(plan, plan.settings)
    open_loader("llama.cpp", tiny_model())
    monkeypatch.setattr(draft.loader, "forward", lambda _: counts.append(torch.get_num_threads()))
    draft.forward([])
    draft.set_threads(3)
    draft.forward([])
    assert (counts, torch.get_num_threads()) == ([2, 3], 1)
