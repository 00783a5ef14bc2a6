"""Types of flags that several groups share."""

import argparse
from collections.abc import Callable


def within(low: int, high: int, kind: type[int | float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number
