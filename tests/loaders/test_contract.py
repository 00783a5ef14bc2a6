"""What the engine relies on, checked on every loader with every family that it opens."""

import functools
from contextlib import closing
from dataclasses import dataclass

import pytest
import torch

from modules.contracts.loader import ForwardItem, PrefixCopier, StateSaver
from tests.support.back_ends import BACK_ENDS, EXLLAMAS, marks_of, open_loader
from tests.support.families import (
    FAMILIES,
    TOKENS,
    append,
    assert_same,
    reference_logits,
    reference_model,
    write_family,
)
from tests.support.tiny_models import CHAT_TEMPLATE, STOP_IDS, TOKENIZER_KINDS

REAL_MODELS = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
OPENS = {
    "transformers": [*FAMILIES, *REAL_MODELS],
    "cuda": [*FAMILIES],
    "llama.cpp": ["llama", "gemma2", "qwen2", "lfm2", "smollm"],
    "exllamav2": ["llama", "gpt2", "mistral", "gemma2", "qwen2"],
    "exllamav3": ["llama", "mistral", "gemma2", "qwen2", "lfm2"],
}
CASES = [
    pytest.param(
        (back_end, name),
        marks=marks_of(back_end) + [pytest.mark.model] * (name in REAL_MODELS),
        id=f"{back_end}-{name}",
    )
    for back_end, names in OPENS.items()
    for name in names
]
PROSE = (
    "The lighthouse keeper climbed the stairs every evening, lit the great lamp, and wrote the weather in a small "
    "green book. In winter the ships were few, so he read, mended nets and waited for the boat that brought the post."
)


@dataclass
class Subject:
    loader: object
    tokens: list
    expected: torch.Tensor  # From one plain pass of transformers, with no cache.
    is_recurrent: bool
    is_float32: bool
    evicts_windows: bool


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def find(name, kind="byte_level"):
        if name in REAL_MODELS:
            from modules.models.downloads import hub  # noqa: PLC0415 - the GPU tests do without the hub.

            return hub.fetch(REAL_MODELS[name])
        return write_family(tmp_path_factory.mktemp("family") / name, name, kind)

    return find


@pytest.fixture(scope="module")
def expected_of(folder_of):
    return functools.cache(lambda name, *tokens: reference_logits(reference_model(folder_of(name)), tokens))


@pytest.fixture(scope="module", params=CASES)
def opened(request, folder_of, expected_of):
    back_end, name = request.param
    path = folder_of(name)
    if back_end == "llama.cpp" and name == "smollm":
        path = request.getfixturevalue("smollm_gguf")("f16")
    elif back_end == "llama.cpp" and name in ("gemma2", "lfm2"):
        from tests.support.family_ggufs import write_gguf  # noqa: PLC0415 - the GPU tests do without gguf.

        path = write_gguf(path)
    loader = open_loader(back_end, path, context_length=128 if name in REAL_MODELS else 300)
    tokens = loader.tokenize(PROSE)[: len(TOKENS)] if name in REAL_MODELS else TOKENS
    is_float32, evicts_windows = back_end in ("transformers", "cuda"), request.param == ("llama.cpp", "gemma2")
    yield Subject(loader, tokens, expected_of(name, *tokens), name == "lfm2", is_float32, evicts_windows)
    loader.close()


@pytest.fixture
def subject(opened):
    for slot in range(opened.loader.capacity.num_slots):
        assert opened.loader.rewind(slot, 0) == 0
    return opened


def test_logits_are_float32_rows_of_the_vocabulary_width(subject):
    for rows in (0, 1, 3):
        logits = append(subject.loader, subject.tokens[:5], rows=rows)
        assert (logits.shape, logits.dtype) == ((rows, subject.expected.shape[1]), torch.float32)
    assert subject.loader.vocabulary.width == subject.expected.shape[1]


def test_the_caller_owns_the_logits(subject):
    first = torch.as_tensor(subject.loader.forward([ForwardItem(0, subject.tokens[:5], 1)])[0])
    copy = first.clone()
    append(subject.loader, [7])
    assert torch.equal(first, copy)


def test_every_row_equals_that_of_transformers(subject):
    """An early row that saw later tokens, or a wrong window or position, would differ."""
    assert_same(append(subject.loader, subject.tokens, rows=len(subject.tokens)), subject.expected)
    assert (subject.expected[-1] - subject.expected[-2]).abs().max() > 1


def test_pieces_equal_the_whole(subject):
    loader, tokens = subject.loader, subject.tokens
    append(loader, tokens[:17], slot=1, rows=0)
    assert_same(append(loader, tokens[17:18], slot=1), subject.expected[17:18])
    assert_same(append(loader, tokens[18:], slot=1, rows=4), subject.expected[-4:])


def test_a_ragged_batch_equals_each_sequence_alone(subject):
    loader, tokens = subject.loader, subject.tokens
    sequences = [tokens, tokens[5:9], tokens[::-1][:11]]
    prompts = loader.forward([ForwardItem(slot, sequence[:-1], 2) for slot, sequence in enumerate(sequences)])
    steps = loader.forward([ForwardItem(slot, sequence[-1:], 1) for slot, sequence in enumerate(sequences)])
    for sequence, *parts in zip(sequences, prompts, steps, strict=True):
        loader.rewind(3, 0)
        together = torch.cat([torch.as_tensor(part).cpu() for part in parts])
        assert_same(together, append(loader, sequence, slot=3, rows=3))


