"""Compiles a model's layout of tool calls around the schema of each tool's arguments. Call it in a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from modules.contracts.constraints import UNBOUNDED, ArgumentTypes, CallConstraint, CompiledConstraint, Constraint
from modules.contracts.reply_format import CALL_ID, COUNTER, FREE_PATTERNS, NAME, PLACEHOLDER, CallLayout
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagnostics import SourceError, of_tool
from modules.grammar.ir import Concat, Node, Repeat, Rule, Text, choice, pack, unpack
from modules.grammar.readers.regex import read_pattern
from modules.grammar.schema.program import literal
from modules.grammar.uniqueness import join_tables

MAX_PARALLEL_CALLS = 32

_FILLERS = {CALL_ID: "a1b2c3d4e", COUNTER: "1"}


def compile_calls(
    calls: CallConstraint, with_guide: bool = False, unquotable: frozenset[str] = frozenset()
) -> CompiledConstraint:
    """Raises SourceError."""
    layout, names = calls.layout, [name for name, _ in calls.schemas]
    parts = [
        _compile_tool(name, schema, layout, with_guide, unquotable, f"arguments{index}")
        for index, (name, schema) in enumerate(calls.schemas)
    ]
    num_more = MAX_PARALLEL_CALLS - 1 if calls.is_parallel and layout.next_heads else 0
    arguments = {name: f"arguments{index}" for index, name in enumerate(names)}
    rules = [*_call_rules(layout, arguments, num_more), *(part.program for part in parts)]
    unbounded = [part.unbounded for part in parts if part.unbounded]
    if unbounded:
        loose = {
            name: UNBOUNDED * bool(part.unbounded) + arguments[name] for name, part in zip(names, parts, strict=True)
        }
        unbounded += _call_rules(layout, loose, num_more, UNBOUNDED)
    tables = {name: part.containers for name, part in zip(names, parts, strict=True)}
    has_names_first = all(NAME in head for head in layout.heads)
    return CompiledConstraint(
        "\n".join(rules),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        guide=pack(_outline(layout, names, parts, num_more)) if with_guide else None,
        can_force=all(part.can_force for part in parts),
        containers=join_tables(layout.head_pattern(names), tables, has_names_first),
        quotes=tuple(dict.fromkeys(quote for part in parts for quote in part.quotes)),
        quoted=max(part.quoted for part in parts),
        is_json=layout.arguments is None,
        unbounded="\n".join(unbounded),
        layout=layout,
        tools={
            name: part.tools.get(arguments[name], ArgumentTypes({})) for name, part in zip(names, parts, strict=True)
        },
    )


def _call_rules(layout: CallLayout, arguments: Mapping[str, str], num_more: int, prefix: str = "") -> list[str]:
    """Rules for the calls, given each tool's argument rule. Each piece of markup is one rule that all tools share."""
    shared: dict[str, str] = {}

    def spelled(texts: Sequence[str], name: str) -> str:
        def part(text: str) -> str:
            if text in FREE_PATTERNS:
                return f"/{FREE_PATTERNS[text]}/"
            return shared.setdefault(literal(name if text == NAME else text), f"{prefix}markup{len(shared)}")

        return f"({' | '.join(' '.join(map(part, PLACEHOLDER.split(text))) for text in texts)})"

    def any_call(heads: Sequence[str]) -> str:
        return " | ".join(
            f"{spelled(heads, name)} {rule} {spelled(layout.tails, name)}" for name, rule in arguments.items()
        )

    rules = [f"{prefix}first_call: {any_call(layout.heads)}"]
    gap, end = "", spelled(layout.closings, [*arguments][-1])
    if num_more and not layout.closing:  # The turn's ending may start like another call, so it is allowed here too.
        gap = '"\\n"? "\\n"?'
        end = f"{gap} {spelled(['', *layout.endings], '')}"
    if num_more:
        rules.append(f"{prefix}next_call: {gap} ({any_call(layout.next_heads)})")
    rules.append(f"{prefix}start: {prefix}first_call {f'{prefix}next_call{{0,{num_more}}}' * bool(num_more)} {end}")
    return rules + [f"{rule}: {body}" for body, rule in shared.items()]


def _outline(layout: CallLayout, names: Sequence[str], parts: Sequence[CompiledConstraint], num_more: int) -> Node:
    free = {mark: Rule("id", None, read_pattern(FREE_PATTERNS[mark]).node, filler=_FILLERS[mark]) for mark in _FILLERS}
    arguments = [unpack(part.guide or b"") for part in parts]

    def spelled(texts: Sequence[str], name: str) -> Node:
        pieces = (PLACEHOLDER.split(text.replace(NAME, name)) for text in texts)
        return choice(Concat([free.get(piece) or Text(piece) for piece in each if piece]) for each in pieces)

    def any_call(heads: Sequence[str]) -> Node:
        pairs = zip(names, arguments, strict=True)
        return choice(Concat([spelled(heads, name), body, spelled(layout.tails, name)]) for name, body in pairs)

    gap = Repeat(Text("\n"), 0, 2)
    more = [Repeat(Concat([gap, any_call(layout.next_heads)]), 0, num_more)] if num_more else []
    return Concat([any_call(layout.heads), *more, spelled(layout.closings, names[-1]) if layout.closing else gap])


def _compile_tool(
    name: str, schema: Constraint, layout: CallLayout, with_guide: bool, unquotable: frozenset[str], start: str
) -> CompiledConstraint:
    try:
        compiled = compile_constraint(schema, with_guide, unquotable, start, layout)
    except SourceError as error:
        raise error.in_tool(name) from None
    return replace(compiled, warnings=tuple(of_tool(name, warning) for warning in compiled.warnings))
