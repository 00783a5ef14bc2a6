"""The CPU time that one reply's matcher takes. An ambiguous grammar can make each token dearer than the last."""

import time
from collections.abc import Callable
from typing import TypeVar

from modules.grammar.diagnostics import refuse
from modules.grammar.limits import MATCHER_SECONDS_PER_TOKEN, MATCHER_SPARE_SECONDS

Result = TypeVar("Result")


class CostMeter:
    """A leaky bucket: cheap tokens pay off what dear ones overspent, but save nothing up."""

    def __init__(self) -> None:
        self.last_seconds = 0.0  # Of the latest call.
        self._overspent = 0.0
        self._unreported = 0.0

    def run(self, call: Callable[[], Result]) -> Result:
        if self._overspent > MATCHER_SPARE_SECONDS:
            refuse(
                f"Following the constraint takes more than the limit of {1000 * MATCHER_SECONDS_PER_TOKEN:g} ms of CPU "
                "time for each token. That is usually ambiguity: where a rule can split a text in many ways, as "
                "`text ::= text text` does, write a repeat such as `item+` instead."
            )
        began = time.thread_time()
        result = call()
        self.last_seconds = time.thread_time() - began
        self._overspent += self.last_seconds
        self._unreported += self.last_seconds
        return result

    def count_token(self) -> None:
        self._overspent = max(0.0, self._overspent - MATCHER_SECONDS_PER_TOKEN)

    def take_seconds(self) -> float:
        """Since this was last called."""
        seconds, self._unreported = self._unreported, 0.0
        return seconds
