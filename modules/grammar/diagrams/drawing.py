"""Draws a constraint that compiles. Slow input is possible: call it in a sandbox."""

from typing import NamedTuple

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import normalized_source, read_grammar
from modules.grammar.diagnostics import refuse
from modules.grammar.diagrams.lark_sketch import sketch_lark
from modules.grammar.diagrams.schema_sketch import sketch_schema
from modules.grammar.diagrams.sketch import Sketch
from modules.grammar.diagrams.tracks import MAX_ALTERNATIVES, MAX_BOXES_PER_RULE, MAX_DEPTH, Tracks
from modules.grammar.form import Rule

MAX_RULES = 150
MAX_BOXES = 3000


class Diagram(NamedTuple):
    name: str
    line: int | None  # Where the rule is written.
    svg: str  # Its text is escaped. Its boxes have the classes literal, words, rule and cut, and no style.
    width: float


class Drawing(NamedTuple):
    diagrams: list[Diagram]
    notes: list[str]


def draw(constraint: Constraint, width: int) -> Drawing:
    """`width` is in pixels."""
    try:
        sketch = _sketch(constraint)
    except RecursionError:
        refuse("The constraint nests too deeply to be drawn. Move inner parts into rules or definitions of their own.")
    diagrams, notes = [], list(sketch.notes)
    num_boxes, was_cut = 0, False
    for rule in sketch.rules[:MAX_RULES]:
        tracks = Tracks()
        diagrams.append(Diagram(rule.name, rule.position and rule.position.line, *tracks.svg(rule.body, width)))
        num_boxes, was_cut = num_boxes + tracks.num_boxes, was_cut or tracks.was_cut
        if num_boxes >= MAX_BOXES:
            break
    if was_cut:
        limits = f"{MAX_BOXES_PER_RULE} boxes, {MAX_ALTERNATIVES} alternatives of a choice and {MAX_DEPTH} levels"
        notes.append(f"A box that begins with … stands for what is left out: a diagram shows at most {limits}.")
    if len(diagrams) < len(sketch.rules):
        limits = f"{MAX_RULES} rules or {MAX_BOXES:,} boxes"
        notes.append(f"The first {len(diagrams)} of {len(sketch.rules):,} rules are drawn; the limit is {limits}.")
    return Drawing(diagrams, notes)


def _sketch(constraint: Constraint) -> Sketch:
    source = normalized_source(constraint)
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return sketch_schema(source)
    if constraint.kind is ConstraintKind.LARK:
        return sketch_lark(source)
    grammar = read_grammar(constraint.kind, source)
    written = sorted(grammar.rules, key=lambda rule: (rule is not grammar.root, rule.position))
    return Sketch(written or [Rule("the reply", None, grammar.root)])
