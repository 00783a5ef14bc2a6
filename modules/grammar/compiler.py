"""Compiles a constraint, or a request's tool calls, into the program that the matcher runs.

Some input is very slow to compile, so call these functions in a sandbox.
"""

import json
import pkgutil
import re
from dataclasses import replace

from modules.contracts.constraints import (
    CallConstraint,
    CompiledConstraint,
    Constraint,
    ConstraintKind,
    Diagnostic,
    Position,
    TokenTerminal,
)
from modules.grammar.diagnostics import SourceError, of_tool, refuse, with_excerpt
from modules.grammar.ir import (
    Concat,
    Grammar,
    Node,
    Repeat,
    Text,
    check_depth,
    check_rules_finish,
    choice,
    pack,
    shortest_lengths,
    unpack,
    unreachable_rules,
)
from modules.grammar.limits import MAX_FORCED_CHARACTERS, MAX_SOURCE_CHARACTERS, llguidance_error
from modules.grammar.lowering.program import lower, rewrite_recursion_as_loops
from modules.grammar.uniqueness import join_tables

MAX_PARALLEL_CALLS = 32

# Each reader is imported on first use, since a short grammar compiles faster than its libraries import.
_READERS = {
    ConstraintKind.GBNF: "modules.grammar.readers.gbnf:read_gbnf",
    ConstraintKind.LARK: "modules.grammar.readers.lark:read_lark",
    ConstraintKind.REGEX: "modules.grammar.readers.regex:read_regex",
    ConstraintKind.CHOICE: "modules.grammar.readers.json_text:read_choice",
}
_COMPILE_EMBEDDED = "modules.grammar.schema.embedding:compile_embedded"
_MAX_WARNINGS = 50


def compile_constraint(
    constraint: Constraint, with_guide: bool = False, unquotable: frozenset[str] = frozenset(), start: str = "start"
) -> CompiledConstraint:
    """`with_guide` also keeps the packed IR, for the Earley parser. Raises SourceError.

    A schema is compiled without the values whose quote terminals are in `unquotable`, and its first rule is `start`.
    """
    source = normalized_source(constraint)
    try:
        compiled = _compile(replace(constraint, source=source), with_guide, unquotable, start)
    except SourceError as error:
        raise SourceError(with_excerpt(error.diagnostic, source.split("\n"))) from None
    except RecursionError:
        refuse("The constraint nests too deeply. Move inner parts into rules or definitions of their own.")
    lines = source.split("\n")
    warnings = [with_excerpt(warning, lines) for warning in compiled.warnings[:_MAX_WARNINGS]]
    if (num_more := len(compiled.warnings) - _MAX_WARNINGS) > 0:
        warnings.append(Diagnostic("warning", f"There are {num_more} more warnings."))
    return replace(compiled, warnings=tuple(warnings))


def compile_calls(
    calls: CallConstraint, with_guide: bool = False, unquotable: frozenset[str] = frozenset()
) -> CompiledConstraint:
    """Compiles a model's tool call syntax around the schema of each tool's arguments. Raises SourceError."""
    layout = calls.layout
    with_guide = with_guide and not layout.special_tokens
    parts = [
        _compile_arguments(name, schema, with_guide, unquotable, f"arguments{index}")
        for index, (name, schema) in enumerate(calls.schemas)
    ]
    num_more = MAX_PARALLEL_CALLS - 1 if calls.is_parallel and layout.between is not None else 0

    def as_lark(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, layout.special_tokens)) or '(?!)'})", text)
        terminals = {name: f"t{index}" for index, name in enumerate(layout.special_tokens)}
        return " ".join(terminals.get(piece) or json.dumps(piece) for piece in pieces if piece)

    more = f"({as_lark(layout.between or '')} call){{0,{num_more}}}" if num_more else ""
    heads = [name + layout.middle for name, _ in calls.schemas]
    options = (f"{as_lark(head)} arguments{index} {as_lark(layout.after)}" for index, head in enumerate(heads))
    rules = [f"start: {as_lark(layout.first)} call {more} {as_lark(layout.closing)}", f"call: {' | '.join(options)}"]
    unbounded = [*rules, *(part.unbounded or part.program for part in parts)]
    rules += [part.program for part in parts]
    guide: Node | None = None
    if with_guide:
        call = choice(
            Concat([Text(h), unpack(p.guide or b""), Text(layout.after)]) for h, p in zip(heads, parts, strict=True)
        )
        guide = Concat(
            [
                Text(layout.first),
                call,
                Repeat(Concat([Text(layout.between or ""), call]), 0, num_more),
                Text(layout.closing),
            ]
        )
    return CompiledConstraint(
        "\n".join(rules),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        token_terminals=tuple(TokenTerminal(name, (), False, Position(1, 1)) for name in layout.special_tokens),
        guide=pack(guide) if guide else None,
        can_force=all(part.can_force for part in parts),
        containers=join_tables({head: part.containers for head, part in zip(heads, parts, strict=True)}),
        quotes=tuple(dict.fromkeys(quote for part in parts for quote in part.quotes)),
        quoted=max(part.quoted for part in parts),
        is_json=True,
        unbounded="\n".join(unbounded) if unbounded != rules else "",
    )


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
    if constraint.kind is ConstraintKind.REGEX:  # Every character of a pattern counts.
        return constraint.source
    return constraint.source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _compile(constraint: Constraint, with_guide: bool, unquotable: frozenset[str], start: str) -> CompiledConstraint:
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        from modules.grammar.schema.compiler import compile_schema  # noqa: PLC0415

        root, compiled = compile_schema(constraint, unquotable, start)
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


def _compile_arguments(
    name: str, schema: Constraint, with_guide: bool, unquotable: frozenset[str], start: str
) -> CompiledConstraint:
    try:
        compiled = compile_constraint(schema, with_guide, unquotable, start)
    except SourceError as error:
        raise error.in_tool(name) from None
    return replace(compiled, warnings=tuple(of_tool(name, warning) for warning in compiled.warnings))
