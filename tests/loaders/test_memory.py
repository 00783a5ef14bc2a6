import os
from dataclasses import replace

import pytest

from loaders import memory
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import Footprint, LoadSettings

GIB = 2**30
EIGHT_B = LoadSettings(footprint=Footprint(5 * GIB, 8 * 10**9, 32, cache_bytes_per_token=2**17, trained_length=2**17))


@pytest.mark.parametrize(
    ("gpu", "ram", "given", "expected"),
    [
        (23, 32, {}, (32768, -1)),
        (7, 32, {}, (12288, -1)),
        (3, 32, {}, (8192, 16)),
        (0, 32, {}, (32768, 0)),
        (0, 6, {}, (6144, 0)),
        (0, 4, {}, (2048, 0)),
        (7, 32, {"context_length": 65536}, (65536, 17)),
        (23, 32, {"options": {"gpu_layers": 10}}, (8192, 10)),
        (23, 6, {"options": {"gpu_layers": 0}}, (6144, 0)),
    ],
)
def test_context_and_layers_fit_unless_given(gpu, ram, given, expected):
    assert memory.fit_layers(replace(EIGHT_B, **given), gpu * GIB, ram * GIB, cache_scale=1) == expected


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    for name, text in {"max": "1000\n", "current": "700\n", "stat": "anon 500\nfile 200\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert memory.free_ram_bytes(tmp_path) == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.free_ram_bytes(tmp_path) > 2**20


def test_only_the_gpus_asked_for_stay_visible(monkeypatch):
    monkeypatch.setattr(memory, "_installed_gpus", lambda: [memory.Gpu(f"GPU-{n}", "card", GIB, GIB) for n in "abc"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    with pytest.raises(GramaryeError, match="0: card, 1: card"):
        memory.hide_other_gpus("cuda:2")
    for device, visible in (("auto", "2,0"), ("cuda:0", "GPU-c"), ("cpu", "")):
        memory.hide_other_gpus(device)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize("num_slots", [1, 8])
@pytest.mark.parametrize("spare", [2 * GIB, 9 * GIB])
def test_the_context_is_the_longest_whose_cache_fits_its_share(spare, num_slots):
    footprint = replace(EIGHT_B.footprint, window_length=4000, window_bytes_per_token=2**16, state_bytes_per_slot=2**26)
    tokens = memory.fitting_tokens(footprint, spare, 0.5, num_slots)
    fitting, longer = (memory.cache_bytes(footprint, tokens + more, num_slots, 0.5) for more in (0, 256))
    assert fitting <= 0.75 * spare < longer


def test_recurrent_states_push_layers_off_the_gpu():
    hybrid = replace(EIGHT_B, footprint=replace(EIGHT_B.footprint, state_bytes_per_slot=GIB // 4))
    fits = [memory.fit_layers(replace(hybrid, num_slots=n), 7 * GIB, 32 * GIB, 1) for n in (1, 8)]
    assert fits == [(10240, -1), (8192, 28)]
