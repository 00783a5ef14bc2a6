"""Rewinds, saved states and copies on llama.cpp's windowed and recurrent caches, against transformers."""

import functools
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from loaders.llama_cpp.kv_cache import SlotCache
from modules.contracts.loader import ForwardItem
from modules.engine.pass_costs import PassCosts
from tests.support.back_ends import open_loader
from tests.support.families import append, assert_same, reference_logits, reference_model, write_family
from tests.support.family_ggufs import DELTA_NET, write_gguf
from tests.support.local_engine import LocalEngine, request

NUM_SLOTS = 4
WINDOW = 64  # With four slots the windowed cache is 512 cells, and none is to spare.
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_SMALL |= {"max_position_embeddings": 4096, "initializer_range": 0.15}
_GEMMA = {"sliding_window": WINDOW, "head_dim": 32, "query_pre_attn_scalar": 32}
LAYOUTS = {
    "windowed": ("gemma2", _GEMMA),
    "all_windowed": ("gemma2", _GEMMA | {"layer_types": ["sliding_attention"] * 2}),
    "convolution": ("lfm2", {}),
    "delta_net": ("qwen3_5_text", DELTA_NET),
    "mamba": ("mamba", {"state_size": 16}),
}
END_OF_TURN = 3


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """A layout's GGUF file, and transformers' model of it."""

    @functools.cache
    def write(layout):
        family, overrides = LAYOUTS[layout]
        folder = write_family(tmp_path_factory.mktemp("layout") / layout, family, **_SMALL | overrides)
        return write_gguf(folder), reference_model(folder)

    return write


@pytest.fixture
def opened(model_of, request):
    def open_layout(layout, context_length=4096):
        path, reference = model_of(layout)
        loader = open_loader("llama.cpp", path, context_length=context_length, num_slots=NUM_SLOTS, num_threads=1)
        request.addfinalizer(loader.close)
        return loader, reference

    return open_layout


def words(rng, count):
    return rng.choices(range(10, 300), k=count)


def read(loader, tokens, slot=0):
    for start in range(0, len(tokens), 256):
        logits = append(loader, tokens[start : start + 256], slot)
    return logits


class Walk:
    """Does at random what the engine may do to the slots, and checks each pass against transformers."""

    def __init__(self, loader, reference, seed):
        self.loader, self.reference, self.rng = loader, reference, random.Random(seed)
        self.slots = [[] for _ in range(NUM_SLOTS)]
        self.saved = [set() for _ in range(NUM_SLOTS)]
        self.unchecked = [[] for _ in range(NUM_SLOTS)]  # The logits of each pass, with where it ended.
        self.outcomes = Counter()

    def run(self, num_steps):
        for step in self.rng.choices([self.forward, self.save, self.rewind, self.copy], [4, 2, 2, 1], k=num_steps):
            step(*self.rng.sample(range(NUM_SLOTS), 2))
        for slot in range(NUM_SLOTS):
            self.check(slot)
        return self.outcomes

    def check(self, slot):
        """Put off until the slot loses tokens, so that one slow pass of the reference serves several."""
        if passes := self.unchecked[slot]:
            expected = reference_logits(self.reference, self.slots[slot])
            for logits, end in passes:
                assert_same(torch.as_tensor(logits), expected[end - len(logits) : end])
            passes.clear()

    def forward(self, *slots):
        room = min(256, self.loader.capacity.max_cached_tokens - sum(map(len, self.slots)))
        counts = [self.rng.choice([1, 5, 40, 128]) for _ in slots]
        if sum(counts) > room or any(len(self.slots[slot]) > 400 for slot in slots):  # The reference gets slow.
            return
        moves = sum(map(len, self.slots)) % 4 == 0  # The slots' cells are then moved to close any gaps.
        batch = [
            ForwardItem(slot, words(self.rng, count), count, must_be_reproducible=moves)
            for slot, count in zip(slots, counts, strict=True)
        ]
        for item, logits in zip(batch, self.loader.forward(batch), strict=True):
            tokens = self.slots[item.slot]
            tokens += item.tokens
            assert len(logits) == len(item.tokens)
            self.unchecked[item.slot].append((logits, len(tokens)))
            if self.loader.capacity.rewinds_last_pass and self.rng.random() < 0.3:
                target = len(tokens) - self.rng.randint(0, len(item.tokens))
                assert self.reach(item.slot, target) == target

    def save(self, slot, _):
        if len(self.saved[slot]) < 4:  # So that the loader drops none.
            self.loader.save_state(slot)
            self.saved[slot].add(len(self.slots[slot]))

    def rewind(self, slot, _):
        target = self.target(slot)
        reached = self.reach(slot, target)
        self.outcomes["exact" if reached == target else "restored" if reached else "emptied"] += 1

    def copy(self, source, target):
        self.reach(target, 0)
        num_tokens = self.target(source)
        if sum(map(len, self.slots)) + num_tokens <= self.loader.capacity.max_cached_tokens:
            self.loader.copy_prefix(source, target, num_tokens)
            self.slots[target] = self.slots[source][:num_tokens]
            self.outcomes["copied"] += bool(self.reach(target, num_tokens))

    def target(self, slot):
        return max(0, len(self.slots[slot]) - self.rng.choice([0, 1, 10, 50, 100, 200]))

    def reach(self, slot, target):
        self.saved[slot] = {length for length in self.saved[slot] if length <= target}
        reached = self.loader.rewind(slot, target)
        assert max(self.saved[slot], default=0) <= reached <= target
        if reached < len(self.slots[slot]):
            self.check(slot)
        del self.slots[slot][reached:]
        return reached


