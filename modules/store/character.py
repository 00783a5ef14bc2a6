"""A character, its lorebook and the user's persona, independent of the file format that they came in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

DEFAULT_SCAN_DEPTH = 4
DEFAULT_TOKEN_BUDGET = 2000
_DEFAULT_ORDER = 100
_SETTING_VALUES = {"true": 1, "1": 1, "2": 2, "3": 3}  # Card editors write settings as numbers or as text.
_FLAG = TypeAdapter(bool)
# Maps a setting's name in SillyTavern's World Info files to its name in a card's `extensions`.
_WORLD_INFO_SETTINGS = {
    "selectiveLogic": "selectiveLogic",
    "caseSensitive": "case_sensitive",
    "matchWholeWords": "match_whole_words",
    "excludeRecursion": "exclude_recursion",
    "preventRecursion": "prevent_recursion",
    "useProbability": "useProbability",
    "probability": "probability",
}


def _as_keys(given: object) -> object:
    if isinstance(given, str | int):
        return [key.strip() for key in str(given).split(",") if key.strip()]
    return [key for key in given if key is not None] if isinstance(given, list) else given


def _as_entries(given: object) -> object:
    return list(given.values()) if isinstance(given, dict) else given  # World Info files key entries by number.


_Keys = Annotated[tuple[str, ...], BeforeValidator(_as_keys)]


class _LorePart(BaseModel):
    """Base for the parts of a lorebook. Fields are named as in a Tavern card, and unknown ones are kept."""

    model_config = ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    extensions: Any = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: object) -> object:
        """Card editors write null or an empty text for what is not set."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key not in cls.model_fields or value not in (None, "")}


class LoreEntry(_LorePart):
    keys: _Keys = Field(default=(), validation_alias=AliasChoices("keys", "key"))
    content: str = ""
    enabled: bool = True
    constant: bool = False  # Goes into every prompt, even if no key occurs.
    selective: bool = False  # One of the secondary keys must occur too.
    secondary_keys: _Keys = Field(default=(), validation_alias=AliasChoices("secondary_keys", "keysecondary"))
    case_sensitive: bool = False
    use_regex: bool = False
    insertion_order: int | float = _DEFAULT_ORDER
    priority: int | float | None = None
    position: str = "after_char"
    comment: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_world_info(cls, given: object) -> object:
        """Translates the field names of SillyTavern's World Info files.

        A card that Gramarye saved may have both sets of names, with the Tavern fields at their defaults.
        """
        if not isinstance(given, dict):
            return given
        fields = dict(given)
        switches = [fields.pop(name, None) or False for name in ("disable", "disabled")]
        if any(map(_FLAG.validate_python, switches)):
            fields["enabled"] = False
        order = fields.pop("order", None)
        if order is not None and fields.get("insertion_order") in (None, "", _DEFAULT_ORDER):
            fields["insertion_order"] = order
        if isinstance(extensions := fields.get("extensions") or {}, dict):
            moved = {ours: fields.pop(name) for name, ours in _WORLD_INFO_SETTINGS.items() if name in fields}
            fields["extensions"] = moved | extensions
        return fields

    @property
    def comes_first(self) -> bool:
        return self.position in ("before_char", "0", "0.0")

    @property
    def is_case_sensitive(self) -> bool:
        return self.case_sensitive or bool(self.setting("case_sensitive"))

    def setting(self, name: str) -> int:
        """Returns a SillyTavern-specific setting as a number, or 0 if it is not set."""
        value = self.extensions.get(name) if isinstance(self.extensions, dict) else None
        return _SETTING_VALUES.get(str(value).lower().removesuffix(".0"), 0)


class Lorebook(_LorePart):
    entries: Annotated[tuple[LoreEntry, ...], BeforeValidator(_as_entries)] = ()
    scan_depth: int | None = None
    token_budget: int | None = None
    recursive_scanning: bool = False


@dataclass(frozen=True)
class Character:
    name: str
    description: str = ""  # text-generation-webui's context.
    personality: str = ""
    scenario: str = ""
    example_dialogue: str = ""
    greeting: str = ""
    alternate_greetings: tuple[str, ...] = ()
    system_prompt: str = ""
    post_history_instructions: str = ""
    lorebook: Lorebook | None = None
    creator_notes: str = ""  # Shown to people, and never put in a prompt.
    nickname: str = ""  # Replaces the name in prompts.
    user_name: str = ""  # Used when the user has no persona.
    extra: Mapping[str, Any] = field(default_factory=dict)  # The card's other fields, kept for export.


@dataclass(frozen=True)
class UserPersona:
    name: str
    bio: str = ""
