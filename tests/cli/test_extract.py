"""The extract command."""

import csv
import json
import os
import signal
import subprocess

import psutil
import pytest

from modules.cli.terminal import treat_sigterm_as_ctrl_c
from modules.store.paths import UserData
from modules.store.settings_files import ModelSettingsFile
from tests.support.commands import run_command
from tests.support.scripted_loader import script
from tests.support.server import ROOT, SERVER, is_running, wait_until


def arguments_in(folder, *arguments):
    return ["extract", "--user-data-dir", folder / "data", *arguments]


def run(folder, *arguments):
    return run_command(folder, *arguments_in(folder, *arguments))


@pytest.fixture
def scripted_model(scripted_model, monkeypatch):
    monkeypatch.syspath_prepend(scripted_model)  # Its folder registers the loader.
    return scripted_model


def test_a_real_model_fills_a_spreadsheet_from_a_file_as_excel_saves_it(tmp_path, smollm_gguf):
    lines = [
        "Orders;",
        "",
        "Zip; Message ",
        "01234;I am Zoë and I live in Paris.",
        '00501;"Hello.\nI live in Tokyo."',
        "9;",
    ]
    (tmp_path / "in.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    city = {"properties": {"city": {"enum": ["Rome", "Paris", "Tokyo"]}}, "required": ["city"]}
    closed = {"type": "object", "additionalProperties": False}
    schema = {"properties": {"home": city | closed}, "required": ["home"]} | closed
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    flags = ["--model", smollm_gguf("q8_0"), "--schema", "schema.json", "--out", "out.csv", "--ctx-size", "512"]
    result = run(tmp_path, "in.csv", "--prompt", "{message} Which city is named? Answer in JSON.", *flags)
    assert (result.returncode, result.stdout) == (0, f"Wrote 3 of 3 rows to {tmp_path / 'out.csv'}; 1 failed.\n")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[:-1] for row in csv.reader(file)] == [
            ["Zip", "Message", "home.city", "error"],
            ["01234", "I am Zoë and I live in Paris.", "Paris", ""],
            ["00501", "Hello.\nI live in Tokyo.", "Tokyo", ""],
            ["9", "", "", "invalid_parameter: It has nothing in {Message}."],
        ]


def test_a_schemas_warnings_come_before_the_model_is_loaded(tmp_path):
    (tmp_path / "in.csv").write_text("message\nHello.\n")
    (tmp_path / "schema.json").write_text('```json\n{"name": "x", "schema": {"type": "string", "maxlength": 3,}}\n```')
    flags = ["--model", tmp_path / "missing.gguf", "--schema", "schema.json", "--out", "out.csv"]
    result = run(tmp_path, "in.csv", "--prompt", "{message}", *flags)
    assert result.stderr.index("Did you mean maxLength?") < result.stderr.index("missing.gguf")


@pytest.mark.slow
def test_the_same_command_finishes_a_job_that_was_killed(tmp_path, scripted_model):
    (tmp_path / "texts").mkdir()
    (gate := tmp_path / "gate").touch()
    for number in range(60):
        held = {"loop_while": str(gate), "delay": 0.1} if number == 30 else {}
        (tmp_path / f"texts/{number}.txt").write_text(script(str(number), **held))
    (tmp_path / "number.gbnf").write_text("root ::= [0-9]+")
    flags = [
        "texts",
        "--model",
        scripted_model,
        "--loader",
        "scripted",
        "--grammar",
        "number.gbnf",
        "--out",
        "out.jsonl",
    ]
    variables, out = os.environ | {"PYTHONPATH": f"{scripted_model}{os.pathsep}{ROOT}"}, tmp_path / "out.jsonl"
    command = [*SERVER, *arguments_in(tmp_path, *flags, "--prompt", "{text}")]
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as process:
        wait_until(lambda: process.poll() is not None or (out.exists() and out.stat().st_size))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    assert 0 < len(out.read_text().splitlines()) < 60
    gate.unlink()

    changed = run(tmp_path, *flags, "--prompt", "{text}?")
    assert (changed.returncode, "prompt has changed" in changed.stderr, "--restart" in changed.stderr) == (
        1,
        True,
        True,
    )
    resumed = run(tmp_path, *flags, "--prompt", "{text}")
    assert (resumed.returncode, "were done earlier" in resumed.stderr) == (0, True)
    records = list(map(json.loads, out.read_text().splitlines()))
    assert [(r["input"]["file"], r["output"]) for r in records] == [(f"{n}.txt", str(n)) for n in range(60)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", "{txt}"], "The columns are {text}"),
        (["--restart"], "none"),
        (["--out", "out.csv/out.csv"], "Nothing can be written"),
        (["--out", "in.csv"], "what is being read"),
        (["--schema", "in.csv", "--restart"], "JSON"),
        (["--items", "lines", "--restart"], "is no list of the schema"),
        (["--items", "lines", "--out", "out.jsonl"], "--items is for tables"),
        (["--answers", "out.csv", "--restart"], "what is being read"),
    ],
)
def test_a_mistake_is_named_and_costs_no_earlier_output(tmp_path, flags, words):
    (tmp_path / "in.csv").write_text("text\nhello\n")
    (tmp_path / "any.json").write_text("{}")
    (tmp_path / "out.csv").write_text("kept")
    result = run(
        tmp_path, "in.csv", "--model", "none", "--prompt", "{text}", "--schema", "any.json", "--out", "out.csv", *flags
    )
    assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (1, True, False), result.stderr
    assert (tmp_path / "out.csv").read_text() == "kept"


def test_a_change_in_the_models_saved_settings_is_refused(tmp_path, scripted_model):
    (tmp_path / "in.jsonl").write_text(2 * (json.dumps({"text": script("1")}) + "\n"))
    (tmp_path / "number.gbnf").write_text("root ::= [0-9]+")
    (tmp_path / "data/loras/legal").mkdir(parents=True)
    flags = ["in.jsonl", "--model", scripted_model, "--loader", "scripted", "--grammar", "number.gbnf"]
    flags += ["--prompt", "{text}", "--out", "out.jsonl"]
    assert run(tmp_path, *flags, "--limit", "1").returncode == 0
    saved = ModelSettingsFile(UserData(tmp_path / "data").model_settings)
    saved.write(str(scripted_model), {"lora": ["legal"], "chat_template": "{{ messages }}"})
    result = run(tmp_path, *flags)
    assert (result.returncode, "adapters and the chat template have changed" in result.stderr) == (1, True)
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 1


def test_kill_stops_a_job_that_a_script_started_in_the_background():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        treat_sigterm_as_ctrl_c()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
