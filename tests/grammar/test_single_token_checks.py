"""Asking about one token agrees with the mask, which a draw may then do without."""

import random

import numpy as np
import pytest

from modules.grammar.compiler import compile_constraint
from modules.grammar.matcher import Matcher
from modules.grammar.token_table import TokenTable
from modules.store.grammar_files import read_constraint
from modules.store.paths import BUNDLED_GRAMMARS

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
