"""The text that a user last had in the Notebook. Of two windows, neither overwrites the other's text without trace."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from modules.store.preferences import Preferences
from modules.store.saved_prompts import PromptLibrary, check_length
from modules.store.unsaved_drafts import UnsavedDraft, UnsavedDrafts

_PREFERENCE = "notebook_draft"
_Count = Annotated[int, Field(ge=0, lt=2**43)]


class Stamp(NamedTuple):
    """A version of the text."""

    window: _Count  # When the page that wrote it was opened, in milliseconds.
    num_changes: _Count

    def includes(self, other: "Stamp") -> bool:
        return self.window == other.window and self.num_changes >= other.num_changes


class Passage(BaseModel):
    """What the model wrote last, in the browser's offsets."""

    match: _Count  # Where the grammar's match began, which is before `start` if the passage continued it.
    start: _Count
    end: _Count
    is_open: bool  # The match is incomplete.


class Draft(BaseModel):
    text: str
    name: str = Field("", max_length=1000)  # Of the saved prompt that it began as.
    passage: Passage | None = None
    stamp: Stamp


@dataclass(frozen=True)
class DraftStore:
    preferences: Preferences
    prompts: PromptLibrary
    unsaved: UnsavedDrafts

    def read(self) -> Draft | None:
        saved = self.preferences.read().get(_PREFERENCE)
        return Draft.model_validate(saved) if saved else None

    def write(self, draft: Draft, basis: Stamp | None) -> bool:
        """`basis` is the version that its window began with. Returns whether a text which that window has never seen
        was put among the unsaved drafts."""
        check_length(draft.text)
        with self.preferences.database.transaction():
            old, is_displaced = self.read(), False
            if old and old.stamp.includes(draft.stamp):  # Overtaken on its way here.
                return False
            is_known = old and any(stamp.includes(old.stamp) for stamp in (draft.stamp, basis) if stamp)
            if old and not is_known and old.text != draft.text:
                is_displaced = self.set_aside(
                    UnsavedDraft(text=old.text, name=old.name), f"{old.stamp.window} {old.name}"
                )
            self.preferences.write({_PREFERENCE: draft.model_dump(mode="json")})
        return is_displaced

    def set_aside(self, draft: UnsavedDraft, key: str = "") -> bool:
        """Keeps a text unless its prompt has it. Returns whether it was new among the unsaved drafts."""
        check_length(draft.text)
        is_unsaved = bool(draft.text.strip()) and not self.prompts.holds(draft.name, draft.text)
        return is_unsaved and self.unsaved.keep(draft, key)
