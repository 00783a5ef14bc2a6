"""Text that is not saved in any file yet: the Notebook's current text, and texts that an editor has replaced."""

import hashlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.database import Preferences
from modules.store.files import write_atomically
from modules.store.prompts import PromptLibrary, check_length

logger = logging.getLogger(__name__)

MAX_DRAFTS = 50
MAX_DRAFT_CHARACTERS = 4_000_000
_PREFERENCE = "notebook_draft"

_Count = Annotated[int, Field(ge=0, lt=2**43)]


class UnsavedDraft(BaseModel):
    text: str
    name: str = Field(default="", max_length=1000)  # The file that the text was loaded from.
    kind: str = Field(default="", max_length=100)  # A grammar's notation, if one was picked.


class ListedDraft(NamedTuple):
    id: str
    seconds: float  # When it was last changed.
    draft: UnsavedDraft


class UnsavedDrafts:
    """Keeps replaced texts as files named `TIME-KEY-ID.json`. The id is the text's digest, so none is kept twice."""

    def __init__(self, library_folder: Path) -> None:
        self._folder = library_folder / ".drafts"

    def keep(self, draft: UnsavedDraft, key: str = "") -> bool:
        """Returns whether the text is new. With a `key`, it replaces the text that was last kept under that key."""
        if len(draft.text) > MAX_DRAFT_CHARACTERS:
            message = f"The draft was not kept: it has more than {MAX_DRAFT_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)
        draft_id, key_id = _digest(draft.text), _digest(key or draft.text)
        same_text, same_key = self._files(draft_id=draft_id), self._files(key_id=key_id)
        try:
            if not (same_text and key):
                path = self._folder / f"{time.time_ns():020}-{key_id}-{draft_id}.json"
                write_atomically(path, draft.model_dump_json().encode())
            _delete([path for path in same_key if path not in same_text] if key else same_text)
            _delete(self._files()[MAX_DRAFTS:])
        except OSError as error:
            message = f"The draft could not be kept ({error.strerror}). Check the disk."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
        return not same_text

    def discard(self, text: str, key: str = "") -> None:
        """Drops a text that has now been saved, and its earlier state under `key`."""
        _delete([*self._files(draft_id=_digest(text)), *self._files(key_id=_digest(key or text))])

    def all(self) -> list[ListedDraft]:
        """Returns the drafts, newest first."""
        found = []
        for path in self._files():
            nanoseconds, _, draft_id = path.stem.split("-", 2)
            try:
                draft = UnsavedDraft.model_validate_json(path.read_bytes())
            except FileNotFoundError:
                continue  # Another window has just replaced it.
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


class DraftVersion(NamedTuple):
    """Identifies a version of the Notebook's text."""

    window: _Count  # Identifies the browser window by the time it was opened, in milliseconds.
    num_changes: _Count

    def includes(self, other: "DraftVersion") -> bool:
        return self.window == other.window and self.num_changes >= other.num_changes


class GeneratedSpan(BaseModel):
    """The text that the model generated last, as offsets in the browser's string."""

    match: _Count  # Where the grammar's match began, which is before `start` if the passage continued it.
    start: _Count
    end: _Count
    is_open: bool  # The match is incomplete.


class NotebookDraft(BaseModel):
    text: str
    name: str = Field("", max_length=1000)  # The saved prompt that the text was loaded from.
    passage: GeneratedSpan | None = None
    stamp: DraftVersion


@dataclass(frozen=True)
class NotebookDraftStore:
    """The Notebook's current text. If two windows edit it, the overwritten text becomes an unsaved draft."""

    preferences: Preferences
    prompts: PromptLibrary
    unsaved: UnsavedDrafts

    def read(self) -> NotebookDraft | None:
        saved = self.preferences.read().get(_PREFERENCE)
        return NotebookDraft.model_validate(saved) if saved else None

    def write(self, draft: NotebookDraft, basis: DraftVersion | None) -> bool:
        """Returns whether another window's text was displaced. `basis` is the version that this window loaded."""
        check_length(draft.text)
        with self.preferences.database.transaction():
            old, is_displaced = self.read(), False
            if old and old.stamp.includes(draft.stamp):  # A newer version arrived first.
                return False
            is_known = old and any(stamp.includes(old.stamp) for stamp in (draft.stamp, basis) if stamp)
            if old and not is_known and old.text != draft.text:
                is_displaced = self.keep_unsaved(
                    UnsavedDraft(text=old.text, name=old.name), f"{old.stamp.window} {old.name}"
                )
            self.preferences.write({_PREFERENCE: draft.model_dump(mode="json")})
        return is_displaced

    def keep_unsaved(self, draft: UnsavedDraft, key: str = "") -> bool:
        """Keeps a text unless its saved prompt already has it. Returns whether it is a new unsaved draft."""
        check_length(draft.text)
        is_unsaved = bool(draft.text.strip()) and not self.prompts.holds(draft.name, draft.text)
        return is_unsaved and self.unsaved.keep(draft, key)
