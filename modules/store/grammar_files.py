"""The bundled grammars and the user's own."""

import json
import re
from pathlib import Path

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.limits import MAX_SOURCE_CHARACTERS
from modules.grammar.readers.detection import detect_kind
from modules.store.files import decode_text, read_bytes, reporting_unusable
from modules.store.named_files import (
    files_in,
    look_up_named,
    namesake,
    not_found,
    remove_named,
    replace_named,
    restore_named,
)

_NOTHING = "(?:)"  # It matches no character, and shows that the white space beside it is meant.

_KINDS = {
    ".gbnf": ConstraintKind.GBNF,
    ".lark": ConstraintKind.LARK,
    ".json": ConstraintKind.JSON_SCHEMA,
    ".regex": ConstraintKind.REGEX,
}
SUFFIXES = {kind: suffix for suffix, kind in _KINDS.items()} | {ConstraintKind.CHOICE: ".json"}
_MAX_FILE_BYTES = 4 * MAX_SOURCE_CHARACTERS
_JSON_LIST = re.compile(r'\s*\[\s*(?:"|\]\s*\Z)')


# MERGED regex_files: A regex as a file's text. Editors leave white space around it that nobody sees, and in a regex it would count.  # noqa: E501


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


# MERGED grammar_files: The bundled grammars and the user's own.


class GrammarLibrary:
    """A file in a later folder hides one of the same name in an earlier one."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def names(self) -> list[str]:
        """With their endings, since one language may come in several notations."""
        return sorted({path.name for folder in self._folders for path in files_in(folder, tuple(_KINDS))})

    def read(self, name: str) -> Constraint:
        for folder in reversed(self._folders):
            if path := look_up_named(folder, name, tuple(_KINDS)):
                return _read_saved(path)
        raise not_found(name, "grammar", self.names())

    def save(self, name: str, constraint: Constraint) -> str:
        """Into the last folder. Returns the name with its ending."""
        suffixes, data = (SUFFIXES[constraint.kind],), file_bytes(constraint)
        return replace_named(self._folders[-1], _stem(name), suffixes, data, read_constraint).name

    def replaced_by(self, name: str, kind: ConstraintKind) -> str | None:
        """The file that `save` would replace."""
        path = namesake(self._folders[-1], _stem(name), (SUFFIXES[kind],))
        return path.name if path else None

    def own_names(self) -> list[str]:
        return sorted(path.name for path in files_in(self._folders[-1], tuple(_KINDS)))

    def remove(self, name: str) -> None:
        if (path := look_up_named(self._folders[-1], name, tuple(_KINDS))) is None:
            raise not_found(name, "saved grammar", self.own_names())
        remove_named(path)

    def restore(self, removed_id: str) -> str:
        return restore_named(self._folders[-1], removed_id).name


def _stem(name: str) -> str:
    return name[: name.rindex(".")] if name.lower().endswith(tuple(_KINDS)) else name


def read_constraint(path: Path, kind: ConstraintKind | None = None) -> Constraint:
    with reporting_unusable(path.name, ErrorCode.GRAMMAR_INVALID):
        return parse_constraint(path.name, read_bytes(path, _MAX_FILE_BYTES), kind)


def parse_constraint(file_name: str, data: bytes, kind: ConstraintKind | None = None) -> Constraint:
    """The kind follows from the file's ending, or else from its text."""
    with reporting_unusable(file_name, ErrorCode.GRAMMAR_INVALID):
        text = decode_text(data)
    if not text.strip():
        raise GramaryeError(ErrorCode.GRAMMAR_INVALID, f"{file_name} is empty. Write a grammar in it.")
    is_named = kind is not None
    kind = kind or _KINDS.get(Path(file_name).suffix.lower()) or detect_kind(text)
    if kind is ConstraintKind.REGEX:
        return Constraint(kind, regex_in_text(text))
    if kind is ConstraintKind.JSON_SCHEMA and text.lstrip().startswith("["):
        return Constraint(ConstraintKind.CHOICE, text)
    if is_named and kind is ConstraintKind.CHOICE and not _JSON_LIST.match(text):  # One on each line.
        options = [line.strip() for line in text.splitlines() if line.strip()]
        return Constraint(kind, json.dumps(options, ensure_ascii=False))
    return Constraint(kind, text)


def file_bytes(constraint: Constraint) -> bytes:
    """What `parse_constraint` reads as the same constraint."""
    is_regex = constraint.kind is ConstraintKind.REGEX
    return (regex_as_text(constraint.source) if is_regex else constraint.source).encode()


def _read_saved(path: Path) -> Constraint:
    """Earlier releases saved a regex exactly as it was typed, with no line break after a space that was meant."""
    with reporting_unusable(path.name, ErrorCode.GRAMMAR_INVALID):
        data = read_bytes(path, _MAX_FILE_BYTES)
    constraint = parse_constraint(path.name, data)
    if constraint.kind is ConstraintKind.REGEX and (text := decode_text(data))[-1] in " \t":
        return Constraint(constraint.kind, text)
    return constraint
