"""Streams an outside server's answer or tool arguments, and releases only the text that has passed the constraint."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from modules.contracts.constraints import CompiledConstraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import TokenScore
from modules.grammar.diagnostics import refuse
from modules.isolation.sandbox import Sandbox, SandboxError
from modules.serving.outside.checker import CheckedText, TextCheck, allowed_alternatives, follow
from modules.serving.outside.connection import Connection

_Result = TypeVar("_Result")

_FIND_VIOLATION = "modules.grammar.compiler:find_violation"
_MAX_SHOWN_CHARACTERS = 40


class CheckedStream:
    def __init__(
        self,
        check: TextCheck,
        strict_check: CompiledConstraint | None,
        sandbox: Sandbox,
        connection: Connection,
        user: str,
        subject: str,
    ) -> None:
        """`subject` names the constraint in an error."""
        self.text = check.begun_with  # All the text received so far.
        self.latest = CheckedText(len(self.text), True, False, False)
        self._check, self._strict_check = check, strict_check
        self._sandbox = sandbox
        self._connection = connection
        self._user = user
        self._subject = subject
        self._num_checked = len(self.text)

    @property
    def released(self) -> str:
        return self.text[len(self._check.begun_with) : self.latest.length]

    async def release(self) -> str:
        """Returns the text that has been accepted since the last call. Raises if the text violates the constraint."""
        text = self.text.rstrip("\ufffd")  # U+FFFD may be a character that max_tokens cut in half.
        return await self._follow(text, is_last=False) if len(text) > self._num_checked else ""

    async def finish(self, was_cut: bool) -> str:
        """The rest of the text. Raises unless it is complete, or `was_cut` and a valid prefix."""
        rest = await self._follow(self.text.rstrip("\ufffd") if was_cut else self.text, is_last=True)
        if not (self.latest.is_complete or was_cut):
            place = f"after {self.text[-_MAX_SHOWN_CHARACTERS:]!r}" if self.text else "with no text"
            raise self._violation(f"it ended the reply {place}, before that was complete")
        if self.latest.is_complete and self._check.compiled.is_json:
            violation: str | None = await self._run(_FIND_VIOLATION, self._check.source, self.text)
            if violation and was_cut and not self.latest.is_over:
                self.latest = self.latest._replace(is_complete=False)  # More digits might have made it valid.
            elif violation:
                raise self._violation(violation)
        return rest

    async def allowed_alternatives(self, scores: Sequence[TokenScore]) -> list[list[bool]]:
        """Which of each token's alternatives the constraint allows. The scores' pieces must spell the released text."""
        alternatives = [[alternative.piece for alternative in score.top] for score in scores]
        return await self._run(
            allowed_alternatives, self._check, self._strict_check, [score.token.piece for score in scores], alternatives
        )

    async def _follow(self, text: str, is_last: bool) -> str:
        start, self._num_checked = self.latest.length, len(text)
        self.latest = await self._run(follow, self._check, text, is_last)
        if not self.latest.is_valid:
            end = self.latest.length
            place = f"after {text[:end][-_MAX_SHOWN_CHARACTERS:]!r}" if end else "at the start"
            raise self._violation(f"{place} it wrote {text[end : end + _MAX_SHOWN_CHARACTERS]!r}")
        return text[start : self.latest.length]

    async def _run(self, function: Callable[..., _Result] | str, *arguments: object) -> _Result:
        try:
            return await self._sandbox.run(function, *arguments, user=self._user)
        except SandboxError as error:
            refuse(f"Checking the reply against the constraint {error}. Make that smaller or less ambiguous.")

    def _violation(self, cause: str) -> GramaryeError:
        problem = (
            f"ignored {self._subject}: {cause}. Check that its structured outputs are switched on and support "
            "all of it, or use a model on this machine."
        )
        return self._connection.error(ErrorCode.CONSTRAINT_VIOLATED, problem)
