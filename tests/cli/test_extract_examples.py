"""The extract command with examples, quotes, answers and a second run. Its model is a scripted one in this process."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from modules.cli import extract
from modules.contracts.generation import ChatFormat
from tests.cli.test_extract import run
from tests.support.reciting_engine import RecitingEngine, RecitingLoader

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FLAGS = ("in.csv", "--model", "owner/model", "--schema", "schema.json", "--out", "out.csv")


class CityEngine(RecitingEngine):
    """It wants to answer with the last word of the prompt, and with Paris for Nowhere."""

    def __init__(self):
        super().__init__(RecitingLoader(), ChatFormat("{% for m in messages %}{{ m.content }}\n{% endfor %}"))
        self.prompts, self.num_loads = [], 0

    async def generate(self, request):
        self.prompts.append(request.prompt)
        self._loader.wanted = json.dumps({"city": request.prompt.split()[-1].replace("Nowhere", "Paris")}).encode()
        async for event in super().generate(request):
            yield event


@pytest.fixture
def engine(tmp_path, monkeypatch):
    async def load(*_):
        engine.num_loads += 1
        return engine

    engine = CityEngine()
    monkeypatch.setattr(extract, "_load", load)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return engine


def write(path, *rows):
    path.write_text("".join(f"{row}\n" for row in rows))


def column(path, name):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_examples_need_no_prompt_give_one_estimate_and_cannot_change(tmp_path, engine):
    write(tmp_path / "in.csv", "id,note,remark", *(f"{n},Go to Town{n},none" for n in range(20)))
    write(tmp_path / "examples.csv", "note,city", *(f"Fly to City{n},City{n}" for n in range(10)))
    first = run(tmp_path, *FLAGS, "--examples", "examples.csv", "--limit", "10")
    assert "F1: 100. This is rough: from 5 held-out examples, it may well be anywhere from 57 to 100" in first.stdout
    held_out = [prompt.split()[-1] for prompt in engine.prompts[:5]]
    assert [sum(prompt.count(city) for prompt in engine.prompts[:5]) for city in held_out] == [1] * 5
    assert [prompt.count('{"city": "City') for prompt in engine.prompts] == [5] * 5 + [10] * 10

    write(tmp_path / "other.csv", "note,city", "Fly to Rome,Rome")
    changed = run(tmp_path, *FLAGS, "--examples", "other.csv")
    assert (changed.returncode, "The set of examples has changed" in changed.stderr) == (1, True)
    second = run(tmp_path, *FLAGS, "--examples", "examples.csv")
    assert ("(from an earlier run): 100" in second.stdout, len(engine.prompts)) == (True, 25)
    assert column(tmp_path / "out.csv", "city") == [f"Town{n}" for n in range(20)]

    third = run(tmp_path, *FLAGS, "--examples", "examples.csv", "--no-estimate", "--restart", "--limit", "10")
    assert ("Estimat" in third.stdout + third.stderr, len(engine.prompts)) == (False, 35)


def test_a_quote_is_never_invented(tmp_path, engine):
    write(tmp_path / "in.csv", "id,text", "1,Go to Oslo", "2,Go Nowhere")
    assert run(tmp_path, *FLAGS, "--quote").returncode == 0
    found, other = column(tmp_path / "out.csv", "city")
    assert (found, other in "Go Nowhere") == ("Oslo", True)


def test_the_advice_mends_a_run_and_scoring_it_loads_no_model(tmp_path, engine):
    write(tmp_path / "in.csv", "id,text", "1,To Oslo", "2,To Llanfairpwllgwyngyll", "3,", "4,Go Nowhere")
    write(tmp_path / "answers.csv", "text,city", "Go Nowhere,", "To Oslo,oslo", "To Llanfairpwllgwyngyll,Llanfair")
    write(tmp_path / "other.csv", "text,city", "To Rome,Rome")
    refused = run(tmp_path, *FLAGS, "--answers", "other.csv")
    assert (refused.returncode, "matches no row" in refused.stderr, engine.num_loads) == (1, True, 0)
    first = run(tmp_path, *FLAGS, "--max-tokens", "20")
    assert (first.returncode, "1 row ran out of tokens. Raise --max-tokens from 20" in first.stderr) == (0, True)
    assert ("2 failed" in run(tmp_path, *FLAGS, "--no-retry").stdout, engine.num_loads) == (True, 1)
    assert ("1 failed" in run(tmp_path, *FLAGS).stdout, len(engine.prompts)) == (True, 4)

    scored = run(tmp_path, *FLAGS, "--answers", "answers.csv")
    lines = [" ".join(line.split()) for line in scored.stdout.splitlines()]
    assert (scored.returncode, engine.num_loads) == (0, 2)
    assert {"city 33.3 50.0 40.0 1 3 2", "Strings that are not in their row's text: 1 of 3."} <= set(lines)
    assert lines[lines.index("answers.csv, line 2: Go Nowhere") + 1].startswith('city: wrote "Paris", which is not')


def test_a_released_job_is_finished_with_more_tokens(tmp_path, engine):
    shutil.copytree(Path(__file__).parents[1] / "extraction/released_jobs", tmp_path, dirs_exist_ok=True)
    (tmp_path / "ok.gbnf").write_text('root ::= "ok"')
    before = (tmp_path / "msgs.out.jsonl").read_bytes()
    flags = ["--model", "owner/model", "--grammar", "ok.gbnf", "--prompt", "{message}", "--out", "msgs.out.jsonl"]
    result = run(tmp_path, "msgs.csv", *flags, "--max-tokens", "2048")
    assert (result.returncode, result.stdout.endswith("; 0 failed.\n"), len(engine.prompts)) == (0, True, 1)
    assert (tmp_path / "msgs.out.jsonl").read_bytes().startswith(before)
