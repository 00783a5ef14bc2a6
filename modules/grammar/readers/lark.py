"""Reads a Lark grammar into the grammar IR.

A terminal means its regular language. Priorities and aliases only shape a parse tree, so they change nothing here.
Two of llguidance's additions are read too: `%json {...}` and counts in braces.
"""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from lark import Token, Tree
from lark.exceptions import GrammarError, UnexpectedInput
from lark.grammar import Symbol
from lark.load_grammar import PrepareLiterals, eval_escaping, load_grammar

from modules.contracts.constraints import Diagnostic, Position
from modules.grammar import charsets
from modules.grammar.diagnostics import did_you_mean, position_in, refuse
from modules.grammar.ir import Chars, Concat, Grammar, Node, Repeat, Rule, Text, choice, concat
from modules.grammar.limits import MAX_COUNT, MAX_NESTING, MAX_TEMPLATE_USES
from modules.grammar.readers.gbnf import position_of, read_count
from modules.grammar.readers.json_text import blanked, end_of_json
from modules.grammar.readers.regex import read_pattern

# lark defines these two with lazy repeats, whose meaning depends on match order. These versions do not.
_COMMON_CORRECTIONS = r"""
%override ESCAPED_STRING: "\"" /([^"\\\n]|\\.)*/ "\""
%override C_COMMENT: "/*" /([^*]|\*+[^*\/])*\*+/ "/"
"""
_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"\w*|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\])+/\w*')
_ADDITION = re.compile(_LITERAL_OR_COMMENT.pattern + r"|(?P<json>%json\b)|(?P<count>\{[\d, ]*+\})")
_SCHEMA_PLACEHOLDER = '"   "'
_DEFINITION = re.compile(r"^[ \t]*[?!]*(\w+)[ \t]*(?:\{[^}\n]*\})?(?:\.-?\d+)?[ \t]*:", re.MULTILINE)

# What a template's parameter stands for: a node, or the name of another template.
_Argument = Node | str
_Scope = Mapping[str, _Argument]


def read_lark(text: str) -> Grammar:
    source = LarkSource(text)
    return _LarkBuilder(source, source.load()).grammar()


