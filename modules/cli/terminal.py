"""Makes text from other people's files safe to print."""

import sys


def printable(line: str) -> str:
    """A token or a name may hold escape codes, or what the terminal cannot show."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
