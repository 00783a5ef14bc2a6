"""The library of grammar files, both bundled and the user's own, and how a file's text becomes a constraint."""

import re
from pathlib import Path

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.limits import MAX_SOURCE_CHARACTERS
from modules.grammar.readers.detection import detect_kind, typed_constraint
from modules.store.files import decode_text, read_text, reporting_unusable
from modules.store.named_files import (
    files_in,
    find_ignoring_case,
    look_up_named,
    not_found,
    remove_named,
    replace_named,
    restore_named,
)

_KINDS = {
    ".gbnf": ConstraintKind.GBNF,
    ".lark": ConstraintKind.LARK,
    ".json": ConstraintKind.JSON_SCHEMA,
    ".regex": ConstraintKind.REGEX,
}
SUFFIXES = {kind: suffix for suffix, kind in _KINDS.items()} | {ConstraintKind.CHOICE: ".json"}
_MAX_FILE_BYTES = 4 * MAX_SOURCE_CHARACTERS
_EMPTY_GROUP = "(?:)"  # Matches nothing. In a regex file it marks the white space beside it as intended.


class GrammarLibrary:
    """A file in a later folder hides one of the same name in an earlier one."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def names(self) -> list[str]:
        """Names include the suffix, since one language may come in several notations."""
        return sorted({path.name for folder in self._folders for path in files_in(folder, tuple(_KINDS))})

    def read(self, name: str) -> Constraint:
        for folder in reversed(self._folders):
            if path := look_up_named(folder, name, tuple(_KINDS)):
                return _read_saved(path)
        raise not_found(name, "grammar", self.names())

    def save(self, name: str, constraint: Constraint) -> str:
        """Saves into the last folder. Returns the name with its suffix."""
        suffixes, data = (SUFFIXES[constraint.kind],), file_bytes(constraint)
        return replace_named(self._folders[-1], _stem(name), suffixes, data, read_constraint).name

    def replaced_by(self, name: str, kind: ConstraintKind) -> str | None:
        """Returns the name of the file that `save` would replace."""
        path = find_ignoring_case(self._folders[-1], _stem(name), (SUFFIXES[kind],))
        return path.name if path else None

    def own_names(self) -> list[str]:
        return sorted(path.name for path in files_in(self._folders[-1], tuple(_KINDS)))

    def remove(self, name: str) -> None:
        if (path := look_up_named(self._folders[-1], name, tuple(_KINDS))) is None:
            raise not_found(name, "saved grammar", self.own_names())
        remove_named(path)

    def restore(self, removed_id: str) -> str:
        return restore_named(self._folders[-1], removed_id).name


def read_constraint(path: Path, kind: ConstraintKind | None = None) -> Constraint:
    return _constraint_from_text(path.name, _read_source(path), kind)


def parse_constraint(file_name: str, data: bytes, kind: ConstraintKind | None = None) -> Constraint:
    """Unless `kind` is given, it follows from the file's suffix, or else from its text."""
    with reporting_unusable(file_name, ErrorCode.GRAMMAR_INVALID):
        return _constraint_from_text(file_name, decode_text(data).text, kind)


def file_bytes(constraint: Constraint) -> bytes:
    """The inverse of `parse_constraint`."""
    is_regex = constraint.kind is ConstraintKind.REGEX
    return (_regex_as_text(constraint.source) if is_regex else constraint.source).encode()


def _stem(name: str) -> str:
    return name[: name.rindex(".")] if name.lower().endswith(tuple(_KINDS)) else name


def _read_source(path: Path) -> str:
    with reporting_unusable(path.name, ErrorCode.GRAMMAR_INVALID):
        return read_text(path, _MAX_FILE_BYTES)


def _read_saved(path: Path) -> Constraint:
    """Keeps a space at the very end of a regex file, since earlier releases saved a regex exactly as typed."""
    text = _read_source(path)
    constraint = _constraint_from_text(path.name, text)
    is_verbatim = constraint.kind is ConstraintKind.REGEX and text[-1] in " \t"
    return Constraint(constraint.kind, text) if is_verbatim else constraint


def _constraint_from_text(file_name: str, text: str, kind: ConstraintKind | None = None) -> Constraint:
    if not text.strip():
        raise GramaryeError(ErrorCode.GRAMMAR_INVALID, f"{file_name} is empty. Write a grammar in it.")
    kind = kind or _KINDS.get(Path(file_name).suffix.lower())
    if kind is ConstraintKind.REGEX:
        return Constraint(kind, _regex_from_text(text))
    if kind is ConstraintKind.JSON_SCHEMA and detect_kind(text) is ConstraintKind.CHOICE:
        return Constraint(ConstraintKind.CHOICE, text)
    return typed_constraint(text, kind)


def _regex_from_text(text: str) -> str:
    """Drops the invisible white space that editors leave around a regex, where it would count.

    Trailing white space is kept only after a backslash or before an empty group.
    """
    pattern = re.sub(r"\r\n?", "\n", _strip_leading_blank_lines(text))
    end = len(pattern.rstrip())
    num_backslashes = end - len(pattern[:end].rstrip("\\"))
    pattern = pattern[: end + (num_backslashes % 2 and pattern[end : end + 1] != "\n")]
    if (
        pattern.startswith(_EMPTY_GROUP)
        and _strip_leading_blank_lines(rest := pattern.removeprefix(_EMPTY_GROUP)) != rest
    ):
        pattern = rest
    return rest if (rest := pattern.removesuffix(_EMPTY_GROUP))[-1:].isspace() else pattern


def _regex_as_text(pattern: str) -> str:
    """Marks the white space at either end, so that `_regex_from_text` keeps it."""
    before = _EMPTY_GROUP if _strip_leading_blank_lines(pattern) != pattern else ""
    return before + pattern + (_EMPTY_GROUP if pattern[-1:].isspace() else "")


def _strip_leading_blank_lines(text: str) -> str:
    """Keeps spaces before the first character of a line, since they are visible."""
    start = len(text) - len(text.lstrip())
    return text[max(text.rfind("\n", 0, start), text.rfind("\r", 0, start)) + 1 :]