class LarkSource:
    """Loads a grammar with lark, but skips lark's compile step, which is exponential in optional items.

    lark's trees have no positions for names, so those are looked up in the text.
    """

    def __init__(self, text: str) -> None:
        self._counts: dict[Position, tuple[int, int | None]] = {}
        self._schemas: dict[Position, str] = {}
        self._text = "".join(self._without_additions(text))
        self._code = _LITERAL_OR_COMMENT.sub(lambda match: blanked(match[0]), self._text)
        self.definitions: dict[str, Position] = {}
        for number, line in enumerate(self._code.split("\n"), 1):
            if match := _DEFINITION.match(line):
                self.definitions[match[1]] = Position(number, match.start(1) + 1)

    def find(self, pattern: str) -> Position | None:
        match = re.search(pattern, self._code)
        return position_in(self._text, match.start()) if match else None

    def counts(self, tokens: list[Token]) -> tuple[int, int | None]:
        """The bounds of a repeat."""
        if tokens[0] != "~":
            return read_count(tokens[0])
        if counts := self._counts.get(position_of(tokens[0])):
            return counts
        low, high = float(tokens[1]), float(tokens[-1])
        if not 0 <= low <= high <= MAX_COUNT:
            refuse(f"Counts run upwards from 0 to at most {MAX_COUNT:,}, as in ~2..5.", position_of(tokens[1]))
        return int(low), int(high)

    def schema_at(self, tree: Any) -> str | None:
        """The text after a `%json`, with blanks before it so that its lines and columns are the grammar's."""
        is_placeholder = tree.data == "literal" and tree.children[0] == _SCHEMA_PLACEHOLDER
        return self._schemas.get(position_of(tree.children[0])) if is_placeholder else None

    def load(self) -> Any:
        self._check_brackets()
        try:
            return load_grammar(self._text, "the grammar", [self._import], False)[0]
        except UnexpectedInput as error:
            refuse("This is not Lark syntax.", Position(max(1, error.line), max(1, error.column)))
        except GrammarError as error:
            self._explain(str(error))
        except AssertionError as error:  # lark asserts on some bad input, such as a %declare in a terminal.
            refuse(f"lark cannot load this grammar. {error}".strip())

    def _without_additions(self, text: str) -> Iterator[str]:
        """Replaces llguidance's additions with lark syntax. Everything else keeps its line and column."""
        copied, offset, position = 0, 0, Position(1, 1)
        while match := _ADDITION.search(text, offset):
            offset = match.end()
            if not match.lastgroup:
                continue
            yield (before := text[copied : match.start()])
            line, column = position = position_in(before, len(before), position)
            if match["count"]:
                self._counts[position] = read_count(Token("COUNT", match[0], line=line, column=column))
                yield "~0".ljust(len(match[0]))
            else:
                if (end := end_of_json(text, offset)) is None:
                    refuse('%json takes a whole schema in braces, as in %json {"type": "integer"}.', position)
                self._schemas[position] = "\n" * (line - 1) + " " * (column - 1 + len(match[0])) + text[offset:end]
                yield _SCHEMA_PLACEHOLDER + blanked(text[offset:end]).replace("\n", "\\\n")
                offset = end
            copied, position = offset, position_in(text[match.start() : offset], offset - match.start(), position)
        yield text[copied:]

    def _import(self, base_path: object, name: str) -> tuple[str, str]:
        """Runs first in lark's import search and always returns or raises, so lark never opens a user's file."""
        if base_path is not None or name != "common.lark":
            refuse(
                "Only lark's common library can be imported. Paste the other rules in.",
                self.find(r"%import(?!\s*common\b)"),
            )
        return name, (pkgutil.get_data("lark", "grammars/common.lark") or b"").decode() + _COMMON_CORRECTIONS

    def _check_brackets(self) -> None:
        opened = []
        for bracket in re.finditer(r"[][(){}]", self._code):
            if bracket[0] in "([{":
                opened.append(bracket.start())
            elif opened:
                opened.pop()
            if len(opened) > MAX_NESTING:
                message = f"Brackets nest deeper than the limit of {MAX_NESTING}. Move parts into rules."
                refuse(message, position_in(self._text, bracket.start()))
        if opened:
            refuse("This bracket is never closed. Add the matching one.", position_in(self._text, opened[-1]))

    def _explain(self, report: str) -> NoReturn:
        headline = report.split("\n", maxsplit=1)[0]
        if match := re.match(r"(.*?),? at line (\d+) column (\d+)", headline):
            refuse(f"{match[1]}.", Position(int(match[2]), int(match[3])))
        if match := re.search(r"'(\w+)' used but not defined|used but not defined: (\w+)", headline):
            name = match[1] or match[2]
            advice = did_you_mean(name, self.definitions, f"Define it, or add %import common.{name} if lark has it.")
            refuse(f"{name} is not defined. {advice}", self.find(rf"\b{name}\b"))
        named = (self.definitions.get(name) for name in re.findall(r"'(\w+)'", headline))
        refuse(f"{headline.rstrip('.')}.", next(filter(None, named), None))