@pytest.mark.parametrize(("layout", "context_length"), [*((name, 4096) for name in LAYOUTS), ("windowed", 512)])
@pytest.mark.slow
def test_a_random_walk_over_the_slots_gives_transformers_logits(opened, layout, context_length):
    outcomes = Walk(*opened(layout, context_length), seed=0).run(400 if "windowed" in layout else 120)
    assert all(outcomes[name] for name in ("exact", "restored", "emptied", "copied")), outcomes


def test_the_walk_catches_a_rewind_that_trusts_llama_cpp(opened, monkeypatch):
    monkeypatch.setattr(SlotCache, "_can_truncate", lambda *_: True)
    with pytest.raises(AssertionError, match="not close"):
        Walk(*opened("windowed"), seed=0).run(400)


def test_a_rewind_is_exact_up_to_the_last_token_whose_window_is_there(opened):
    loader, reference = opened("windowed")
    tokens = words(random.Random(0), 700)
    read(loader, tokens)
    append(loader, [9], slot=1)
    lowest = next(target for target in range(699, 0, -1) if loader.rewind(0, target) != target) + 1
    assert WINDOW < lowest < 700 - WINDOW

    loader, _ = opened("windowed")
    read(loader, tokens)
    append(loader, [9], slot=1)
    assert loader.rewind(0, lowest) == lowest
    assert_same(append(loader, [9]), reference_logits(reference, [*tokens[:lowest], 9])[-1:], 0.01)


def test_another_slot_may_evict_what_an_idle_one_would_go_back_to(opened):
    loader, _ = opened("windowed")
    rng = random.Random(0)
    read(loader, words(rng, 200))
    assert loader.rewind(0, 190) == 190
    read(loader, words(rng, 600), slot=1)
    assert [loader.rewind(0, target) for target in (190, 180)] == [190, 0]


def test_copies_that_grow_apart_leave_room_for_a_full_batch(opened):
    loader, reference = opened("windowed")
    rng = random.Random(0)
    read(loader, prompt := words(rng, 256))
    for slot in range(1, NUM_SLOTS):
        loader.copy_prefix(0, slot, 256)
        assert loader.rewind(slot, 256) == 256
    for slot in range(NUM_SLOTS):
        logits = read(loader, rest := words(rng, 512), slot)
        assert_same(logits, reference_logits(reference, prompt + rest)[-1:])


def test_a_recurrent_slot_is_not_copied_where_all_of_it_would_not_fit(opened, caplog):
    loader, reference = opened("delta_net", context_length=512)
    tokens = words(random.Random(0), 300)
    read(loader, tokens[:100])
    loader.save_state(0)
    read(loader, tokens[100:])
    loader.copy_prefix(0, 1, 100)
    assert (loader.rewind(1, 100), caplog.text) == (0, "")
    assert_same(read(loader, tokens[:101], slot=1), reference_logits(reference, tokens[:101])[-1:])


@pytest.mark.parametrize("layout", ["windowed", "delta_net"])
def test_a_quantized_cache_is_restored_and_copied(model_of, layout):
    rng, options = random.Random(0), {"cache_type": "q8"}
    with closing(open_loader("llama.cpp", model_of(layout)[0], num_slots=2, num_threads=1, options=options)) as loader:
        read(loader, words(rng, 100))
        loader.save_state(0)
        expected = append(loader, [9])
        read(loader, words(rng, 340))
        loader.copy_prefix(0, 1, 100)
        for slot in (0, 1):
            assert loader.rewind(slot, 100) == 100
            assert_same(append(loader, [9], slot), expected)


