"""Tells a raised limit from other changes to a job. A limit only decides which rows fail, so finished rows are kept."""

import operator
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

from modules.contracts.generation import ReplySettings
from modules.extraction.journal import TokenLimit
from modules.extraction.recipe import digest

_MOST_TRIED = 2**20
_ALL_TRIED_BELOW = 2**15
_UPPER_BOUNDS = ("maxLength", "maximum", "exclusiveMaximum")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_MUST_STAY = ("not", "if", "const", "enum")  # A wider limit inside these can refuse a saved answer.
_REPEAT = re.compile(r"(?<!\\)\{([0-9]{1,9})(?:,([0-9]{1,9}))?\}")


def has_same_samplers(settings: ReplySettings, saved_digest: str, saved_limit: TokenLimit | None) -> bool:
    """Whether the sampling settings are unchanged, apart from the token limit.

    The saved digest covers that limit too. Version 0.1.0 did not record it, so likely values are tried.
    """
    sampling = settings.sampling.model_dump(mode="json", exclude_defaults=True)
    if saved_limit:
        return digest([sampling, saved_limit.max_tokens, saved_limit.finish_in_budget]) == saved_digest
    round_numbers = (n - less for step in (1000, 1024) for n in range(step, _MOST_TRIED + 1, step) for less in (0, 1))
    counts = chain([settings.max_tokens], range(1, _ALL_TRIED_BELOW), round_numbers)
    return any(digest([sampling, count, finishes]) == saved_digest for count in counts for finishes in (False, True))


def is_widened(old: Any, new: Any) -> bool:
    """Whether two schemas are equal, except that limits that cut values short are now wider or gone.

    `maxItems` does not count: a list that it truncated is saved as a success, and would then look complete.
    """
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_widened, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    kept = [key for key in old if key in new or not _is_limit(key, old[key])]
    return kept == list(new) and all(_comparison(key, old[key], new[key])(old[key], new[key]) for key in kept)


def _is_limit(key: str, value: Any) -> bool:
    """Checks the value's type too, since a property may be named like a keyword."""
    if key == "pattern":
        return isinstance(value, str)
    return key in (*_UPPER_BOUNDS, *_LOWER_BOUNDS) and type(value) in (int, float)


def _comparison(key: str, old: Any, new: Any) -> Callable[[Any, Any], bool]:
    if not (_is_limit(key, old) and _is_limit(key, new)):
        return operator.eq if key in _MUST_STAY else is_widened
    return _repeats_more if key == "pattern" else operator.le if key in _UPPER_BOUNDS else operator.ge


def _repeats_more(old: str, new: str) -> bool:
    """Whether `new` only raises the repeat limits of `old`, as `[a-z]{1,40}` does for `[a-z]{1,20}`."""
    before, after = ([int(most or least) for least, most in _REPEAT.findall(each)] for each in (old, new))
    return _REPEAT.sub(r"{\1}", old) == _REPEAT.sub(r"{\1}", new) and all(map(operator.le, before, after))
