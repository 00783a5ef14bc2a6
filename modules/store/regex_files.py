"""A regex as a file's text. Editors leave white space around it that nobody sees, and in a regex it would count."""

import re

_NOTHING = "(?:)"  # It matches no character, and shows that the white space beside it is meant.


def regex_in_text(text: str) -> str:
    """White space at the end cannot be seen, so it counts only after a backslash or before an empty group."""
    pattern = re.sub(r"\r\n?", "\n", _without_blank_lines(text))
    end = len(pattern.rstrip())
    num_backslashes = end - len(pattern[:end].rstrip("\\"))
    pattern = pattern[: end + (num_backslashes % 2 and pattern[end : end + 1] != "\n")]
    if pattern.startswith(_NOTHING) and _without_blank_lines(rest := pattern.removeprefix(_NOTHING)) != rest:
        pattern = rest
    return rest if (rest := pattern.removesuffix(_NOTHING))[-1:].isspace() else pattern


def regex_as_text(pattern: str) -> str:
    before = _NOTHING if _without_blank_lines(pattern) != pattern else ""
    return before + pattern + (_NOTHING if pattern[-1:].isspace() else "")


def _without_blank_lines(text: str) -> str:
    """At its start. A space before the first character can be seen, and counts."""
    start = len(text) - len(text.lstrip())
    return text[max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1 :]
