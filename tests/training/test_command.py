"""The train command, on a tiny model."""

import json
import shutil
import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

from modules.training import memory
from modules.training.job import TrainingReport
from modules.training.work_folder import WorkFolder
from tests.support.back_ends import gguf_of
from tests.support.commands import run_command
from tests.support.fork_server import child_processes, fork_server_py
from tests.support.server import is_running, wait_until
from tests.support.tiny_models import edit_weights
from tests.support.training import QUICKLY, ROWS, SCHEMA, write_chats, write_rows, write_trainable

pytestmark = pytest.mark.slow

ANSWERS = [{key: row[key] for key in SCHEMA["properties"]} for row in ROWS]
EXCHANGES = [(f"one {number}", "Hello there") for number in range(20)]


def run(folder, *arguments):
    return run_command(folder, *arguments, "--user-data-dir", folder / "data")


def extracted(folder, *flags):
    result = run(folder, "extract", "in.csv", "--out", "out.jsonl", "--restart", "--threads", "1", *flags)
    assert "Wrote 12 of 12" in result.stdout, result.stderr
    return [json.loads(line)["output"] for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_trainable(tmp_path_factory.mktemp("trainable") / "base")


@pytest.fixture(scope="module")
def taught(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("taught")
    write_rows(folder / "examples.csv", ROWS)
    write_rows(folder / "in.csv", [{"id": n, "note": row["text"]} for n, row in enumerate(ROWS)])
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ["--schema", "schema.json", "--model", base, "--out", "adapter", "--epochs", "60", *QUICKLY]
    result = run(folder, "train", "examples.csv", *flags)
    assert result.returncode == 0, result.stderr
    return folder, result.stdout


def test_the_loss_falls_and_the_scores_are_shown(taught):
    folder, printed = taught
    report = TrainingReport.of(folder / "adapter")
    assert report.losses[-1] < report.losses[0] / 2
    assert report.comparison.before < 50 < report.comparison.after
    assert f"F1 on 5 held-out examples: {report.comparison.before:.0f} before" in printed
    assert not list(folder.glob(".adapter*"))


def test_extract_needs_nothing_but_the_adapter(taught, base):
    folder, _ = taught
    assert extracted(folder, "--lora", "adapter") == ANSWERS
    assert extracted(folder, "--model", base, "--schema", "schema.json", "--quote", "--max-tokens", "60") != ANSWERS


def test_the_adapter_converts_for_a_gguf_with_its_recipe(taught, base):
    folder, _ = taught
    assert run(folder, "convert", "adapter", "--out", "lora.gguf").returncode == 0
    assert extracted(folder, "--model", gguf_of(base), "--lora", "lora.gguf") == ANSWERS
    assert run(folder, "convert", "adapter", "--merge", "--quant", "f16", "--out", "merged.gguf").returncode == 0
    assert extracted(folder, "--model", "merged.gguf") == ANSWERS


def test_an_adapter_is_never_overwritten(taught, base):
    folder, _ = taught
    result = run(folder, "train", "examples.csv", "--schema=schema.json", "--model", base, "--out=adapter", "--restart")
    assert "never overwritten" in result.stderr
    assert TrainingReport.of(folder / "adapter")


def test_a_killed_training_on_chats_resumes_to_the_same_plain_peft_adapter(tmp_path, base):
    write_chats(tmp_path / "chats.jsonl", EXCHANGES)
    command = ["train", "chats.jsonl", "--model", str(base), "--epochs", "16", *QUICKLY]
    assert "Perplexity on 1 held-out chat" in run(tmp_path, *command, "--out", "whole").stdout
    work, killed = WorkFolder(tmp_path / "killed"), [*command, "--out", "killed"]
    before, flags = child_processes(), ["--save-every", "0", "--user-data-dir", "data"]
    with fork_server_py([*killed, *flags], cwd=tmp_path) as process:
        wait_until(work.last_checkpoint)
        children = child_processes() - before
        assert len(children) > 1
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    num_saved = len(work.saved_losses())
    assert 0 < num_saved < 38
    (work.checkpoints / "checkpoint-999").mkdir()  # As a kill in the middle of a save leaves it.
    assert "differs in its settings" in run(tmp_path, *killed, "--rank", "4").stderr
    assert f"saved up to step {num_saved}" not in (resumed := run(tmp_path, *killed)).stderr
    assert resumed.returncode == 0
    weights = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "killed")]
    torch.testing.assert_close(*weights)
    assert TrainingReport.of(tmp_path / "killed") == TrainingReport.of(tmp_path / "whole")

    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "one 77"}], add_generation_prompt=True)
    token_ids = torch.tensor([prompt["input_ids"]])
    written = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "killed").generate(token_ids, max_new_tokens=12)
    assert tokenizer.decode(written[0, token_ids.shape[1] :]) == "Hello there<|im_end|>"


