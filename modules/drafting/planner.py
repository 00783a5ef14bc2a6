"""Takes into a pass the drafts that should save more time than they cost."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from modules.drafting.drafter import Step
from modules.drafting.pass_costs import PassCosts

Key = TypeVar("Key", bound=Hashable)

_LEAST_CHANCE = 0.15
_CAUTION = 0.7  # The best of several estimates is too high, and the pass that is saved might have had a draft too.


def least_useful_chance(costs: PassCosts, width: int, num_replies: int) -> float:
    """Below this a guess cannot pay, and is not worth working out."""
    base = costs.seconds(width)
    cheapest = min((costs.seconds(width + extra) - base) / extra for extra in (1, 3, 7))
    return max(_LEAST_CHANCE, cheapest * num_replies / costs.seconds(num_replies))


def choose_drafts(
    proposals: Mapping[Key, Sequence[Step]], costs: PassCosts, width: int, num_replies: int, num_spare_tokens: int
) -> dict[Key, list[int]]:
    """`width` is that of the pass without drafts, which `num_replies` share."""
    ranked = [(step, key) for key, steps in proposals.items() for step in steps]
    ranked.sort(key=lambda entry: -entry[0].chance)  # Stable, so each reply's steps stay in order.
    base, plain_pass = costs.seconds(width), costs.seconds(num_replies)
    num_added, saved, best_gain, num_taken = 0, 0.0, 0.0, 0
    for count, (step, _) in enumerate(ranked, 1):
        if (num_added := num_added + len(step.tokens)) > num_spare_tokens:
            break
        # A right step spares its reply's share of a later pass, and what its forced tokens would have added to that.
        later = plain_pass / num_replies + max(0, costs.seconds(num_replies + len(step.tokens) - 1) - plain_pass)
        saved += _CAUTION * step.chance * later
        if (gain := saved - (costs.seconds(width + num_added) - base)) > best_gain:
            best_gain, num_taken = gain, count
    drafts: dict[Key, list[int]] = {}
    for step, key in ranked[:num_taken]:
        drafts.setdefault(key, []).extend(step.tokens)
    return drafts
