"""The bundled grammars and the user's own."""

from pathlib import Path

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.limits import MAX_SOURCE_CHARACTERS
from modules.grammar.readers.detection import detect_kind
from modules.store.named_files import files_in, look_up_named, not_found, remove_named, save_named
from modules.store.text_files import decode_text, read_bytes, reporting_unusable

_KINDS = {
    ".gbnf": ConstraintKind.GBNF,
    ".lark": ConstraintKind.LARK,
    ".json": ConstraintKind.JSON_SCHEMA,
    ".regex": ConstraintKind.REGEX,
}
SUFFIXES = {kind: suffix for suffix, kind in _KINDS.items()} | {ConstraintKind.CHOICE: ".json"}
_MAX_FILE_BYTES = 4 * MAX_SOURCE_CHARACTERS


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
                return read_constraint(path)
        raise not_found(name, "grammar", self.names())

    def save(self, name: str, constraint: Constraint) -> str:
        """Into the last folder. Returns the name with its ending."""
        suffix = SUFFIXES[constraint.kind]
        stem = name[: name.rindex(".")] if name.lower().endswith(tuple(_KINDS)) else name
        return save_named(self._folders[-1], stem, (suffix,), constraint.source.encode(), read_constraint).name

    def own_names(self) -> list[str]:
        return sorted(path.name for path in files_in(self._folders[-1], tuple(_KINDS)))

    def remove(self, name: str) -> None:
        if (path := look_up_named(self._folders[-1], name, tuple(_KINDS))) is None:
            raise not_found(name, "saved grammar", self.own_names())
        remove_named(path)


def read_constraint(path: Path, kind: ConstraintKind | None = None) -> Constraint:
    with reporting_unusable(path.name, ErrorCode.GRAMMAR_INVALID):
        return parse_constraint(path.name, read_bytes(path, _MAX_FILE_BYTES), kind)


def parse_constraint(file_name: str, data: bytes, kind: ConstraintKind | None = None) -> Constraint:
    """The kind follows from the file's ending, or else from its text."""
    with reporting_unusable(file_name, ErrorCode.GRAMMAR_INVALID):
        text = decode_text(data)
    if not text.strip():
        raise GramaryeError(ErrorCode.GRAMMAR_INVALID, f"{file_name} is empty. Write a grammar in it.")
    kind = kind or _KINDS.get(Path(file_name).suffix.lower()) or detect_kind(text)
    if kind is ConstraintKind.JSON_SCHEMA and text.lstrip().startswith("["):
        kind = ConstraintKind.CHOICE
    return Constraint(kind, text.rstrip("\r\n") if kind is ConstraintKind.REGEX else text)
