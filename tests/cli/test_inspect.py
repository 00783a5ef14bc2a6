"""Each fault as the user meets it: a message, exit status 1, and no traceback."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import constants

from modules.cli.main import main
from modules.isolation.sandbox import SandboxLimits
from modules.store.paths import UserData
from modules.store.settings_files import ModelSettingsFile
from tests.support.chat_templates import NO_TOOLS, STYLES
from tests.support.model_files import (
    LFS_POINTER,
    TOKENS,
    cut,
    tokenizer_of,
    write_adapter,
    write_files,
    write_folder,
    write_gguf,
    write_gguf_shards,
    write_shards,
)
from tests.support.server import ROOT


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(model, *flags):
        status = main(["inspect", str(model), "--user-data-dir", str(tmp_path / "data"), *map(str, flags)])
        output = capsys.readouterr()
        assert "traceback" not in (output.out + output.err).lower()
        return status, output.out, output.err

    return run


def holding(files, name=""):
    return lambda folder: write_files(folder, files) / name


def without_gguf_shard(folder):
    write_gguf_shards(folder)[1].unlink()
    return folder


REMOTE_CODE = {"model_type": "acme", "auto_map": {"AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM"}}
FAULTS = {
    "no config": (
        lambda f: write_folder(f, files={"config.json": None}),
        ["no config.json", "model.safetensors", "Download config.json"],
    ),
    "Meta's layout": (
        holding({"params.json": "{}", "consolidated.00.pth": ""}),
        ["no config.json", "consolidated.00.pth, params.json", "Meta's native layout", "-hf"],
    ),
    "Mistral's layout": (
        holding({"params.json": "{}", "consolidated.safetensors": ""}),
        ["Mistral's native layout", "Hugging Face format"],
    ),
    "two models one folder down": (
        lambda f: write_folder(f / "a") and write_folder(f / "b").parent,
        ["several models: a, b", "Name one"],
    ),
    "adapter": (write_adapter, ["LoRA adapter", "--model acme/base-7b --lora"]),
    "GGUF pointer": (holding({"m.gguf": LFS_POINTER}, "m.gguf"), ["m.gguf is a Git LFS pointer", "git lfs pull"]),
    "safetensors pointer": (
        lambda f: write_folder(f, files={"model.safetensors": LFS_POINTER}),
        ["model.safetensors is a Git LFS pointer", "git lfs pull"],
    ),
    "web page": (holding({"w.gguf": "<html></html>"}, "w.gguf"), ["w.gguf is a saved web page (HTML)", "/resolve/"]),
    "truncated GGUF": (lambda f: cut(write_gguf(f / "m.gguf")), ["m.gguf is truncated", "join the pieces"]),
    "truncated safetensors": (
        lambda f: cut(write_folder(f) / "model.safetensors").parent,
        ["model.safetensors is truncated", "Download it again"],
    ),
    "missing GGUF shard": (without_gguf_shard, ["missing 1 of the model's 3 shards: m-00002-of-00003.gguf"]),
    "missing safetensors shard": (
        lambda f: write_files(write_shards(f), {"model-00003-of-00003.safetensors": None}),
        ["missing 1 of the model's 3 shards: model-00003-of-00003.safetensors"],
    ),
    "byte-split": (
        holding({"m.gguf.part1of2": "GGUF", "m.gguf.part2of2": "rest"}),
        ["byte-split", "cat m.gguf.part1of2 m.gguf.part2of2 > m.gguf"],
    ),
    "broken JSON": (
        lambda f: write_folder(f, files={"config.json": '{\n "a": 1\n// b\n}'}),
        ["config.json is not valid JSON", "line 3, column 1, at '// b }'", "no comments"],
    ),
    "config of another model": (
        lambda f: write_folder(f, vocab_size=32000),
        ["vocab_size is 32000, but the weights have 32 embeddings", "different models"],
    ),
    "new architecture": (
        lambda f: write_folder(f, model_type="llama99"),
        ["'llama99', too new for the installed transformers 5.", "pip install --upgrade transformers"],
    ),
    "new GGUF architecture": (
        lambda f: write_gguf(f / "m.gguf", architecture="llama99"),
        ["'llama99', which is too new for the installed llama.cpp", "--install llama-cpp"],
    ),
    "remote code": (lambda f: write_folder(f, **REMOTE_CODE), ["modeling_acme", "--trust-remote-code"]),
    "pickle": (
        lambda f: write_folder(f, files={"model.safetensors": None, "pytorch_model.bin": b"\x80\x02}."}),
        ["pickled weights", "--trust-remote-code"],
    ),
    "nothing there": (lambda f: f / "absent.gguf", ["There is no model named"]),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_gives_its_cause_and_the_next_step(fault, inspect, tmp_path):
    make, phrases = FAULTS[fault]
    path = make(tmp_path / "model")
    status, _, error = inspect(path)
    assert status == 1
    assert [phrase for phrase in phrases if phrase not in error] == []
    status, output, _ = inspect(path, "--json")
    report = json.loads(output)
    assert (status, report["ok"], f"Error: {report['error']['message']}\n") == (1, False, error)


def test_a_good_model_is_described(inspect, tmp_path):
    write_gguf(tmp_path / "data/models/m.gguf")
    status, output, error = inspect("m.gguf")
    rows = dict(map(str.strip, line.split(":", 1)) for line in output.splitlines() if ":" in line)
    assert (status, error) == (0, "")
    assert rows.pop("Memory free").endswith("(cpu)")
    assert rows == {
        "Path": str(tmp_path / "data/models/m.gguf"),
        "Format": "gguf",
        "Purpose": "generation",
        "Architecture": "llama",
        "Quantization": "F16",
        "Weights": "20.9 KiB",
        "Context length": "4096",
        "Chat template": "GGUF metadata",
        "Thinks": "no",
        "Tool calls": "through generic instructions",
        "Sees pictures": "no",
        "Stop tokens": "</s> (1), <|im_end|> (2)",
        "Loader": "llama.cpp (installed)",
        "Memory needed": "1.0 MiB with a context of 4096",
    }


def test_a_model_one_folder_down_is_found(inspect, tmp_path):
    nested = write_folder(tmp_path / "download/Llama-7b")
    status, output, _ = inspect(nested.parent, "--json")
    report = json.loads(output)
    assert (status, report["ok"], report["path"], report["error"]) == (0, True, str(nested), None)
    assert report["stop_tokens"] == [{"id": 1, "text": "</s>"}]


def test_a_merged_model_that_can_run_gets_warnings(inspect, tmp_path):
    files = {"tokenizer.json": tokenizer_of([*TOKENS, "<extra>"])}
    status, output, _ = inspect(write_folder(tmp_path / "merge", files=files, eos_token_id=[1, 40]))
    assert status == 0
    assert "Warning: The tokenizer has 33 ids but the model has only 32 embeddings" in output
    assert "Warning: The stop token id 40 is past the model's 32 ids" in output


def test_the_wrong_loader_names_the_right_one(inspect, tmp_path):
    status, output, error = inspect(write_gguf(tmp_path / "m.gguf"), "--loader", "transformers")
    assert (status, "llama.cpp (installed)" in output) == (1, True)
    assert "gguf format, which the transformers loader cannot open. Use --loader llama.cpp." in error


def test_flags_count_as_they_do_at_a_load(inspect, tmp_path):
    model = write_folder(tmp_path / "model", files={"modeling_acme.py": "raise SystemExit(3)"}, **REMOTE_CODE)
    assert inspect(model, "--trust-remote-code")[0] == 0
    status, _, error = inspect(model, "--trust-remote-code", "--lora", write_adapter(tmp_path / "lora", width=32))
    assert (status, "does not fit this model" in error) == (1, True)


def test_a_template_file_counts_as_the_models_template(inspect, tmp_path):
    model = write_gguf(tmp_path / "m.gguf", {"tokenizer.chat_template": ""})
    assert "has no chat template" in inspect(model)[1]
    (tmp_path / "mine.txt").write_text("{{ messages }}", encoding="utf-16")
    output = inspect(model, "--chat-template-file", tmp_path / "mine.txt")[1]
    assert ("Chat template:  override" in output, "has no chat template" in output) == (True, False)
    assert "gone.jinja cannot be used: No such file" in inspect(model, "--chat-template-file", "gone.jinja")[2]


def test_the_reply_format_is_told_and_a_saved_override_replaces_it(inspect, tmp_path):
    write_gguf(tmp_path / "data/models/m.gguf", {"tokenizer.chat_template": STYLES["tagged"]})
    assert "Thinks:         yes\nTool calls:     native\n" in inspect("m.gguf")[1]
    ModelSettingsFile(UserData(tmp_path / "data").model_settings).write("m.gguf", {"chat_template": NO_TOOLS})
    report = json.loads(inspect("m.gguf", "--json")[1])
    assert (report["thinks"], report["tool_calls"], "chat_format" in report) == (False, "generic", False)


def test_an_endless_template_is_a_warning(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr("modules.cli.inspect.TEMPLATE_LIMITS", SandboxLimits(0.3))
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    status, output, _ = inspect(write_gguf(tmp_path / "m.gguf", {"tokenizer.chat_template": endless}), "--json")
    report = json.loads(output)
    assert (status, report["thinks"], report["tool_calls"], report["loader"]) == (0, None, None, "llama.cpp")
    assert report["warnings"][0].startswith("The model's chat template took longer than the limit of 0.3 seconds")


def test_a_hub_id_is_looked_up_in_the_cache_and_never_downloaded(inspect, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    status, _, error = inspect("acme/chat")
    assert (status, "python3 scripts/start.py download acme/chat" in error) == (1, True)
    snapshot = write_folder(tmp_path / f"models--acme--chat/snapshots/{'a' * 40}")
    write_files(tmp_path, {"models--acme--chat/refs/main": snapshot.name})
    assert json.loads(inspect("acme/chat", "--json")[1])["path"] == str(snapshot)


def test_a_token_cannot_write_escape_codes_to_the_terminal(inspect, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"tokenizer.ggml.tokens": ["a", "\x1b[2J\n", *TOKENS[2:]]})
    assert r"\x1b[2J\n (1)" in inspect(path)[1]


@pytest.mark.slow
def test_no_back_end_is_imported(tmp_path):
    models = [str(write_folder(tmp_path / "model")), str(write_gguf(tmp_path / "m.gguf"))]
    code = (
        "import sys; from modules.cli.main import main;"
        f"print([main(['inspect', model, '--user-data-dir', {str(tmp_path)!r}]) for model in {models}],"
        "sorted({'torch', 'transformers', 'llama_cpp'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[0, 0] []"
