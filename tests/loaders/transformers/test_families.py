"""Each family, through the inspection and the real decode loop, gives the greedy tokens of plain transformers."""

import functools
from dataclasses import dataclass

import pytest
import torch

from loaders.transformers.sequential import recurrent_states
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem
from tests.support.back_ends import TORCH_BACK_ENDS, open_loader
from tests.support.checkpoints import (
    LAYOUTS,
    Layout,
    engine_with_chunks,
    inspection_of,
    plain_model,
    random_tokens,
    replies,
    tokens_per_call,
    write_checkpoint,
)
from tests.support.families import append, assert_same, reference_logits
from tests.support.tiny_models import SPECIAL_TOKENS

pytestmark = pytest.mark.slow

CHUNK = 48
NUM_NEW = 10
PROMPT = random_tokens(150)
HYBRIDS = {"qwen3.5", "qwen3.5-moe", "qwen3-next", "lfm2", "granite-4-h", "nemotron-3", "deepseek-v4"}
SPARSE = {"glm-5", "deepseek-v3.2"}
WITHOUT_ROPE = {"granite-4-h", "nemotron-3"}
START, END = 1, 3
MAMBA = Layout("mamba", {"intermediate_size": 128})


@dataclass
class Family:
    name: str
    folder: object
    report: object
    plain: object


