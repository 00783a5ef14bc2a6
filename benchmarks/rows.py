"""Whether `extract` takes time in proportion to its rows, and the same memory for any number.

    .venv/bin/python -m benchmarks.rows [--rows 1000] [--out-suffix .csv]

The model is tiny and random, so that the time is the job's own. One row shows what starting up takes.
"""

import argparse
import csv
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.back_ends import gguf_of
from tests.support.server import SERVER
from tests.support.tiny_models import write_model

_FIELDS = {"kind": {"enum": ["order", "complaint", "other"]}, "urgent": {"type": "boolean"}}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_POLL_SECONDS = 0.25


class Figures(NamedTuple):
    seconds: float
    own_mib: float
    total_mib: float  # With the worker and the sandboxes.


def measure(folder: Path, model: Path, num_rows: int, suffix: str) -> Figures:
    source, out = folder / f"in-{num_rows}.csv", folder / f"out-{num_rows}{suffix}"
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *((n, f"message {n} about {n * 7919}") for n in range(num_rows))])
    flags = [f"--model={model}", f"--schema={folder / 'schema.json'}", f"--out={out}", f"--user-data-dir={folder}"]
    began, own, total = time.perf_counter(), 0, 0
    command = [*SERVER, "extract", source, "--prompt=Sort this: {text}", "--threads=1", *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                sizes = [each.memory_info().rss for each in (process, *process.children(recursive=True))]
                own, total = max(own, sizes[0]), max(total, sum(sizes))
            time.sleep(_POLL_SECONDS)
        if f"Wrote {num_rows:,} of {num_rows:,} rows to {out}; 0 failed." not in process.stdout.read():
            raise RuntimeError(f"The run of {num_rows} rows failed.")
    return Figures(time.perf_counter() - began, own / 2**20, total / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1000, help="The smaller run; the larger has ten times as many.")
    parser.add_argument("--out-suffix", default=".csv", choices=[".jsonl", ".csv", ".xlsx"])
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "schema.json").write_text(json.dumps(_SCHEMA))
        model = gguf_of(write_model(folder / "model"))
        runs = {rows: measure(folder, model, rows, flags.out_suffix) for rows in (1, flags.rows, 10 * flags.rows)}
    print("| Rows | Seconds | Peak MiB, the command | Peak MiB, with its children |\n|--:|--:|--:|--:|")
    for rows, figures in runs.items():
        print(f"| {rows:,} | {figures.seconds:.1f} | {figures.own_mib:.0f} | {figures.total_mib:.0f} |")
    start, small, large = runs.values()
    times = (large.seconds - start.seconds) / (small.seconds - start.seconds)
    memory = large.total_mib / small.total_mib
    print(f"Ten times the rows: {times:.1f} times the time after start-up, and {memory:.2f} times the memory.")


if __name__ == "__main__":
    main()
