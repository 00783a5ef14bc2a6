"""Tells which models a request's `model` can mean. It only compares names, so it never opens a path or a URL."""

from collections.abc import Iterable
from pathlib import PurePath

_LATEST = ":latest"  # Ollama's clients add this tag to a name that has none.


def is_name_for(asked: str, name: str) -> bool:
    """Matches the full name or its last part, with or without its tag or `.gguf`, ignoring letter case."""
    folded = name.casefold()
    last_part = PurePath(folded).name
    forms = {folded, last_part, last_part.removesuffix(".gguf")}
    if (tag := "".join(last_part.rpartition(":")[1:])).startswith(":"):
        forms |= {folded.removesuffix(tag), last_part.removesuffix(tag)}
    return asked.casefold() in forms or asked.casefold().removesuffix(_LATEST) in forms


def is_full_name_for(asked: str, name: str) -> bool:
    return asked.removesuffix(_LATEST) == name.removesuffix(_LATEST)


def best_matches(asked: str, names: Iterable[str]) -> list[str]:
    matches = [name for name in dict.fromkeys(names) if is_name_for(asked, name)]
    full = [name for name in matches if is_full_name_for(asked, name)]
    return [asked] if asked in matches else full or matches
