"""Faults in real model files."""

import math
import re

import pytest
from transformers import PreTrainedTokenizerFast

from modules.contracts.errors import GramaryeError
from modules.engine.health import vocabulary_warnings
from tests.support.back_ends import BACK_ENDS, TORCH_BACK_ENDS, open_loader
from tests.support.local_engine import ROLE_PLAY, ROLE_PLAY_PATTERN, LocalEngine
from tests.support.tiny_models import edit_json, edit_weights, write_model


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_role_play_grammar_completes_or_names_its_dead_end(tiny_engine, back_end):
    engine = tiny_engine(back_end)
    closers = dict.fromkeys(engine.ids_holding(b"*") + engine.ids_holding(b'"'), 4)  # Random weights never hurry.
    settings = {"max_tokens": 500, "temperature": 1, "seed": 1, "logit_bias": closers}
    blocked = engine.run("hi", ROLE_PLAY, banned_tokens=engine.ids_holding(b" "), **settings)
    assert blocked.ending == "grammar_dead_end"
    assert re.search(r"expects ' \"'.*banned by banned_tokens", blocked.error.message)
    assert re.fullmatch(ROLE_PLAY_PATTERN, engine.run("hi", ROLE_PLAY, **settings).text)


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
def test_a_tokenizer_from_another_model_is_warned_about_and_guarded(tmp_path, back_end):
    folder = write_model(tmp_path / "merged", extra_rows=0)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 9000])
    engine = LocalEngine(open_loader(back_end, folder))
    warnings = " ".join(engine.loader.warnings)
    assert f"{len(tokenizer)} ids but the model has only {len(tokenizer) - 1} embeddings" in warnings
    assert "stop token id 9000" in warnings
    assert engine.run("hi <extra>").ending == "token_out_of_range"
    assert engine.run("hi", 'root ::= "<extra>" [a-z]').text.startswith("<extra>")


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_ids_and_positions_are_checked_before_any_pass(tiny_engine, back_end):
    engine = tiny_engine(back_end)
    before = engine.num_passes
    for token_id in (engine.loader.vocabulary.num_embeddings, -1, 2**70):
        assert engine.run((5, token_id)).ending == "token_out_of_range"
    assert engine.run((5,) * 1024, max_tokens=None).ending == "context_length_exceeded"
    assert re.search(r"1000 tokens.*is 25.*1024", engine.run((5,) * 1000, max_tokens=25).error.message)
    assert "at least" in engine.run("a" * 10**6).error.message
    assert "at least 1100" in engine.run("<s>" * 1100).error.message
    assert engine.num_passes == before
    assert len(engine.run((5,) * 1000, max_tokens=None, ignore_eos=True).tokens) == 24


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_one_nan_weight_is_repaired_unless_its_token_is_needed(tmp_path, tiny_engine, back_end, temperature):
    digits = tiny_engine("transformers").loader.tokenize("78")
    folder = edit_weights(write_model(tmp_path / "m"), lambda m: m.lm_head.weight[digits[0], 0].fill_(math.nan))
    engine = LocalEngine(open_loader(back_end, folder))
    repaired = engine.run("hi", "root ::= [78]{3}", temperature=temperature)
    assert (repaired.text, repaired.finished.usage.num_repaired_logits) == ("888", 3)
    assert re.search("non-finite.*bfloat16", repaired.finished.warnings[0])
    needed = engine.run("hi", "root ::= [78]", temperature=temperature, banned_tokens=digits[1:])
    assert needed.ending == "non_finite_logits"


@pytest.mark.parametrize("back_end", TORCH_BACK_ENDS)
def test_a_model_that_overflows_float16_fails_its_trial_pass(tmp_path, back_end):
    folder = edit_weights(write_model(tmp_path / "m"), lambda m: m.model.layers[0].mlp.down_proj.weight.mul_(1e6))
    with pytest.raises(GramaryeError, match=r"non-finite.*bfloat16"):
        LocalEngine(open_loader(back_end, folder, dtype="float16"))
    assert LocalEngine(open_loader(back_end, folder, dtype="bfloat16")).run("hi", "root ::= [ab]").text in ("a", "b")


def test_a_tokenizer_that_does_not_round_trip_is_warned_about(tmp_path, tiny_engine):
    assert vocabulary_warnings(tiny_engine("transformers", "unigram").loader) == []
    folder = write_model(tmp_path / "m")
    edit_json(folder / "tokenizer.json", decoder=None)
    assert "oneĠtwo" in vocabulary_warnings(open_loader("transformers", folder))[0]
