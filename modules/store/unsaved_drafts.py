"""Texts that an editor held and that are in no saved file, kept so that replacing them loses nothing."""

import hashlib
import logging
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.atomic import write_atomically

logger = logging.getLogger(__name__)

MAX_DRAFTS = 50
MAX_DRAFT_CHARACTERS = 4_000_000


class UnsavedDraft(BaseModel):
    text: str
    name: str = Field(default="", max_length=1000)  # Of the file that it began as.
    kind: str = Field(default="", max_length=100)  # A grammar's notation, if one was picked.


class ListedDraft(NamedTuple):
    id: str
    seconds: float  # When it was last changed.
    draft: UnsavedDraft


class UnsavedDrafts:
    """Each is a file `TIME-KEY-ID.json`. The id follows from the text, so that no text is kept twice."""

    def __init__(self, library_folder: Path) -> None:
        self._folder = library_folder / ".drafts"

    def keep(self, draft: UnsavedDraft, key: str = "") -> bool:
        """With a key, it takes the place of that key's last text, and the next takes its own. Returns whether the
        text is new."""
        if len(draft.text) > MAX_DRAFT_CHARACTERS:
            message = f"The draft was not kept: it has more than {MAX_DRAFT_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)
        draft_id, key_id = _digest(draft.text), _digest(key or draft.text)
        twins, earlier = self._files(draft_id=draft_id), self._files(key_id=key_id)
        try:
            if not (twins and key):
                path = self._folder / f"{time.time_ns():020}-{key_id}-{draft_id}.json"
                write_atomically(path, draft.model_dump_json().encode())
            _delete([path for path in earlier if path not in twins] if key else twins)
            _delete(self._files()[MAX_DRAFTS:])
        except OSError as error:
            message = f"The draft could not be kept ({error.strerror}). Check the disk."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
        return not twins

    def discard(self, text: str, key: str = "") -> None:
        """For a text that is now in a file, and its earlier state under `key`."""
        _delete([*self._files(draft_id=_digest(text)), *self._files(key_id=_digest(key or text))])

    def all(self) -> list[ListedDraft]:
        """The latest first."""
        found = []
        for path in self._files():
            nanoseconds, _, draft_id = path.stem.split("-", 2)
            try:
                draft = UnsavedDraft.model_validate_json(path.read_bytes())
            except FileNotFoundError:
                continue  # Another window has just written a newer state of it.
            except ValidationError:
                logger.warning("%s is damaged, and is not listed.", path)
                continue
            found.append(ListedDraft(draft_id, int(nanoseconds) / 1e9, draft))
        return found

    def read(self, draft_id: str) -> UnsavedDraft:
        if found := next((listed.draft for listed in self.all() if listed.id == draft_id), None):
            return found
        raise GramaryeError(ErrorCode.NOT_FOUND, "That draft has been changed or saved since. Look at the list again.")

    def _files(self, key_id: str = "*", draft_id: str = "*") -> list[Path]:
        return sorted(self._folder.glob(f"{'[0-9]' * 20}-{key_id}-{draft_id}.json"), reverse=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
