import itertools

from modules.contracts.loader import Capacity
from modules.engine.scheduler import Scheduler, Sequence


def scheduler_with(num_slots=2, batch=100, cache=100, rewind=lambda _, count: count):
    return Scheduler(Capacity(cache, num_slots, batch, cache), rewind)


def add(scheduler, tokens):
    sequence = Sequence(0, list(tokens))
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    batch = scheduler.schedule()
    for sequence, item in batch.items():
        sequence.num_cached += len(item.tokens)
        sequence.tokens += [0] * item.num_logit_rows
    return batch


def run_and_leave(scheduler, tokens):
    sequence = add(scheduler, tokens)
    step(scheduler)
    scheduler.remove(sequence, keep_cache=True)
    return sequence.num_reused


def test_a_long_prompt_is_chunked_behind_running_replies():
    scheduler = scheduler_with(batch=10)
    short = add(scheduler, range(3))
    step(scheduler)
    long = add(scheduler, range(30))
    batch = step(scheduler)
    assert [(len(batch[s].tokens), batch[s].num_logit_rows) for s in (short, long)] == [(1, 1), (9, 0)]


def test_a_sequence_waits_for_a_slot():
    scheduler = scheduler_with(num_slots=1)
    first, second = add(scheduler, [1]), add(scheduler, [2])
    assert list(step(scheduler)) == [first]
    scheduler.remove(first, keep_cache=True)
    assert list(step(scheduler)) == [second]


def test_two_conversations_keep_their_own_prefixes():
    scheduler = scheduler_with()
    one, two = [7, *range(10, 20)], [7, *range(20, 30)]
    assert [run_and_leave(scheduler, tokens) for tokens in (one, two, [*one, 1], two)] == [0, 0, 11, 10]


def test_a_loader_that_cannot_rewind_is_replayed():
    scheduler = scheduler_with(rewind=lambda _, count: 0)
    assert [run_and_leave(scheduler, range(9)) for _ in range(2)] == [0, 0]


def test_a_full_cache_preempts_the_youngest_until_there_is_room():
    scheduler = scheduler_with(cache=10)
    old, young = add(scheduler, range(5)), add(scheduler, range(5, 10))
    assert list(step(scheduler)) == [old, young]
    assert list(step(scheduler)) == [old]
    scheduler.remove(old, keep_cache=True)
    assert step(scheduler)[young].tokens == [5, 6, 7, 8, 9, 0]


def copying_scheduler(copies, batch=100):
    def copy_prefix(source, target, num_tokens):
        copies.append((source, target, num_tokens))
        return num_tokens

    return Scheduler(Capacity(1000, 4, batch, 1000), lambda _, count: count, copy_prefix)


def test_choices_of_one_prompt_wait_for_the_first_and_copy_it():
    scheduler = copying_scheduler(copies := [], batch=20)
    choices = [add(scheduler, range(1, 31)) for _ in range(3)]
    widths = [[len(item.tokens) for item in step(scheduler).values()] for _ in range(3)]
    assert (widths, copies) == ([[20], [10], [1, 1, 1]], [(0, 1, 29), (0, 2, 29)])
    assert [choice.num_reused for choice in choices] == [0, 29, 29]


def test_those_who_wait_go_on_when_the_first_is_cancelled():
    scheduler = copying_scheduler(copies := [], batch=20)
    first, second = (add(scheduler, range(1, 31)) for _ in range(2))
    step(scheduler)
    scheduler.remove(first, keep_cache=True)
    assert (step(scheduler)[second].tokens, copies) == (list(range(21, 31)), [(0, 1, 20)])


def test_a_short_prompt_is_not_held_up_by_waiting_for_a_long_one():
    scheduler, system = copying_scheduler([], batch=30), range(1, 21)
    add(scheduler, [*system, *[50] * 500])
    scheduler.add(Sequence(1, [60] * 300, user="other"))
    short = add(scheduler, [*system, 70])
    assert [short in step(scheduler) for _ in range(2)] == [False, True]


def test_a_shared_start_is_copied_and_the_other_conversation_is_kept():
    scheduler, system = copying_scheduler([]), range(1, 11)
    one, two = [*system, *range(100, 140)], [*system, *range(200, 240)]
    assert [run_and_leave(scheduler, tokens) for tokens in (one, two, [*one, 1], [*two, 1])] == [0, 10, 50, 50]


def test_another_user_neither_waits_nor_copies():
    scheduler = copying_scheduler(copies := [])
    for user in "ab":
        scheduler.add(Sequence(0, list(range(1, 31)), user=user))
    assert [len(item.tokens) for item in step(scheduler).values()] == [30, 30]
    scheduler.add(Sequence(0, list(range(1, 31)), user="c"))
    assert ([len(item.tokens) for item in step(scheduler).values()], copies) == ([1, 1, 30], [])


def test_prefill_gets_small_chunks_only_while_another_sequence_decodes():
    scheduler = scheduler_with(cache=1000)
    short, long = add(scheduler, [1]), add(scheduler, range(500))
    assert len(scheduler.schedule(10)[long].tokens) == 99
    short.is_decoding = True
    assert len(scheduler.schedule(10)[long].tokens) == 11


JOB_IDS = itertools.count()


def add_for(scheduler, *users):
    sequences = [Sequence(next(JOB_IDS), [1, 2, 3], user=user) for user in users]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def test_users_take_turns_however_many_requests_one_has_queued():
    scheduler, order = Scheduler(Capacity(100, 1, 100, 100), lambda slot, num_tokens: num_tokens), ""
    add_for(scheduler, *"aaaabbc")
    while batch := scheduler.schedule():
        [sequence] = batch
        order += sequence.user
        scheduler.remove(sequence, keep_cache=True)
    assert order == "abcabaa"


def test_a_user_who_holds_every_slot_gives_up_a_share():
    scheduler = Scheduler(Capacity(100, 4, 100, 100), lambda slot, num_tokens: num_tokens)
    add_for(scheduler, *"aaaaaa")
    scheduler.schedule()
    add_for(scheduler, *"bbb")
    shares = ["".join(sorted(sequence.user for sequence in scheduler.schedule())) for _ in range(4)]
    assert shares == ["aaab", "aabb", "aabb", "aabb"]


def test_both_sequences_of_a_guided_request_get_a_slot_among_other_users():
    scheduler = Scheduler(Capacity(100, 2, 100, 100), lambda slot, num_tokens: num_tokens)
    halves = [Sequence(-1, [1, 2], user="a") for _ in range(2)]
    for half in halves:
        scheduler.add(half)
    add_for(scheduler, *"bbb")
    assert list(scheduler.schedule()) == halves
