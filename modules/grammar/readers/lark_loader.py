"""Runs lark's own grammar loader, but not its compile step, which is exponential in optional items."""

import pkgutil
import re
from typing import Any, NoReturn

from lark.exceptions import GrammarError, UnexpectedInput
from lark.load_grammar import load_grammar

from modules.contracts.constraints import Position
from modules.grammar.diagnostics import did_you_mean, position_in, refuse
from modules.grammar.limits import MAX_NESTING

# lark writes these two with lazy repeats, so their meaning hangs on match order. These are the texts that it matches.
_COMMON_CORRECTIONS = r"""
%override ESCAPED_STRING: "\"" /([^"\\\n]|\\.)*/ "\""
%override C_COMMENT: "/*" /([^*]|\*+[^*\/])*\*+/ "/"
"""
_LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"\w*|//[^\n]*|#[^\n]*|/(?:\\.|[^/\\])+/\w*')
_DEFINITION = re.compile(r"^[ \t]*[?!]*(\w+)[ \t]*(?:\{[^}\n]*\})?(?:\.-?\d+)?[ \t]*:", re.MULTILINE)


class LarkSource:
    """lark's trees keep no places for names, so they are looked up in the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._code = _LITERAL_OR_COMMENT.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)
        self.definitions: dict[str, Position] = {}
        for number, line in enumerate(self._code.split("\n"), 1):
            if match := _DEFINITION.match(line):
                self.definitions[match[1]] = Position(number, match.start(1) + 1)

    def find(self, pattern: str) -> Position | None:
        match = re.search(pattern, self._code)
        return position_in(self._text, match.start()) if match else None

    def load(self) -> Any:
        self._check_brackets()
        try:
            return load_grammar(self._text, "the grammar", [self._import], False)[0]
        except UnexpectedInput as error:
            refuse("This is not Lark syntax.", Position(max(1, error.line), max(1, error.column)))
        except GrammarError as error:
            self._explain(str(error))
        except (
            AssertionError
        ) as error:  # The loader asserts on a few kinds of bad input, such as a %declare in a terminal.
            refuse(f"lark cannot load this grammar. {error}".strip())

    def _import(self, base_path: object, name: str) -> tuple[str, str]:
        """It comes first in lark's search and never passes, so no file is ever looked for."""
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
