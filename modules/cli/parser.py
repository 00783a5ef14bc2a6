"""An argument parser that answers a mistake with one line, and suggests what was probably meant.

It imports only the standard library, because scripts/start.py uses it before anything is installed.
"""

import argparse
import difflib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

AddFlag = Callable[..., None]  # Takes what `add_argument` takes.

_MIN_SIMILARITY = 0.8  # Any lower, and --log-dir would suggest --lora-dir.
_MIN_ABBREVIATION = 3
_MAX_SUGGESTIONS = 4
_MAX_SHOWN_CHARACTERS = 100
# As in argparse, a negative number or a text with a space in it is a value and not a flag.
_FLAG = re.compile(r"(-[^\s\d.=][^\s=]*)(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Declare flags with `add` or `group`, which record them: argparse has no public way to list its flags."""

    def __init__(self, title: str = "", **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.title = title  # What messages call this command.
        self.flags: dict[str, argparse.Action] = {}
        self.subcommands: dict[str, Parser] = {}
        self.positionals: list[str] = []

    def add(self, *names: str, **options: Any) -> None:
        self._add_to(self, *names, **options)

    def group(self, title: str) -> AddFlag:
        """A section of --help."""
        return partial(self._add_to, self.add_argument_group(title))

    def at_most_one(self) -> AddFlag:
        """A set of flags of which the user may give one."""
        return partial(self._add_to, self.add_mutually_exclusive_group())

    def add_subcommands(self, **options: Any) -> Callable[[str, str], "Parser"]:
        """Returns a function that adds a subcommand, given its name and its help."""
        subparsers = self.add_subparsers(**options)

        def add_subcommand(name: str, summary: str) -> Parser:
            parser: Parser = subparsers.add_parser(name, help=summary)
            self.subcommands[name] = parser
            parser.title = parser.prog.partition(" ")[2]
            return parser

        return add_subcommand

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {' '.join(message.splitlines())}\n")

    def _add_to(self, group: Any, *names: str, **options: Any) -> None:
        if options.get("choices"):
            options["type"] = partial(_one_of, options["choices"])
        action = group.add_argument(*names, **options)
        self.flags.update(dict.fromkeys(action.option_strings, action))
        if not action.option_strings:
            self.positionals.append(action.dest)


class TypoChecker:
    """Finds an unknown flag or subcommand first, since argparse would take such a flag's value for a subcommand."""

    def __init__(self, root: Parser, synonyms: Mapping[str, str], other_parsers: Sequence[Parser] = ()) -> None:
        """`synonyms` maps what other programs call a flag or a subcommand to its name here."""
        self._root = root
        self._synonyms = synonyms
        self._other_parsers = other_parsers

    def check(self, arguments: Sequence[str]) -> None:
        parser, flag, num_values = self._root, "", 0
        for word in arguments:
            if word in ("--", "-h", "--help"):
                return
            if match := _FLAG.fullmatch(word):
                flag, num_values = match[1], int(match[2] is not None)
                if flag not in parser.flags:
                    parser.error(self._about_flag(parser, flag))
            elif flag and _takes_another_value(parser.flags[flag], num_values):
                num_values += 1
            elif word in parser.subcommands:
                parser, flag = parser.subcommands[word], ""
            elif parser.subcommands:
                parser.error(self._about_word(parser, word, flag))

    @cached_property
    def _commands_by_flag(self) -> dict[str, list[str]]:
        commands: dict[str, list[str]] = {}
        for parser in (*_with_subcommands(self._root), *self._other_parsers):
            for flag in _listed_flags(parser):
                commands.setdefault(flag, []).append(parser.title)
        return commands

    def _about_flag(self, parser: Parser, flag: str) -> str:
        unknown = f"{flag[:_MAX_SHOWN_CHARACTERS]} is not a flag of {parser.title}."
        if _plain(flag) in parser.positionals:
            return f"{unknown} Give the {_plain(flag)} without a flag."
        if commands := self._commands_by_flag.get(flag):
            return f"{unknown} It is a flag of {_joined(commands, 'and')}."
        own = {**_listed_flags(parser), "--help": "--help"}
        if found := self._suggest(flag, own) or [name for name in parser.subcommands if name == _plain(flag)]:
            return f"{unknown} {_did_you_mean(found)}"
        if other := _closest(flag, self._commands_by_flag):
            return f"{unknown} Did you mean {other}, a flag of {_joined(self._commands_by_flag[other], 'and')}?"
        return f"{unknown} --help lists the flags."

    def _about_word(self, parser: Parser, word: str, last_flag: str) -> str:
        unknown = f"{word[:_MAX_SHOWN_CHARACTERS]!r} is not a subcommand."
        if found := self._suggest(word, {name: name for name in parser.subcommands}):
            return f"{unknown} {_did_you_mean(found)}"
        flags = {**_listed_flags(parser), "--help": "--help"}
        if flag := next((name for name in flags if _plain(name) == _plain(word) and name != last_flag), None):
            return f"{unknown} {_did_you_mean([flags[flag]])}"
        if last_flag:
            return f"{last_flag} takes {'one value' if parser.flags[last_flag].nargs != 0 else 'no value'}. {unknown}"
        if parser is not self._root:
            return f"{unknown} {_did_you_mean(f'{parser.title} {name}' for name in parser.subcommands)}"
        return f"{unknown} Choose from {_joined(parser.subcommands, 'and')}. With none, {parser.title} starts."

    def _suggest(self, typed: str, names: Mapping[str, str]) -> list[str]:
        """`names` maps each spelling to the one to suggest."""
        names = {**{other: own for other, own in self._synonyms.items() if own in names}, **names}
        longer = list(dict.fromkeys(own for own in names.values() if _is_abbreviation(typed, own)))
        closest = _closest(typed, names)
        if closest and (_plain(closest) == _plain(typed) or len(longer) <= 1):
            return [names[closest]]
        return longer[:_MAX_SUGGESTIONS]


def number_in(low: float, high: float, kind: type[int | float] = int) -> Callable[[str], float]:
    """The `type` of a flag that takes a number."""

    def read(text: str) -> float:
        noun = "a whole number" if kind is int else "a number"
        complaint = f"must be {noun} from {low} to {high}, not {text[:_MAX_SHOWN_CHARACTERS]!r}."
        try:
            number = kind(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(complaint) from error
        if not low <= number <= high:
            raise argparse.ArgumentTypeError(complaint)
        return number

    return read


def _one_of(choices: Collection[str], text: str) -> str:
    if choice := next((choice for choice in choices if text in (choice, choice.upper())), None):
        return choice
    closest = _closest(text, choices)
    found = [closest] if closest else [choice for choice in choices if text and _plain(choice).startswith(_plain(text))]
    complaint = f"must be {_joined(choices, 'or')}, not {text[:_MAX_SHOWN_CHARACTERS]!r}."
    raise argparse.ArgumentTypeError(f"{complaint} {_did_you_mean(found)}" if found else complaint)


def _takes_another_value(action: argparse.Action, num_values: int) -> bool:
    return action.nargs == "+" or (action.nargs is None and not num_values)


def _with_subcommands(parser: Parser) -> Iterator[Parser]:
    yield parser
    for subcommand in parser.subcommands.values():
        yield from _with_subcommands(subcommand)


def _listed_flags(parser: Parser) -> dict[str, str]:
    """Maps each spelling that --help lists to the flag's first spelling."""
    return {name: action.option_strings[0] for name, action in parser.flags.items() if action.help != argparse.SUPPRESS}


def _closest(typed: str, names: Iterable[str]) -> str | None:
    """The name that differs only in punctuation or by a typo. --no-x and --x never match each other."""
    letters = _plain(typed).replace("-", "")[:_MAX_SHOWN_CHARACTERS]
    by_letters = {_plain(name).replace("-", ""): name for name in names}
    candidates = [name for name in by_letters if name.startswith("no") == letters.startswith("no")]
    similar = difflib.get_close_matches(letters, candidates, 1, _MIN_SIMILARITY)
    swapped = [name for name in candidates if len(name) > _MIN_ABBREVIATION and sorted(name) == sorted(letters)]
    return next((by_letters[name] for name in (*similar, *swapped)), None)


def _is_abbreviation(typed: str, name: str) -> bool:
    """Whether `typed` is the beginning of the name, or whole words of it."""
    part, whole = _plain(typed), _plain(name)
    is_inside = f"-{part}-" in f"-{whole}-" and not whole.startswith("no-")
    return len(part) >= _MIN_ABBREVIATION and (whole.startswith(part) or is_inside)


def _plain(name: str) -> str:
    return name.lstrip("-–—").replace("_", "-").lower()  # A word processor turns two hyphens into a dash.


def _did_you_mean(names: Iterable[str]) -> str:
    return f"Did you mean {_joined(names, 'or')}?"


def _joined(names: Iterable[str], conjunction: str) -> str:
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
