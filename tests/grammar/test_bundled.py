import pytest

from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS
from tests.support.grammars import assert_verdicts, matcher_for

LIBRARY = GrammarLibrary(BUNDLED_GRAMMARS)
# Texts that are complete, and texts that are invalid.
EXAMPLES = {
    "arithmetic.gbnf": (["(2 + 3) * 4 = 20", "-1.5 / 3 = -0.5"], ["2 + = 3", "(1 = 1"]),
    "chess.gbnf": (["1. e4 e5 2. Nf3 Nc6 3. O-O", "1. exd8=Q+ Rfxd8# 0-1"], ["1. e9", "1. e8 e5", "e4"]),
    "json.gbnf": (['{"a": [1, -2.5e3, null], "é\\n": {}}', '{\n  "a": true\n}'], ['{"a": 01}', '{"a": 1,}', "{}\n"]),
    "list.gbnf": (["- tea\n- crème brûlée"], ["tea", "- tea\n\n- milk"]),
    "roleplay.gbnf": (['*Émile hausse les épaules* "Ça va?"', '*nods* "Yes." *sighs* "¿Qué?"'], ['*nods*"Yes."', "Hi"]),
    "yes_no.gbnf": (["Yes", "No"], ["Maybe", "Yes."]),
}


@pytest.mark.parametrize("name", LIBRARY.names())
def test_each_bundled_grammar_matches_its_examples(name):
    constraint = LIBRARY.read(name)
    complete, invalid = EXAMPLES[name]
    assert_verdicts(matcher_for(constraint.source, constraint.kind), complete, invalid=invalid)