def test_rewind_reports_where_it_got_to(subject):
    loader, tokens = subject.loader, subject.tokens
    expected = append(loader, tokens)
    for target in (len(tokens) - 1, 20, 0):
        reached = loader.rewind(0, target)
        assert reached == (0 if subject.is_recurrent else target)
        assert_same(append(loader, tokens[reached:]), expected, 1e-3 if subject.is_float32 else 0.05)
    assert loader.rewind(0, 999) == len(tokens)
    assert loader.capacity.rewinds_anywhere != (subject.is_recurrent or subject.evicts_windows)


def test_a_saved_state_can_be_gone_back_to_again_and_again(subject):
    loader, tokens = subject.loader, subject.tokens
    if loader.capacity.rewinds_anywhere or not isinstance(loader, StateSaver):
        pytest.skip("this loader saves no state")
    append(loader, tokens[:20], rows=0)
    loader.save_state(0)
    for _ in range(2):
        append(loader, tokens[::-1], rows=0)
        assert loader.rewind(0, 20) == 20
        assert_same(append(loader, tokens[20:24], rows=4), subject.expected[20:24])
    loader.rewind(0, 0)
    append(loader, tokens[::-1], rows=0)
    reached = loader.rewind(0, 20)  # The state was of other tokens, perhaps another user's.
    append(loader, tokens[::-1][reached:21], rows=0)
    assert_same(append(loader, [9]), append(loader, [*tokens[::-1][:21], 9], slot=1))


def test_tokens_that_were_rewound_leave_no_trace(subject):
    loader, tokens = subject.loader, subject.tokens
    append(loader, tokens[:20] + tokens[::-1], rows=0)  # Several windows past the point of return.
    append(loader, tokens[loader.rewind(0, 20) : 22], rows=0)
    assert_same(append(loader, tokens[22:26], rows=4), subject.expected[22:26])


def test_a_copied_prefix_is_the_targets_own(subject):
    loader, tokens = subject.loader, subject.tokens
    saves_states = isinstance(loader, StateSaver) and not loader.capacity.rewinds_anywhere
    if not isinstance(loader, PrefixCopier) or not (loader.capacity.rewinds_anywhere or saves_states):
        pytest.skip("this loader copies no prefix")
    append(loader, tokens[:20], rows=0)
    if saves_states:
        loader.save_state(0)
    append(loader, tokens[20:25], rows=0)
    for slot in (1, 2):
        loader.copy_prefix(0, slot, 20)
        assert loader.rewind(slot, 20) == 20
    append(loader, tokens[::-1], slot=1, rows=0)
    assert_same(append(loader, tokens[25:28], rows=3), subject.expected[25:28])
    loader.rewind(0, 0)
    append(loader, tokens[::-1], rows=0)
    assert_same(append(loader, tokens[20:24], slot=2, rows=4), subject.expected[20:24])


def test_the_whole_context_can_be_filled(subject):
    capacity = subject.loader.capacity
    for start in range(0, capacity.context_length, capacity.max_batch_tokens):
        logits = append(subject.loader, [9] * min(capacity.max_batch_tokens, capacity.context_length - start))
    assert logits.isfinite().all()


@pytest.mark.parametrize("back_end", [*BACK_ENDS, *EXLLAMAS])
def test_the_context_never_passes_the_trained_length(back_end, folder_of):
    with closing(open_loader(back_end, folder_of("llama"), context_length=5000)) as loader:
        assert loader.capacity.context_length == 1024


def test_llama_cpp_keeps_mistral_within_the_window_that_it_would_not_apply(folder_of, expected_of):
    with closing(open_loader("llama.cpp", folder_of("mistral"))) as loader:
        assert loader.capacity.context_length == 8
        assert_same(append(loader, TOKENS[:8], rows=8), expected_of("mistral", *TOKENS)[:8])


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("back_end", [*BACK_ENDS, *EXLLAMAS])
def test_tokens_spell_real_bytes_and_special_or_padding_ids_none(back_end, kind, folder_of, tiny_engine, request):
    loader = open_loader(back_end, folder_of("llama", kind))
    request.addfinalizer(loader.close)
    vocabulary = loader.vocabulary
    text = "up down\nsüß" + (" 🦊語" if kind != "unigram" else "")
    assert vocabulary.spell(loader.tokenize(text)).decode() == (text if kind == "byte_level" else f" {text}")
    assert loader.tokenize(text) == tiny_engine("transformers", kind).loader.tokenize(text)
    assert set(vocabulary.token_bytes[:4]) == set(vocabulary.token_bytes[-20:]) == {b""}
    assert all(vocabulary.token_bytes[4:-20])
    assert (vocabulary.stop_ids, vocabulary.bos_id, vocabulary.wants_bos) == (set(STOP_IDS), 1, True)
    assert loader.tokenize("<s></s>") == [1, 2]
    assert (loader.chat_format.template, loader.chat_format.special_tokens["bos_token"]) == (CHAT_TEMPLATE, "<s>")
