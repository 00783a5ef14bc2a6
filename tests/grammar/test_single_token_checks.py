"""Asking about one token agrees with the mask, which a draw may then do without."""

import random

import numpy as np
import pytest
from llguidance import LLParserLimits

from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.store.grammar_files import read_constraint
from modules.store.paths import BUNDLED_GRAMMARS
from tests.support.grammars import matcher_for

FILES = sorted(path for path in BUNDLED_GRAMMARS.iterdir() if path.suffix in (".gbnf", ".lark", ".json"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_each_token_is_allowed_exactly_where_the_mask_holds_it(tiny_engine, path):
    loader, rng = tiny_engine("transformers").loader, random.Random(0)
    matcher = Matcher(TokenTable(loader.vocabulary, loader.tokenize), compile_constraint(read_constraint(path, None)))
    for _ in range(25):
        allowed = list(filter(matcher.allows, range(loader.vocabulary.width)))
        assert allowed == np.flatnonzero(matcher.compute_mask()).tolist()
        if not allowed:
            break
        matcher.consume(rng.choice(allowed))


def test_a_long_text_without_masks_does_not_run_out_of_fuel(monkeypatch):
    monkeypatch.setattr("modules.grammar.matcher.matcher_limits", lambda: LLParserLimits(step_lexer_fuel=100_000))
    matcher, rng = matcher_for("[xy][ab]*a[ab]{300}c", "regex"), random.Random(0)
    matcher.compute_mask()  # Until the first, the far larger initial fuel holds.
    for token_id in b"x" + bytes(rng.choices(b"ab", k=2000)):
        assert matcher.allows(token_id)
        matcher.consume(token_id)
