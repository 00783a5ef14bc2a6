from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Started, TextDelta
from modules.engine.messages import JobOutput, StepBegan
from modules.engine.worker import MAX_DELAY_SECONDS, MessageBuffer


def writes(*steps, seconds=MAX_DELAY_SECONDS / 3.5):
    """How many steps each write held. A step is an output and the start of the next pass."""
    sent, now = [], 0
    buffer = MessageBuffer(lambda *messages: sent.append(len(messages) // 2), lambda: now)
    for output in steps:
        buffer.add(JobOutput(1, output))
        buffer.add(StepBegan(seconds))
        now += seconds
    return sent


def test_the_start_the_first_text_and_the_end_do_not_wait():
    failure = GramaryeError(ErrorCode.GENERATION_FAILED, "")
    assert writes(Started(), *[TextDelta("a")] * 10, failure) == [1, 1, 4, 4, 2]


def test_no_text_waits_through_a_slow_pass():
    assert writes(*[TextDelta("a")] * 3, seconds=1) == [1, 1, 1]
