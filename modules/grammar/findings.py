"""What the explorer finds, for a process that reads its answers and need not import it."""

from typing import NamedTuple

from modules.contracts.constraints import Verdict
from modules.grammar.charsets import CharSet


class Judgement(NamedTuple):
    verdict: Verdict
    violation: str | None = None  # Why a text that the masks allow fails the final check.


class Continuations(NamedTuple):
    texts: list[str]  # What is left of each literal that may come next.
    characters: CharSet  # Other characters that may.
    may_end: bool
