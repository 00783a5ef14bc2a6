"""Removes the parts of a plain schema that no finite value satisfies, so that every prefix can be finished."""

from collections import defaultdict
from typing import Any

from modules.grammar.schema.canonical import REFERENCE_PREFIX
from modules.grammar.schema.scalars import Plain


def name_of(reference: Plain) -> str:
    return str(reference["$ref"].removeprefix(REFERENCE_PREFIX))


def prune(definitions: dict[str, list[Plain]]) -> dict[str, list[Plain]]:
    possible: set[str] = set()
    waiting: dict[str, list[str]] = defaultdict(list)
    pending = list(definitions)
    while pending:
        if (name := pending.pop()) in possible:
            continue
        for plain in definitions[name]:
            missing = _missing(plain, possible)
            if not missing:
                possible.add(name)
                pending += waiting.pop(name, [])
                break
            for reference in filter(None, missing):
                waiting[name_of(reference)].append(name)
    return {
        name: [_pruned(plain, possible) for plain in alternatives if not _missing(plain, possible)]
        for name, alternatives in definitions.items()
        if name in possible
    }


def _is_possible(inner: Any, possible: set[str]) -> bool:
    return inner if isinstance(inner, bool) else name_of(inner) in possible


def _missing(plain: Plain, possible: set[str]) -> list[Any]:
    """The inner schemas that a value needs, and that are not known to be possible."""
    needed = [plain["properties"][name] for name in plain.get("required", ())]
    prefix, num_items = plain.get("prefixItems", []), plain.get("minItems", 0)
    needed += prefix[:num_items] + [plain.get("items")] * (num_items > len(prefix))
    if plain.get("minProperties"):
        others = [plain["additionalProperties"], *plain.get("patternProperties", {}).values()]
        needed += [] if any(_is_possible(inner, possible) for inner in others) else others
    return [inner for inner in needed if not _is_possible(inner, possible)]


def _pruned(plain: Plain, possible: set[str]) -> Plain:
    def kept(inner: Any) -> Any:
        return _is_possible(inner, possible) and inner

    pruned = dict(plain)
    for keyword in plain.keys() & {"items", "additionalProperties"}:
        pruned[keyword] = kept(plain[keyword])
    for keyword in plain.keys() & {"properties", "patternProperties"}:
        pruned[keyword] = {name: kept(inner) for name, inner in plain[keyword].items()}
    if "prefixItems" in plain:
        prefix = [kept(inner) for inner in plain["prefixItems"]]
        is_cut = False in prefix
        pruned |= {"prefixItems": prefix[: prefix.index(False)], "items": False} if is_cut else {}
    return pruned
