"""Converts between a character or a persona and the editor's form. Fields that the form does not show are kept."""

import hashlib
import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, Json, ValidationError

from modules.api.errors import invalid_body
from modules.store.character import Character, Lorebook, LoreEntry, UserPersona

_KEY = re.compile(r"\s*(/.+?/[a-z]*|[^,]+?)\s*(?:,|$)")  # A /pattern/ may hold commas.
_MAX_KEYS_CHARACTERS = 20_000


class _EntryForm(BaseModel):
    comment: str
    keys: str = Field(max_length=_MAX_KEYS_CHARACTERS)
    secondary_keys: str = Field(max_length=_MAX_KEYS_CHARACTERS)
    content: str
    enabled: bool
    constant: bool
    case_sensitive: bool
    comes_first: bool
    insertion_order: int | float


class _EditedEntry(_EntryForm):
    original: Json[LoreEntry]


class _BookForm(BaseModel):
    scan_depth: int | None = None
    token_budget: int | None = None
    recursive_scanning: bool = False


class _Form(BaseModel):
    name: str
    bio: str = ""
    description: str = ""
    personality: str = ""
    scenario: str = ""
    example_dialogue: str = ""
    greeting: str = ""
    system_prompt: str = ""
    post_history_instructions: str = ""
    creator_notes: str = ""
    nickname: str = ""
    alternate_greetings: list[str] = []
    book: _BookForm = _BookForm()
    entries: list[_EditedEntry] = []


def version_of(profile: Character | UserPersona) -> str:
    """A digest by which a save notices that the file was changed elsewhere."""
    return hashlib.sha256(repr(profile).encode()).hexdigest()


def entry_form(entry: LoreEntry) -> _EntryForm:
    return _EntryForm.model_construct(
        **entry.model_dump(include={"comment", "content", "enabled", "constant", "insertion_order"}),
        keys=", ".join(entry.keys),
        secondary_keys=", ".join(entry.secondary_keys) if entry.selective else "",
        case_sensitive=entry.is_case_sensitive,
        comes_first=entry.comes_first,
    )


def apply_form(profile: Character | UserPersona, form_json: str) -> Character | UserPersona:
    try:
        form = _Form.model_validate_json(form_json)
    except ValidationError as error:
        raise invalid_body(error) from error
    name = " ".join(form.name.split())
    if isinstance(profile, UserPersona):
        return UserPersona(name, form.bio)
    return replace(
        profile,
        **form.model_dump(exclude={"name", "bio", "alternate_greetings", "book", "entries"}),
        name=name,
        alternate_greetings=tuple(text for text in form.alternate_greetings if text.strip()),
        lorebook=_edited_book(profile.lorebook, form),
    )


def _edited_book(book: Lorebook | None, form: _Form) -> Lorebook | None:
    entries = tuple(entry for entry in map(_edited_entry, form.entries) if entry != LoreEntry())
    changed = (book or Lorebook()).model_copy(update={**form.book.model_dump(), "entries": entries})
    return changed if changed != Lorebook() else None


def _edited_entry(form: _EditedEntry) -> LoreEntry:
    """Changes only the fields that were edited, since a card can hold more than the form shows."""
    entry = form.original
    changes: dict[str, Any] = {name: new for name, old in entry_form(entry) if (new := getattr(form, name)) != old}
    for name in changes.keys() & {"keys", "secondary_keys"}:
        changes[name] = tuple(key for key in _KEY.findall(" ".join(changes[name].split())) if key.strip())
    if "secondary_keys" in changes:
        changes["selective"] = bool(changes["secondary_keys"])
    if changes.pop("comes_first", None) is not None:
        changes["position"] = "before_char" if form.comes_first else "after_char"
    if "case_sensitive" in changes and entry.setting("case_sensitive"):
        changes["extensions"] = {**entry.extensions, "case_sensitive": False}
    return entry.model_copy(update=changes)