def test_the_windowed_layers_get_a_window_for_each_slot(model_of, capfd):
    with closing(open_loader("llama.cpp", model_of("windowed")[0], context_length=4096, num_slots=NUM_SLOTS)):
        assert "creating     SWA KV cache, size = 512 cells" in capfd.readouterr().err


def test_a_window_longer_than_the_context_hinders_no_rewind(tmp_path):
    path = write_gguf(write_family(tmp_path / "wide", "gemma2", sliding_window=512))
    with closing(open_loader("llama.cpp", path, context_length=256)) as loader:
        assert loader.capacity.rewinds_anywhere


def test_an_embedding_may_be_longer_than_the_windowed_cache(opened):
    loader, reference = opened("windowed")
    tokens = words(random.Random(0), 900)
    with torch.inference_mode():
        expected = reference.model(torch.tensor([tokens])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(loader.embed([tokens])[0], expected, atol=0.01)


def assert_greedy(reference, prompt, reply):
    """Within the rounding of a float16 cache, which may turn a near tie."""
    logits = reference_logits(reference, prompt + reply)[len(prompt) - 1 : -1].clone()
    logits[:, :4] = logits[:, -20:] = -torch.inf  # Special and padding ids are not drawn.
    assert_same(logits[range(len(reply)), reply], logits.max(1).values, 0.02)


@pytest.mark.parametrize("layout", ["windowed", "convolution", "delta_net"])
@pytest.mark.slow
def test_turn_ten_an_edit_and_a_regenerate_cost_their_new_tokens(opened, layout):
    loader, reference = opened(layout)
    engine, rng = LocalEngine(loader), random.Random(0)

    def answer(messages, num_choices=1):
        """The template opens a thought, which it leaves out of later prompts. Returns what each choice read."""
        prompt = [token for message in messages for token in (*message, END_OF_TURN)] + [5, 6]
        outcomes = engine.run_together([request(prompt, max_tokens=8, ignore_eos=True)] * num_choices)
        for outcome in outcomes:
            assert_greedy(reference, prompt, outcome.tokens)
        return [len(prompt) - outcome.finished.usage.num_cached_tokens for outcome in outcomes]

    messages = [words(rng, 199), words(rng, 39)]
    for _ in range(9):
        answer(messages)
        messages += [words(rng, 39), words(rng, 39)]
    assert answer(messages)[0] <= 80 + 3
    assert max(answer(messages, num_choices=3)) <= 3
    assert answer([*messages[:-1], words(rng, 39)])[0] <= 40 + 3
    assert answer([messages[0], words(rng, 39)])[0] <= 40 + 3


def test_a_prompt_that_parts_from_another_within_the_window_needs_no_saved_state(opened):
    loader, reference = opened("windowed")
    engine, first = LocalEngine(loader), words(random.Random(0), 100)
    engine.run(first, max_tokens=1)
    outcome = engine.run(second := [*first[:70], 5], max_tokens=8, ignore_eos=True)
    assert outcome.finished.usage.num_cached_tokens == 70
    assert_greedy(reference, second, outcome.tokens)


def test_drafts_stay_on_for_a_windowed_model(opened, monkeypatch):
    monkeypatch.setattr(PassCosts, "seconds", lambda self, width: 1.0)  # Or the clock decides what is drafted.
    loader, reference = opened("windowed")
    prompt = words(random.Random(0), 600)
    plain, drafted = (
        LocalEngine(loader).run(prompt, max_tokens=200, ignore_eos=True, drafts=on) for on in (False, True)
    )
    usage = drafted.finished.usage
    assert min(usage.num_accepted_draft_tokens, usage.num_rejected_draft_tokens) > 0
    assert drafted.tokens == plain.tokens
    assert_greedy(reference, prompt, drafted.tokens)


def test_a_windowed_model_drafts_for_another(opened):
    (loader, reference), (draft, _) = opened("windowed"), opened("windowed")
    # So the clock does not decide what is drafted.
    loader.capacity = replace(loader.capacity, batch_invariant_tokens=1)
    prompt = words(random.Random(0), 600)
    outcome = LocalEngine(loader, draft).run(prompt, max_tokens=80, ignore_eos=True)
    assert outcome.finished.usage.num_accepted_draft_tokens > 20
    assert_greedy(reference, prompt, outcome.tokens)
