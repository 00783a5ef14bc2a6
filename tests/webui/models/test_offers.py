"""What the Models tab offers: settings, conversions and quantizations that can work on this machine."""

import pytest

from loaders import memory
from modules.models import hardware
from modules.models.conversion.limits import conversion_for
from modules.models.downloads.hub_search import HubVariant
from modules.models.downloads.selection import GgufVariant
from modules.models.inspection.report import ModelReport
from modules.models.starters import DEFAULT_MODEL
from modules.webui.control_names import with_setting_names
from modules.webui.models import hub_panel
from modules.webui.models.settings_form import SettingsForm
from tests.support.model_files import planner_in, report_on, write_adapter, write_files, write_folder, write_gguf

GIB = 2**30


@pytest.fixture
def set_gpus(monkeypatch):
    def set_to(*sizes):
        gpus = [memory.Gpu("id", "card", size * GIB, size * GIB) for size in sizes]
        monkeypatch.setattr(memory, "nvidia_gpus", lambda device="auto": gpus if device != "cpu" else [])

    for name in ("is_built_for_cpu", "is_apple_silicon", "has_other_gpu_backend"):
        monkeypatch.setattr(hardware, name, lambda *_: False)
    set_to()
    return set_to


def offered(planner, report, stored=(), entered=()):
    layout = SettingsForm(planner).layout("m", dict(stored), dict(entered), report)
    return {field.name: field for field in layout.fields}


def test_gpu_settings_come_with_a_gpu_or_with_a_value_to_take_back(tmp_path, set_gpus):
    planner, report = planner_in(tmp_path), report_on(write_gguf(tmp_path / "m.gguf"))
    plain = ["ctx_size", "cache_type", "parallel", "threads", "model_draft", "mmproj"]
    assert list(offered(planner, report)) == plain
    assert offered(planner, report, {"gpu_layers": 9})["gpu_layers"].value == 9
    assert offered(planner, report, {"gpu_layers": 9}, {"gpu_layers": -1})["gpu_layers"].value == ""
    set_gpus(8, 8)
    fields = offered(planner, report)
    assert [name for name in fields if fields[name].words.is_main] == ["ctx_size", "device", "gpu_layers", "cache_type"]
    assert list(fields["device"].words.choices) == ["auto", "cpu", "cuda:0", "cuda:1"]
    assert "gpu_layers" not in offered(planner, report, entered={"device": "cpu"})


def test_a_setting_waits_for_what_it_depends_on(tmp_path, set_gpus):
    planner, report = planner_in(tmp_path), report_on(write_folder(tmp_path / "m"))
    plain = offered(planner, report).keys()
    assert plain == {"ctx_size", "quantize", "gguf_copy", "parallel", "threads", "model_draft", "dtype", "cpu_memory"}
    shrunk = offered(planner, report, {"load_in_4bit": True, "bf16": True})
    assert shrunk.keys() ^ plain == {"quant_type", "use_double_quant", "cpu_memory"}
    assert (shrunk["quantize"].value, shrunk["dtype"].value) == ("4", "bfloat16")
    assert offered(planner_in(tmp_path, trust_remote_code=True), report).keys() - plain == {"trust_remote_code"}
    write_adapter(planner.lora_dir / "folder")
    write_files(planner.lora_dir, {"file.gguf": b""})
    assert SettingsForm(planner).layout("m", {"lora": ["/saved"]}, {}, report).loras == {
        "/saved": True,
        "folder": False,
    }


def test_the_first_model_remembers_that_its_copy_was_turned_off(tmp_path):
    form, entered = SettingsForm(planner_in(tmp_path)), {"gguf_copy": False}
    assert (form.values(entered, DEFAULT_MODEL), form.values(entered, "m")) == (entered, {"gguf_copy": None})


def test_the_entries_become_settings_and_leave_the_hidden_ones_and_the_flags_alone(tmp_path):
    form = SettingsForm(planner_in(tmp_path, threads=2, parallel=3))
    entries = {"ctx_size": " 8,192 ", "threads": "2", "parallel": "", "quantize": "8", "dtype": "auto"}
    entries |= {"lora": ["a"], "lora_path": '"/b c"'}
    entries |= {"shown": " ".join([*entries, "use_double_quant"]), "gpu_layers": "3"}
    cleared = dict.fromkeys(["load_in_4bit", "dtype", "bf16", "use_double_quant"])
    expected = {"ctx_size": 8192, "parallel": 0, "load_in_8bit": True, "lora": ["a", "/b c"]}
    assert form.values(form.entered(entries)) == cleared | expected


def test_a_message_names_the_controls():
    assert with_setting_names("ctx_size takes a whole number.") == "“Context length” takes a whole number."
    assert with_setting_names("Lower --ctx-size or --gpu-layers.") == "Lower “Context length” or “Layers on the GPU”."


@pytest.mark.parametrize(
    ("config", "can_convert"),
    [
        ({}, True),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4}}, True),
        ({"model_type": "gpt2"}, False),
        ({"model_type": "qwen3"}, False),
        ({"model_type": "mistral", "layer_types": []}, False),
        ({"rope_scaling": {"type": "dynamic"}}, False),
        ({"hidden_act": "gelu"}, False),
        ({"quantization_config": {"quant_method": "awq"}}, False),
    ],
)
def test_a_conversion_is_offered_only_where_it_would_be_accepted(tmp_path, config, can_convert):
    folder = write_files(tmp_path / "base", {"config.json": {"model_type": "llama"} | config})
    assert conversion_for(ModelReport(folder, "safetensors"), tmp_path) == ("model" if can_convert else None)


def test_an_adapter_is_offered_a_conversion_by_its_kind_and_its_base(tmp_path):
    write_files(tmp_path, {f"{kind}/config.json": {"model_type": kind} for kind in ("llama", "gpt2")})
    for base, is_dora, expected in (("llama", False, "adapter"), ("llama", True, None), ("gpt2", False, None)):
        adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=base, use_dora=is_dora)
        assert conversion_for(ModelReport(adapter), tmp_path) == expected


def test_quantizations_are_judged_by_the_free_memory_and_disk(tmp_path, set_gpus, monkeypatch):
    def judged(ram):
        monkeypatch.setattr(memory, "free_ram_bytes", lambda: ram * GIB)
        rows = hub_panel.variant_rows(variants, planner_in(tmp_path))
        best = hub_panel.suggested(rows)
        return [row.place for row in rows], best and best.variant.label, [row.obstacle for row in rows]

    variants = [
        HubVariant(f"o/m:{quant}", quant, "gguf", size * GIB, 1, gguf=GgufVariant((f"m-{quant}.gguf",)))
        for quant, size in {"IQ1_S": 2, "Q2_K": 3, "Q4_K_M": 5, "Q8_0": 8}.items()
    ]
    variants.append(HubVariant("o/m", "Original weights", "safetensors", 16 * GIB, 4, num_parameters=8 * GIB))
    monkeypatch.setattr(hub_panel, "free_disk_bytes", lambda: 10 * GIB)
    assert judged(20) == (["ram"] * 4 + [None], "Q4_K_M", [""] * 4 + ["The disk has no room for it."])  # As float32.
    assert judged(5)[:2] == (["ram", "ram", None, None, None], "Q2_K")
    set_gpus(8)
    assert judged(4)[:2] == (["gpu", "gpu", "gpu", "split", None], "Q4_K_M")
