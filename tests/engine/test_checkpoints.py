"""The scheduler over a loader that can rewind only to its checkpoints."""

import itertools

import pytest

from loaders.saved_states import SavedStates
from modules.contracts.loader import Capacity
from modules.contracts.vocabulary import Vocabulary
from modules.engine.scheduler import Scheduler, Sequence

START, END, THINK, ROLE, NEWLINE = range(5)
HEADER = [START, ROLE, NEWLINE]
MARKUP = {START: "<start>", END: "<end>", THINK: "<think>"}


class Recurrent:
    def __init__(self, special_tokens=MARKUP, stop_ids=(END,)):
        self.capacity = Capacity(100_000, 4, 256, 100_000)
        self.vocabulary = Vocabulary([], special_tokens, frozenset(stop_ids), 0)
        self.slots = [[] for _ in range(4)]
        self.states = SavedStates(max_bytes=100)
        self.scheduler = Scheduler.for_loader(self)

    def save_state(self, slot):
        self.states.add(slot, len(self.slots[slot]), tuple(self.slots[slot]), 1)

    def rewind(self, slot, num_tokens):
        if num_tokens < len(self.slots[slot]):
            saved = self.states.latest(slot, num_tokens)
            self.slots[slot] = list(saved.state) if saved else []
            self.states.truncate(slot, num_tokens)
        return len(self.slots[slot])

    def read(self, *prompts, reply=(), user="a"):
        """Returns how many tokens of the prompts were read."""
        running = {Sequence(index, list(prompt), user=user): list(reply) for index, prompt in enumerate(prompts)}
        self.widths = []
        for sequence in running:
            self.scheduler.add(sequence)
        while batch := self.scheduler.schedule():
            for sequence, item in batch.items():
                self.slots[item.slot] += item.tokens
                sequence.num_cached += len(item.tokens)
                assert self.slots[item.slot] == sequence.tokens[: sequence.num_cached]
                assert item.num_tokens_to_come == sequence.num_pending
                self.widths.append(len(item.tokens))
                if item.num_logit_rows and running[sequence]:
                    sequence.tokens.append(running[sequence].pop(0))
                elif item.num_logit_rows:
                    self.scheduler.remove(sequence, keep_cache=True)
        return sum(self.widths) - len(reply) * len(prompts)


class CopyingRecurrent(Recurrent):
    def copy_prefix(self, source, target, num_tokens):
        self.slots[target] = list(self.slots[source])
        self.states.copy(source, target, num_tokens)
        self.rewind(target, num_tokens)


WORDS = itertools.count(10)


def text(length=50):
    return list(itertools.islice(WORDS, length))


def chat(*messages, opening=()):
    return [*(token for message in messages for token in (*HEADER, *message, END, NEWLINE)), *HEADER, *opening]


def talk(loader, opening=()):
    """Ten turns. Returns the messages before the last reply, and what each turn read."""
    messages, counts = [text(200)], []
    for _ in range(10):
        messages.append(text())
        thoughts, answer = text(30) if opening else [], text()
        counts.append(loader.read(chat(*messages, opening=opening), reply=thoughts + answer))
        messages.append(answer)
    return messages[:-1], counts


@pytest.fixture(params=[Recurrent, CopyingRecurrent])
def kind(request):
    return request.param


@pytest.mark.parametrize("stop_ids", [(END,), ()])
def test_a_regenerate_and_an_edit_of_the_last_message_read_only_what_is_new(kind, stop_ids):
    loader = kind(stop_ids=stop_ids)
    messages, counts = talk(loader)
    assert counts[1:] == [60] * 9
    assert loader.read(chat(*messages), reply=text()) == 5
    assert loader.read(chat(*messages[:-1], text())) == 60


@pytest.mark.parametrize("special_tokens", [MARKUP, {}])
def test_a_template_that_drops_reasoning_costs_the_last_answer_and_the_new_message(kind, special_tokens):
    loader = kind(special_tokens, stop_ids=special_tokens.keys() & {END})
    assert max(talk(loader, opening=[THINK, NEWLINE])[1][1:]) <= 2 * 55 + 8


@pytest.mark.parametrize("index", [5, 9, 13, 17])
def test_an_earlier_edit_goes_back_at_most_twice_as_far_as_it_must(kind, index):
    loader = kind()
    messages, _ = talk(loader)
    edited = chat(*messages[:index], text())
    assert loader.read(edited) - 60 <= min(len(chat(*messages)) - len(edited), len(edited) - 260)


def test_a_new_chat_reuses_the_system_prompt_but_another_user_does_not(kind):
    loader = kind()
    system = talk(loader)[0][0]
    assert loader.read(prompt := chat(system, text()), user="b") == len(prompt)
    assert loader.read(chat(system, text())) == 60


@pytest.mark.parametrize("prompt", [text(5000), chat(*(text(20) for _ in range(200)))], ids=["plain", "chat"])
def test_a_long_cold_prompt_gets_few_more_passes_and_can_be_edited(kind, prompt):
    loader = kind()
    loader.read(prompt, reply=text(1))
    assert len(loader.widths) <= 21 + 5
    assert loader.read(prompt) <= 8
    assert loader.read(prompt[:4000]) <= 300


def test_a_short_prompt_is_read_in_one_pass(kind):
    loader = kind()
    loader.read(prompt := chat(text(10)))
    assert loader.widths == [len(prompt)]


def test_the_state_is_saved_where_prompts_part_inside_a_message(kind):
    loader, instruction = kind(), text(300)
    counts = [loader.read(chat(instruction + text())) for _ in range(4)]
    assert counts == [358, 358, 55, 55]


def test_a_slot_that_cannot_go_back_to_what_is_shared_keeps_its_conversation(kind):
    loader, first = kind(), text(300)
    loader.read(first)
    loader.read(first[:200])
    assert loader.read([*first, *text()]) == 50


def test_prompts_that_arrive_together_read_what_they_share_once():
    loader, instruction = CopyingRecurrent(), text(300)
    assert loader.read(*[chat(text(300))] * 3, reply=text(2)) == 308 + 2 * 5
    assert loader.read(*(chat(instruction + text()) for _ in range(3))) == 303 + 3 * 55


def test_a_state_that_cannot_be_saved_costs_only_a_replay(caplog):
    class Full(Recurrent):
        def save_state(self, slot):
            raise MemoryError

    loader, prompt = Full(), chat(text())
    assert [loader.read(prompt) for _ in range(2)] == [len(prompt)] * 2
    assert "could not be saved" in caplog.text
