from loaders.saved_states import MAX_STATES_PER_SLOT, SavedStates


def lengths(states, slot):
    return [num_tokens for num_tokens in range(5000) if states.has(slot, num_tokens)]


def test_a_slot_keeps_its_first_state_its_last_two_and_a_spread_between():
    states = SavedStates(max_bytes=1000)
    for num_tokens in range(100, 4100, 100):
        states.add(0, num_tokens, None, 1)
    kept = lengths(states, 0)
    assert (len(kept), kept[0], kept[-2:]) == (MAX_STATES_PER_SLOT, 100, [3900, 4000])
    assert all(target - states.latest(0, target).num_tokens <= 2 * (4000 - target) for target in range(100, 3900, 100))


def test_all_slots_stay_within_the_budget_and_the_fullest_gives_way():
    states = SavedStates(max_bytes=40)
    for slot, num_tokens in [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1), (1, 2)]:
        states.add(slot, num_tokens, None, 10)
    states.add(2, 1, None, 41)
    assert ([lengths(states, slot) for slot in range(3)], states.num_bytes) == ([[1, 4], [1, 2], []], 40)


def test_a_copy_outlives_the_rewind_of_its_source():
    states = SavedStates(max_bytes=100)
    for num_tokens in (10, 20, 30):
        states.add(0, num_tokens, f"state {num_tokens}", 1)
    states.copy(0, 1, 25)
    states.truncate(0, 9)
    assert (states.latest(0, 99), states.latest(1, 99).state) == (None, "state 20")
