"""The Notebook's saved prompts, one text file each."""

from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.named_files import find_named, list_named, remove_named, save_named
from modules.store.text_files import read_text, reporting_unusable

MAX_PROMPT_CHARACTERS = 1_000_000
_MAX_FILE_BYTES = 4 * MAX_PROMPT_CHARACTERS
_SUFFIXES = (".txt",)


class PromptLibrary:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return list_named(self._folder, _SUFFIXES)

    def has(self, name: str) -> bool:
        """In any letter case, since `save` would replace such a one on some file systems."""
        return _stem(name).casefold() in map(str.casefold, self.names())

    def read(self, name: str) -> str:
        return _read_prompt(self._find(name))

    def save(self, name: str, text: str) -> str:
        """Replaces a prompt of that name. Returns the name as `names` has it."""
        check_length(text)
        return save_named(self._folder, _stem(name), _SUFFIXES, text.encode(errors="replace"), _read_prompt).stem

    def remove(self, name: str) -> None:
        remove_named(self._find(name))

    def _find(self, name: str) -> Path:
        return find_named(self._folder, name, _SUFFIXES, "prompt")


def check_length(text: str, what: str = "The text") -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        message = f"{what} has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)


def _stem(name: str) -> str:
    return name[: -len(".txt")] if name.lower().endswith(".txt") else name


def _read_prompt(path: Path) -> str:
    """Line ends become line feeds, as in a browser's text box; all other whitespace is kept."""
    with reporting_unusable(path.name):
        text = read_text(path, _MAX_FILE_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    check_length(text, path.name)
    return text
