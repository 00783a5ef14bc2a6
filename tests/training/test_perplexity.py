"""`perplexity` gives transformers' own loss, for each model and adapter."""

import math
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import run_command
from tests.support.tiny_models import edit_json, write_model

TEXT = "one two\nthree, the quick brown fox jumps over the lazy dog in a süß café. " * 3
WINDOW = 16


def perplexity(folder, *arguments):
    return run_command(folder, "perplexity", *arguments, "--user-data-dir", "data", "--threads", "1", "--cpu")


def expected_figures(model, folder, text, has_bos):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens, loss = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids, 0.0
    starts = range(0, len(tokens) - (not has_bos), WINDOW - 1)
    windows = [[1, *tokens[i : i + WINDOW - 1]] if has_bos else tokens[i : i + WINDOW] for i in starts]
    for window in windows:
        with torch.no_grad():
            loss += model(torch.tensor([window]), labels=torch.tensor([window])).loss.item() * (len(window) - 1)
    count = len(tokens) - (not has_bos)
    num_bytes = len(text.removeprefix("" if has_bos else tokenizer.decode(tokens[:1])).encode())
    return pytest.approx([math.exp(loss / count), loss / math.log(2) / num_bytes, count], rel=1e-4)


def rows_of(output):
    rows = (re.split(r" {3,}", line) for line in output.splitlines()[1:])
    return {name: [float(cell.replace(",", "")) for cell in cells] for name, *cells in rows if cells}


@pytest.mark.slow
def test_each_model_and_each_adapter_that_fits_gets_the_loss_of_transformers(tmp_path):
    wide = write_model(tmp_path / "wide", "byte_fallback")
    narrow = write_model(tmp_path / "narrow", hidden_size=32)
    edit_json(narrow / "tokenizer.json", post_processor=None)  # So that it has no BOS.
    (tmp_path / "text.csv").write_text(f'text,stars\n"{TEXT}left out",5', encoding="cp850")
    model = AutoModelForCausalLM.from_pretrained(wide)
    expected = {"./wide": expected_figures(model, wide, TEXT, has_bos=True)}
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "tuned")
    expected["./wide + ./tuned"] = expected_figures(adapted, wide, TEXT, has_bos=True)
    expected["./narrow"] = expected_figures(AutoModelForCausalLM.from_pretrained(narrow), narrow, TEXT, has_bos=False)

    models = ["--model", "./gone", "./wide", "./narrow", "--lora", "./tuned"]
    done = perplexity(
        tmp_path, "text.csv", "--encoding", "cp850", *models, "--max-length", WINDOW, "--limit", len(TEXT)
    )
    assert rows_of(done.stdout) == expected
    assert "compare only their bits per byte" in done.stdout
    problems = re.findall(r"^(Failed|Skipped|Warning): (.*?): ", done.stderr, re.MULTILINE)
    assert (problems, done.returncode) == ([("Failed", "./gone"), ("Skipped", "./narrow + ./tuned")], 1)
    assert f"The first {len(TEXT)} of {len(TEXT) + 8} characters" in done.stderr


def test_chats_are_refused_before_a_model_is_loaded(tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    done = perplexity(tmp_path, "chats.jsonl", "--model", "./gone")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: chats.jsonl holds 1 chat")
