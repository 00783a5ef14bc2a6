"""Draws a constraint as railroad diagrams in SVG. Some input is slow to draw, so call `draw` in a sandbox."""

import io
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import railroad

from modules.contracts.constraints import Constraint, ConstraintKind, TokenTerminal
from modules.grammar.compiler import normalized_source, read_grammar
from modules.grammar.diagnostics import refuse
from modules.grammar.diagrams.sketch import Lines, Separated, Sketch, Words, sketch_lark, sketch_schema
from modules.grammar.ir import AnyOrder, Chars, Choice, Concat, Node, OneToken, Repeat, Rule, Text
from modules.grammar.wording import describe_characters, describe_count, name_of_blank, visible

MAX_RULES = 150
MAX_BOXES = 3000

MAX_BOXES_PER_RULE = 400
MAX_ALTERNATIVES = 60
MAX_DEPTH = 30
_MAX_LABEL_CHARACTERS = 48
_CHARACTER_WIDTH = 7.6  # In pixels, of the page's monospace font at the size that it gives to diagrams.
_BOX_PADDING = 18
_GAP = 20  # Between boxes, and for each level of branching, as the library draws them.
_MARGIN = 6
_LEAST_LINE_WIDTH = 580  # In pixels. Below this width a field scrolls, which is easier to read than more wrapping.

_DiagramItem = Any  # The library has no type annotations that mypy can read.


class Diagram(NamedTuple):
    name: str
    line: int | None  # Where the rule is written.
    svg: str  # Text in it is escaped. Boxes have the CSS classes literal, words, rule and cut, and no style.
    width: float


class DiagramSet(NamedTuple):
    diagrams: list[Diagram]
    notes: list[str]


def draw(constraint: Constraint, width: int) -> DiagramSet:
    """The constraint must compile. `width` is in pixels."""
    try:
        sketch = _sketch(constraint)
    except RecursionError:
        refuse("The constraint nests too deeply to be drawn. Move inner parts into rules or definitions of their own.")
    diagrams, notes = [], list(sketch.notes)
    num_boxes, was_cut = 0, False
    for rule in sketch.rules[:MAX_RULES]:
        layout = _RuleLayout()
        diagrams.append(Diagram(rule.name, rule.position and rule.position.line, *layout.svg(rule.body, width)))
        num_boxes, was_cut = num_boxes + layout.num_boxes, was_cut or layout.was_cut
        if num_boxes >= MAX_BOXES:
            break
    if was_cut:
        limits = f"{MAX_BOXES_PER_RULE} boxes, {MAX_ALTERNATIVES} alternatives of a choice and {MAX_DEPTH} levels"
        notes.append(f"A box that begins with … stands for what is left out: a diagram shows at most {limits}.")
    if len(diagrams) < len(sketch.rules):
        limits = f"{MAX_RULES} rules or {MAX_BOXES:,} boxes"
        notes.append(f"The first {len(diagrams)} of {len(sketch.rules):,} rules are drawn; the limit is {limits}.")
    return DiagramSet(diagrams, notes)


def _sketch(constraint: Constraint) -> Sketch:
    source = normalized_source(constraint)
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return sketch_schema(source)
    if constraint.kind is ConstraintKind.LARK:
        return sketch_lark(source)
    grammar = read_grammar(constraint.kind, source)
    written = sorted(grammar.rules, key=lambda rule: (rule is not grammar.root, rule.position))
    return Sketch(written or [Rule("the reply", None, grammar.root)])


