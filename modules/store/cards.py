"""Reads and writes characters: text-generation-webui's files, the Pygmalion form, and Tavern cards V1 to V3."""

import base64
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from modules.store.card_containers import GET_ORIGINAL, embedded_card, is_container
from modules.store.card_documents import Document, parse_document, write_json, write_yaml
from modules.store.character import Character, Lorebook, UserPersona
from modules.store.pictures import MAX_PICTURE_BYTES
from modules.store.png_chunks import with_texts
from modules.store.text_files import UnusableFileError, plain_key, reporting_unusable

MAX_CARD_BYTES = MAX_PICTURE_BYTES
MAX_NAME_CHARACTERS = 1000
# Each text's key in a Tavern card, then its other spellings.
_TEXT_KEYS = {
    "name": ("name", "bot", "<|bot|>", "char_name"),
    "description": ("description", "context", "char_persona"),
    "personality": ("personality",),
    "scenario": ("scenario", "world_scenario"),
    "greeting": ("first_mes", "greeting", "char_greeting"),
    "example_dialogue": ("mes_example", "example_dialogue"),
    "system_prompt": ("system_prompt",),
    "post_history_instructions": ("post_history_instructions",),
    "creator_notes": ("creator_notes",),
    "nickname": ("nickname",),
    "user_name": ("your_name", "user", "<|user|>"),
}
_YAML_KEYS = {"description": "context", "first_mes": "greeting", "mes_example": "example_dialogue"}
_V1_KEYS = ("name", "description", "personality", "scenario", "first_mes", "mes_example")
_FORM = "A character has a name, a context or description, and a greeting, each a text."
_PERSONA_FORM = "A persona has a name and a user_bio, each a text."


def read_card(file_name: str, data: bytes) -> Character:
    """A character with no name gets that of its file."""
    with reporting_unusable(file_name):
        values = _unwrapped(_read_document(file_name, data))
        texts = {field: _take_text(values, keys) for field, keys in _TEXT_KEYS.items()}
        if "entries" in values and not texts["greeting"]:
            raise UnusableFileError("it is a lorebook without a character. Import the card that it belongs to.")
        if not (texts["name"] or texts["description"] or texts["greeting"]):
            raise UnusableFileError(f"it describes no character. {_FORM}")
        texts["name"] = _checked_name(texts["name"], file_name)
        alternates = _take(values, ("alternate_greetings",)) or []
        alternates = alternates if isinstance(alternates, list) else [alternates]
        return Character(
            **texts,
            alternate_greetings=tuple(_as_text("alternate greeting", text) for text in alternates if text),
            lorebook=_as_lorebook(_take(values, ("character_book", "lorebook"))),
            extra={key: value for key, value in values.items() if _required_values().get(key, ...) != value},
        )


def read_persona(file_name: str, data: bytes) -> UserPersona:
    with reporting_unusable(file_name):
        if is_container(data):
            raise UnusableFileError("it is only a picture. Create a persona, and give it this picture.")
        values = parse_document(file_name, data, _PERSONA_FORM)
        name, bio = _take_text(values, ("name",)), _take_text(values, ("user_bio", "bio", "description"))
        if not (name or bio):
            raise UnusableFileError(f"it describes no persona. {_PERSONA_FORM}")
        return UserPersona(_checked_name(name, file_name), bio)


def write_yaml_card(character: Character) -> bytes:
    """text-generation-webui reads its name, context and greeting."""
    values = {_YAML_KEYS.get(key, key): value for key, value in _own_values(character).items()}
    always = ("context", "greeting")
    return write_yaml({key: value for key, value in values.items() if value or key in always} | dict(character.extra))


def write_json_card(character: Character) -> bytes:
    return write_json(_tavern_card(character, version=3))


def write_png_card(character: Character, picture: bytes) -> bytes:
    older = _tavern_card(character, version=2)
    older |= {key: older["data"][key] for key in _V1_KEYS}
    cards = {"chara": write_json(older), "ccv3": write_json_card(character)}
    return with_texts(picture, {keyword: base64.b64encode(card) for keyword, card in cards.items()})


def _read_document(file_name: str, data: bytes) -> Document:
    if len(data) > MAX_CARD_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_CARD_BYTES >> 20} MiB. Scale its picture down.")
    if is_container(data):
        return parse_document("card.json", embedded_card(data), GET_ORIGINAL)
    return parse_document(file_name, data, _FORM)


def _unwrapped(document: Document) -> Document:
    """From V2 on the fields are under `data`, and those beside it are copies or an editor's notes."""
    inner = next((key for key in document if plain_key(key) == "data" and isinstance(document[key], dict)), None)
    outer = {key: value for key, value in document.items() if plain_key(key) not in ("spec", "spec_version")}
    if inner is None:
        return outer
    values = outer.pop(inner)
    return dict(values) | {key: value for key, value in outer.items() if key not in values}


def _take(values: Document, keys: Sequence[str]) -> Any:
    """Removes every spelling and gives the first that is filled. One that differs stays, under a harmless key."""
    spellings = sorted((key for key in values if plain_key(key) in keys), key=lambda key: keys.index(plain_key(key)))
    filled = {key: value for key in spellings if (value := values.pop(key)) not in (None, "")}
    first = next(iter(filled.values()), None)
    values.update({f"unused_{key}": value for key, value in filled.items() if value != first})
    return first


def _take_text(values: Document, keys: Sequence[str]) -> str:
    spelling = next((key for key in values if plain_key(key) in keys), keys[0])
    return _as_text(spelling, _take(values, keys))


def _as_text(what: str, value: object) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if isinstance(value, bool | dict | list):
        raise UnusableFileError(f"its {what} is not a text. Put it in quotes.")
    return "" if value is None else str(value)


def _checked_name(name: str, file_name: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS:
        raise UnusableFileError(f"its name is longer than the limit of {MAX_NAME_CHARACTERS:,} letters. Shorten it.")
    return " ".join(name.split()) or PurePath(file_name).stem


def _as_lorebook(given: object) -> Lorebook | None:
    try:
        return Lorebook.model_validate({"entries": given} if isinstance(given, list) else given) if given else None
    except ValidationError as error:
        problem = error.errors()[0]
        place = ", ".join(f"number {part + 1}" if isinstance(part, int) else part for part in problem["loc"][:3])
        cause = f"its lorebook is wrong at {place or 'the top'} ({problem['msg']})"
        raise UnusableFileError(f"{cause}. Correct or remove that part.") from error


def _own_values(character: Character) -> Document:
    values: Document = {keys[0]: getattr(character, field) for field, keys in _TEXT_KEYS.items()}
    values["alternate_greetings"] = list(character.alternate_greetings)
    if book := character.lorebook:
        values["character_book"] = _without_unset(book.model_dump(mode="json"), ("scan_depth", "token_budget"))
        entries = values["character_book"]["entries"]
        entries[:] = [_without_unset(entry, ("priority",)) for entry in entries]
    return _without_unset(values, ("nickname", "your_name"))


def _without_unset(values: Document, optional: Sequence[str]) -> Document:
    return {key: value for key, value in values.items() if key not in optional or value not in (None, "")}


def _required_values() -> Document:
    """What a Tavern card must have even when it is empty."""
    return {"tags": [], "creator": "", "character_version": "", "extensions": {}, "group_only_greetings": []}


def _tavern_card(character: Character, version: int) -> Document:
    data = _own_values(character) | _required_values() | dict(character.extra)
    return {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0", "data": data}
