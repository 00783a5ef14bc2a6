"""Limits on constraints, all well above what real ones need."""

from llguidance import LLParserLimits

MAX_SOURCE_CHARACTERS = 2_000_000
MAX_NESTING = 500
MAX_COUNT = 1_000_000
MAX_COMPILE_SECONDS = 4.0


def matcher_limits() -> LLParserLimits:
    """llguidance's defaults assume long lexemes; exact grammars need more parser items per mask."""
    return LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=20_000_000,
        initial_lexer_fuel=50_000_000,
        step_lexer_fuel=10_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )
