"""Constraints in the forms that other servers take, and the matcher for the JSON that those servers write."""

import itertools
import json
import random
from pathlib import Path

import pytest

from modules.contracts.errors import GramaryeError
from modules.grammar.compiler import read_grammar
from modules.grammar.explorer import examples
from modules.grammar.ir import Choice, Concat, Repeat, Rule, reachable, shortest_lengths
from modules.grammar.matcher import Matcher
from modules.grammar.schema.any_layout import AnyLayoutMatcher
from modules.grammar.token_table import TokenTable
from modules.grammar.translation import gbnf_after, translate
from tests.support.grammars import NUM_RANDOM_CASES, assert_verdicts, constraint_of, matcher_for
from tests.support.random_grammars import ALPHABET, MAX_BYTES, random_rules, short_language, write_gbnf

GRAMMARS = Path(__file__).parents[2] / "grammars"
TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product(ALPHABET, repeat=length)]
TABLE = TokenTable.of_bytes()


def assert_top_down(gbnf):
    """What llama.cpp needs: no node can begin with itself, and no loop can go round on nothing."""
    root = read_grammar("gbnf", gbnf).root
    empty = {node for node, length in shortest_lengths(root).items() if not length}

    def visit(node, path):
        assert node not in path, gbnf
        match node:
            case Rule(body=inner) | Repeat(item=inner):
                visit(inner, {*path, node})
            case Choice() | Concat():
                for item in node.items:
                    visit(item, {*path, node})
                    if isinstance(node, Concat) and item not in empty:
                        break

    for node in reachable(root):
        assert not (isinstance(node, Repeat) and node.high is None and node.item in empty), gbnf
        if isinstance(node, Rule):
            visit(node, set())


@pytest.mark.slow
def test_a_random_grammar_keeps_its_language_and_loses_its_left_recursion():
    rng, num_done = random.Random(22), 0
    while num_done < NUM_RANDOM_CASES // 2:
        rules = random_rules(rng)
        try:
            gbnf = translate(constraint_of(write_gbnf(rules))).gbnf
        except GramaryeError as error:
            if "cannot finish" not in error.message:
                raise
            continue
        num_done += 1
        assert_top_down(gbnf)
        matcher, (sentences, prefixes) = matcher_for(gbnf, table=TABLE), short_language(rules)
        for data in (text.encode() for text in TEXTS if len(text.encode()) <= MAX_BYTES):
            count, is_complete = matcher.try_bytes(data)
            assert (count == len(data), is_complete) == (data in prefixes, data in sentences), (gbnf, data)
        start = rng.choice(TEXTS[1:21])
        after = gbnf_after(gbnf, start)
        assert bool(after) == (start.encode() in prefixes)
        rests = [text for text in TEXTS[:21] if after and len((start + text).encode()) <= MAX_BYTES]
        matcher = after and matcher_for(after, table=TABLE)
        assert all(matcher.try_bytes(text.encode())[1] == ((start + text).encode() in sentences) for text in rests)


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("regex", r"(?i)[a-f]{2,4}(\.\d+)?|\w+@[^\s@\]^-]\.é"),
        ("regex", r'(a*)*"\\.\x00?'),
        ("choice", json.dumps(["yes", 'a "b"\n', "", "\\x41", "😀\u200b"])),
        (
            "lark",
            'start: sum\nsum: sum "+" _atom | _atom\n_atom: NUMBER | "(" sum ")"\n%import common.NUMBER\n%ignore " "',
        ),
        (
            "lark",
            'start: "x=" %json {"properties": {"a": {"enum": [1]}, "c": {"const": true}}, "type": "object"}',
        ),
        *(("lark" if path.suffix == ".lark" else "gbnf", path.read_text()) for path in sorted(GRAMMARS.glob("c[as]*"))),
    ],
    ids=lambda value: value[:12],
)
def test_each_kind_is_written_as_gbnf_with_the_same_sentences(kind, source):
    original = constraint_of(source, kind)
    gbnf = translate(original).gbnf
    assert_top_down(gbnf)
    ours, theirs = matcher_for(source, kind, TABLE), matcher_for(gbnf, table=TABLE)
    assert_verdicts(ours, complete=examples(constraint_of(gbnf), 6, seed=1))
    for text in examples(original, 6, seed=2) if "%json" not in source else ['x={"a": 1, "c": true}', "x={}"]:
        for changed in (text, text[:-1], text[1:], text + "a", text.swapcase()):
            assert theirs.match(changed) == ours.match(changed)


