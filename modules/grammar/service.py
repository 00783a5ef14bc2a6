"""Compiles constraints for the server, in processes that are killed at the time limit."""

from modules.contracts.constraints import CompiledConstraint, Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.compiler import compile_constraint
from modules.grammar.limits import MAX_COMPILE_SECONDS
from modules.isolation.sandbox import Sandbox, SandboxError, SandboxLimits


class GrammarService:
    def __init__(self) -> None:
        self._sandbox = Sandbox(SandboxLimits(MAX_COMPILE_SECONDS))

    async def compile(self, constraint: Constraint) -> CompiledConstraint:
        try:
            return await self._sandbox.run(compile_constraint, constraint)
        except SandboxError as error:
            message = f"Compiling the constraint {error}. Make it smaller or less deeply nested."
            raise GramaryeError(ErrorCode.GRAMMAR_INVALID, message) from error

    async def aclose(self) -> None:
        await self._sandbox.aclose()
