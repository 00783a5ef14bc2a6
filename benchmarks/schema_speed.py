"""The CPU time that real schemas take to compile and to mask, beside another checkout such as the last release.

    .venv/bin/python -m benchmarks.schema_speed SAMPLE.jsonl --baseline CHECKOUT [--every N]

Each checkout follows the schemas' valid instances token by token, with a full mask at each one, on SmolLM2's
vocabulary. The sample's format is in benchmarks/schemas.py. Only the instances that both accept are compared.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

from benchmarks.vocabulary import open_vocabulary
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
from modules.grammar.service import GrammarService
from modules.grammar.token_table import TokenTable

_QUOTED_CHARACTERS = 50_000
Times = dict[str, tuple[float, float, int]]  # By schema: seconds to compile, seconds in masks, and tokens.


def measure(cases: list[dict[str, Any]], table: TokenTable, **options: bool) -> Times:
    times = {}
    for case in cases:
        began = time.process_time()
        try:
            constraint = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(case["schema"]), **options)
            matcher = Matcher(table, compile_constraint(constraint))
        except GramaryeError:
            continue
        compile_seconds = time.process_time() - began
        text = next((json.dumps(test["data"], ensure_ascii=False) for test in case["tests"] if test["valid"]), "")
        if matcher.copy().try_bytes(text.encode())[1]:
            tokens, began = table.encode(text.encode()), time.process_time()
            for token in tokens:
                matcher.compute_mask()
                matcher.consume(token)
            times[case["name"]] = (compile_seconds, time.process_time() - began, len(tokens))
    return times


def compare(label: str, ours: Times, theirs: Times) -> None:
    names = ours.keys() & theirs.keys()
    (our_compile, our_masks, tokens), (their_compile, their_masks, _) = (
        [sum(column) for column in zip(*(times[name] for name in names), strict=True)] for times in (ours, theirs)
    )
    print(
        f"{label}, {len(names)} schemas: compiling {1e3 * our_compile / len(names):.1f} ms "
        f"({our_compile / their_compile:.2f} of the baseline), a mask {1e6 * our_masks / tokens:.0f} µs "
        f"({our_masks / their_masks:.2f})"
    )


async def time_quotes(table: TokenTable) -> None:
    """What a text adds to a request: preparing it in the sandbox, building the matcher, and the first masks."""
    quote = {"type": "string", "x-quote": True}
    schema = {"properties": {"name": quote, "place": quote}, "required": ["name", "place"], "type": "object"}
    constraint, rng = Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(schema)), random.Random(0)
    manual = "".join(path.read_text(encoding="utf-8") for path in sorted(Path("docs").glob("*.md")))
    chinese = "".join(chr(0x4E00 + int(rng.expovariate(1 / 400))) for _ in range(_QUOTED_CHARACTERS))
    async with aclosing(GrammarService()) as grammars:
        await grammars.compile_for(constraint, ["Starts the sandbox."], False)
        for label, text in (("English", manual[:_QUOTED_CHARACTERS]), ("Chinese", chinese)):
            seconds = []
            for _ in range(5):
                began = time.perf_counter()
                matcher = Matcher(table, await grammars.compile_for(constraint, [text], False))
                matcher.consume_text('{"name": "')
                matcher.compute_mask()
                seconds.append(time.perf_counter() - began)
            print(f"x-quote, {len(text):,} characters of {label}: {sorted(seconds)[2]:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--baseline", type=Path, help="Without it, this prints the times of its own checkout as JSON.")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    cases = [json.loads(line) for line in arguments.sample.read_bytes().splitlines()[:: arguments.every]]
    _, table = open_vocabulary()
    if not arguments.baseline:
        print(json.dumps(measure(cases, table)))
        return
    # Started in the other checkout, this file imports that checkout's modules.
    program = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, str(arguments.sample.resolve()), "--every", str(arguments.every)]
    theirs = json.loads(subprocess.check_output(command, cwd=arguments.baseline))
    compare("Default", measure(cases, table), theirs)
    compare("Extra properties", measure(cases, table, extra_properties=True), theirs)
    asyncio.run(time_quotes(table))


if __name__ == "__main__":
    main()
