"""A banned string is never written, and all else about the reply stays right after going back."""

import random
import re
from itertools import product

import pytest

from modules.contracts.generation import Scoring
from modules.contracts.loader import LoadSettings
from modules.contracts.reply_format import ReasoningTags
from modules.engine import backtracking
from modules.engine.banned_strings import BannedStrings, ScanPosition
from modules.engine.pass_costs import PassCosts
from tests.support.back_ends import BACK_ENDS, open_loader
from tests.support.devices import SIMULATED, LogitsOn, watching
from tests.support.families import write_family
from tests.support.grammars import constraint_of
from tests.support.local_engine import LocalEngine, Outcome, request
from tests.support.scripted_loader import EOS, ScriptedLoader, script, write_scripted_model

COMPLETE = ("stop", "complete")
PHRASES = ["abc", "CC", "baab"]
THOUGHT = ReasoningTags("<think>", "</think>", is_open=True)


@pytest.fixture
def scripted(tmp_path):
    return LocalEngine(ScriptedLoader(write_scripted_model(tmp_path / "model"), LoadSettings()))


def saying(text, **directions):
    """Where the model may not write its text, it writes "_"."""
    return script(text, logits={ord("_"): 20}, **directions)


def holds_any(text, phrases):
    return any(phrase.lower() in text.lower() for phrase in phrases)


def test_the_scan_finds_the_first_string_that_ends_however_the_text_is_cut():
    chance = random.Random(0)
    for _ in range(300):
        phrases = ["".join(chance.choices("abΣ", k=chance.randint(1, 5))) for _ in range(3)]
        text, cut = "".join(chance.choices("aBσς", k=12)), chance.randint(0, 12)
        banned, plain = BannedStrings(phrases), text.replace("ς", "σ").lower()
        position, first = banned.scan(ScanPosition(), text[:cut])
        found = first or banned.scan(position, text[cut:])[1]
        wanted = [phrase.replace("Σ", "σ") for phrase in phrases]
        spans = [(plain.find(each) + len(each), plain.find(each), each) for each in wanted if each in plain]
        assert found == (min(spans)[1:] if spans else None)


@pytest.mark.parametrize(
    ("text", "phrases", "expected"),
    [
        ("a cold Shiver ran", ["shiver"], "a cold _hiver ran"),
        ("a shiver, a shiver", ["SHIVER", ""], "a _hiver, a _hiver"),
        ("a shimmer", ["shiver"], "a shimmer"),
        ("ends in shiv", ["shiver"], "ends in shiv"),
        ("aaab", ["aab"], "a_ab"),
        ("abcd", ["abcde", "bc"], "a_cd"),
        ("Straße strasse", ["strasse"], "Straße _trasse"),
    ],
)
def test_a_string_is_undone_from_its_first_token(scripted, text, phrases, expected):
    outcome = scripted.run(saying(text), banned_strings=phrases)
    assert (outcome.text, outcome.ending) == (expected, ("stop", None))
    assert outcome.tokens == [*expected.encode(), EOS]
    assert outcome.finished.usage.num_completion_tokens == len(outcome.tokens)


def test_a_character_of_several_tokens_is_undone_whole(scripted):
    assert scripted.run(saying("a—b"), banned_strings=["—"]).text.startswith("a_")


def test_only_text_that_may_become_a_banned_string_is_held_back(scripted):
    state = scripted.admission.admit(request(saying("a shin"), banned_strings=["shiver"]))
    scripted.outcomes, seen = {0: Outcome()}, []
    scripted.loop.add(0, state)
    while scripted.loop.has_work:
        scripted.loop.step()
        seen.append(scripted.outcomes[0].text)
    assert seen == ["a", "a ", "a ", "a ", "a ", "a shin", "a shin"]


@pytest.mark.parametrize(("num_steps", "expected"), [(4, "a sh"), (6, "a ")])
def test_a_stopped_reply_gets_what_was_held_back_unless_that_is_banned(scripted, num_steps, expected):
    state = scripted.admission.admit(request(saying("a ship"), stop=["ships"], banned_strings=["ship"]))
    scripted.outcomes = {0: Outcome()}
    scripted.loop.add(0, state)
    for _ in range(num_steps):
        scripted.loop.step()
    scripted.loop.stop_replies(state.user)
    assert (scripted.outcomes[0].text, scripted.outcomes[0].ending) == (expected, ("length", None))


