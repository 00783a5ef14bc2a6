"""Token-level hooks on real loaders. Whatever they do, the constraint holds."""

import re
from dataclasses import replace

import pytest

from modules.contracts.generation import ExtensionFailed
from modules.plugins.discovery import discover
from tests.support.extensions import write_extension
from tests.support.local_engine import LocalEngine, request

GRAMMAR, PATTERN = 'root ::= [a-c]{6} "!"', "[a-c]{6}!"
BACK_ENDS = ("transformers", "llama.cpp")
PROCESSOR = """
import sys, torch
def process(input_ids, scores):
    assert input_ids.dim() == scores.dim() == 2
    return {}
def logits_processor_modifier(processor_list, input_ids):
    processor_list.append(process)
"""


class Engine(LocalEngine):
    def __init__(self, loader, data):
        self.failures, self.data = [], data
        super().__init__(loader)

    def receive(self, message):
        if isinstance(getattr(message, "output", None), ExtensionFailed):
            self.failures.append(message.output)
        super().receive(message)

    def run_with(self, name, prompt, grammar=None, params=None, **options):
        code = replace(discover(self.data / "extensions")[name].code, params=params or {})
        asked = replace(request(prompt, grammar, **options), extensions=(code,), state={"mark": 7})
        return self.run_together([asked])[0]


@pytest.fixture
def engine_with(tiny_engine, tmp_path):
    def make(script, back_end="transformers"):
        write_extension(tmp_path, "probe", script)
        return Engine(tiny_engine(back_end).loader, tmp_path)

    return make


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_processor_steers_within_the_grammar_and_follows_its_params(engine_with, back_end):
    engine = engine_with(
        """
        from modules import shared
        from modules.text_generation import decode, encode
        params = {"letter": "a"}
        def logits_processor_modifier(processor_list, input_ids):
            assert decode(input_ids[0]) == "hi"
            liked, outside = encode(params["letter"])[0, -1], shared.tokenizer.encode("z")[-1]
            def favour(input_ids, scores):
                scores[0, liked] += 500
                scores[0, outside] = float("inf")
                return scores
            return [favour]
        """,
        back_end,
    )
    for letter in "bc":
        assert engine.run_with("probe", "hi", GRAMMAR, {"letter": letter}).text == f"{letter * 6}!"
    assert engine.failures == []


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("scores * float('nan')", "NaN"),
        ("scores[:, :5]", "shape (5,)"),
        ("None", "NoneType"),
        ("scores.fill_(0)[9]", "IndexError"),
        ("sys.exit(3)", "SystemExit"),
    ],
)
def test_a_failed_processor_is_named_and_leaves_no_trace(engine_with, back_end, result, words):
    engine = engine_with(PROCESSOR.format(result), back_end)
    outcome = engine.run_with("probe", "hi", GRAMMAR)
    assert (outcome.text, outcome.ending) == (engine.run("hi", GRAMMAR).text, ("stop", "complete"))
    [failure] = engine.failures
    assert failure.name == "probe"
    assert words in failure.problem


@pytest.mark.parametrize(
    "script",
    [
        PROCESSOR.format("torch.full_like(scores, float('-inf'))"),
        "def sampler(context): return lambda scores, ids: scores - float('inf')",
    ],
)
def test_a_ban_on_everything_is_ignored_with_a_warning(engine_with, script):
    engine = engine_with(script)
    outcome = engine.run_with("probe", "hi", GRAMMAR, temperature=1, finish_in_budget="fill")
    assert re.fullmatch(PATTERN, outcome.text)
    assert ["probe ruled out every allowed token" in warning for warning in outcome.finished.warnings] == [True]
    assert engine.failures == []


def test_a_sampler_sees_the_mask_cannot_lift_it_and_sends_notes_back(engine_with):
    engine = engine_with(
        """
        def sampler(context):
            def turn_over(scores, ids):
                context.notes.update(mark=context.state["mark"], is_masked=bool(scores.isinf().any()), own=object())
                return -scores
            return turn_over
        """
    )
    outcome = engine.run_with("probe", "hi", GRAMMAR)
    assert re.fullmatch(PATTERN, outcome.text)
    assert outcome.text != engine.run("hi", GRAMMAR).text
    assert outcome.finished.notes == {"probe": {"mark": 7, "is_masked": True}}


@pytest.mark.parametrize(
    ("result", "num_added", "words"),
    [
        ("ids.repeat(1, 2), None", 3, None),
        ("ids + 10**6, None", 0, "one row of ids from 0 to"),
        ("ids[:, :0], None", 0, "one row of ids"),
        ("ids, ids.float()", 0, "input_embeds"),
    ],
)
def test_a_tokenizer_modifier_gives_ids_that_the_model_has(engine_with, result, num_added, words):
    engine = engine_with(f"def tokenizer_modifier(state, prompt, ids, embeds): return prompt, {result}")
    outcome = engine.run_with("probe", (5, 6, 7), max_tokens=2)
    assert outcome.finished.usage.num_prompt_tokens == 3 + num_added
    assert [words in failure.problem for failure in engine.failures] == ([True] if words else [])


def test_a_failed_import_is_told_also_when_the_grammar_forces_the_whole_reply(engine_with):
    engine = engine_with("raise OSError('port in use')")
    assert engine.run_with("probe", "hi", 'root ::= "ok"').text == "ok"
    assert "at import in the model's worker (script.py, line 1). OSError: port in use" in engine.failures[0].problem


def test_the_bundled_length_and_word_hooks_on_a_real_model(smollm_loader, tmp_path):
    engine = Engine(smollm_loader("llama.cpp"), tmp_path)
    asked = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    capital, story = (
        asked("What is the capital of France? Answer in one word."),
        asked("Tell a long story about a fox."),
    )
    plain = engine.run(capital, max_tokens=30)
    assert len(plain.tokens) < 20
    assert "Paris" in plain.text
    assert len(engine.run_with("long_replies", capital, None, {"min_length": 20}, max_tokens=22).tokens) > 20
    short = engine.run_with("long_replies", story, None, {"min_length": 0, "target_length": 10}, max_tokens=90)
    assert short.ending == ("stop", None)
    assert short.text.rstrip('"\n ')[-1] in ".!?"
    assert engine.run_with("long_replies", capital, 'root ::= "yes" | "no"', {"min_length": 50}).finished.warnings == ()
    assert "Paris" not in engine.run_with("template", capital, None, {"shunned_word": "Paris"}, max_tokens=12).text
    assert engine.failures == []
