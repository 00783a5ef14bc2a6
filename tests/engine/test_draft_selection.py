import pytest

from modules.engine.drafter import DraftStep
from modules.engine.pass_costs import PassCosts, choose_drafts, min_useful_acceptance


def costs_of(fixed, per_token):
    costs = PassCosts(fixed + per_token)
    costs.record(64, fixed + 64 * per_token)
    return costs


def steps(acceptance, count=8):
    return [DraftStep([index], acceptance ** (index + 1)) for index in range(count)]


def draft_length(costs, acceptance, num_spare=99):
    return len(choose_drafts({"a": steps(acceptance)}, costs, 1, 1, num_spare).get("a", []))


def test_a_draft_grows_with_acceptance_and_shrinks_with_the_cost_per_token():
    assert [draft_length(costs_of(9, 1), acceptance) for acceptance in (0.1, 0.5, 0.7, 0.95)] == [0, 2, 5, 8]
    assert [draft_length(costs_of(10 - cost, cost), 0.7) for cost in (0, 1, 3, 6)] == [8, 5, 2, 0]


def test_nothing_is_drafted_where_a_larger_pass_saves_nothing():
    assert draft_length(costs_of(0, 1), 1.0) == 0
    assert min_useful_acceptance(costs_of(0, 1), 1, 1) == pytest.approx(1)


def test_a_draft_keeps_within_the_room():
    assert draft_length(costs_of(9, 1), 0.95, num_spare=3) == 3


def test_the_likeliest_draft_tokens_of_a_batch_go_first():
    drafts = choose_drafts({"unsure": steps(0.3), "sure": steps(0.95)}, costs_of(9, 1), 2, 2, 4)
    assert drafts == {"sure": [0, 1, 2, 3]}


def test_a_batch_size_is_estimated_from_its_own_passes_until_they_expire():
    costs = costs_of(9, 1)
    for seconds in (30, 500, 31):
        costs.record(4, seconds)
    assert [costs.seconds(width) for width in (1, 4, 128)] == [10, 31, 146]
    assert costs.seconds_at_worst(4) == 500
    for _ in range(400):
        costs.record(1, 10)
    assert costs.seconds(4) == pytest.approx(13)
