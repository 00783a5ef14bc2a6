import itertools
import random

import pytest
from lark import Lark, LarkError

from modules.grammar.readers.detection import detect_grammar_kind
from tests.support.grammars import assert_verdicts, matcher_for, refusal, warnings_of

# Their meaning does not hang on match order.
TERMINALS = ['"a"', '"b"', '"ab"', "/a+/", "/[ab]/", "/b{1,2}/", '"A"i', '"a".."b"', "WORD"]
TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab ", repeat=length)] + ["A", "Ab"]


def random_grammar(rng):
    def expression(depth):
        if depth == 0 or rng.random() < 0.25:
            return rng.choice([*TERMINALS, "other", "start", f"pair{{{rng.choice(TERMINALS[:3])}}}"])
        one, two = expression(depth - 1), expression(depth - 1)
        return rng.choice([f"{one} {two}", f"({one} | {two})", f"[{one}]", f"({one})*", f"({one})+", f"({one})~1..2"])

    return f"""
start: {expression(2)} -> first
     | {rng.choice(TERMINALS)}
?other.2: {expression(2)} | "b"
pair{{x}}: x x?
WORD.3: "a" "b"+
{rng.choice(["", '%ignore " "'])}
"""


def lark_accepts(parser, text):
    try:
        parser.parse(text)
    except LarkError:
        return False
    return True


@pytest.mark.slow
def test_random_grammars_agree_with_larks_earley_parser():
    rng, num_compared = random.Random(1), 0
    while num_compared < 60:
        source = random_grammar(rng)
        try:
            parser = Lark(source, lexer="dynamic_complete", ambiguity="forest")
        except LarkError:  # lark refuses a rule whose optional items expand to the same thing twice.
            continue
        matcher = matcher_for(source, "lark")
        ours = {text for text in TEXTS if matcher.match(text).status == "complete"}
        assert ours == {text for text in TEXTS if lark_accepts(parser, text)}, source
        num_compared += 1


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        (
            'start: list{pair, ","}\nlist{x, sep}: x (sep x)*\npair: CNAME "=" (NUM | ESCAPED_STRING)\n'
            "%import common (CNAME, ESCAPED_STRING, WS)\n%import common.SIGNED_NUMBER -> NUM\n%ignore WS",
            [' a = -1.5e3 ,\n_b1="x\\"y" ', 'a="x"y"', 'a="\\\\"', 'a="\n"', "a=1,", "1=a", "a b=1"],
        ),
        ("start: C_COMMENT\n%import common.C_COMMENT", ["/**/", "/* a\n**/", "/* */ */", "/*/"]),
        ('start: "a"\n%extend start: "b"\nX: "c"\n%override X: "d"\n%extend start: X', ["a", "b", "c", "d"]),
        ("start: /\\w+/ /\\d/ /straße/i /./s", ["é1STRAẞE\n", "a٣straße.", "-1straße.", "a1strasse."]),
        ('start: wrap{list}\nwrap{t}: "[" t{"a"} "]"\nlist{x}: x | x list{x}', ["[a]", "[aaa]", "[]"]),
    ],
)
def test_features_agree_with_lark(source, texts):
    parser, matcher = Lark(source, lexer="dynamic_complete"), matcher_for(source, "lark")
    verdicts = [matcher.match(text).status == "complete" for text in texts]
    assert verdicts == [lark_accepts(parser, text) for text in texts]
    assert set(verdicts) == {True, False}


def test_a_terminal_means_its_regular_language():
    assert_verdicts(matcher_for('start: /a|ab/ | A "a"\nA: /c+a*/', "lark"), ["a", "ab", "caaa"], ["c"])
    assert "lazy repeat" in warnings_of('start: /".*?"/', "lark")[0].message


def test_optional_items_are_not_expanded():
    source = "start: " + " ".join(f'"k{index};"?' for index in range(260))
    assert_verdicts(matcher_for(source, "lark"), ["", "k0;k25;k259;"], invalid=["k3;k2;"])


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ('start: item\nitem: "a" vlaue\nvalue: "b"', 2, "Did you mean value?"),
        ('start: "a"\nA: B', 2, "B is not defined"),
        ('start: ("a"', 1, "never closed"),
        ('item: "a"', None, "no rule named start"),
        ('start: "a" start', 1, "cannot finish"),
        ('start: "a"\nstart: "b"', 2, "more than once"),
        ("start: /a(?=b)/", 1, "lookahead"),
        ("start: /(a)\\1/", 1, "backreference"),
        ("start: /\\bab/", 1, "word boundary"),
        ("start: /[a-/", 1, "not a valid literal"),
        ('start: "a"~3..1', 1, "Counts run upwards"),
        ('start: "z".."a"', 1, "A range runs"),
        ("start: X\n%declare X", 2, "%declare"),
        ('start: t{"a"}\nt{x}: x | t{u{x}}\nu{x}: x x', None, "expands past the limit"),
        ("start: " + "(" * 501 + '"a"' + ")" * 501, 1, "limit"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(source, line, words):
    error = refusal(source, "lark")
    assert words in error.message
    assert line in (None, error.details.get("line"))


@pytest.mark.parametrize("statement", ["%import canary.X", "%import .canary.X", "%import .common.INT -> X"])
def test_imports_read_no_files(statement, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "canary.lark").write_text('X: "secret"')
    assert "Only lark's common library" in refusal(f"start: X\n{statement}", "lark").message


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ('root ::= "am:" | "pm:"', "gbnf"),
        ('start: "a::=b"', "lark"),
        ('# start: x\nroot::="a"', "gbnf"),
        ('\ufeff// root ::= x\n?start.2 : "a"', "lark"),
        ("%import common.INT\nstart: INT", "lark"),
        ('root := "a"', "gbnf"),
    ],
)
def test_detection_ignores_literals_and_comments(source, kind):
    assert detect_grammar_kind(source) == kind
