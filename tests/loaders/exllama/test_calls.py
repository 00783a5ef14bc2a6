"""Our calls against the real packages, without CUDA.

Configs, models, caches and adapters are the libraries' own objects. The calls that need a GPU are replaced by ones
that enforce the real signature.
"""

import inspect
import shutil
from unittest.mock import create_autospec

import pytest
import torch

from loaders.exllama.v2 import CausalAttention
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Embedder, Footprint, ForwardItem, Loader
from tests.support.back_ends import EXLLAMA_SPECS, open_loader
from tests.support.exllama_models import write_adapter, write_quantized
from tests.support.exllama_sources import importable_sources
from tests.support.families import FAMILIES, TOKENS, append, reference_model, write_family
from tests.support.tiny_models import edit_json

pytestmark = pytest.mark.slow

GIB = 2**30
PADDED_WIDTH = 384


@pytest.fixture(scope="module")
def libraries():
    with importable_sources() as libraries:
        yield libraries


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp("calls") / family, family) for family in FAMILIES}


@pytest.fixture(autouse=True)
def opened_gpus(monkeypatch):
    """Three GPUs of 9 GiB. Returns the indexes of those that have been opened."""
    opened = set()
    monkeypatch.setattr("loaders.exllama.base.require_cuda", lambda spec, settings: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", opened.add)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: opened.add(index) or (9 * GIB, 9 * GIB))
    return opened


def place_v2(model, *_, **__):
    model.cache_map = dict.fromkeys(range(model.config.num_hidden_layers), "cpu")
    for module in model.modules:
        module.set_device_idx(-1)


def forward_v2(model, ids, cache=None, preprocess_only=False, last_id_only=False, **_):
    cache.current_seq_len += ids.shape[1]
    return None if preprocess_only else torch.zeros(1, 1 if last_id_only else ids.shape[1], 512).half()


def place_v3(model, **_):
    for module in model:
        module.device = "cpu"
        for state in getattr(module, "recurrent_layers", ()):
            state.alloc("cpu")


def forward_v3(model, ids, params):
    model.prepare_inputs(ids, params)
    return torch.zeros(len(ids), params.get("last_tokens_only", 0), PADDED_WIDTH)


@pytest.fixture(autouse=True)
def gpu_calls(libraries, monkeypatch):
    v2, v3 = libraries
    calls = {}

    def replace(owner, name, effect=None):
        calls[owner, name] = create_autospec(inspect.unwrap(getattr(owner, name)), side_effect=effect)
        monkeypatch.setattr(owner, name, calls[owner, name])

    def place_v2_parallel(model, *_, **__):
        place_v2(model)
        model.tp_context = create_autospec(v2.tensor_p.TPContext, instance=True)
        model.tp_context.get_split.return_value = [("cpu", 0, 2)]

    for name, effect in {"load": place_v2, "load_autosplit": place_v2, "load_tp": place_v2_parallel}.items():
        replace(v2.ExLlamaV2, name, effect)
    replace(v2.ExLlamaV2, "forward", forward_v2)
    replace(v3.Model, "load_gen", lambda model, **_: place_v3(model) or ())
    replace(v3.Model, "forward", forward_v3)
    replace(v3.Model, "prefill", forward_v3)
    return lambda back_end, name: calls[v2.ExLlamaV2 if back_end == "exllamav2" else v3.Model, name]


@pytest.mark.parametrize("back_end", EXLLAMA_SPECS)
@pytest.mark.parametrize("cache_type", ["fp16", "f16", "q8_0", "Q4", "q6"])
def test_a_load_passes_and_rewinds_fit_the_library(back_end, cache_type, models):
    loader = open_loader(back_end, models["llama"], options={"cache_type": cache_type})
    assert isinstance(loader, Loader)
    assert isinstance(loader, Embedder)
    assert [append(loader, TOKENS, rows=rows).shape for rows in (0, 1, 3)] == [(0, 360), (1, 360), (3, 360)]
    assert [loader.rewind(0, target) for target in (999, 50, 0)] == [120, 50, 0]


def test_v2_is_given_no_empty_list_of_adapters(models, gpu_calls):
    append(open_loader("exllamav2", models["llama"]), TOKENS, rows=2)
    assert [call.kwargs["loras"] for call in gpu_calls("exllamav2", "forward").call_args_list] == [None, None]


@pytest.mark.parametrize(("family", "windows"), [("llama", [0, 0]), ("mistral", [8, 8]), ("gemma2", [8, 0])])
def test_each_layer_gets_its_window(family, windows, models):
    v2_layers = open_loader("exllamav2", models[family])._model.modules[1:5:2]
    assert [layer._attn_torch.window for layer in v2_layers] == windows
    v3_layers = open_loader("exllamav3", models[family])._model.get_cache_layers()
    assert [layer.sliding_window + 1 for layer in v3_layers] == windows


def test_our_attention_has_the_signature_of_the_one_it_replaces(libraries):
    theirs = inspect.signature(libraries[0].attn.ExLlamaV2Attention._attn_torch)
    assert list(inspect.signature(CausalAttention.__call__).parameters) == list(theirs.parameters)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "long_factor": [2.0] * 32, "short_factor": [1.0] * 32},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_v2_reads_new_rope_parameters_as_it_would_the_old_keys(scaling, libraries, models, tmp_path):
    trained = {"original_max_position_embeddings": 256} if scaling["rope_type"] == "longrope" else {}
    scaling = scaling | {"original_max_position_embeddings": 256}
    old, new = (shutil.copytree(models["llama"], tmp_path / name) for name in ("old", "new"))
    edit_json(old / "config.json", rope_parameters=None, rope_theta=700.0, rope_scaling=scaling, **trained)
    edit_json(new / "config.json", rope_parameters=scaling | {"rope_theta": 700.0})

    def rope_of(config):
        return {name: value for name, value in vars(config).items() if any(map(name.count, ("ro", "scale", "orig")))}

    expected = rope_of(libraries[0].ExLlamaV2Config(str(old)))
    assert rope_of(open_loader("exllamav2", new)._model.config) == expected
    assert expected["rotary_embedding_base"] == 700


