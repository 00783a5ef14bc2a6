import pytest

from modules.engine.speculation import DraftStep, PassCosts, choose_drafts, least_useful_chance


def costs_of(fixed, per_token):
    costs = PassCosts(fixed + per_token)
    costs.record(64, fixed + 64 * per_token)
    return costs


def steps(chance, count=8):
    return [DraftStep([index], chance ** (index + 1)) for index in range(count)]


def draft_length(costs, chance, num_spare=99):
    return len(choose_drafts({"a": steps(chance)}, costs, 1, 1, num_spare).get("a", []))


def test_a_draft_grows_with_acceptance_and_shrinks_with_the_cost_of_width():
    assert [draft_length(costs_of(9, 1), chance) for chance in (0.1, 0.5, 0.7, 0.95)] == [0, 2, 5, 8]
    assert [draft_length(costs_of(10 - cost, cost), 0.7) for cost in (0, 1, 3, 6)] == [8, 5, 2, 0]


def test_nothing_is_drafted_where_a_wider_pass_saves_nothing():
    assert draft_length(costs_of(0, 1), 1.0) == 0
    assert least_useful_chance(costs_of(0, 1), 1, 1) == pytest.approx(1)


def test_a_draft_keeps_within_the_room():
    assert draft_length(costs_of(9, 1), 0.95, num_spare=3) == 3


def test_the_likeliest_guesses_of_a_batch_go_first():
    drafts = choose_drafts({"unsure": steps(0.3), "sure": steps(0.95)}, costs_of(9, 1), 2, 2, 4)
    assert drafts == {"sure": [0, 1, 2, 3]}


def test_a_width_is_judged_by_its_own_passes_until_they_are_old():
    costs = costs_of(9, 1)
    for seconds in (30, 500, 31):
        costs.record(4, seconds)
    assert [costs.seconds(width) for width in (1, 4, 128)] == [10, 31, 146]
    assert costs.seconds_at_worst(4) == 500
    for _ in range(400):
        costs.record(1, 10)
    assert costs.seconds(4) == pytest.approx(13)