def test_a_plain_grammar_is_sent_as_it_was_written():
    source = 'root ::= answer ("," answer)*\nanswer ::= "yes" | [0-9]{1,3} [^\\n]'
    assert translate(constraint_of(source)).gbnf == source


def test_a_large_count_is_written_in_counts_that_llama_cpp_takes():
    gbnf = translate(constraint_of("a{1001,3500}", "regex")).gbnf
    assert max(node.high for node in reachable(read_grammar("gbnf", gbnf).root) if isinstance(node, Repeat)) == 1000
    assert_verdicts(matcher_for(gbnf), ["a" * n for n in (1001, 2001, 3000, 3500)], ["a" * 1000], ["a" * 3501])


def test_only_a_regex_that_every_engine_reads_alike_goes_as_a_regex():
    common, others = [r"\d{3}-[a-z.]+", r"(?:yes|no)\."], [r"a.b", r"(?i)yes", r"\w+", r"^a$", r"a+?", r"[\s]"]
    assert [translate(constraint_of(each, "regex")).regex for each in common + others] == common + [""] * len(others)


ORDER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "count": {"type": "integer", "minimum": 10, "maximum": 200},
        "kind": {"enum": ["é/😀", 0.5, {"a": 1, "b": 2}]},
        "price": {"type": "number", "multipleOf": 0.01},
    },
    "required": ["name", "count"],
}
CLOSED = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"], "additionalProperties": False, "type": "object"}


def follow(schema, text):
    """How much of the text passes when it comes a character at a time, and whether it is then complete."""
    matcher = AnyLayoutMatcher(Matcher(TABLE, translate(constraint_of(schema)).check))
    if all(map(matcher.feed, text)):
        matcher.finish()
    return text[: matcher.num_matched], matcher.num_matched == len(text) and matcher.matcher.is_accepting


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (ORDER, ' \r\n{\n\n\t"count" : 12 ,"name":"a\\/\x7f\\n"  }\n'),
        (ORDER, '{"n\\u0061me": "\\ud83d\\ude00\\u00E9ab", "count": 1.2e1, "other": [1, {"x": null}]}'),
        (ORDER, '{"kind": "\\u00e9\\/\\ud83d\\ude00", "count": 100.0, "name": "", "price": 1.5}'),
        (ORDER, '{"kind": 0.50, "count": 2E2, "name": "", "price": 3.100}'),
        (ORDER, '{"kind": {"b": 2, "a": 1}, "count": 10, "name": "", "price": -0}'),
        (CLOSED, '{"b": 1e-30, "a": 123456789012345678901234567890}'),
        ({"type": "integer"}, "-12"),
        ({"enum": [1e-7, True]}, "0.0000001"),
    ],
)
def test_every_spelling_of_a_valid_value_passes(schema, text):
    assert follow(schema, text) == (text, True)


@pytest.mark.parametrize(
    ("schema", "passed", "rest"),
    [
        (ORDER, "", "Sure!"),
        (ORDER, "", "```json"),
        (ORDER, '{"count": ', "9}"),
        (ORDER, '{"count": ', "2001}"),
        (ORDER, '{"count": 12 ', "3}"),
        (ORDER, '{"count": 12', "}"),
        (ORDER, '{"name": "abcd', 'e"'),
        (ORDER, '{"name": "a', "\n"),
        (ORDER, '{"name": "a", "count": 10} ', "x"),
        (CLOSED, '{"a": ', "tr ue"),
        (CLOSED, '{"a": 1, "', "a"),
        (CLOSED, '{"a": 1, "', "c"),
    ],
)
def test_json_passes_only_as_far_as_it_is_a_valid_prefix(schema, passed, rest):
    assert follow(schema, passed + rest) == (passed, False)
