"""How long the commands take to answer and the server to start, beside a bare interpreter.

    .venv/bin/python -m benchmarks.startup [--model MODEL] [--rounds N]

Each round runs every case once, in a new process. A first round, which fills the caches, is left out.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tests.support.server import ROOT, Server

_CHECK = ("server.py", "grammar", "check")
COMMANDS = {
    "python -c pass": ("-c", "pass"),
    "--help": ("server.py", "--help"),
    "grammar check, GBNF": (*_CHECK, "grammars/json.gbnf"),
    "grammar check, GBNF, --text": (*_CHECK, "grammars/json.gbnf", "--text", '{"a": 1'),
    "grammar check, Lark": (*_CHECK, "grammars/calls.lark"),
    "grammar check, Lark, --text": (*_CHECK, "grammars/calls.lark", "--text", ""),
    "grammar check, JSON Schema": (*_CHECK, "grammars/review.json"),
    "grammar check, JSON Schema, --text": (*_CHECK, "grammars/review.json", "--text", "{"),
}


def time_commands() -> Iterator[tuple[str, float]]:
    for name, arguments in COMMANDS.items():
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        yield name, time.perf_counter() - began


def time_server(model: str) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        with Server(Path(folder), "--model", model) as server:
            server.http.get("/").raise_for_status()
            yield "the page", time.perf_counter() - began
            health = server.wait_for("ready", "failed")
            yield "a healthy model", time.perf_counter() - began
    if health["status"] == "failed":
        sys.exit(health["error"]["message"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="As the server takes it.")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    model = str(Path(flags.model).resolve()) if Path(flags.model).exists() else flags.model
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(flags.rounds + 1):
        for name, taken in (*time_commands(), *time_server(model)):
            seconds[name].append(taken)
    print("| Seconds until | Median | Least | Most |\n|---|---|---|---|")
    for name, (_, *taken_each) in seconds.items():
        print(f"| {name} | {statistics.median(taken_each):.2f} | {min(taken_each):.2f} | {max(taken_each):.2f} |")


if __name__ == "__main__":
    main()
