"""Mask and compile times on the bundled GBNF grammars, beside llguidance's own converter and xgrammar.

    .venv/bin/pip install xgrammar==0.2.9
    .venv/bin/python -m benchmarks.masks

Every engine follows the same random sentences, cut into the model's tokens. A step is what an engine does for one
token: find the allowed set as one flag per token, then consume the token. Each sentence starts from a fresh matcher.
"""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import xgrammar
from transformers import AutoTokenizer

from benchmarks.vocabulary import open_vocabulary
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import compile_constraint
from modules.grammar.explorer import examples
from modules.grammar.limits import matcher_limits
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.isolation.channel import THREAD_STACK_BYTES
from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS

NUM_SENTENCES = 30
NUM_ROUNDS = 5
SLOW_STEP_SECONDS = 0.005  # An engine that is slower than this gets one round, not minutes of them.

Step = Callable[[int], bool]  # Returns whether the token was allowed.
Start = Callable[[], Step]


def unpacked(bits: Any) -> Any:
    return np.unpackbits(np.frombuffer(bits, dtype=np.uint8), bitorder="little")


def ours(table: TokenTable, source: str) -> Start:
    first = Matcher(table, compile_constraint(Constraint(ConstraintKind.GBNF, source)))

    def step(matcher: Matcher, token_id: int) -> bool:
        # As in a reply, a forced token needs no mask.
        is_allowed = matcher.compute_forced_tokens()[:1] == [token_id] or matcher.compute_mask()[token_id]
        matcher.consume(token_id)
        return bool(is_allowed)

    return lambda: partial(step, first.copy())


def converter(tokenizer: llguidance.LLTokenizer, source: str) -> Start:
    first = llguidance.LLMatcher(
        tokenizer, llguidance.grammar_from("gbnf", source), log_level=0, limits=matcher_limits()
    )

    def step(matcher: llguidance.LLMatcher, token_id: int) -> bool:
        unpacked(matcher.compute_bitmask())
        return matcher.consume_token(token_id)

    return lambda: partial(step, first.deep_copy())


def with_xgrammar(info: Any, source: str) -> Start:
    compiled = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False).compile_grammar(source)
    bitmask = xgrammar.allocate_token_bitmask(1, info.vocab_size)

    def step(matcher: Any, token_id: int) -> bool:
        matcher.fill_next_token_bitmask(bitmask)
        unpacked(bitmask.numpy())
        return bool(matcher.accept_token(token_id))

    return lambda: partial(step, xgrammar.GrammarMatcher(compiled))


def mean_step_seconds(start: Start, sentences: Sequence[Sequence[int]]) -> float | None:
    """None if the engine rejects one of these valid sentences."""
    seconds = 0.0
    for sentence in sentences:
        step, began = start(), time.perf_counter()
        if not all(map(step, sentence)):
            return None
        seconds += time.perf_counter() - began
    return seconds / sum(map(len, sentences))


def measure(
    engines: dict[str, Callable[[str], Start]], source: str, sentences: Sequence[Sequence[int]]
) -> dict[str, tuple[float, float | None]]:
    """Each engine's compile time and mean step time, as medians over rounds in which the engines alternate."""
    compiles: dict[str, list[float]] = {name: [] for name in engines}
    steps: dict[str, list[float | None]] = {name: [] for name in engines}
    for round_number in range(NUM_ROUNDS):
        for name, build in engines.items():
            if round_number and (steps[name][0] or 0) > SLOW_STEP_SECONDS:
                continue
            began = time.perf_counter()
            try:
                start: Start | None = build(source)
            except Exception:  # A peer refuses the grammar, each with an exception of its own.
                if name == "ours":
                    raise
                start = None
            compiles[name].append(time.perf_counter() - began)
            steps[name].append(mean_step_seconds(start, sentences) if start else None)
    return {
        name: (
            statistics.median(compiles[name]),
            statistics.median(filter(None, steps[name])) if all(steps[name]) else None,
        )
        for name in engines
    }


def report_scaling(table: TokenTable) -> None:
    def compile_seconds(num_rules: int) -> float:
        rules = "".join(f'r{i} ::= "key{i}=" [a-z]+ (";" r{i + 1} | "(" root ")")?\n' for i in range(num_rules))
        began = time.perf_counter()
        ours(table, f'root ::= r0\n{rules}r{num_rules} ::= "end"')
        return time.perf_counter() - began

    def output_seconds(source: str, opening: str, item: str, count: int) -> float:
        tokens = table.encode((opening + item * count).encode())
        return (mean_step_seconds(ours(table, source), [tokens]) or float("nan")) * len(tokens)

    json_source = GrammarLibrary(BUNDLED_GRAMMARS).read("json.gbnf").source
    right_recursive = 'root ::= item ("," root)?\nitem ::= [a-z]+ | "(" root ")"'
    costs: dict[str, Callable[[int], float]] = {
        "compiling 200 and 2,000 rules": compile_seconds,
        "JSON of 200 and 2,000 items": partial(output_seconds, json_source, '{"a": [', '{"key": "some text"}, '),
        "a right-recursive list of 200 and 2,000": partial(output_seconds, right_recursive, "", "(word),"),
    }
    for label, cost in costs.items():
        small, large = (statistics.median(cost(size) for _ in range(3)) for size in (200, 2000))
        print(f"{label}: {small * 1000:.0f} ms and {large * 1000:.0f} ms, {large / small:.1f} times")


def main() -> None:
    folder, table = open_vocabulary()
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    engines: dict[str, Callable[[str], Start]] = {
        "ours": partial(ours, table),
        "llguidance": partial(converter, llguidance.hf.from_tokenizer(tokenizer)),
        "xgrammar": partial(with_xgrammar, xgrammar.TokenizerInfo.from_huggingface(tokenizer)),
    }
    gc.freeze()  # The server's compiling process does not hold the peers' objects for the collector to scan.
    library, rows = GrammarLibrary(BUNDLED_GRAMMARS), []
    print("| Grammar | Ours, µs | llguidance, µs | Ratio | xgrammar, µs | Our compile, ms |\n|---|--:|--:|--:|--:|--:|")
    for name in (name for name in library.names() if name.endswith(".gbnf")):
        constraint = library.read(name)
        sentences = [table.encode(text.encode()) for text in examples(constraint, NUM_SENTENCES, seed=0)]
        sentences = [tokens for tokens in sentences if max(tokens) < table.vocabulary.width]
        rows.append(row := measure(engines, constraint.source, sentences))
        own, peer, _ = steps = [step for _, step in row.values()]
        cells = [f"{step * 1e6:,.0f}" if step else "wrong or refused" for step in steps]
        cells.insert(2, f"{own / peer:.2f}" if own and peer else "")
        print(f"| {name} | {' | '.join(cells)} | {row['ours'][0] * 1000:.1f} |", flush=True)
    worst = {name: max(row[name][1] or 0 for row in rows) for name in engines}
    print(f"xgrammar's worst grammar takes {worst['xgrammar'] / worst['ours']:.1f} times as long as our worst")
    print(f"Our median compile time: {statistics.median(row['ours'][0] for row in rows) * 1000:.1f} ms")
    threading.stack_size(THREAD_STACK_BYTES)  # As in the server's child processes.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(report_scaling, table).result()


if __name__ == "__main__":
    main()
