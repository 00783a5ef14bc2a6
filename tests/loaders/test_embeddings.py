"""Each kind of embedding against its reference."""

import importlib

import pytest
import torch
from transformers import AutoModel, T5Config, T5EncoderModel

from loaders.transformers.embedder import TransformersEmbedder
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import ForwardItem, LoadSettings
from tests.support.back_ends import CUDA, open_loader
from tests.support.tiny_models import edit_json, write_model

TEXTS = ["one two", "The quick brown fox jumps over the lazy dog, up and down.", "süß café 🦊", "three " * 150]
ON_CPU = LoadSettings(device="cpu")


@pytest.fixture
def reference():
    return importlib.import_module("sentence_transformers")  # It takes a second, which only its tests should pay.


def assert_close(embedder, expected, texts=TEXTS):
    vectors = torch.as_tensor(embedder.embed([embedder.embedding_tokens(text) for text in texts])).cpu()
    assert vectors.shape[1] == embedder.embedding_capacity.width
    assert torch.cosine_similarity(vectors, torch.as_tensor(expected)).min() > 0.999


def test_minilm_matches_sentence_transformers_as_a_folder_and_as_gguf(minilm_folder, minilm_gguf, reference):
    from loaders.llama_cpp.loader import LlamaCppEmbedder  # noqa: PLC0415 - the GPU tests do without llama.cpp.

    expected = reference.SentenceTransformer(str(minilm_folder), device="cpu").encode(TEXTS)
    embedder = TransformersEmbedder(minilm_folder, ON_CPU)
    assert embedder.embedding_capacity.max_tokens == 256
    assert_close(embedder, expected)
    embedder = LlamaCppEmbedder(minilm_gguf, ON_CPU)
    assert_close(embedder, expected)
    assert embedder.embed([[1000] * embedder.embedding_capacity.max_tokens]).shape == (1, 384)
    embedder.close()


@pytest.mark.parametrize("mode", ["cls", "lasttoken", "weightedmean", ["max", "mean_sqrt_len_tokens"]])
def test_a_model_gets_its_own_pooling_prompt_and_projection(minilm_folder, reference, tmp_path, mode):
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling  # noqa: PLC0415 - older releases lack it.

    encoder = reference.SentenceTransformer(str(minilm_folder), device="cpu")[0]
    pooling = Pooling(384, mode, include_prompt=mode != ["max", "mean_sqrt_len_tokens"])
    modules = [encoder, pooling, Dense(pooling.get_embedding_dimension(), 32)]
    model = reference.SentenceTransformer(
        modules=modules, prompts={"ask": "query: "}, default_prompt_name="ask", device="cpu"
    )
    model.save(str(tmp_path), create_model_card=False)
    assert_close(TransformersEmbedder(tmp_path, ON_CPU), model.encode(TEXTS))
    edit_json(tmp_path / "1_Pooling/config.json", pooling_mode="novel")
    with pytest.raises(GramaryeError, match="pooling mode novel"):
        TransformersEmbedder(tmp_path, ON_CPU)


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp", CUDA])
def test_a_chat_model_gives_the_mean_of_its_states_and_keeps_its_cache(back_end, tiny_model):
    loader, reference = open_loader(back_end, tiny_model()), AutoModel.from_pretrained(tiny_model())
    texts = [*TEXTS, "up down " * 200]  # Longer than one of llama.cpp's batches.
    with torch.no_grad():
        expected = [reference(torch.tensor([[1, *loader.tokenize(text)]]))[0][0].mean(0) for text in texts]
    loader.forward([ForwardItem(slot, [5, 6, 7], 0) for slot in (0, 1)])
    before = loader.forward([ForwardItem(1, [8], 1)])[0]
    assert_close(loader, torch.stack(expected), texts)
    torch.testing.assert_close(loader.forward([ForwardItem(0, [8], 1)])[0], before, atol=0.05, rtol=0)


def test_positions_that_start_past_the_padding_id_lower_the_limit(tmp_path):
    folder = write_model(tmp_path / "model", model_type="roberta", max_position_embeddings=66, pad_token_id=1)
    embedder = TransformersEmbedder(folder, ON_CPU)
    assert embedder.embedding_capacity.max_tokens == 64
    assert embedder.embed([[9] * 64]).isfinite().all()
    with pytest.raises(GramaryeError, match="token id 5000"):
        embedder.embed([[5000]])


def test_a_t5_encoder_needs_no_decoder_and_a_chat_template_is_refused(tmp_path):
    folder = write_model(tmp_path / "model")
    config = T5Config(vocab_size=400, d_model=32, d_ff=32, num_layers=1, num_heads=2)
    reference = T5EncoderModel(config).eval()
    reference.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    embedder = TransformersEmbedder(folder, ON_CPU)
    expected = reference(torch.tensor([embedder.embedding_tokens("one two")]))[0].mean(1).detach()
    assert_close(embedder, expected, ["one two"])
    (folder / "sentence_bert_config.json").write_text('{"modality_config": {"message": {}}}')
    with pytest.raises(GramaryeError, match="chat template"):
        TransformersEmbedder(folder, ON_CPU)
