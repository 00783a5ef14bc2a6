"""The ExLlama loaders' own options, against transformers' results. All of it needs CUDA."""

import asyncio
import re
from contextlib import aclosing

import psutil
import pytest
import torch
from safetensors.torch import load_file

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import TextDelta
from modules.contracts.loader import Embedder, Footprint, ForwardItem
from modules.engine.supervisor import Supervisor, SupervisorSettings
from tests.support.back_ends import EXLLAMAS, case, open_loader, plan_for
from tests.support.exllama_models import write_adapter, write_quantized
from tests.support.families import (
    TOKENS,
    append,
    assert_same,
    reference_logits,
    reference_model,
    save_weights,
    write_family,
)
from tests.support.local_engine import ROLE_PLAY, ROLE_PLAY_PATTERN, LocalEngine, request
from tests.support.server import is_running

WEIGHTS = [
    *(case("exllamav2", method) for method in ("fp16", "gptq", "exl2")),
    *(case("exllamav3", method) for method in ("fp16", "exl3")),
]
FURTHER_FAMILIES = {
    "qwen3": {"head_dim": 64},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
LONG_TOKENS = torch.randint(4, 340, (2300,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def prompt_then_steps(loader):
    """Every row. Wide and narrow passes take different kernels, and repeated narrow ones become CUDA graphs."""
    pieces = [TOKENS[:33], TOKENS[33:35], *([token] for token in TOKENS[35:])]
    return torch.cat([append(loader, piece, rows=len(piece)) for piece in pieces])


@pytest.mark.parametrize(("back_end", "method"), WEIGHTS)
def test_each_kind_of_weights_gives_the_logits_that_it_stands_for(back_end, method, folder):
    expected = reference_logits(write_quantized(folder, method), TOKENS)
    assert_same(prompt_then_steps(open_loader(back_end, folder)), expected)


@pytest.mark.parametrize(("back_end", "method"), WEIGHTS)
def test_two_adapters_equal_the_merged_model(back_end, method, folder, tmp_path):
    model = write_quantized(folder, method)
    plain = reference_logits(model, TOKENS)
    adapters = (tmp_path / "first", tmp_path / "second")
    for seed, adapter in enumerate(adapters):
        model = write_adapter(adapter, model, seed)
    expected = reference_logits(model, TOKENS)
    assert (expected - plain).abs().max() > 1
    assert_same(prompt_then_steps(open_loader(back_end, folder, loras=adapters)), expected)


@pytest.mark.parametrize(("back_end", "method"), [case("exllamav2", "exl2"), case("exllamav3", "exl3")])
@pytest.mark.parametrize("options", [{"gpu_split": "4"}, {"enable_tp": True}], ids=["split", "parallel"])
def test_each_placement_gives_the_same_logits(back_end, method, options, folder):
    expected = reference_logits(write_quantized(folder, method), TOKENS)
    loader = open_loader(back_end, folder, options=options)
    logits = prompt_then_steps(loader)
    loader.close()
    assert_same(logits, expected)


@pytest.mark.parametrize(
    ("back_end", "cache_type", "share"),
    [
        *(case("exllamav2", *pair) for pair in [("q8_0", 0.03), ("q6", 0.2), ("q4", 0.35), ("fp8", 0.35)]),
        *(case("exllamav3", *pair) for pair in [("q8_0", 0.03), ("q8_q4", 0.2), ("q4", 0.35)]),
    ],
)
def test_a_quantized_cache_stays_close_also_after_a_rewind(back_end, cache_type, share, folder):
    """`share` bounds the error against the logits' own spread; unrelated logits would give 1.4."""
    expected = reference_logits(write_quantized(folder, "fp16"), TOKENS)[21:]
    errors = []
    for name in ("fp16", cache_type):
        loader = open_loader(back_end, folder, options={"cache_type": name})
        append(loader, TOKENS[:21] + TOKENS[::-1], rows=0)
        loader.rewind(0, 21)
        errors.append((append(loader, TOKENS[21:], rows=len(expected)) - expected).std() / expected.std())
    assert errors[0] < errors[1] < share


@pytest.mark.parametrize("back_end", EXLLAMAS)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_long_prompts_that_take_turns_in_chunks(back_end, family, folder):
    write_family(folder, family, max_position_embeddings=4096)
    loader = open_loader(back_end, folder, context_length=2300)
    prompts = [LONG_TOKENS, LONG_TOKENS[::-1]]
    for start, end in [(0, 200), (200, 2248), (2248, 2299)]:
        for slot, prompt in enumerate(prompts):
            append(loader, prompt[start:end], slot, rows=0)
    rows = loader.forward([ForwardItem(slot, prompt[-1:], 1) for slot, prompt in enumerate(prompts)])
    for row, prompt in zip(rows, prompts, strict=True):
        assert_same(row.cpu(), reference_logits(reference_model(folder), prompt)[-1:])


@pytest.mark.parametrize(
    ("back_end", "family"), [case("exllamav2", "qwen3"), *(case("exllamav3", name) for name in FURTHER_FAMILIES)]
)
def test_further_families_are_right_after_a_rewind(back_end, family, folder):
    expected = reference_logits(reference_model(write_family(folder, family, **FURTHER_FAMILIES[family])), TOKENS)
    if family == "qwen3_5_text":  # As in the released models, which have a vision part as well.
        weights = load_file(folder / "model.safetensors")
        save_weights(
            folder, {name.replace("model.", "model.language_model."): value for name, value in weights.items()}
        )
    loader = open_loader(back_end, folder)
    append(loader, TOKENS[:20] + TOKENS[::-1], rows=0)
    append(loader, TOKENS[loader.rewind(0, 20) : 36], rows=0)
    assert_same(torch.cat([append(loader, [token]) for token in TOKENS[36:]]), expected[36:])


@pytest.mark.parametrize("back_end", EXLLAMAS)
def test_llama_3_rope_scaling_is_read_from_a_new_config(back_end, folder):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
    write_family(folder, "llama", rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    assert_same(prompt_then_steps(open_loader(back_end, folder)), reference_logits(reference_model(folder), TOKENS))


@pytest.mark.parametrize(
    ("back_end", "family"), [case("exllamav2", "llama"), case("exllamav3", "llama"), case("exllamav3", "lfm2")]
)
def test_embeddings_are_the_mean_final_state_and_leave_the_slots_alone(back_end, family, folder):
    model = reference_model(write_family(folder, family))
    loader = open_loader(back_end, folder)
    assert isinstance(loader, Embedder)
    append(loader, TOKENS[:-1], rows=0)
    texts = [loader.embedding_tokens(text) for text in ("one two", "the quick brown fox jumps over the lazy dog")]
    expected = torch.stack([model.model(torch.tensor([tokens])).last_hidden_state[0].mean(dim=0) for tokens in texts])
    assert_same(loader.embed(texts).cpu(), expected.detach())
    assert_same(append(loader, TOKENS[-1:]), reference_logits(model, TOKENS)[-1:])


@pytest.mark.parametrize("back_end", EXLLAMAS)
def test_replies_that_run_together_obey_their_grammar(back_end, folder):
    engine = LocalEngine(open_loader(back_end, write_family(folder, "llama")))
    requests = [request("one two", ROLE_PLAY, 40, temperature=1, finish_in_budget="fill") for _ in range(6)]
    assert all(re.fullmatch(ROLE_PLAY_PATTERN, outcome.text) for outcome in engine.run_together(requests))


@pytest.mark.parametrize(("back_end", "method"), [case("exllamav2", "exl2"), case("exllamav3", "exl3")])
@pytest.mark.parametrize("enable_tp", [False, True])
def test_a_worker_replies_and_leaves_no_process_behind(back_end, method, enable_tp, folder):
    write_quantized(folder, method)

    async def reply():
        plan = plan_for(back_end, folder, options={"enable_tp": enable_tp})
        async with aclosing(Supervisor(plan, SupervisorSettings(60))) as engine:
            events = engine.generate(request("one two", ROLE_PLAY, 40, finish_in_budget="fill"))
            text = "".join([event.text async for event in events if isinstance(event, TextDelta)])
            worker = psutil.Process(engine.worker_pid)
            return text, [worker, *worker.children(recursive=True)]

    text, processes = asyncio.run(reply())
    assert re.fullmatch(ROLE_PLAY_PATTERN, text)
    _, slow = psutil.wait_procs(processes, timeout=5)
    assert not any(is_running(process.pid) for process in slow)


@pytest.mark.parametrize("back_end", EXLLAMAS)
def test_the_automatic_context_shrinks_to_the_free_memory(back_end, folder):
    write_family(folder, "llama", max_position_embeddings=2**17)
    bytes_per_token = torch.cuda.mem_get_info()[1] // 8192  # As if the cache were that costly.
    loader = open_loader(back_end, folder, context_length=0, footprint=Footprint(0, 0, 2, bytes_per_token, 2**17))
    assert 2048 <= loader.capacity.context_length <= loader.capacity.max_cached_tokens < 8192


@pytest.mark.parametrize("back_end", EXLLAMAS)
@pytest.mark.parametrize(
    "settings", [{"options": {"gpu_split": "0.0001"}}, {"context_length": 2**29}], ids=["split", "cache"]
)
def test_too_little_memory_comes_with_advice(back_end, settings, folder):
    write_family(folder, "llama", max_position_embeddings=2**29)
    with pytest.raises(GramaryeError, match="Lower --ctx-size") as caught:
        open_loader(back_end, folder, **settings)
    assert caught.value.code == ErrorCode.OUT_OF_MEMORY
    torch.cuda.set_per_process_memory_fraction(1.0)  # ExLlamaV3 leaves its limit set; a worker would have exited.
