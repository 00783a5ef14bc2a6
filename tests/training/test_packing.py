"""Packed sequences give the logits, and a step gives the loss, that the sequences would give alone."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from modules.training.packing import can_pack, pack, target_logits
from modules.training.samples import TokenSequence
from modules.training.schedule import hold_out_groups, micro_batches_of
from tests.support.families import reference_logits, reference_model, write_family


def sequence(token_ids, *targets):
    return TokenSequence(np.array(token_ids, np.int32), np.isin(np.arange(len(token_ids)), targets))


SEQUENCES = [
    sequence([1, 9, 8, 20, 21, 22, 23], 5, 6),
    sequence([1, 9, 8, 30, 31, 32, 33, 34, 35, 36, 37, 38], 4, 5, 9, 10),
    sequence([1, 9, 8, 20, 41], 4),
]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("gpt2", True), ("mistral", False), ("lfm2", False)])
def test_a_pack_is_used_only_where_it_changes_no_logit(tmp_path, family, packs):
    base = reference_model(write_family(tmp_path, family))
    expected = [reference_logits(base, each.token_ids.tolist())[:-1][each.is_target[1:]] for each in SEQUENCES]
    model = get_peft_model(base, LoraConfig(target_modules="all-linear")).eval()
    assert can_pack(model, 12) is packs
    rows = [pack(SEQUENCES)] if packs else [pack([each]) for each in SEQUENCES]
    actual = torch.cat([target_logits(model, row) for row in rows])
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-3, rtol=0)
    assert torch.cat([row.targets for row in rows]).tolist() == [22, 23, 31, 32, 36, 37, 41]


def test_a_shared_prefix_is_read_once():
    assert pack(SEQUENCES).token_ids.tolist() == [1, 9, 8, 20, 21, 22, 30, 31, 32, 33, 34, 35, 36, 20]


@pytest.mark.parametrize("packs", [True, False])
def test_every_target_of_a_step_counts_the_same(packs):
    passes, per_step = micro_batches_of([*SEQUENCES, *SEQUENCES[:2]], 3, packs)
    assert per_step == (1 if packs else 3)
    for step in (passes[:per_step], passes[per_step:]):
        weighted = sum(each.weight * one.is_target.sum() for each in step for one in each.sequences)
        assert weighted / len(step) == pytest.approx(1)


def test_nothing_that_has_a_copy_in_the_training_is_held_out():
    groups = [[SEQUENCES[0]]] * 30 + [[SEQUENCES[1]]]
    held_out, others = hold_out_groups(groups)
    assert (held_out, len(others)) == ([30], 30)
    assert hold_out_groups([[each] for each in SEQUENCES])[0] == []
