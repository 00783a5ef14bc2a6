"""Limits on constraints, all well above what real ones need, and the check of a program against llguidance's."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from modules.contracts.constraints import CompiledConstraint

MAX_SOURCE_CHARACTERS = 2_000_000
MAX_NESTING = 500
MAX_CHAIN_DEPTH = 25_000  # The threads of a child process have enough stack for 40,000.
MAX_COUNT = 1_000_000
MAX_TEMPLATE_USES = 10_000
MAX_SCHEMA_DEPTH = 150
MAX_DYNAMIC_SCOPES = 256
MAX_FORCED_CHARACTERS = 10_000  # llguidance computes all of a forced text, however few tokens are wanted.
MAX_QUOTED_CHARACTERS = 1_000_000
MAX_TOKEN_TERMINALS = 256
MAX_TOKEN_PARSES = 32
MAX_COMPILE_SECONDS = 4.0
MAX_MATCH_SECONDS = 20.0
MATCHER_SECONDS_PER_TOKEN = 0.1
MATCHER_SPARE_SECONDS = 2.0  # How far a request may exceed the per-token limit, as when a large lexer is first built.


def matcher_limits() -> LLParserLimits:
    """llguidance's defaults assume long lexemes. Our lowering makes short ones, which need more parser items."""
    return LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=10_000_000,
        initial_lexer_fuel=50_000_000,
        step_lexer_fuel=10_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )


def cache_cost(constraint: CompiledConstraint) -> int:
    """A cache entry's size in bytes, with a floor that bounds the number of small entries."""
    return (
        len(constraint.program)
        + len(constraint.guide or b"")
        + len(constraint.containers)
        + len(constraint.quoted)
        + len(constraint.unbounded)
        + 2**16
    )


def matching_terminals(terminals: Sequence[str], definitions: str = "") -> list[str]:
    """The JSON string terminals that match at least one text. One that matches none is a dead end in llguidance."""
    if not terminals:
        return []
    start = "start: " + " | ".join(f'"{index}:" (T{index} | "none")' for index in range(len(terminals)))
    lines = [start, *(f"T{index}: {terminal}" for index, terminal in enumerate(terminals)), definitions]
    matcher = LLMatcher(LLTokenizer("byte"), "\n".join(lines), log_level=0, limits=matcher_limits())
    probes = {terminal: list(b'%d:"' % index) for index, terminal in enumerate(terminals)}
    found = [terminal for terminal, probe in probes.items() if matcher.validate_tokens(probe) == len(probe)]
    return list(terminals) if matcher.is_error() else found  # The real matcher will meet that error, and report it.


def llguidance_error(program: str) -> str:
    """Why llguidance cannot compile the program, or "" if it can."""
    try:
        is_error, messages = LLMatcher.validate_grammar_with_warnings(program, limits=matcher_limits())
    except BaseException as error:
        # llguidance panics on some overlapping alternatives, and PanicException cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        return f"llguidance failed: {error}"
    return messages[0].splitlines()[0].split("): ", 1)[-1][:300] if is_error else ""
