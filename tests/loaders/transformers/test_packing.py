"""Several sequences in one pass, and the turns that other models take."""

import copy

import pytest
import torch
from torch import nn

from loaders.transformers import loader
from loaders.transformers import loader as transformers_loader
from modules.contracts.loader import ForwardItem
from tests.support.back_ends import TORCH_BACK_ENDS, open_loader
from tests.support.families import TOKENS, assert_same, reference_logits, reference_model, write_family

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "factor": 64.0}
LONG_ROPE |= {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
MODELS = [
    ("llama", {}, 1),
    ("gpt2", {}, 1),
    ("gemma2", {}, 1),
    ("mistral", {}, 1),
    ("qwen3", {}, 1),
    ("mixtral", EXPERTS, 1),
    ("gpt_oss", EXPERTS | {"sliding_window": 8}, 1),
    ("bloom", {}, 2),
    ("llama", {"rope_parameters": LONG_ROPE}, 1),
]


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
@pytest.mark.parametrize(("family", "config", "num_calls"), MODELS)
@pytest.mark.slow
def test_a_batch_takes_one_call_where_that_is_exact(tmp_path, back_end, family, config, num_calls):
    folder = write_family(tmp_path / "model", family, **config)
    loader, reference, calls = open_loader(back_end, folder), reference_model(folder), []
    long, short = TOKENS, TOKENS[::-1][:9]
    loader.forward([ForwardItem(0, long[:30], 0), ForwardItem(1, short[:3], 0)])
    loader.copy_prefix(0, 2, 25)
    loader._model.register_forward_hook(lambda *_: calls.append(1))
    rows = loader.forward([ForwardItem(1, short[3:], 2), ForwardItem(2, long[25:], 3)])
    assert len(calls) == num_calls
    assert_same(rows[0].cpu(), reference_logits(reference, short)[-2:], 1e-3)
    assert_same(rows[1].cpu(), reference_logits(reference, long)[-3:], 1e-3)


@pytest.mark.parametrize("pays", [True, False])
def test_linear_layers_give_the_same_either_way_round(monkeypatch, pays):
    monkeypatch.setattr(transformers_loader, "_MAX_TIME_RATIO", 1e9 if pays else 0)
    plain = nn.Sequential(nn.Linear(256, 300), nn.Linear(300, 256, bias=False), nn.Linear(256, 4))
    loader.tune_linear_layers(tuned := copy.deepcopy(plain))
    assert [type(layer) is not nn.Linear for layer in tuned] == [pays, pays, False]
    for num_rows in (1, 5, 200):
        rows = torch.randn(1, num_rows, 256, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(tuned(rows), plain(rows))
