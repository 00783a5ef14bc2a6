"""Many clients against a real server whose worker is killed and whose model is switched, with every answer judged.

    .venv/bin/python -m benchmarks.soak [--minutes 15] [--clients 16] [--seed 0] [--calm]

docs/performance.md has the method. The exit status is 1 if anything was found.
"""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak_cases import CONTEXT_TOKENS, Case, draw_case, draw_prompt
from benchmarks.soak_client import DEADLINE_SECONDS, Answer, ask, ask_and_leave
from benchmarks.soak_judge import certain_start, find_faults, outcome_of
from benchmarks.soak_resources import SAMPLE_SECONDS, Resources
from tests.support.back_ends import gguf_of
from tests.support.server import Server, wait_until
from tests.support.tiny_models import write_model

_KILL_SECONDS = 60
_KILLS_PER_SWITCH = 3
_FLAGS = ("--cpu", "--threads=1", "--parallel=8", f"--ctx-size={CONTEXT_TOKENS}", "--drain-timeout=1")


@dataclass
class _Blow:
    """A kill or a switch, which excuses one error code in the requests that it overlaps."""

    code: str
    began: float
    ended: float = math.inf


class Soak:
    def __init__(self, server: Server, seconds: float) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.blows: list[_Blow] = []
        self._server = server
        self._address = urlsplit(server.url).netloc
        self._began = time.monotonic()
        self._end = self._began + seconds
        self._lock = threading.Lock()

    def be_a_client(self, rng: Random) -> None:
        while time.monotonic() < self._end:
            case, way = draw_case(rng), rng.random()
            if way < 0.05:
                ask_and_leave(self._address, case.path, case.body, rng.choice([0, 0.01, 0.2]), rng.choice([0, 0, 9]))
                self._count("left before the answer")
            elif way < 0.1:
                self._compare_with_fresh_reading(draw_prompt(rng))
            else:
                self._ask(case, rng.randint(1, 12) if way < 0.25 else None)

    def strike(self, models: list[Path]) -> None:
        """The first model is the one that is loaded."""
        others = cycle([*models[1:], models[0]])
        for number in count(1):
            if not self._wait_for_second(number * _KILL_SECONDS - 5):
                return
            pid = wait_until(lambda: self._server.health()["worker_pid"], DEADLINE_SECONDS)
            self.blows.append(blow := _Blow("worker_crashed", time.monotonic()))
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: self._server.health()["worker_pid"] != pid, DEADLINE_SECONDS)  # noqa: B023
            blow.ended = time.monotonic()
            if number % _KILLS_PER_SWITCH == 1 and self._wait_for_second((number + 0.5) * _KILL_SECONDS):
                self.blows.append(blow := _Blow("model_unloaded", time.monotonic()))
                body = {"model_name": str(next(others))}
                self._server.http.post(
                    "/v1/internal/model/load", json=body, timeout=DEADLINE_SECONDS
                ).raise_for_status()
                blow.ended = time.monotonic()

    def watch(self, resources: Resources) -> None:
        while time.monotonic() < self._end:
            resources.sample(self._server.health()["worker_pid"])
            time.sleep(SAMPLE_SECONDS)

    def report(self, fault: str, request: object = None) -> None:
        with self._lock:
            self.faults.append(fault)
            print(f"{time.monotonic() - self._began:.0f} s: {fault}\n  {json.dumps(request)}", file=sys.stderr)

    def _wait_for_second(self, second: float) -> bool:
        """False if the run is over by then."""
        time.sleep(max(0, min(self._began + second, self._end) - time.monotonic()))
        return time.monotonic() < self._end

    def _ask(self, case: Case, most_lines: int | None = None) -> Answer:
        began = time.monotonic()
        answer = ask(self._address, case.path, case.body, most_lines)
        excused = {blow.code for blow in self.blows if blow.ended >= began}
        for fault in find_faults(case, answer, excused):
            self.report(fault, case.body)
        self._count(outcome_of(answer))
        return answer

    def _compare_with_fresh_reading(self, prompt: str) -> None:
        """A wrong cache or draft still gives valid text. With `echo` and scores, a request uses neither."""
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        usual = self._ask(Case("free text", body))
        fresh = self._ask(Case("free text", body | {"echo": True, "logprobs": 10}))
        if usual.is_whole and fresh.is_whole and usual.model == fresh.model:
            text, expected = usual.choices[0].text, certain_start(fresh)
            if not text.startswith(expected):
                self.report(f"invalid output: {usual.model} wrote {text!r}, but afresh {expected!r}", body)

    def _count(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1


def write_models(folder: Path) -> list[Path]:
    """Two kinds of tokenizer, each for both loaders."""
    first, second = (
        write_model(folder / kind, kind, max_position_embeddings=CONTEXT_TOKENS)
        for kind in ("byte_level", "byte_fallback")
    )
    return [first, gguf_of(second), gguf_of(first), second]


def read_metric(server: Server, name: str) -> dict[str, float]:
    """By the values of its labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"gramarye_{name}")
    return {" ".join(sample.labels.values()): sample.value for sample in samples}


def run(folder: Path, flags: argparse.Namespace) -> bool:
    models = write_models(folder)
    with Server(folder, "--model", models[flags.first_model], *_FLAGS) as server:
        wait_until(lambda: server.health()["worker_pid"], DEADLINE_SECONDS)
        soak, resources = Soak(server, flags.minutes * 60), Resources(server.process.pid, flags.clients)
        with ThreadPoolExecutor(flags.clients + 2) as pool:
            jobs = [pool.submit(soak.be_a_client, Random(f"{flags.seed} {index}")) for index in range(flags.clients)]
            jobs.append(pool.submit(soak.watch, resources))
            if not flags.calm:
                jobs.append(pool.submit(soak.strike, models[flags.first_model :] + models[: flags.first_model]))
        for error in filter(None, (job.exception() for job in jobs)):
            soak.report(f"the run broke off: {error!r}")
        wait_until(lambda: not read_metric(server, "requests_in_flight")[""], DEADLINE_SECONDS)
        tokens = read_metric(server, "tokens_total")
    for fault in resources.find_faults():
        soak.report(fault)
    for line in server.log.read_text().splitlines():
        if " ERROR " in line or "Traceback" in line:
            soak.report(f"the server logged: {line}")
    _print_summary(soak, resources, tokens)
    return not soak.faults


def _print_summary(soak: Soak, resources: Resources, tokens: dict[str, float]) -> None:
    print("| Outcome | Requests |\n|---|--:|")
    for outcome, number in [*soak.outcomes.most_common(), ("All", soak.outcomes.total())]:
        print(f"| {outcome} | {number:,} |")
    print("", *resources.table(), sep="\n")
    blows = Counter(blow.code for blow in soak.blows)
    print(f"{blows['worker_crashed']} kills and {blows['model_unloaded']} switches.")
    print("Tokens:", ", ".join(f"{number:,.0f} {kind}" for kind, number in tokens.items()))
    print("Faults:", dict(Counter(fault.partition(":")[0] for fault in soak.faults)) or "none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0, help="Fixes each client's requests, but not their timing.")
    parser.add_argument("--calm", action="store_true", help="No kills or switches, so that one worker lives long.")
    parser.add_argument("--first-model", type=int, choices=range(4), default=0, help="1 and 2 run on llama.cpp.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if run(Path(folder), flags) else 1)


if __name__ == "__main__":
    main()