@pytest.fixture(scope="module")
def family_named(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = write_checkpoint(tmp_path_factory.mktemp("family") / name, LAYOUTS[name])
        return Family(name, folder, inspection_of(folder), plain_model(folder, LAYOUTS[name]))

    return write


@pytest.fixture(scope="module")
def loader_of(family_named):
    @functools.cache
    def load(back_end, name):
        family = family_named(name)
        return open_loader(back_end, family.folder, footprint=family.report.footprint)

    return load


@pytest.fixture(params=LAYOUTS)
def family(request, family_named):
    return family_named(request.param)


@pytest.fixture(params=TORCH_BACK_ENDS)
def loader(request, family, loader_of):
    loader = loader_of(request.param, family.name)
    for slot in range(loader.capacity.num_slots):
        loader.rewind(slot, 0)
    return loader


@pytest.fixture
def engine(loader):
    return engine_with_chunks(loader, CHUNK)


on_hybrids = pytest.mark.parametrize("family", sorted(HYBRIDS), indirect=True)


def assert_greedy(family, prompt, tokens, num_tokens=NUM_NEW):
    """Each token is transformers' likeliest after those before it, which one pass with no cache shows."""
    rows = reference_logits(family.plain, prompt + tokens[:-1])[len(prompt) - 1 :, len(SPECIAL_TOKENS) :]
    assert (tokens, len(tokens)) == ((rows.argmax(1) + len(SPECIAL_TOKENS)).tolist(), num_tokens)


def test_the_inspection_finds_nothing_amiss(family):
    report = family.report
    expected = [True] * (LAYOUTS[family.name].wrapper is not None)  # These checkpoints have no picture processor.
    assert (report.error, ["has no preprocessor_config.json" in each for each in report.warnings]) == (None, expected)
    assert (report.purpose, report.loader, report.context_length) == ("generation", "transformers", 1024)


@torch.inference_mode()
def test_the_tiny_model_would_show_a_lost_past_or_a_wrong_position(family):
    """Or the other tests would prove nothing."""
    head, tail = torch.tensor([PROMPT]).split([100, 50], 1)

    def choices(damage=lambda cache: cache, first_position=100):
        cache = damage(family.plain(head, use_cache=True).cache)
        positions = torch.arange(first_position, first_position + 50)[None]
        return family.plain(tail, cache=cache, position_ids=positions).logits[0].argmax(-1)

    def without_recurrent_states(cache):
        for state in recurrent_states(cache):
            state.zero_()
        return cache

    right = choices()
    assert len(set(right.tolist())) >= 10
    assert (choices(lambda cache: None) != right).sum() >= 10
    if family.name not in WITHOUT_ROPE:
        assert (choices(first_position=0) != right).sum() >= 3
    if family.name in HYBRIDS - {"lfm2", "deepseek-v4"}:
        assert (choices(without_recurrent_states) != right).sum() >= 10


def test_replies_together_a_second_turn_and_a_regenerate_give_transformers_tokens(family, engine):
    prompts = [PROMPT, PROMPT[:70] + random_tokens(45, seed=1), random_tokens(9, seed=2)]
    together = replies(engine, prompts, NUM_NEW)
    for prompt, reply in zip(prompts, together, strict=True):
        assert_greedy(family, prompt, reply.tokens)

    second_turn = PROMPT + together[0].tokens + random_tokens(60, seed=3)
    [answer], [again] = (replies(engine, [second_turn], NUM_NEW) for _ in range(2))
    assert_greedy(family, second_turn, answer.tokens)
    assert again.tokens == answer.tokens
    assert answer.finished.usage.num_cached_tokens >= len(PROMPT)
    assert again.finished.usage.num_cached_tokens >= len(second_turn) - 8


def test_a_prompt_takes_one_call_for_each_chunk_and_gives_the_plain_logits(family, loader):
    with tokens_per_call(loader) as widths:
        loader.forward([ForwardItem(0, PROMPT[:50], 0, 100)])
        loader.forward([ForwardItem(0, PROMPT[50:100], 0, 50)])
        logits = append(loader, PROMPT[100:], rows=20)
    assert widths == [50, 50, 50]
    assert_same(logits, reference_logits(family.plain, PROMPT)[-20:], 2e-4)


def test_replies_share_a_pass_and_rewind_wherever_the_layers_allow(family, loader):
    with tokens_per_call(loader) as widths:
        loader.forward([ForwardItem(slot, PROMPT[:5], 1) for slot in range(3)])
    assert widths == ([5, 5, 5] if family.name in HYBRIDS | SPARSE else [15])
    assert loader.capacity.rewinds_anywhere == (family.name not in HYBRIDS)


@torch.inference_mode()
def test_an_embedding_is_the_mean_of_the_last_states(family, loader):
    texts = [PROMPT[:7], PROMPT[:30]]
    expected = [family.plain.get_decoder()(torch.tensor([text])).last_hidden_state[0].mean(0) for text in texts]
    assert_same(loader.embed(texts).cpu(), torch.stack(expected), 2e-4)


@pytest.mark.parametrize("family", ["gemma-4-e2b"], indirect=True)
def test_layers_that_share_keys_store_none_and_skip_tokens_that_need_no_logits(loader):
    widths = []
    last_layer = loader._model.get_decoder().layers[-1]
    with last_layer.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        loader.forward([ForwardItem(0, PROMPT[:30], 2), ForwardItem(1, PROMPT[:40], 0), ForwardItem(2, [9], 1)])
    assert widths == [3]
    assert len(loader._runner._caches[0].buffers) == 2 * 2  # Of its five layers, two have keys and values.


@pytest.mark.parametrize("family", sorted(set(LAYOUTS) - {"deepseek-v4"}), indirect=True)  # Its cache is compressed.
def test_the_inspection_counts_the_cache_that_a_token_really_takes(family, loader):
    append(loader, PROMPT[:20], rows=0)
    runner = getattr(loader._runner, "_runner", loader._runner)
    if family.name in HYBRIDS | SPARSE:
        layers = [layer for layer in runner._slots[0].cache.layers if getattr(layer, "keys", None) is not None]
        held = [part for layer in layers for part in (layer.keys, layer.values)]
        held += [part for layer in layers for part in getattr(layer, "compressed_states", {}).values()]
    else:
        held = runner._caches[0].buffers.values()
    assert family.report.footprint.cache_bytes_per_token == 2 * sum(part[..., 0, :].numel() for part in held)


@on_hybrids
def test_a_rewind_reaches_the_latest_saved_state_as_often_as_asked(family, loader):
    expected = reference_logits(family.plain, PROMPT)
    for part in (PROMPT[:30], PROMPT[30:70]):
        append(loader, part, rows=0)
        loader.save_state(0)
    append(loader, PROMPT[::-1][:30], rows=0)
    loader.copy_prefix(0, 1, 80)
    for slot, target, reached in [
        (0, 99, 70),
        (0, 70, 70),
        (0, 69, 30),
        (0, 35, 30),
        (0, 29, 0),
        (1, 80, 70),
        (1, 50, 30),
    ]:
        assert loader.rewind(slot, target) == reached
        assert_same(append(loader, PROMPT[reached : reached + 9], slot, rows=9), expected[reached : reached + 9], 2e-4)


@on_hybrids
def test_turn_ten_a_regenerate_and_an_edit_cost_about_their_new_tokens(family, engine):
    def prompt_of(messages):
        """The template opens a thought, which it leaves out of earlier turns."""
        return [token for message in messages for token in (START, *message, END)] + [START, 7, 8]

    def ask(messages):
        [reply] = replies(engine, [prompt_of(messages)], 4)
        return reply.tokens, len(prompt_of(messages)) - reply.finished.usage.num_cached_tokens

    messages = [random_tokens(20, seed) for seed in range(20)]  # A system prompt, and ten turns.
    for turn in range(1, 10):
        replies(engine, [prompt_of(messages[: 2 * turn])], 2)
    edited = [*messages[:-1], random_tokens(20, seed=99)]
    for chat, num_new in [(messages, 2 * 22 + 3), (messages, 3), (edited, 22 + 3)]:
        with tokens_per_call(engine.loader) as widths:
            tokens, num_read = ask(chat)
        assert_greedy(family, prompt_of(chat), tokens, 4)
        assert sum(widths) - 3 == num_read <= num_new + 1


@pytest.mark.parametrize("family", ["qwen3.5"], indirect=True)
def test_a_saved_state_does_not_grow_with_the_chat(loader):
    sizes = []
    for part in (PROMPT[:10], PROMPT[10:]):
        append(loader, part, rows=0)
        loader.save_state(0)
        sizes.append(loader._runner._saved.latest(0, len(PROMPT)).num_bytes)
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("layout", "expected"), [(MAMBA, [1] * 9), (LAYOUTS["granite-4-h"], [9])], ids=["mamba", "mamba2"]
)
def test_only_layers_that_would_start_afresh_get_a_call_for_each_token(tmp_path, back_end, dtype, layout, expected):
    loader = open_loader(back_end, write_checkpoint(tmp_path, layout), dtype=dtype)
    append(loader, PROMPT[:20], rows=0)
    with tokens_per_call(loader) as widths:
        logits = append(loader, PROMPT[20:29], rows=9)
    assert widths == expected
    if dtype == "float32":
        assert_same(logits, reference_logits(plain_model(tmp_path, layout), PROMPT[:29])[20:], 2e-4)


def test_a_model_that_reads_its_prompt_both_ways_is_refused(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    layout = Layout("paligemma", {"head_dim": 16}, {"vision_config": tower, "projection_dim": 64})
    with pytest.raises(GramaryeError, match="sees later tokens"):
        open_loader("transformers", write_checkpoint(tmp_path, layout))


def test_an_embedding_comes_from_the_decoder_where_a_model_names_no_base(tmp_path):
    layout = Layout("llama4_text", {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32})
    loader = open_loader("transformers", write_checkpoint(tmp_path, layout))
    expected = plain_model(tmp_path, layout).model(torch.tensor([PROMPT[:9]])).last_hidden_state.mean(1)
    assert_same(loader.embed([PROMPT[:9]]), expected.detach(), 2e-4)


def test_a_model_that_keeps_its_state_in_its_layers_is_refused(tmp_path):
    layout = Layout("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64})
    with pytest.raises(GramaryeError, match="keeps no cache that this loader knows"):
        open_loader("transformers", write_checkpoint(tmp_path, layout))
