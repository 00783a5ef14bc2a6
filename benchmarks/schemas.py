"""How many real schemas are enforced correctly.

    .venv/bin/python -m benchmarks.schemas SAMPLE.jsonl

Each line of the sample is {"name", "schema", "tests": [{"valid", "data"}]}, as in MaskBench
(guidance-ai/jsonschemabench). A schema passes if it compiles, every valid instance is accepted and every invalid one
is rejected. Extra properties are allowed, as the specification has it.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import GramaryeError
from modules.grammar.compiler import compile_constraint, find_violation
from modules.grammar.limits import MAX_COMPILE_SECONDS
from modules.grammar.matcher import Matcher
from modules.grammar.schema.branches import CHECKED_AFTERWARDS
from modules.grammar.token_table import TokenTable


def read_sample(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def schema_constraint(case: dict[str, Any]) -> Constraint:
    return Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(case["schema"]), extra_properties=True)


def judge(case: dict[str, Any], seconds: list[float]) -> tuple[str, str]:
    """The outcome, and a detail for a failure."""
    constraint, began = schema_constraint(case), time.perf_counter()
    compiled = compile_constraint(constraint)
    seconds.append(time.perf_counter() - began)
    if seconds[-1] > MAX_COMPILE_SECONDS:
        return "refused", "past the time limit"
    matcher = Matcher(TokenTable.of_bytes(), compiled)
    has_deferred = any(CHECKED_AFTERWARDS in warning.message for warning in compiled.warnings)
    outcome = "passes with deferred keywords, by masks alone" if has_deferred else "passes, fully masked", ""
    for test in sorted(case["tests"], key=lambda test: test["valid"]):
        text = json.dumps(test["data"], ensure_ascii=False)
        status, offset = matcher.match(text)
        violation = find_violation(constraint, text) if status == "complete" else None
        is_accepted = status == "complete" and not violation
        if is_accepted and not test["valid"]:
            return "accepts an invalid instance", text[:300]
        if test["valid"] and not is_accepted:
            return "rejects a valid instance", violation or f"{text[max(0, offset - 70) : offset]}▶{text[offset:][:40]}"
        if violation:
            outcome = "passes by the final check" if has_deferred else "passes by the final check, unwarned", ""
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    cases = read_sample(parser.parse_args().sample)
    outcomes: Counter[str] = Counter()
    seconds: list[float] = []
    for case in cases:
        try:
            outcome, detail = judge(case, seconds)
        except GramaryeError as error:
            outcome, detail = "refused", error.message
        outcomes[outcome] += 1
        if detail or "unwarned" in outcome:
            print(f"{case['name']}: {outcome}: {detail}", flush=True)
    outcomes["passes in all"] = sum(count for outcome, count in outcomes.items() if outcome.startswith("passes"))
    for outcome, count in outcomes.most_common():
        print(f"{count:6} of {len(cases)}  {count / len(cases):6.1%}  {outcome}")
    print(f"Compile time: median {statistics.median(seconds) * 1000:.1f} ms, longest {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
