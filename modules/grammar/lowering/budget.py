"""Bounds an optional analysis by steps rather than by time, so that a grammar always compiles the same way."""

from dataclasses import dataclass


class OutOfBudgetError(Exception):
    """The analysis would take too long."""


@dataclass
class Budget:
    num_steps: int

    def spend(self, num_steps: int = 1) -> None:
        self.num_steps -= num_steps
        if self.num_steps < 0:
            raise OutOfBudgetError