class _RuleLayout:
    """Lays out one rule's diagram, wrapping sequences to fit a width."""

    def __init__(self) -> None:
        self.num_boxes = 0
        self.was_cut = False

    def svg(self, body: Node, width: float) -> tuple[str, float]:
        """The SVG and its real width, which can be more than was asked for."""
        drawn = self._draw(body, width - 3 * _GAP - 2 * _MARGIN, 0)
        out = io.StringIO()
        diagram = railroad.Diagram(drawn, type="complex").format(_MARGIN)
        diagram.writeSvg(out.write)
        return out.getvalue(), float(diagram.attrs["width"])

    def _draw(self, node: Node, width: float, depth: int) -> _DiagramItem:
        if depth > MAX_DEPTH:
            return self._ellipsis("…")
        match node:
            case Concat():
                return self._sequence(node, width, depth + 1)
            case Choice():
                options = self._each(node.items, width - 2 * _GAP, depth + 1, MAX_ALTERNATIVES)
                return railroad.Choice(0, *options) if options else self._box("nothing", "words")
            case Repeat():
                return self._repeat(node, width, depth + 1)
            case AnyOrder():
                raise TypeError("a schema is drawn from its sketch, not from its outline")
        return self._leaf(node)

    def _leaf(self, node: Chars | Text | OneToken | Rule) -> _DiagramItem:
        match node:
            case Rule():
                return self._box(node.name, "rule")
            case Chars():
                text = _literal(node)
                return self._box(describe_characters(node.charset), "words") if text is None else self._leaf(Text(text))
            case OneToken():
                return self._box(_describe_token(node.terminal), "words")
            case Words():
                return self._box(node.text, "words")
        if name := name_of_blank(node.text):
            return self._box(name, "words")
        return self._box(visible(node.text), "literal") if node.text else railroad.Skip()

    def _each(self, nodes: list[Node], width: float, depth: int, limit: int = MAX_BOXES_PER_RULE) -> list[_DiagramItem]:
        items: list[_DiagramItem] = []
        for node in nodes:
            if len(items) == limit or self.num_boxes >= MAX_BOXES_PER_RULE:
                return [*items, self._ellipsis(f"… {len(nodes) - len(items):,} more")]
            items.append(self._draw(node, width, depth))
        return items

    def _sequence(self, node: Concat, width: float, depth: int) -> _DiagramItem:
        if isinstance(node, Lines):
            return _stacked(self._each(node.items, max(width - 2 * _GAP, _LEAST_LINE_WIDTH), depth))
        items = _with_separated_lists(list(_with_joined_characters(_flattened(node))))
        rows: list[list[_DiagramItem]] = [[]]
        for drawn in self._each(items, width - 2 * _GAP * (len(items) > 1), depth):
            if rows[-1] and sum(each.width + _GAP for each in [*rows[-1], drawn]) > width - 1.5 * _GAP:
                rows.append([])
            rows[-1].append(drawn)
        lines = [railroad.Sequence(*row) if row else railroad.Skip() for row in rows]
        return _stacked(lines) if len(lines) > 1 else lines[0]

    def _repeat(self, node: Repeat, width: float, depth: int) -> _DiagramItem:
        if node.high == 0:
            return railroad.Skip()
        drawn = self._draw(node.item, width - _GAP * ((node.high != 1) + 2 * (node.low == 0)), depth)
        if node.high != 1:
            loop_label = [self._draw(node.separator, width, depth)] if isinstance(node, Separated) else []
            unit = "items" if loop_label else "times"  # Beside a separator, "times" would seem to count that.
            if count := describe_count(node.low if node.low > 1 else None, node.high, unit):
                loop_label.append(railroad.Comment(count))
            drawn = railroad.OneOrMore(drawn, railroad.Sequence(*loop_label) if loop_label else None)
        return railroad.Optional(drawn) if node.low == 0 else drawn

    def _ellipsis(self, label: str) -> _DiagramItem:
        self.was_cut = True
        return self._box(label, "cut")

    def _box(self, label: str, style: str) -> _DiagramItem:
        self.num_boxes += 1
        is_long = len(label) > _MAX_LABEL_CHARACTERS
        shown = label[: _MAX_LABEL_CHARACTERS - 1] + "…" if is_long else label
        shape = railroad.Terminal if style == "literal" else railroad.NonTerminal
        box = shape(shown, title=label[:1000] if is_long else None, cls=style)
        box.width = round(sum(map(_columns, shown)) * _CHARACTER_WIDTH) + _BOX_PADDING
        return box


def _stacked(lines: list[_DiagramItem]) -> _DiagramItem:
    """Aligns lines left. The library centres them, and its only alternative is a process-wide setting."""
    rows = [railroad.Sequence(line, railroad.Skip()) for line in lines]
    widest = max(row.width for row in rows)
    for row in rows:
        row.items[-1].width, row.width = widest - row.width, widest
    return railroad.Stack(*rows)


def _flattened(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        if type(first := pending.pop()) is Concat:
            pending += reversed(first.items)
        else:
            yield first


def _with_joined_characters(nodes: Iterator[Node]) -> Iterator[Node]:
    """Joins the single characters that a regex has for a word into one box."""
    for is_spelled, run in groupby(nodes, lambda node: _literal(node) is not None):
        items = list(run)
        yield from [Text("".join(_literal(node) or "" for node in items))] if is_spelled else items


def _with_separated_lists(nodes: list[Node]) -> list[Node]:
    """Draws `a ("," a)*` as one loop. The separator must be a single box, since the return path runs backwards."""
    joined: list[Node] = []
    for node in nodes:
        match node:
            case Repeat(item=Concat(items=[Text() | Chars() | Rule() as separator, item])) if (
                joined[-1:] == [item] and node.high != 1
            ):
                joined[-1] = Separated(item, node.low + 1, None if node.high is None else node.high + 1, separator)
            case _:
                joined.append(node)
    return joined


def _literal(node: Node) -> str | None:
    if isinstance(node, Chars) and len(node.charset) == 1 and node.charset[0][0] == node.charset[0][1]:
        return chr(node.charset[0][0])
    return None


def _describe_token(terminal: TokenTerminal) -> str:
    ids = ", ".join(f"{low}" if low == high else f"{low}–{high}" for low, high in terminal.ranges)
    return f"{'any token but' if terminal.is_negated else 'token'} {terminal.name or ids}"


def _columns(character: str) -> int:
    return 0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
