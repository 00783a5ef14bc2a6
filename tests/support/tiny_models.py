"""Random-weight models with real tokenizers of each kind, made on the spot."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENIZER_KINDS = ("byte_level", "byte_fallback", "unigram")
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_end|>"]
STOP_IDS = [2, 3]
CHAT_TEMPLATE = "{{ bos_token }}Q: {{ messages[-1].content }}\nA:"
CORPUS = [
    "one two\nthree, up down and the quick brown fox jumps over the lazy dog",
    '*Waves* "Hello there" *Écoute* "Yes or No" süß café',
    '{"name": "value", "items": [1, 2, 3], "ok": true}',
] * 5
ASCII = [chr(code) for code in range(33, 127)] + ["\n"]


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def _byte_fallback():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([line.replace("\n", " ") for line in CORPUS], trainers.BpeTrainer(vocab_size=130))
    learned = json.loads(learner.to_str())["model"]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _unigram():
    """It has no byte tokens, so most of Unicode is a gap in its vocabulary."""
    words = ["▁one", "▁two", "three", "up", "▁down", "▁the", "Hello", "Yes", "No", '▁"']
    scored = [(piece, 0.0) for piece in SPECIAL_TOKENS] + [(word, -2.0) for word in words]
    scored += [(character, -5.0) for character in ["▁", *ASCII, *"Ééüß"]]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def write_tokenizer(folder, kind="byte_level"):
    """Returns its number of ids."""
    backend = {"byte_level": _byte_level, "byte_fallback": _byte_fallback, "unigram": _unigram}[kind]()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return backend.get_vocab_size()


def write_model(folder, kind="byte_level", extra_rows=20, model_type="llama", **config_overrides):
    """`extra_rows` pads the embedding past the tokenizer, or cuts it short when negative."""
    settings = {
        "vocab_size": write_tokenizer(folder, kind) + extra_rows,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "bos_token_id": 1,
        "eos_token_id": STOP_IDS,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings | config_overrides)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def edit_weights(folder, edit):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        edit(model)
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
