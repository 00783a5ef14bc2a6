"""How right `extract` is on the SNIPS slot-filling jobs, with examples and with quotes alone.

    .venv/bin/python -m benchmarks.extraction SNIPS_FOLDER --model MODEL [--rows 100] [--keep FOLDER] [-- FLAGS]

The folder has one folder for each job, with `schema.json`, `test.csv`, `answers.csv` and `examples-70.csv`. Each job is
one run of the command with its default settings, and with any flags after `--`. Its times include loading the model.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from modules.contracts.constraints import ConstraintKind
from modules.contracts.generation import ReplySettings
from modules.extraction.answers import Answers
from modules.extraction.journal import Journal
from modules.extraction.recipe import PromptTemplate, Recipe
from modules.store.grammar_files import read_constraint

WAYS = ("examples", "quote")
SERVER = Path(__file__).parent.parent / "server.py"
_HEADER = "| Way | Job | F1 | Precision | Recall | AUC | Not in the text | Rows a second | Rows a CPU second |"


class Figures(NamedTuple):
    f1: float
    precision: float
    recall: float
    auc: float
    num_not_in_text: float
    rows_per_second: float
    rows_per_cpu_second: float

    def __str__(self) -> str:
        return " | ".join(f"{value:.{digits}f}" for value, digits in zip(self, (1, 1, 1, 2, 0, 2, 2), strict=True))


def measure(job: Path, way: str, out: Path, flags: list[str]) -> Figures:
    command = [sys.executable, SERVER, "extract", job / "test.csv", "--schema", job / "schema.json", "--out", out]
    command += ["--examples", job / "examples-70.csv", "--no-estimate"] if way == "examples" else ["--quote"]
    began, cpu_before = time.monotonic(), cpu_seconds()
    subprocess.run([*map(str, command), "--restart", *flags], check=True, stdout=sys.stderr)
    seconds, used = time.monotonic() - began, cpu_seconds() - cpu_before
    recipe = Recipe("", "{text}", read_constraint(job / "schema.json", ConstraintKind.JSON_SCHEMA), ReplySettings())
    score = Answers(job / "answers.csv", recipe, PromptTemplate(recipe.prompt, ["text"])).score(Journal(out).records())
    shares = (100 * share for share in (score.overall.f1, score.overall.precision, score.overall.recall))
    speeds = score.num_rows / seconds, score.num_rows / used
    return Figures._make([*shares, score.auc or float("nan"), score.num_not_in_text, *speeds])


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("snips", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=int, default=100, help="The first so many of each job.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--keep", type=Path, help="A folder for the records.")
    flags, more = parser.parse_known_args()
    print(f"{_HEADER}\n|---|---|{'--:|' * len(Figures._fields)}")
    with TemporaryDirectory() as folder:
        more = [*(flag for flag in more if flag != "--"), "--model", flags.model, "--limit", str(flags.rows)]
        for way in flags.ways:
            results = []
            for job in sorted(path.parent for path in flags.snips.glob("*/schema.json")):
                out = (flags.keep or Path(folder)) / f"{job.name}-{way}.jsonl"
                results.append(measure(job, way, out, [*more, "--user-data-dir", folder]))
                print(f"| {way} | {job.name} | {results[-1]} |", flush=True)
            print(f"| {way} | Mean | {Figures._make(map(mean, zip(*results, strict=True)))} |", flush=True)


if __name__ == "__main__":
    main()
