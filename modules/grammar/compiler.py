"""From a constraint's source to the program that the matcher runs. Slow input is possible: call it in a sandbox."""

from llguidance import LLMatcher

from modules.contracts.constraints import CompiledConstraint, Constraint, ConstraintKind
from modules.grammar.analysis import check_rules_finish
from modules.grammar.diagnostics import SourceError, refuse
from modules.grammar.gbnf import read_gbnf
from modules.grammar.json_schema import lower_schema
from modules.grammar.limits import MAX_SOURCE_CHARACTERS, matcher_limits
from modules.grammar.lowering import lower


def compile_constraint(constraint: Constraint) -> CompiledConstraint:
    source = constraint.source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    try:
        return CompiledConstraint(_compile(constraint.kind, source))
    except SourceError as error:
        raise error.diagnostic.as_error(source) from None


def _compile(kind: ConstraintKind, source: str) -> str:
    if len(source) > MAX_SOURCE_CHARACTERS:
        refuse(f"The constraint has {len(source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}.")
    if kind is ConstraintKind.JSON_SCHEMA:
        program = lower_schema(source)
    else:
        root = read_gbnf(source)
        check_rules_finish(root)
        program = lower(root)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(program, limits=matcher_limits())
    if is_error:
        refuse(f"The constraint cannot be enforced: {messages[0].splitlines()[0].split('): ', 1)[-1]}")
    return program
