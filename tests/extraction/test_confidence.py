"""The quick odds that an extraction asks for agree with the full ones."""

from dataclasses import replace

import pytest

from modules.extraction.confidence import SCORING, ReplyProbabilities
from tests.support.grammars import constraint_of
from tests.support.local_engine import LocalEngine

SCHEMA = {
    "properties": {"city": {"enum": ["Paris", "Lyon", "Nice"]}, "river": {"type": "string"}, "n": {"type": "integer"}},
    "required": ["city"],
    "type": "object",
}


@pytest.mark.model
def test_skipping_masks_and_forced_tokens_changes_no_confidence(smollm_loader):
    engine = LocalEngine(smollm_loader("llama.cpp"))
    quick, full = (
        engine.run("The capital of France and its river, as JSON: ", constraint_of(SCHEMA), scoring=scoring)
        for scoring in (SCORING, replace(SCORING, skips_forced=False))
    )
    assert (quick.text, any(score.token.logprob is None for score in quick.scores)) == (full.text, True)
    assert ReplyProbabilities(quick.scores).values == pytest.approx(ReplyProbabilities(full.scores).values, abs=0.05)
    assert 0 < ReplyProbabilities(quick.scores).values["/city"] < 1