def test_a_stop_string_may_hold_a_banned_one(scripted):
    options = {"stop": ["\nUser:"], "banned_strings": ["user"]}
    outcome = scripted.run(saying("a user\nUser: b"), **options)
    assert (outcome.text, outcome.finished.stop_string) == ("a _ser", "\nUser:")
    assert scripted.run(saying("a\nUsers"), **options).text == "a\n_sers"
    assert scripted.run(saying("a\nUser"), **options).text == "a\n_ser"


def test_thoughts_are_covered_and_their_tags_are_not(scripted):
    prompt, options = saying("I think so</think>on think"), {"reasoning": THOUGHT, "banned_strings": ["think", "soon"]}
    for grammar in (None, "root ::= [a-z_ ]+"):
        outcome = scripted.run(prompt, grammar, **options)
        assert (outcome.reasoning, outcome.text) == ("I _hink so", "on _hink")
        assert outcome.finished.usage.num_reasoning_tokens == len("I think so</think>")


def test_a_string_may_begin_in_the_text_that_is_continued(scripted):
    outcome = scripted.run(
        saying("shiver, shiver") + "shiver, shi", begun_with="shiver, shi", banned_strings=["shiver"]
    )
    assert outcome.text == "_er"


@pytest.mark.parametrize("forced_tokens", [True, False])
@pytest.mark.parametrize("kind", ["byte_level", "unigram"])
@pytest.mark.slow
def test_an_error_comes_only_where_the_grammar_leaves_nothing_else(tiny_engine, kind, forced_tokens):
    engine, chance, num_errors = tiny_engine("llama.cpp", kind), random.Random(1), 0
    parts = [["the ", "three "], ["one", "on"], [" up", " down", ""]]
    grammar = "root ::= " + " ".join("(" + " | ".join(f'"{each}"' for each in part) + ")" for part in parts)
    texts = ["".join(each) for each in product(*parts)]
    for seed in range(12):
        phrases = [
            text[(start := chance.randrange(6)) : start + chance.randint(3, 9)] for text in chance.sample(texts, 3)
        ]
        outcome = engine.run(
            "hi", grammar, banned_strings=phrases, temperature=1, seed=seed, forced_tokens=forced_tokens
        )
        if allowed := [text for text in texts if not holds_any(text, phrases)]:
            assert (outcome.text in allowed, outcome.ending) == (True, COMPLETE), phrases
        else:
            assert (outcome.ending, outcome.error.param, outcome.text) == ("grammar_dead_end", "banned_strings", "")
            num_errors += 1
    assert 0 < num_errors < 12


@pytest.mark.parametrize(
    "grammar", ['root ::= "a bad start"', 'root ::= [a-z]+ " bad"', 'root ::= [0-9]{6} "bad"', 'root ::= "ba" [dD]']
)
def test_a_grammar_that_needs_a_banned_string_ends_with_its_name(scripted, grammar):
    prompt = script("a ", loop=True)
    error = scripted.run(prompt, grammar, 500, banned_strings=["other", "bad"]).error
    assert (error.code, error.param, "'bad'" in error.message) == ("grammar_dead_end", "banned_strings", True)


def test_a_search_without_end_is_given_up(scripted, monkeypatch):
    monkeypatch.setattr(backtracking, "MAX_REWINDS", 50)
    phrases = [f"x{digit}" for digit in "01"]
    error = scripted.run(script(), "root ::= [0-9]{6} [x] [01]", banned_strings=phrases).error
    assert (error.code, "went back 50 times" in error.message) == ("grammar_dead_end", True)


def test_a_complete_text_ends_where_only_banned_text_could_follow(scripted):
    outcome = scripted.run(script("a bad"), 'root ::= "a" " bad"?', banned_strings=["bad"], ignore_eos=True)
    assert (outcome.text, outcome.ending) == ("a", COMPLETE)


def test_an_ending_within_the_budget_is_never_banned_text(scripted):
    options = {"finish_in_budget": "fill", "banned_strings": ["no"]}
    outcome = scripted.run(script("maybe"), 'root ::= "no" | "maybe"', 3, **options)
    assert (outcome.text, outcome.ending) == ("may", ("length", "incomplete"))
    schema = constraint_of({"type": "array", "items": {"type": "string"}})
    outcome = scripted.run(saying('["no one knows"]'), schema, 12, **options)
    assert (outcome.text, outcome.ending) == ('["_o one k"]', COMPLETE)


