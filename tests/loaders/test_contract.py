"""What the engine relies on, checked on every loader."""

import pytest
import torch

from modules.contracts.loader import ForwardItem
from tests.support.back_ends import BACK_ENDS, TORCH_BACK_ENDS, open_loader
from tests.support.tiny_models import CHAT_TEMPLATE, STOP_IDS, TOKENIZER_KINDS, write_model

TOKENS = list(range(10, 50))


@pytest.fixture(scope="module", params=BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture
def loader(back_end, tiny_model):
    loader = open_loader(back_end, tiny_model())
    yield loader
    loader.close()


def append(loader, tokens, slot=0, rows=1):
    return torch.as_tensor(loader.forward([ForwardItem(slot, tokens, rows)])[0])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # llama.cpp's cache is float16.


def test_logits_are_float32_rows_of_the_vocabulary_width(loader):
    for rows in (0, 1, 3):
        logits = append(loader, TOKENS, rows=rows)
        assert (logits.shape, logits.dtype) == ((rows, loader.vocabulary.width), torch.float32)


def test_the_caller_owns_the_logits(loader):
    first = append(loader, TOKENS)
    copy = first.clone()
    append(loader, [7])
    assert torch.equal(first, copy)


def test_pieces_equal_the_whole(loader):
    whole = append(loader, TOKENS, rows=len(TOKENS))
    append(loader, TOKENS[:17], slot=1, rows=0)
    assert_same(append(loader, TOKENS[17:18], slot=1), whole[17:18])
    assert_same(append(loader, TOKENS[18:], slot=1, rows=4), whole[-4:])
    assert (whole[-1] - whole[-2]).abs().max() > 1


def test_a_ragged_batch_equals_each_sequence_alone(loader):
    sequences = [TOKENS, TOKENS[5:8], TOKENS[::-1][:11]]
    together = loader.forward([ForwardItem(slot, tokens, 2) for slot, tokens in enumerate(sequences)])
    for tokens, logits in zip(sequences, together, strict=True):
        loader.rewind(3, 0)
        assert_same(torch.as_tensor(logits), append(loader, tokens, slot=3, rows=2))


def test_rewind_reports_where_it_got_to(loader):
    expected = append(loader, TOKENS)
    for target in (len(TOKENS) - 1, 20, 0):
        assert loader.rewind(0, target) == target
        assert_same(append(loader, TOKENS[target:]), expected)
    assert loader.rewind(0, 999) == len(TOKENS)


def test_the_whole_context_can_be_filled(loader):
    size = loader.capacity.max_batch_tokens
    for start in range(0, loader.capacity.context_length, size):
        logits = append(loader, [9] * min(size, loader.capacity.context_length - start))
    assert logits.isfinite().all()


def test_the_context_never_passes_the_trained_length(back_end, tiny_model):
    assert open_loader(back_end, tiny_model(), context_length=5000).capacity.context_length == 1024


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_tokens_spell_real_bytes(back_end, kind, tiny_engine):
    loader = tiny_engine(back_end, kind).loader
    text = "up down\nsüß" + (" 🦊語" if kind != "unigram" else "")
    assert loader.vocabulary.spell(loader.tokenize(text)).decode() == (text if kind == "byte_level" else f" {text}")
    assert loader.tokenize(text) == tiny_engine("transformers", kind).loader.tokenize(text)


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_special_and_padding_ids_have_no_text(back_end, kind, tiny_engine):
    loader = tiny_engine(back_end, kind).loader
    vocabulary = loader.vocabulary
    assert set(vocabulary.token_bytes[:4]) == set(vocabulary.token_bytes[-20:]) == {b""}
    assert all(vocabulary.token_bytes[4:-20])
    assert (vocabulary.stop_ids, vocabulary.bos_id, vocabulary.wants_bos) == (set(STOP_IDS), 1, True)
    assert loader.tokenize("<s></s>") == [1, 2]
    assert (loader.chat_format.template, loader.chat_format.special_tokens["bos_token"]) == (CHAT_TEMPLATE, "<s>")


@pytest.mark.parametrize("torch_back_end", TORCH_BACK_ENDS)
@pytest.mark.parametrize(
    ("config", "can_rewind"),
    [
        ({"model_type": "gpt2"}, True),
        ({"model_type": "mistral", "sliding_window": 8}, True),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, False),
    ],
    ids=["positions", "sliding", "hybrid"],
)
def test_other_architectures_are_right_after_a_rewind(torch_back_end, config, can_rewind, tmp_path):
    loader = open_loader(torch_back_end, write_model(tmp_path / "model", **config))
    expected = append(loader, TOKENS)
    reached = loader.rewind(0, 20)
    assert reached == (20 if can_rewind else 0)
    append(loader, TOKENS[reached:25])
    torch.testing.assert_close(append(loader, TOKENS[25:]), expected, atol=1e-3, rtol=0)