@pytest.mark.parametrize("back_end", EXLLAMA_SPECS)
def test_an_unknown_architecture_is_not_loaded_as_llama(back_end, models, tmp_path):
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    edit_json(folder / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    with pytest.raises(GramaryeError, match="does not know the architecture NovelForCausalLM"):
        open_loader(back_end, folder)


def test_a_gpu_given_0_is_not_opened(models, opened_gpus, gpu_calls):
    for back_end in EXLLAMA_SPECS:
        open_loader(back_end, models["llama"], options={"gpu_split": "0, 7.5,2"})
    assert gpu_calls("exllamav2", "load").call_args.args[1] == [0, 7.5, 2]
    assert gpu_calls("exllamav3", "load_gen").call_args.kwargs["use_per_device"] == [0, 7.5, 2]
    assert opened_gpus == {1, 2}


def test_tensor_parallelism_is_asked_for_only_where_it_exists(models, tmp_path, gpu_calls):
    write_quantized(tmp_path / "exl2", "exl2")
    assert append(open_loader("exllamav2", tmp_path / "exl2", options={"enable_tp": True}), TOKENS).shape == (1, 512)
    assert gpu_calls("exllamav2", "load_tp").call_args.args[1] == [9, 9, 9]
    open_loader("exllamav3", models["llama"], options={"enable_tp": True})
    assert gpu_calls("exllamav3", "load_gen").call_args.kwargs["tensor_p"]
    for back_end, family in [("exllamav2", "llama"), ("exllamav3", "lfm2")]:
        with pytest.raises(GramaryeError, match="Leave out --enable-tp"):
            open_loader(back_end, models[family], options={"enable_tp": True})


def test_a_full_gpu_is_called_out_of_memory(models, gpu_calls):
    gpu_calls("exllamav2", "load_autosplit").side_effect = RuntimeError("Insufficient VRAM for model and cache")
    gpu_calls("exllamav3", "load_gen").side_effect = torch.OutOfMemoryError("CUDA out of memory.")
    for back_end in EXLLAMA_SPECS:
        with pytest.raises(GramaryeError, match="--cache-type q4") as caught:
            open_loader(back_end, models["llama"])
        assert caught.value.code == ErrorCode.OUT_OF_MEMORY


def test_where_one_cache_fits_v2_has_one_slot_and_v3_shares_it(models):
    footprint = Footprint(21 * GIB, 0, 2, 2 * GIB // 1024, 1024)  # 3 GiB are left, and a cache takes 2.
    v2, v3 = (open_loader(back_end, models["llama"], footprint=footprint) for back_end in EXLLAMA_SPECS)
    assert [(loader.capacity.num_slots, loader.capacity.max_cached_tokens) for loader in (v2, v3)] == [
        (1, 1024),
        (8, 1024),
    ]
    assert "--parallel is lowered to 1" in v2.warnings[0]


def test_v3_runs_items_of_one_length_together_on_pages_of_their_own(models, gpu_calls):
    loader = open_loader("exllamav3", models["llama"])
    loader.forward([ForwardItem(0, [9] * 300, 0), ForwardItem(2, [9] * 5, 0)])
    rows = loader.forward([ForwardItem(2, [7], 1), ForwardItem(1, TOKENS, 2), ForwardItem(0, [8], 1)])
    assert [len(logits) for logits in rows] == [1, 2, 1]
    _, ids, params = gpu_calls("exllamav3", "forward").call_args_list[0].args
    assert (ids.tolist(), params["cache_seqlens"].tolist()) == ([[7], [8]], [5, 300])
    assert params["block_table"][:, :2].tolist() == [[2, 0], [0, 1]]


def test_v3_starts_a_recurrent_state_afresh_after_a_rewind_or_a_failure(models, gpu_calls):
    loader = open_loader("exllamav3", models["lfm2"], num_slots=1)
    for _ in range(3):  # There is one state, so each round needs the last to have been freed.
        append(loader, TOKENS)
        assert (loader.rewind(0, 40), loader.rewind(0, 39)) == (40, 0)
    append(loader, TOKENS)
    gpu_calls("exllamav3", "forward").side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        append(loader, [7])
    assert loader.rewind(0, 40) == 0


@pytest.mark.parametrize("back_end", EXLLAMA_SPECS)
def test_an_adapter_reaches_every_layer_and_a_pickle_beside_it_is_not_opened(back_end, models, tmp_path):
    write_adapter(tmp_path, reference_model(models["llama"]))
    (tmp_path / "adapter_model.bin").write_text("not a pickle")
    model = open_loader(back_end, models["llama"], loras=(tmp_path,))._model
    assert sum(bool(getattr(layer, "lora_b_tensors", None)) for layer in model.modules_dict.values()) == 14


@pytest.mark.parametrize("back_end", EXLLAMA_SPECS)
def test_an_adapter_for_another_model_is_refused(back_end, models, tiny_model, tmp_path):
    write_adapter(tmp_path, reference_model(tiny_model()))
    with pytest.raises(GramaryeError, match=r"layers\.0\..*lora_A") as caught:
        open_loader(back_end, models["llama"], loras=(tmp_path,))
    assert caught.value.code == ErrorCode.MODEL_INVALID
