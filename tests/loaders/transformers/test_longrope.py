"""LongRoPE changes the rotation of every key once a sequence is longer than the model's original length."""

import pytest
import torch

from loaders.transformers import loader as transformers_loader
from modules.contracts.loader import ForwardItem
from modules.engine.pass_costs import PassCosts
from tests.support.back_ends import TORCH_BACK_ENDS, open_loader
from tests.support.checkpoints import (
    LAYOUTS,
    engine_with_chunks,
    generated,
    plain_model,
    random_tokens,
    replies,
    tokens_per_call,
    write_checkpoint,
)
from tests.support.checkpoints import LONGROPE_BOUNDARY as BOUNDARY
from tests.support.families import append, assert_same, reference_logits
from tests.support.local_engine import LocalEngine

LAYOUT = LAYOUTS["phi-4-mini"]
TOKENS = random_tokens(250)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("longrope"), LAYOUT)


@pytest.fixture(scope="module")
def plain(folder):
    return plain_model(folder, LAYOUT)


@pytest.fixture(params=TORCH_BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture(params=["packed", "sequential"])
def loader(request, back_end, folder, monkeypatch):
    if request.param == "sequential":
        monkeypatch.setattr(transformers_loader, "can_pack", lambda *_: False)
    return open_loader(back_end, folder)


def rows_of(plain, start, end):
    """Each from a pass with no cache over the tokens up to it."""
    return torch.stack([reference_logits(plain, TOKENS[: position + 1])[-1] for position in range(start, end)])


def test_generate_reads_everything_again_at_the_crossing(plain):
    tokens = TOKENS[: BOUNDARY - 3]
    for token_id in generated(plain, tokens, 8):
        assert reference_logits(plain, tokens)[-1, 4:].argmax() + 4 == token_id
        tokens.append(token_id)
    short, long = (reference_logits(plain, TOKENS[:end])[:BOUNDARY].argmax(-1) for end in (BOUNDARY, BOUNDARY + 1))
    assert (short != long).sum() >= 10


@pytest.mark.slow
def test_prompts_and_replies_on_either_side_and_across_give_transformers_tokens(loader, plain):
    engine = engine_with_chunks(loader, 32)
    lengths = [200, 20, BOUNDARY - 5, BOUNDARY, BOUNDARY + 1]
    shared, apart = [TOKENS[:length] for length in lengths], [random_tokens(length, length) for length in lengths]
    for prompts in (shared, apart, shared[::-1]):
        assert [reply.tokens for reply in replies(engine, prompts, 12)] == [generated(plain, p, 12) for p in prompts]


def test_a_long_prompt_is_read_once(loader):
    engine = engine_with_chunks(loader, 32)
    with tokens_per_call(loader) as widths:
        replies(engine, [TOKENS], 1)
    assert sum(widths) == len(TOKENS)


def test_a_long_prompt_that_was_not_announced_is_still_right(loader, plain):
    for start in (0, 60, 120):
        append(loader, TOKENS[start : start + 60], rows=0)
    assert_same(append(loader, TOKENS[180:183], rows=3), rows_of(plain, 180, 183), 1e-4)


@pytest.mark.parametrize(("end", "num_read"), [(50, 50), (150, 110)])
def test_a_rewind_or_a_copy_back_across_keeps_the_keys_if_the_sequence_is_long_again(loader, plain, end, num_read):
    append(loader, TOKENS[:40] + TOKENS[::-1][:160])
    loader.copy_prefix(0, 1, 40)
    for slot in (0, 1):
        assert loader.rewind(slot, 40) == 40
        with tokens_per_call(loader) as widths:
            assert_same(append(loader, TOKENS[40:end], slot, rows=2), rows_of(plain, end - 2, end), 1e-4)
        assert sum(widths) == num_read


def test_drafts_across_give_each_row_its_own_factors_and_read_the_past_again_only_once(loader, plain):
    append(loader, TOKENS[: BOUNDARY - 6], rows=0)
    with tokens_per_call(loader) as widths:
        for start in (BOUNDARY - 6, BOUNDARY - 4, BOUNDARY - 1, BOUNDARY):
            assert loader.rewind(0, start) == start
            rows = append(loader, [*TOKENS[start : start + 8], 9, 9], rows=10)
            assert_same(rows[:8], rows_of(plain, start, start + 8), 1e-4)
    assert sum(widths) < 2 * BOUNDARY


def test_the_loader_tells_beforehand_what_it_will_read_again(loader):
    counts = []
    for start, end, num_rows in [(0, 90, 1), (90, 100, 10), (100, 101, 1), (101, 200, 1), (200, 201, 1), (30, 31, 1)]:
        loader.rewind(0, start)
        batch = [ForwardItem(0, TOKENS[start:end], num_rows)]
        counts.append(loader.num_tokens_to_recompute(batch))
        with tokens_per_call(loader) as widths:
            loader.forward(batch)
        assert sum(widths) == end - start + counts[-1]
    assert counts == [0, BOUNDARY, 0, 0, 0, 30]


def test_the_watchdog_is_told_of_a_reply_that_crosses(loader, monkeypatch):
    widths = []
    monkeypatch.setattr(PassCosts, "seconds_at_worst", lambda _, width: widths.append(width) or 0)
    LocalEngine(loader).run(tuple(TOKENS[: BOUNDARY - 1]), max_tokens=4, ignore_eos=True, drafts=False)
    assert widths == [BOUNDARY - 1, 1, BOUNDARY + 1, 1]


def test_short_and_long_sequences_share_a_pass(back_end, folder, plain):
    loader = open_loader(back_end, folder)
    loader.forward([ForwardItem(0, TOKENS[:120], 0), ForwardItem(1, TOKENS[:10], 0)])
    with tokens_per_call(loader) as widths:
        batch = [
            ForwardItem(0, TOKENS[120:125], 2),
            ForwardItem(2, TOKENS[:30], 0, 90),
            ForwardItem(1, TOKENS[10:14], 1),
        ]
        long, _, short = loader.forward(batch)
        announced = append(loader, TOKENS[30:120], slot=2)
    assert widths == [39, 90]
    assert_same(long.cpu(), rows_of(plain, 123, 125), 1e-4)
    assert_same(short.cpu(), rows_of(plain, 13, 14), 1e-4)
    assert_same(announced, rows_of(plain, 119, 120), 1e-4)


def test_the_short_keys_are_freed_once_the_boundary_is_far_behind(back_end, folder):
    loader = open_loader(back_end, folder)
    for part in (TOKENS[:90], TOKENS[90:200], TOKENS[200:]):
        append(loader, part)
    assert [cache.num_tokens for cache in loader._runner._runner._caches[:2]] == [0, len(TOKENS)]