def test_plain_text_trains_on_a_4_bit_base_with_little_memory(tmp_path, base, monkeypatch):
    monkeypatch.setattr(memory.MemoryPlan, "gradient_checkpointing", True)
    (tmp_path / "story.txt").write_text(" ".join(f"the quick brown fox {n} jumps" for n in range(60)))
    flags = ["--load-in-4bit", "--max-length", "32", "--epochs", "4", *QUICKLY]
    result = run(tmp_path, "train", "story.txt", "--model", base, "--out", "out", *flags)
    assert result.returncode == 0, result.stderr
    comparison = TrainingReport.of(tmp_path / "out").comparison
    assert comparison.after < comparison.before / 2


def test_a_loss_that_is_not_finite_stops_it_with_the_cause(tmp_path, base):
    broken = edit_weights(shutil.copytree(base, tmp_path / "broken"), lambda m: m.model.norm.weight.fill_(torch.nan))
    write_chats(tmp_path / "chats.jsonl", EXCHANGES)
    result = run(tmp_path, "train", "chats.jsonl", "--model", broken, "--out", "out", *QUICKLY)
    assert "not finite at step 1, so training stopped. Most likely the model's weights are damaged" in result.stderr
    assert not list(tmp_path.glob("*out*"))


def test_what_cannot_work_is_said_before_any_training(tmp_path, base, monkeypatch):
    def refusal(data, *flags, model=base):
        result = run(tmp_path, "train", data, "--model", model, "--out", "out", *flags)
        assert result.returncode == 1
        assert "Loading the model" not in result.stderr
        assert not list(tmp_path.glob("*out*"))
        return result.stderr

    write_chats(tmp_path / "chats.jsonl", [*EXCHANGES[:2], ("x" * 99, "y")])
    assert "line 3: One exchange has" in refusal("chats.jsonl", "--max-length", "40")
    assert "in the format gguf" in refusal("chats.jsonl", model=gguf_of(base))
    write_rows(tmp_path / "examples.csv", [*ROWS, {"text": "a cat", "animal_kind": "cat", "direction": "left"}])
    (tmp_path / "schema.json").write_text(json.dumps({"properties": {"direction": {"enum": ["up", "down"]}}}))
    assert "line 14" in refusal("examples.csv", "--schema", "schema.json")
    monkeypatch.setattr(memory, "free_ram_bytes", lambda: 2**20)
    assert "and 1.0 MiB is free. Choose a smaller model" in refusal("chats.jsonl")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--load-in-4bit"], ["--dtype", "float16"]])
def test_it_trains_on_a_gpu(tmp_path, base, flags):
    write_chats(tmp_path / "chats.jsonl", EXCHANGES)
    result = run(tmp_path, "train", "chats.jsonl", "--model", base, "--out", "out", "--epochs", "16", *QUICKLY, *flags)
    assert "of GPU memory" in result.stderr
    comparison = TrainingReport.of(tmp_path / "out").comparison
    assert comparison.after < comparison.before / 2
