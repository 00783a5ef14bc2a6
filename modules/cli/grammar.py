"""The `grammar check` subcommand: reports a constraint's errors, and tests texts against it."""

import asyncio
from argparse import Namespace
from contextlib import aclosing
from dataclasses import replace

from loaders.registry import Registry
from modules.cli.terminal import printable
from modules.contracts.constraints import Constraint, ConstraintKind, Diagnostic
from modules.grammar.diagnostics import Continuations, MatchResult
from modules.grammar.service import GrammarService
from modules.store.grammar_files import read_constraint

_MAX_SHOWN = 12
_CONTINUATIONS = "modules.grammar.explorer:continuations"
_EXAMPLES = "modules.grammar.explorer:examples"


def run(flags: Namespace, _: Registry) -> int:
    constraint = read_constraint(flags.file, ConstraintKind(flags.format) if flags.format else None)
    constraint = replace(constraint, indent_json=flags.indent, extra_properties=flags.extra_properties)
    return asyncio.run(_check(constraint, flags))


async def _check(constraint: Constraint, flags: Namespace) -> int:
    async with aclosing(GrammarService()) as service:
        report = await service.check(constraint, flags.text)
        for diagnostic in report.diagnostics:
            _print(_format_diagnostic(str(flags.file), diagnostic))
        _print(f"{flags.file}: {'ok' if report.is_ok else 'failed'} (read as {constraint.kind})")
        for text, result in zip(flags.text, report.results, strict=False):
            _print(f"{text!r}: {_headline(result)}")
            status, offset = result.verdict
            if reason := result.violation or result.difference:
                _print(f"    {reason}")
            elif status != "complete":
                following: Continuations = await service.run(_CONTINUATIONS, constraint, text[:offset])
                _print(f"    after {text[:offset][-40:]!r} comes {_describe(following)}")
        if report.is_ok and flags.examples:
            examples: list[str] = await service.run(_EXAMPLES, constraint, flags.examples)
            for example in examples:
                _print(f"example: {example!r}")
    is_any_invalid = any(result.verdict.status == "invalid" and not result.is_valid for result in report.results)
    return int(is_any_invalid or not report.is_ok)


def _headline(result: MatchResult) -> str:
    """For a schema, the validation result takes priority over the matcher's status."""
    if result.is_valid:
        return "valid, but a model would write it differently" if result.difference else "valid and complete"
    is_unfinished = result.is_valid is False and result.verdict.status == "prefix"
    return "not valid yet, but a prefix" if is_unfinished else result.verdict.status


def _print(text: str) -> None:
    for line in text.split("\n"):
        print("\t".join(map(printable, line.split("\t"))))


def _format_diagnostic(file: str, diagnostic: Diagnostic) -> str:
    place = file + "".join(f":{number}" for number in diagnostic.position or ())
    place += "" if diagnostic.pointer is None else f"#{diagnostic.pointer}"
    return f"{place}: {diagnostic.severity}: {diagnostic.message}\n{diagnostic.excerpt}".rstrip()


def _describe(following: Continuations) -> str:
    options = [repr(text) for text in following.texts]
    for low, high in following.characters:
        options.append(repr(chr(low)) if low == high else f"{chr(low)!r} to {chr(high)!r}")
    shown = options[:_MAX_SHOWN] + ["others"] * (len(options) > _MAX_SHOWN) + ["the end"] * following.may_end
    return " or ".join(shown)
