"""Compiles tool calls: a model's own framing round each tool's schema. Slow input is possible: call it in a sandbox."""

import json
import re
from dataclasses import replace

from modules.contracts.constraints import (
    CallConstraint,
    CompiledConstraint,
    Constraint,
    Diagnostic,
    Position,
    TokenTerminal,
)
from modules.grammar.compiler import compile_constraint
from modules.grammar.diagnostics import SourceError
from modules.grammar.form import Concat, Node, Repeat, Text, choice
from modules.grammar.packing import pack, unpack

MAX_PARALLEL_CALLS = 32


def compile_calls(calls: CallConstraint, with_guide: bool = False) -> CompiledConstraint:
    """Raises SourceError."""
    layout = calls.layout
    with_guide = with_guide and not layout.special_tokens
    parts = [_compile_arguments(name, schema, with_guide) for name, schema in calls.schemas]
    num_more = MAX_PARALLEL_CALLS - 1 if calls.is_parallel and layout.between is not None else 0

    def written(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, layout.special_tokens)) or '(?!)'})", text)
        terminals = {name: f"t{index}" for index, name in enumerate(layout.special_tokens)}
        return " ".join(terminals.get(piece) or json.dumps(piece) for piece in pieces if piece)

    more = f"({written(layout.between or '')} call){{0,{num_more}}}" if num_more else ""
    heads = [name + layout.middle for name, _ in calls.schemas]
    options = (f"{written(head)} arguments{index} {written(layout.after)}" for index, head in enumerate(heads))
    rules = [f"start: {written(layout.first)} call {more} {written(layout.closing)}", f"call: {' | '.join(options)}"]
    rules += [f"arguments{index}{part.program.removeprefix('start')}" for index, part in enumerate(parts)]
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
    )


def _compile_arguments(name: str, schema: Constraint, with_guide: bool) -> CompiledConstraint:
    def of_tool(diagnostic: Diagnostic) -> Diagnostic:
        return replace(diagnostic, message=f"In the tool {name}: {diagnostic.message}")

    try:
        compiled = compile_constraint(schema, with_guide)
    except SourceError as error:
        raise SourceError(of_tool(error.diagnostic)) from None
    return replace(compiled, warnings=tuple(map(of_tool, compiled.warnings)))
