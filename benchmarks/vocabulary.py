"""The real vocabulary that the grammar benchmarks use."""

from pathlib import Path

from transformers import AutoConfig

from loaders.hf_tokenizer import HFTokenizer
from modules.grammar.token_table import TokenTable
from modules.models.downloads import hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_vocabulary() -> tuple[Path, TokenTable]:
    folder = hub.fetch(MODEL)
    config = AutoConfig.from_pretrained(folder)
    tokenizer = HFTokenizer(folder, config)
    return folder, TokenTable(tokenizer.vocabulary(config.vocab_size, config.vocab_size), tokenizer.tokenize)
