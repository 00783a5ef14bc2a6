"""The CPU time that real schemas take to compile and to mask, beside another checkout such as the last release.

    .venv/bin/python -m benchmarks.schema_speed SAMPLE.jsonl --baseline CHECKOUT [--every N]
    .venv/bin/python -m benchmarks.schema_speed --quotes

Each checkout follows the schemas' valid instances token by token, with a full mask at each one, on SmolLM2's
vocabulary. The sample's format is in benchmarks/schemas.py. Only the instances that both accept are compared.
--quotes measures instead what the text for x-quote adds to a request, in several scripts.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.vocabulary import open_vocabulary
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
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


def quoted_texts() -> dict[str, str]:
    """English is the manual. The others are random, so they repeat less than prose does, which is the harder case."""
    rng = random.Random(0)

    def drawn(first: int, count: int) -> list[str]:
        """Characters of one block, with frequencies that follow Zipf's law."""
        characters = [chr(first + index) for index in range(count)]
        return rng.choices(characters, [1 / (rank + 5) for rank in range(count)], k=_QUOTED_CHARACTERS)

    def mixed(*sources: Sequence[str]) -> str:
        return "".join(map(rng.choice, zip(*sources, strict=False)))

    manual = "".join(path.read_text(encoding="utf-8") for path in sorted(Path("docs").glob("*.md")))
    han, kana, thai, emoji = drawn(0x4E00, 4000), drawn(0x3041, 83), drawn(0xE01, 46), drawn(0x1F600, 80)
    texts = {
        "English": manual,
        "Chinese": "".join(han),
        "Japanese": mixed(han, kana, kana),
        "Thai": "".join(thai),
        "emoji": mixed(emoji, emoji, emoji, ["👍🏽 "] * len(emoji), manual.split(" ") * 10),
    }
    return {label: text[:_QUOTED_CHARACTERS] for label, text in texts.items()}


def time_quotes(table: TokenTable) -> None:
    """The CPU time that a text adds to a request: defining the source, starting the matchers, and the first mask."""
    # Imported here, since a baseline checkout runs this file too.
    from modules.grammar.matcher_cache import MatcherCache  # noqa: PLC0415
    from modules.grammar.quotes import define_source  # noqa: PLC0415

    quote = {"type": "string", "x-quote": True}
    for label, text in quoted_texts().items():
        figures = []
        for name, second in {"plain": quote, "with maxLength": quote | {"maxLength": 40}}.items():
            schema = {"properties": {"name": quote, "place": second}, "required": ["name", "place"], "type": "object"}
            compiled = compile_constraint(Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(schema)))
            seconds = []
            for _ in range(5):
                began = time.process_time()
                source, _ = define_source([text], compiled.quotes)
                matcher = MatcherCache(table).start(replace(compiled, quoted=source)).matcher
                matcher.consume_text('{"name": "')
                matcher.compute_mask()
                seconds.append(time.process_time() - began)
            figures.append(f"{statistics.median(seconds):.3f} s {name}")
        print(f"x-quote, {len(text):,} characters of {label}: {', '.join(figures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, nargs="?")
    parser.add_argument("--quotes", action="store_true")
    parser.add_argument("--baseline", type=Path, help="Without it, this prints the times of its own checkout as JSON.")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.quotes == bool(arguments.sample):
        parser.error("give either a sample or --quotes")
    _, table = open_vocabulary()
    if arguments.quotes:
        time_quotes(table)
        return
    cases = [json.loads(line) for line in arguments.sample.read_bytes().splitlines()[:: arguments.every]]
    if not arguments.baseline:
        print(json.dumps(measure(cases, table)))
        return
    # Started in the other checkout, this file imports that checkout's modules.
    program = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    command = [sys.executable, "-c", program, str(arguments.sample.resolve()), "--every", str(arguments.every)]
    theirs = json.loads(subprocess.check_output(command, cwd=arguments.baseline))
    compare("Default", measure(cases, table), theirs)
    compare("Extra properties", measure(cases, table, extra_properties=True), theirs)


if __name__ == "__main__":
    main()
