import json

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import Candidate, Odds, TokenScore
from modules.webui.grammar.editor import GrammarDraft, draft_of
from modules.webui.grammar.trial import TrialText


def choice(*options):
    return Constraint(ConstraintKind.CHOICE, json.dumps(options))


def score(piece, origin, role="text", favourite=None):
    token = Candidate(1, piece, -1.0)
    odds = [Odds(1, piece, 0.2, 1, 1, True)]
    if favourite is None:
        return TokenScore(token, (token,), role, origin, tuple(odds))
    odds.append(Odds(2, favourite, 0.7, 0, 0, origin == "free"))
    return TokenScore(token, (Candidate(2, favourite, -0.3), token), role, origin, tuple(odds))


def test_choices_are_typed_one_to_a_line_or_as_json():
    for text in ("[a]\n\n b c \n", '["[a]", "b c"]'):
        assert json.loads(GrammarDraft(text, ConstraintKind.CHOICE).constraint.source) == ["[a]", "b c"]
    assert draft_of(choice("yes", "née")) == GrammarDraft("yes\nnée", ConstraintKind.CHOICE)


@pytest.mark.parametrize("options", [[" a"], ["a\nb"], ["a\rb"], ["", "a"], ['["a"]'], [1]])
def test_choices_that_lines_would_change_stay_json(options):
    assert draft_of(choice(*options)).constraint == choice(*options)


def test_a_regex_of_one_space_is_not_blank():
    assert not GrammarDraft(" ", ConstraintKind.REGEX).is_blank
    assert GrammarDraft(" \n").is_blank


def test_a_file_with_windows_line_endings_opens_as_the_browser_will_hold_it():
    assert draft_of(Constraint(ConstraintKind.GBNF, 'root ::= "a"\r\n')) == GrammarDraft('root ::= "a"\n')


def test_tokens_are_joined_until_their_character_is_whole():
    text, fox = TrialText(), "🦊".encode()
    assert text.add(score(b" " + fox[:1], "free")) is None
    assert text.add(score(fox[1:3], "overruled", favourite=b" the")) is None
    piece = text.add(score(fox[3:], "forced"))
    assert (piece.text, piece.origin, piece.preferred, piece.num_tokens) == (" 🦊", "overruled", "␣the", 3)
    assert [alternative.status for alternative in piece.alternatives] == ["refused", "written"]
    assert text.add(score(fox[:2], "free")) is None
    assert text.counts == {"free": 1, "overruled": 1, "forced": 1}


def test_only_the_grammar_keeps_the_model_from_its_first_choice():
    text = TrialText()
    assert text.add(score(b"a", "free", favourite=b"b")).preferred is None  # The sampler's doing.
    assert text.add(score(b"a", "forced")).preferred is None
    assert text.add(score(b"a", "forced", favourite=b"\xf0")).preferred == r"\xf0"
    assert text.add(score(b"Hmm", "free", role="other")).role == "other"
    assert text.counts.total() == 3
