"""Readers of flags' values."""

import argparse
from collections.abc import Callable
from pathlib import Path


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def within(low: int, high: int, kind: type[int | float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number