def test_every_letter_can_be_banned(tiny_engine):
    letters = list("abcdefghijklmnopqrstuvwxyz")
    outcome = tiny_engine("transformers").run("hi", None, 30, banned_strings=letters, temperature=1, ignore_eos=True)
    assert (outcome.ending, re.search("[a-z]", outcome.text.lower())) == (("length", None), None)


def assert_scores_are_the_models(engine, prompt, outcome, tolerance):
    """A cache that kept an undone token would give other log-probabilities than a fresh pass."""
    tokens = (*engine.loader.vocabulary.with_bos(engine.loader.tokenize(prompt)), *outcome.tokens)
    fresh = engine.run(tokens, None, 0, scoring=Scoring(with_prompt=True), user="other").scores[-len(outcome.tokens) :]
    assert [score.token.token_id for score in outcome.scores] == outcome.tokens
    assert [s.token.logprob for s in outcome.scores] == pytest.approx([s.token.logprob for s in fresh], abs=tolerance)
    assert b"".join(score.token.piece for score in outcome.scores if score.role == "text").decode() == outcome.text


def check_rewinding(engine, tolerance, **options):
    prompt, grammar = "one two three " * 8, 'root ::= ([abc]{6} " and then ")+'
    settings = {"temperature": 2, "scoring": Scoring(2), "banned_strings": PHRASES, "ignore_eos": True} | options
    outcomes = engine.run_together([request(prompt, grammar, 40, seed=seed, **settings) for seed in range(2)])
    assert holds_any(engine.run(prompt, grammar, 40, seed=0, **settings | {"banned_strings": []}).text, PHRASES)
    for outcome in outcomes:
        assert (len(outcome.tokens), holds_any(outcome.text, PHRASES)) == (40, False)
        assert_scores_are_the_models(engine, prompt, outcome, tolerance)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_cache_goes_back_with_the_reply(tiny_engine, back_end):
    check_rewinding(tiny_engine(back_end), 0.02 if back_end == "llama.cpp" else 1e-3)


@pytest.mark.parametrize("family", ["lfm2", "mistral"])
@pytest.mark.slow
def test_so_does_a_cache_that_cannot_be_cut_back(tmp_path, family):
    check_rewinding(LocalEngine(open_loader("transformers", write_family(tmp_path / "model", family))), 1e-3)


@pytest.mark.parametrize("num_slots", [1, 2])
def test_so_does_the_negative_prompts(tmp_path, num_slots):
    loader = ScriptedLoader(write_scripted_model(tmp_path / "model"), LoadSettings(num_slots=num_slots))
    prompt, options = saying("a shiver"), {"guidance_scale": 2, "negative_prompt": "no", "banned_strings": ["shiver"]}
    assert LocalEngine(loader).run(prompt, **options).text == "a _hiver"
    assert {bytes(tokens).decode() for tokens in loader.slots} <= {f"{prompt}a _hiver", "noa _hiver"}


@pytest.mark.parametrize("device", ["cpu", pytest.param(SIMULATED, marks=pytest.mark.slow)])
def test_drafts_change_nothing(tiny_model, monkeypatch, device):
    def run(drafts):
        options = {"temperature": 1, "banned_strings": phrases, "ignore_eos": True, "drafts": drafts}
        cases = [{"seed": 0}, {"seed": 1, "mirostat_mode": 2}]
        return engine.run_together([request("ab" * 9, "root ::= [ab]+", 20, **options, **each) for each in cases])

    monkeypatch.setattr(PassCosts, "seconds", lambda self, width: 1.0)
    loader, phrases = open_loader("transformers", tiny_model()), ["abab", "bbb"]
    with watching(device):
        engine = LocalEngine(LogitsOn(loader, device))
        plain, drafted = run(False), run(True)
    assert [outcome.tokens for outcome in drafted] == [outcome.tokens for outcome in plain]
    assert not any(holds_any(outcome.text, phrases) for outcome in drafted)
    assert drafted[0].finished.usage.num_accepted_draft_tokens > 0


def test_a_real_model_finds_other_words(smollm_engine):
    prompt = "The capital of France is the city of"
    assert "Paris" in smollm_engine.run(prompt, None, 4).text
    filler = [f"unused phrase {number}" for number in range(5000)]
    outcome = smollm_engine.run(prompt, 'root ::= " " [A-Z] [a-z]+ "."', 8, banned_strings=[*filler, "paris."])
    assert (outcome.ending, "Paris." in outcome.text) == (COMPLETE, False)
