import pytest

from modules.store.grammar_files import GrammarLibrary
from modules.store.paths import BUNDLED_GRAMMARS
from tests.support.grammars import assert_verdicts, matcher_for, warnings_of

LIBRARY = GrammarLibrary(BUNDLED_GRAMMARS)
# Texts that are complete, and texts that are invalid.
EXAMPLES = {
    "arithmetic.gbnf": (["(2 + 3) * 4 = 20", "-1.5 / 3 = -0.5"], ["2 + = 3", "(1 = 1"]),
    "chess.gbnf": (["1. e4 e5 2. Nf3 Nc6 3. O-O", "1. exd8=Q+ Rfxd8# 0-1"], ["1. e9", "1. e8 e5", "e4"]),
    "json.gbnf": (['{"a": [1, -2.5e3, null], "é\\n": {}}', '{\n  "a": true\n}'], ['{"a": 01}', '{"a": 1,}', "{}\n"]),
    "list.gbnf": (["- tea\n- crème brûlée"], ["tea", "- tea\n\n- milk"]),
    "roleplay.gbnf": (['*Émile hausse les épaules* "Ça va?"', '*nods* "Yes." *sighs* "¿Qué?"'], ['*nods*"Yes."', "Hi"]),
    "c_subset.gbnf": (
        ["int fact(int n) {\n  if (n <= 1) {\n    return 1;\n  }\n  // recurse\n  return n * fact(n - 1);\n}"],
        ["int f() {\n  return 1\n}", "int 1f"],
    ),
    "calls.lark": (['move(x=-3.5, to=["a\\"b", True])\nstop()'], ["move(3)", "a()b"]),
    "csv.gbnf": (['name,city,note\nAda,,"said ""hi"", left"'], ["a,b\n", "a,b,c,d"]),
    "japanese.gbnf": (["今日は、コーヒーを「二杯」飲みました。元気？"], ["Hello", "。"]),
    "markdown_table.gbnf": (["| a | b |\n|---|:---:|\n| 1 | é |"], ["| a | b |\n|---|---|---|", "| a |\n"]),
    "review.json": (
        ['{"summary": "Good.", "sentiment": "mixed", "stars": 4, "topics": ["price"]}'],
        ['{"summary": "", "sentiment": "mixed", "stars": 6'],
    ),
    "sql_select.gbnf": (
        ["SELECT u.name, COUNT(*) AS n FROM users AS u LEFT JOIN t ON t.id = u.id WHERE a IN (1, 'it''s') LIMIT 5;"],
        ["DROP TABLE t;", "SELECT * FROM t; x"],
    ),
    "yes_no.gbnf": (["Yes", "No"], ["Maybe", "Yes."]),
}


@pytest.mark.parametrize("name", LIBRARY.names())
def test_each_bundled_grammar_matches_its_examples(name):
    constraint = LIBRARY.read(name)
    complete, invalid = EXAMPLES[name]
    assert warnings_of(constraint.source, constraint.kind) == ()
    assert constraint.source.startswith(("# ", "// ", '{\n  "description"'))
    assert_verdicts(matcher_for(constraint.source, constraint.kind), complete, invalid=invalid)
