"""The bundled grammars and the user's own."""

import codecs
from pathlib import Path

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.limits import MAX_SOURCE_CHARACTERS
from modules.grammar.readers.detection import detect_kind
from modules.store.named_files import files_in, look_up_named, not_found

_KINDS = {
    ".gbnf": ConstraintKind.GBNF,
    ".lark": ConstraintKind.LARK,
    ".json": ConstraintKind.JSON_SCHEMA,
    ".regex": ConstraintKind.REGEX,
}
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


def read_constraint(path: Path, kind: ConstraintKind | None = None) -> Constraint:
    """The kind follows from the file's ending, or else from its text."""
    text = _read_text(path)
    kind = kind or _KINDS.get(path.suffix.lower()) or detect_kind(text)
    if kind is ConstraintKind.JSON_SCHEMA and text.lstrip().startswith("["):
        kind = ConstraintKind.CHOICE
    return Constraint(kind, text.rstrip("\r\n") if kind is ConstraintKind.REGEX else text)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise GramaryeError(ErrorCode.NOT_FOUND, f"{path} cannot be read: {error.strerror}.") from error
    if not data.removeprefix(codecs.BOM_UTF8).strip():
        raise _invalid(f"{path.name} is empty. Write a grammar in it.")
    if len(data) > _MAX_FILE_BYTES:
        raise _invalid(f"{path.name} is larger than the limit of {_MAX_FILE_BYTES:,} bytes.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]:
        raise _invalid(f"{path.name} is saved as UTF-16. Save it as UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{path.name} is not UTF-8 (line {line}); it may be in a Windows code page. Save it as UTF-8."
        raise _invalid(message) from error


def _invalid(message: str) -> GramaryeError:
    return GramaryeError(ErrorCode.GRAMMAR_INVALID, message)
