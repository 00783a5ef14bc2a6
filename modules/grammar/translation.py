"""Puts a constraint into the forms that other servers take. Call it in a sandbox, once the constraint has compiled."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from modules.contracts.constraints import Constraint, ConstraintKind, PortableConstraint
from modules.grammar import charsets
from modules.grammar.compiler import compile_constraint, normalized_source, read_grammar
from modules.grammar.gbnf_writer import write_gbnf
from modules.grammar.ir import Chars, Choice, Concat, Grammar, Node, Repeat, Rule, Text
from modules.grammar.limits import llguidance_error
from modules.grammar.readers.gbnf import read_gbnf
from modules.grammar.readers.json_text import read_json, read_schema
from modules.grammar.schema.any_layout import compile_any_layout
from modules.grammar.schema.compiler import OutlineBuilder, plain_schema, quote_terminals
from modules.grammar.schema.rewrite import PlainSchema

# Regex engines differ in their flags, in what a dot and most escapes match, and in anchors and lazy counts.
_COMMON_REGEX = re.compile(
    r"(?>\\[dnt.*+?()\[\]{}|\\-]|\[\^?(?:\\[dnt\]\\.-]|[^\\\[\]&~])+\]|\((?>\?:)?+(?!\?)"
    r"|(?:[*+?]|\{[0-9]+(?:,[0-9]*)?\})(?![?+])|[^\\.^$(\[\]{}*+?])*+"
)
# The keywords that a schema's outline follows exactly.
_OUTLINED = {"type", "enum", "properties", "required", "additionalProperties", "items", "prefixItems", "minItems"}

# A top-down parser's stack: a node, how many of its characters, items or rounds are done, and what comes after it.
_Stack = tuple[Node, int, "_Stack"] | None


def translate(constraint: Constraint) -> PortableConstraint:
    constraint = replace(constraint, source=normalized_source(constraint))
    if constraint.kind is ConstraintKind.JSON_SCHEMA:
        return _translate_schema(constraint)
    compiled = compile_constraint(constraint)
    if compiled.token_terminals:
        return PortableConstraint(constraint, None, unsupported_feature="a grammar with token terminals")
    grammar = read_grammar(constraint.kind, constraint.source)
    if unsupported_feature := "x-quote" if compiled.quotes else _outline_schemas(grammar, constraint):
        return PortableConstraint(constraint, compiled, unsupported_feature=unsupported_feature)
    portable = PortableConstraint(constraint, compiled, gbnf=write_gbnf(grammar.root))
    if constraint.kind is ConstraintKind.REGEX and _COMMON_REGEX.fullmatch(constraint.source):
        return replace(portable, regex=constraint.source)
    if constraint.kind is ConstraintKind.CHOICE:
        choices = tuple(read_json(constraint.source))
        return replace(portable, choices=choices if all(each and each.isprintable() for each in choices) else ())
    return portable


def _translate_schema(constraint: Constraint) -> PortableConstraint:
    schema = plain_schema(replace(constraint, extra_properties=True), frozenset())
    has_quotes = bool(quote_terminals(schema))
    check = compile_any_layout(schema)
    # Fall back to accepting any JSON. The final validation still uses the whole schema.
    if has_quotes or llguidance_error(check.program):
        check = compile_any_layout(plain_schema(replace(constraint, source="true"), frozenset()))
    document: Any = read_schema(constraint.source)
    sent = document if isinstance(document, dict) and document else _any_value()
    strict_check = None if has_quotes else compile_any_layout(plain_schema(constraint, frozenset()), in_any_order=False)
    return PortableConstraint(constraint, check, sent, strict_check, unsupported_feature="x-quote" * has_quotes)


def _any_value() -> dict[str, Any]:
    """A schema for any JSON value. Servers read an empty schema as no constraint, or as any object."""
    return {"anyOf": [{"type": name} for name in ("object", "array", "string", "number", "boolean", "null")]}


def _outline_schemas(grammar: Grammar, constraint: Constraint) -> str:
    """Gives each `%json` rule its body. Returns the keyword that prevents writing one as a grammar, or ""."""
    for rule, source in grammar.schemas.items():
        schema = plain_schema(replace(constraint, kind=ConstraintKind.JSON_SCHEMA, source=source), frozenset())
        if keyword := _keyword_beyond_outline(schema):
            return f"{'pattern or format' if keyword == 'allOf' else keyword} inside %json"
        rule.body = OutlineBuilder(schema, constraint.spacing).rules["0"]
    return ""


def _keyword_beyond_outline(schema: PlainSchema) -> str:
    keywords = {keyword for union in schema.definitions.values() for plain in union for keyword in plain}
    return min(keywords - _OUTLINED, default="")


def gbnf_after(gbnf: str, text: str) -> str | None:
    """The grammar of what may follow a text, for a server that can only apply a grammar from its start.

    `gbnf` is from `write_gbnf`, and so has no left recursion. None if the text is no valid prefix.
    """
    stacks: list[_Stack] = [(read_gbnf(gbnf).root, 0, None)]
    for character in text:
        stacks = list(_after(character, _expanded(stacks)))
    return write_gbnf(Choice([Concat(list(_remaining(stack))) for stack in dict.fromkeys(stacks)])) if stacks else None


def _expanded(stacks: Iterable[_Stack]) -> Iterator[tuple[Node, int, _Stack]]:
    """Every stack that these lead to without reading a character."""
    pending, seen = list(stacks), set[_Stack]()
    for stack in pending:  # The list grows.
        if stack is None or stack in seen:
            continue
        seen.add(stack)
        yield stack
        node, done, rest = stack
        match node:
            case Rule() | Choice():
                pending += [(item, 0, rest) for item in ([node.body] if isinstance(node, Rule) else node.items)]
            case Concat(items) if done < len(items):
                pending.append((items[done], 0, (node, done + 1, rest) if done + 1 < len(items) else rest))
            case Repeat(item, low, high):
                pending += [rest] * (done >= low)
                pending += [(item, 0, (node, done + 1 if high else min(done + 1, low), rest))] * (done != high)
            case Concat() | Text(text=""):
                pending.append(rest)


def _after(character: str, stacks: Iterable[tuple[Node, int, _Stack]]) -> Iterator[_Stack]:
    for node, done, rest in stacks:
        if isinstance(node, Chars) and charsets.contains(node.charset, ord(character)):
            yield rest
        elif isinstance(node, Text) and node.text.startswith(character, done):
            yield (node, done + 1, rest) if done + 1 < len(node.text) else rest


def _remaining(stack: _Stack) -> Iterator[Node]:
    while stack:
        node, done, stack = stack
        match node:
            case Text(text):
                yield Text(text[done:])
            case Concat(items):
                yield from items[done:]
            case Repeat(item, low, high):
                yield Repeat(item, max(0, low - done), high and high - done)
            case _:
                yield node