class _LarkBuilder:
    def __init__(self, source: LarkSource, loaded: Any) -> None:
        self._source = source
        self._rule_definitions = {name: (params, tree) for name, params, tree, _ in loaded.rule_defs}
        self._terminal_trees = {name: tree for name, (tree, _) in loaded.term_defs}
        self._terminal_parts: dict[int, Node] = {}  # lark shares one tree between all uses of a terminal.
        self._literals: dict[tuple[str, bool], Node] = {}
        self._uses: dict[tuple[str, tuple[_Argument, ...]], Rule] = {}
        self._unread: list[tuple[Rule, Tree[Any], _Scope]] = []
        self._warnings: list[Diagnostic] = []
        self._embedded: dict[str, Rule] = {}  # By the schema's text.
        ignored = [self._terminal(name) for name in loaded.ignore]
        self._gap: list[Node] = [Repeat(choice(ignored), 0, None)] if ignored else []

    def grammar(self) -> Grammar:
        if "start" not in self._rule_definitions:
            refuse('There is no rule named start, where a Lark grammar starts. Add one, such as: start: "yes" | "no"')
        start = self._rule("start", ())
        while self._unread:
            rule, tree, scope = self._unread.pop()
            rule.body = self._node(tree, scope)
        written = [Rule(name, self._source.definitions.get(name)) for name in self._rule_definitions]
        schemas = {rule: text for text, rule in self._embedded.items()}
        return Grammar(concat([start, *self._gap]), written, self._warnings, schemas)

    def _rule(self, name: str, arguments: tuple[_Argument, ...]) -> Rule:
        if (name, arguments) not in self._uses:
            params, tree = self._rule_definitions.get(name, ((), None))
            position = self._source.definitions.get(name)
            if tree is None:
                refuse(f"{name} has no rule of its own, so it cannot be written.", self._source.find(rf"\b{name}\b"))
            if len(params) != len(arguments):
                refuse(f"The template {name} takes {len(params)} arguments, not {len(arguments)}.", position)
            if arguments and len(self._uses) > len(self._rule_definitions) + MAX_TEMPLATE_USES:
                refuse(f"The template {name} expands past the limit of {MAX_TEMPLATE_USES:,} rules.", position)
            rule = self._uses[name, arguments] = Rule(name, position)
            self._unread.append((rule, tree, dict(zip(params, arguments, strict=True))))
        return self._uses[name, arguments]

    def _terminal(self, name: str) -> Node:
        if self._terminal_trees.get(name) is None:
            message = f"{name} comes from %declare and has no text, so it cannot be written. Give it a pattern."
            refuse(message, self._source.find(r"%declare"))
        return self._node(self._terminal_trees[name], None)

    def _node(self, tree: Any, scope: _Scope | None) -> Node:
        """`scope` is None inside a terminal, where nothing is ignored between the parts."""
        if scope is not None:
            return self._build(tree, scope)
        if id(tree) not in self._terminal_parts:
            self._terminal_parts[id(tree)] = self._build(tree, None)
        return self._terminal_parts[id(tree)]

    def _build(self, tree: Any, scope: _Scope | None) -> Node:
        if isinstance(tree, Symbol) or tree.data == "template_usage":
            value = self._argument(tree, scope or {})
            return self._rule(value, ()) if isinstance(value, str) else value
        if (schema := self._source.schema_at(tree)) is not None:
            return self._json_value(schema, position_of(tree.children[0]), scope is not None)
        if tree.data in ("literal", "range"):
            return self._literal_node(" ".join(tree.children), tree, scope is not None)
        if tree.data == "expr":
            return Repeat(self._node(tree.children[0], scope), *self._source.counts(tree.children[1:]))
        nodes = [self._node(child, scope) for child in tree.children[: 1 if tree.data == "alias" else None]]
        if tree.data == "maybe":
            return Repeat(nodes[0], 0, 1)
        return choice(nodes) if tree.data == "expansions" else concat(nodes)

    def _argument(self, tree: Any, scope: _Scope) -> _Argument:
        if isinstance(tree, Symbol):
            if tree.name in scope:
                return scope[tree.name]
            if tree.is_term:
                return self._literal_node(tree.name, None, in_rule=True)
            return tree.name if self._rule_definitions[tree.name][0] else self._rule(tree.name, ())
        if tree.data == "value":
            return self._argument(tree.children[0], scope)
        if tree.data != "template_usage":
            return self._node(tree, scope)
        name = scope.get(tree.children[0].name, tree.children[0].name)
        if not isinstance(name, str):
            refuse(f"{tree.children[0].name} is used as a template, but what was passed for it is not one.")
        return self._rule(name, tuple(self._argument(child, scope) for child in tree.children[1:]))

    def _json_value(self, schema: str, position: Position, in_rule: bool) -> Node:
        if not in_rule:
            refuse("%json cannot be part of a terminal. Use it in a rule, whose name is in lower case.", position)
        rule = self._embedded.setdefault(schema, Rule("%json", position, external=f"json{len(self._embedded)}"))
        return concat([*self._gap, rule])

    def _literal_node(self, spelling: str, tree: Tree[Token] | None, in_rule: bool) -> Node:
        """The same spelling gives the same node, so that expanding a recursive template terminates."""
        if (spelling, in_rule) not in self._literals:
            node = self._terminal(spelling) if tree is None else read_literal(tree, self._warnings)
            self._literals[spelling, in_rule] = Concat([*self._gap, node]) if in_rule and self._gap else node
        return self._literals[spelling, in_rule]


def read_literal(tree: Any, warnings: list[Diagnostic]) -> Node:
    position = position_of(tree.children[0])
    try:
        if tree.data == "range":
            return _range([eval_escaping(end[1:-1]).replace("\\\\", "\\") for end in tree.children], position)
        written: Any = PrepareLiterals().transform(Tree("literal", tree.children)).children[0]
        if written.type == "str" and not written.flags:
            return Text(written.value.encode().decode())
        pattern = read_pattern(written.to_regexp(), anchors=False)
    except (GrammarError, re.error, ValueError) as error:
        refuse(f"This is not a valid literal: {error}.", position)
    if pattern.unenforced:
        refuse(f"This pattern uses {pattern.unenforced[0]}, which cannot be enforced. Write it without.", position)
    if pattern.has_lazy_repeat:
        message = "A lazy repeat can match as much here as a greedy one. Exclude what should end it, as in [^x]*."
        warnings.append(Diagnostic("warning", message, position))
    return pattern.node


def _range(ends: list[str], position: Position) -> Node:
    if any(len(end) != 1 for end in ends) or not (charset := charsets.from_ranges([(ord(ends[0]), ord(ends[1]))])):
        refuse('A range runs from one character up to another, as in "a".."z".', position)
    return Chars(charset)
