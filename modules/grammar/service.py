"""The server's way to compile and check constraints. The work runs in sandboxes, which enforce time limits."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from modules.contracts.constraints import (
    CallConstraint,
    CompiledConstraint,
    Constraint,
    ConstraintKind,
    Diagnostic,
    SchemaDescription,
)
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.grammar.diagnostics import MatchResult, SourceError, refuse, with_excerpt
from modules.grammar.limits import MAX_COMPILE_SECONDS, MAX_MATCH_SECONDS, cache_cost
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits

if TYPE_CHECKING:
    from modules.contracts.generation import Engine

_Result = TypeVar("_Result")

_CACHE_BYTES = 32 * 2**20
_MAX_CACHED_DESCRIPTIONS = 256
# These are names, not imports: only the sandbox needs the compiler, and `grammar check` would import it twice.
_COMPILE_CONSTRAINT = "modules.grammar.compiler:compile_constraint"
_COMPILE_CALLS = "modules.grammar.calls:compile_calls"
_DEFINE_SOURCE = "modules.grammar.quotes:define_source"
_DESCRIBE_SCHEMA = "modules.grammar.schema.description:describe_schema"
_FIND_VIOLATION = "modules.grammar.compiler:find_violation"
_JUDGE_TEXTS = "modules.grammar.explorer:judge_texts"


@dataclass(frozen=True)
class CheckReport:
    diagnostics: Sequence[Diagnostic]
    results: Sequence[MatchResult] = ()

    @property
    def is_ok(self) -> bool:
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)


class GrammarService:
    def __init__(self) -> None:
        self._sandbox = Sandbox(SandboxLimits(MAX_COMPILE_SECONDS, finishes_abandoned=True))
        # A separate queue, so that slow compiles cannot hold up the validation of a finished reply.
        self._match_sandbox = self._sandbox.with_limits(SandboxLimits(MAX_MATCH_SECONDS, finishes_abandoned=True))
        self._compiled: LRUCache[Hashable, tuple[CompiledConstraint, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: entry[1]
        )
        self._descriptions: LRUCache[Hashable, SchemaDescription | None] = LRUCache(_MAX_CACHED_DESCRIPTIONS)
        self._compiling: WeakValueDictionary[Constraint | CallConstraint, asyncio.Lock] = WeakValueDictionary()

    async def compile(
        self, constraint: Constraint | CallConstraint, with_guide: bool = False, *, user: str = OWNER
    ) -> CompiledConstraint:
        # Concurrent requests for one constraint share one compile.
        async with self._compiling.setdefault(constraint, asyncio.Lock()):
            return await self._compile(constraint, with_guide, frozenset(), user)

    async def compile_for(
        self, constraint: Constraint | CallConstraint, texts: Sequence[str], with_guide: bool, *, user: str = OWNER
    ) -> CompiledConstraint:
        """As `compile`, with the texts that `x-quote` values are taken from. The schema's own compile is reused."""
        compiled = await self.compile(constraint, with_guide, user=user)
        if not compiled.quotes:
            return compiled
        found: tuple[str, frozenset[str]] = await self.run(
            _DEFINE_SOURCE, texts, compiled.quotes, not compiled.is_json and bool(compiled.layout), user=user
        )
        source, unquotable = found
        return replace(await self._compile(constraint, with_guide, unquotable, user), quoted=source)

    async def _compile(
        self, constraint: Constraint | CallConstraint, with_guide: bool, unquotable: frozenset[str], user: str
    ) -> CompiledConstraint:
        entry = self._compiled.get((constraint, with_guide, unquotable))
        if entry is None:
            function = _COMPILE_CONSTRAINT if isinstance(constraint, Constraint) else _COMPILE_CALLS
            compiled: CompiledConstraint = await self.run(function, constraint, with_guide, unquotable, user=user)
            cost = min(_CACHE_BYTES, cache_cost(compiled) + len(repr(constraint)))
            entry = self._compiled[constraint, with_guide, unquotable] = (compiled, cost)
        return entry[0]

    async def describe(
        self, constraint: Constraint, max_characters: int, *, user: str = OWNER
    ) -> SchemaDescription | None:
        """What to tell a model about a schema. None for any other constraint, or if there is nothing to tell."""
        if constraint.kind is not ConstraintKind.JSON_SCHEMA:
            return None
        key = (hashlib.sha256(constraint.source.encode(errors="replace")).digest(), max_characters)
        async with self._compiling.setdefault(constraint, asyncio.Lock()):
            if key not in self._descriptions:
                self._descriptions[key] = await self.run(_DESCRIBE_SCHEMA, constraint.source, max_characters, user=user)
            return self._descriptions[key]

    async def run(self, function: Callable[..., _Result] | str, *arguments: object, user: str = OWNER) -> _Result:
        """Calls one of this package's functions under the limits."""
        try:
            return await self._sandbox.run(function, *arguments, user=user)
        except SandboxError as error:
            refuse(f"Working on the constraint {error}. Make it smaller or less deeply nested.")

    async def check(
        self,
        constraint: Constraint,
        texts: Sequence[str],
        get_engine: Callable[[], Awaitable["Engine"]] | None = None,
        *,
        user: str = OWNER,
    ) -> CheckReport:
        """Compiles the constraint and matches the texts. Only token terminals need `get_engine`."""
        warnings: Sequence[Diagnostic] = ()
        try:
            compiled = await self.compile(constraint, user=user)
            warnings = compiled.warnings
            if compiled.token_terminals:
                return CheckReport(warnings, await _match_with_model(constraint, compiled, texts, get_engine))
            return CheckReport(
                warnings,
                await self._match_sandbox.run(_JUDGE_TEXTS, constraint, compiled, texts, user=user) if texts else (),
            )
        except SourceError as error:
            return CheckReport([error.diagnostic, *warnings])
        except SandboxError as error:
            return CheckReport(
                [Diagnostic("error", f"Judging the texts {error}. Send fewer or shorter ones."), *warnings]
            )

    async def find_violation(self, constraint: Constraint, text: str, user: str = OWNER) -> str | None:
        if constraint.kind is not ConstraintKind.JSON_SCHEMA:
            return None
        try:
            return await self._match_sandbox.run(_FIND_VIOLATION, constraint, text, user=user)
        except SandboxError as error:
            return f"checking it {error}"

    async def aclose(self) -> None:
        await self._sandbox.aclose()


async def _match_with_model(
    constraint: Constraint,
    compiled: CompiledConstraint,
    texts: Sequence[str],
    get_engine: Callable[[], Awaitable["Engine"]] | None,
) -> list[MatchResult]:
    message = "Token terminals need a loaded model. Check this grammar on a server that has one."
    diagnostic = Diagnostic("error", message, compiled.token_terminals[0].position)
    try:
        if get_engine:
            return [MatchResult(verdict) for verdict in await (await get_engine()).judge(compiled, texts)]
    except SourceError as error:
        diagnostic = error.diagnostic
    except GramaryeError as error:
        if error.code not in (ErrorCode.MODEL_UNLOADED, ErrorCode.MODEL_INVALID, ErrorCode.MODEL_NOT_FOUND):
            raise
    raise SourceError(with_excerpt(diagnostic, constraint.source.splitlines()))
