"""Compiles a constraint into the program that the matcher runs.

Some input is very slow to compile, so call these functions in a sandbox.
"""

import pkgutil
from dataclasses import replace

from modules.contracts.constraints import (
    CompiledConstraint,
    Constraint,
    ConstraintKind,
    Diagnostic,
)
from modules.contracts.reply_format import CallLayout
from modules.grammar.diagnostics import SourceError, refuse, with_excerpt
from modules.grammar.ir import (
    Grammar,
    check_depth,
    check_rules_finish,
    pack,
    shortest_lengths,
    unreachable_rules,
)
from modules.grammar.limits import MAX_FORCED_CHARACTERS, MAX_SOURCE_CHARACTERS, llguidance_error
from modules.grammar.lowering.program import lower, rewrite_recursion_as_loops

# Each reader is imported on first use, since a short grammar compiles faster than its libraries import.
_READERS = {
    ConstraintKind.GBNF: "modules.grammar.readers.gbnf:read_gbnf",
    ConstraintKind.LARK: "modules.grammar.readers.lark:read_lark",
    ConstraintKind.REGEX: "modules.grammar.readers.regex:read_regex",
    ConstraintKind.CHOICE: "modules.grammar.readers.json_text:read_choice",
}
_COMPILE_SCHEMA = "modules.grammar.schema.compiler:compile_schema"
_COMPILE_ARGUMENTS = "modules.grammar.schema.arguments:compile_arguments"
_COMPILE_EMBEDDED = "modules.grammar.schema.embedding:compile_embedded"
_MAX_WARNINGS = 50


def compile_constraint(
    constraint: Constraint,
    with_guide: bool = False,
    unquotable: frozenset[str] = frozenset(),
    start: str = "start",
    layout: CallLayout | None = None,
) -> CompiledConstraint:
    """`with_guide` also keeps the packed IR, for the Earley parser. Raises SourceError.

    A schema is compiled without the values whose quote terminals are in `unquotable`, and its first rule is `start`.
    With a `layout`, it is written as that layout writes a call's arguments.
    """
    source = normalized_source(constraint)
    try:
        compiled = _compile(replace(constraint, source=source), with_guide, unquotable, start, layout)
    except SourceError as error:
        raise SourceError(with_excerpt(error.diagnostic, source.split("\n"))) from None
    except RecursionError:
        refuse("The constraint nests too deeply. Move inner parts into rules or definitions of their own.")
    lines = source.split("\n")
    warnings = [with_excerpt(warning, lines) for warning in compiled.warnings[:_MAX_WARNINGS]]
    if (num_more := len(compiled.warnings) - _MAX_WARNINGS) > 0:
        warnings.append(Diagnostic("warning", f"There are {num_more} more warnings."))
    return replace(compiled, warnings=tuple(warnings))


def find_violation(constraint: Constraint, text: str) -> str | None:
    """Validates a text that the matcher calls complete. Only a JSON Schema has rules that masks cannot enforce."""
    if constraint.kind is not ConstraintKind.JSON_SCHEMA:
        return None
    from modules.grammar.schema.compiler import validator_for  # noqa: PLC0415

    return validator_for(normalized_source(constraint)).violation(text)


def read_grammar(kind: ConstraintKind, source: str) -> Grammar:
    """For every kind of constraint except JSON Schema."""
    grammar: Grammar = pkgutil.resolve_name(_READERS[kind])(source)
    return grammar


def normalized_source(constraint: Constraint) -> str:
    if len(constraint.source) > MAX_SOURCE_CHARACTERS:
        refuse(f"The constraint has {len(constraint.source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}.")
    if constraint.kind is ConstraintKind.REGEX:  # In a regex every character matters, line endings too.
        return constraint.source
    return constraint.source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _compile(
    constraint: Constraint, with_guide: bool, unquotable: frozenset[str], start: str, layout: CallLayout | None
) -> CompiledConstraint:
    compiled: CompiledConstraint
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        if layout and layout.arguments:
            root, compiled = pkgutil.resolve_name(_COMPILE_ARGUMENTS)(constraint, layout.arguments, unquotable, start)
        else:
            root, compiled = pkgutil.resolve_name(_COMPILE_SCHEMA)(constraint, layout, unquotable, start)
        lengths = shortest_lengths(root)
        error = llguidance_error(
            "\n".join([*[f"start: {start}"] * (start != "start"), compiled.program, compiled.quoted])
        )
    else:
        grammar = read_grammar(constraint.kind, constraint.source)
        root = grammar.root
        embedded = {}
        for rule, source in grammar.schemas.items():
            schema = replace(constraint, kind=ConstraintKind.JSON_SCHEMA, source=source)
            rule.body, embedded[rule] = pkgutil.resolve_name(_COMPILE_EMBEDDED)(schema, unquotable, rule.external)
        lengths = shortest_lengths(root)
        check_rules_finish(root, lengths)
        warnings = (*grammar.warnings, *unreachable_rules(grammar, lengths))
        rewrite_recursion_as_loops(root)
        check_depth(root)
        for is_fused in (True, False):  # One lexeme per character is slower, but asks less of the regex engine.
            compiled = _joined(replace(lower(root, is_fused), warnings=warnings), list(embedded.values()))
            if not (error := _llguidance_error(compiled)):
                break
    if error:
        refuse(f"The constraint is past what can be enforced ({error}). Make it smaller or lower its counts.")
    return replace(
        compiled,
        guide=pack(root) if with_guide and not compiled.token_terminals else None,
        can_force=max(lengths.values()) <= MAX_FORCED_CHARACTERS,
    )


def _joined(grammar: CompiledConstraint, schemas: list[CompiledConstraint]) -> CompiledConstraint:
    """Adds the programs of a grammar's `%json` schemas to its own."""
    parts = [grammar, *schemas]
    return replace(
        grammar,
        program="\n".join(part.program for part in parts),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        quotes=tuple(dict.fromkeys(quote for part in parts for quote in part.quotes)),
        quoted=max(part.quoted for part in parts),
    )


def _llguidance_error(compiled: CompiledConstraint) -> str:
    placeholders = (f't{index}: "t"' for index in range(len(compiled.token_terminals)))
    return llguidance_error("\n".join([compiled.program, compiled.quoted, *placeholders]))
