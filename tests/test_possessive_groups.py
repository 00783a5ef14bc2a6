"""Before Python 3.11.5, as on Debian 12, `(?:ab)*+` keeps what a failed round has read. `(?>ab)*+` is right on all."""

import ast
import re

from tests.support.server import ROOT

PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?>|\(|\)(?:(?:[*+?]|\{[\d,]+\})\+)?", re.DOTALL)


def has_plain_possessive_group(pattern):
    openings = []
    for piece in PIECE.findall(pattern):
        if piece.startswith("("):
            openings.append(piece)
        elif piece.startswith(")") and openings and openings.pop() == "(" and piece != ")":
            return True
    return False


def strings_in(node):
    """Each string or bytes literal with its line. An f-string's parts are joined."""
    if isinstance(node, ast.JoinedStr):
        yield node.lineno, "".join(part.value for part in node.values if isinstance(part, ast.Constant))
    elif isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        yield node.lineno, node.value if isinstance(node.value, str) else node.value.decode("latin-1")
    else:
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def test_a_group_with_a_possessive_count_is_atomic():
    assert list(map(has_plain_possessive_group, [r"(?:a[)]\))*+", r"(?>(?:ab)*c)++", "(a++)"])) == [True, False, False]
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for folder in ("modules", "loaders", "extensions")
        for path in (ROOT / folder).rglob("*.py")
        if re.search(r"\)[*+?{][\d,}]*\+", source := path.read_text(encoding="utf-8"))
        for line, text in strings_in(ast.parse(source))
        if has_plain_possessive_group(text)
    ]
    assert found == []
