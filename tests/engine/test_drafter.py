import pytest

from modules.contracts.vocabulary import Vocabulary
from modules.engine.drafter import (
    MAX_HISTORIES,
    MAX_REMEMBERED_TOKENS,
    Draft,
    Drafter,
    DraftHistories,
    DraftHistory,
    NgramIndex,
)
from modules.grammar.token_table import TokenTable
from tests.support.grammars import matcher_for
from tests.support.local_engine import request

PIECES = [*(bytes([byte]) for byte in range(128)), b" waterproof", b"water", b"proof"]
TABLE = TokenTable(Vocabulary(PIECES, {}, frozenset(), len(PIECES)), lambda text: list(text.encode()))


def proposal(prompt, written, grammar=None, history=None, room=99):
    drafter = Drafter(TABLE, history or DraftHistory(TABLE), list(prompt.encode()))
    matcher = matcher_for(grammar, table=TABLE) if grammar else None
    for token_id in written.encode():
        drafter.observe(token_id, [])
        if matcher:
            matcher.consume(token_id)
    steps = Draft(drafter, matcher, True, 0.001, room).complete()
    assert not matcher or matcher.match("").status == matcher_for(grammar, table=TABLE).match(written).status
    return [bytes(step.tokens).decode() for step in steps]


def test_the_longest_and_then_the_latest_match_counts():
    index = NgramIndex(TABLE, b"ab1 xab2 ab3 b4 b")
    found = [index.lookup([bytes([byte]) for byte in text]) for text in (b"xab", b"yab", b"b", b"q")]
    assert found == [(ord("2"), 3), (ord("3"), 2), (ord("4"), 1), None]


def test_a_word_is_followed_though_it_is_cut_another_way():
    assert NgramIndex(TABLE, [PIECES.index(b" waterproof")]).lookup([b"water"]).token_id == PIECES.index(b"proof")


def test_a_draft_copies_the_prompt_as_far_as_the_grammar_and_the_room_allow():
    assert "".join(proposal("say abcd12.", "ab")) == "cd12."
    assert "".join(proposal("say abcd12.", "ab", "root ::= [a-z]+")) == "cd"
    assert "".join(proposal("say abcd12.", "ab", room=3)) == "cd1"


def test_a_draft_takes_forced_tokens_along_and_leaves_out_the_end():
    assert proposal("abcd", "ab", 'root ::= [a-z]{3} " = " [0-9]+') == ["c = "]
    assert proposal("abcd", "ab", 'root ::= [a-z]{4} "!"') == ["c"]


def test_earlier_replies_are_drawn_on_in_bounded_memory():
    history = DraftHistory(TABLE)
    for _ in range(5):
        history.remember(b"." * 3000)
    history.remember(b"hello")
    assert "".join(proposal("", "he", history=history)) == "llo"
    assert len(history.replies.tokens) <= MAX_REMEMBERED_TOKENS


@pytest.mark.parametrize(("was_accepted", "low", "high"), [(True, 0.9, 1), (False, 0, 0.1)])
def test_the_acceptance_rate_of_a_category_follows_its_record(was_accepted, low, high):
    history = DraftHistory(TABLE)
    for _ in range(20):
        history.record(["kind"], was_accepted)
    assert low < history.acceptance_rate(["kind"], 0.5) < high
    assert history.acceptance_rate(["other"], 0.5) == 0.5


def test_a_history_belongs_to_one_user_and_one_constraint():
    store, grammar = DraftHistories(TABLE), "root ::= [a-z]+"
    first = store.for_request(request("a", grammar, user="one"))
    assert store.for_request(request("b", grammar, user="one")) is first
    assert store.for_request(request("a", grammar, user="two")) is not first
    assert store.for_request(request("a", "root ::= [0-9]+", user="one")) is not first
    for user in range(MAX_HISTORIES):
        store.for_request(request("a", user=str(user)))
    assert store.for_request(request("a", grammar, user="one")) is not first
