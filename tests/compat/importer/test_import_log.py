"""The import log holds digests. If one changes, a second import brings back what the user has removed."""

import pytest

from modules.compat.importer.job import digest
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.store.character import Character, Lorebook, LoreEntry, UserPersona


@pytest.mark.parametrize(
    ("content", "released"),
    [
        (Constraint(ConstraintKind.GBNF, 'root ::= "é"'), "d16012f7d5de4d822356d2d665bf6396"),
        (Character("Mira"), "a2ddbce482df3a30c16308726749b3c4"),
        (Lorebook(entries=[LoreEntry(keys=["sea"], content="Salty.")]), "0acd3cfa427dd0ed7f0ff18d6b60358e"),
        (UserPersona("Sam", "A sailor."), "0c68e848e878afcd88d4bc44373aa7a9"),
    ],
)
def test_a_digest_is_the_one_that_the_first_release_stored(content, released):
    assert digest(content) == released
