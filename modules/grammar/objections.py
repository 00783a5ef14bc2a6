"""Asks llguidance whether it can compile a program."""

from llguidance import LLMatcher

from modules.grammar.limits import matcher_limits


def objection_to(program: str) -> str:
    """Why it cannot; empty if it can."""
    try:
        is_error, messages = LLMatcher.validate_grammar_with_warnings(program, limits=matcher_limits())
    except BaseException as error:
        # Its regex simplifier panics on some alternatives that overlap. The class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        return f"llguidance failed: {error}"
    return messages[0].splitlines()[0].split("): ", 1)[-1][:300] if is_error else ""
