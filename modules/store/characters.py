"""The user's characters and personas."""

from pathlib import Path

from modules.store.card_containers import embedded_picture, holds_card
from modules.store.card_documents import write_json, write_yaml
from modules.store.cards import read_card, read_persona, write_json_card, write_png_card, write_yaml_card
from modules.store.character import Character, UserPersona
from modules.store.named_files import files_in
from modules.store.pictures import KEPT_SIDE, blank_png
from modules.store.profiles import PICTURE_SUFFIXES, CardFormat, ProfileLibrary, read_picture
from modules.store.text_files import reporting_unusable

__all__ = ["CardFormat", "Character", "CharacterLibrary", "PersonaLibrary", "UserPersona", "read_card", "read_persona"]


class CharacterLibrary(ProfileLibrary[Character]):
    """A picture that holds a card counts as one where no text file has its name."""

    what = "character"

    def import_card(self, file_name: str, data: bytes, picture: bytes | None = None) -> str:
        character = read_card(file_name, data)
        with reporting_unusable(file_name):
            return self.add(character, embedded_picture(data) or picture)

    def export(self, name: str, card_format: CardFormat) -> bytes:
        if card_format != "png":
            return super().export(name, card_format)
        path = self.pictures().get(name)
        return write_png_card(self.read(name), read_picture(path, KEPT_SIDE) if path else blank_png())

    def _candidates(self) -> list[Path]:
        texts = super()._candidates()
        names = {path.stem for path in texts}
        pictures = (path for path in files_in(self._folder, PICTURE_SUFFIXES) if path.stem not in names)
        return texts + list(filter(holds_card, pictures))

    def _prefers_json(self, profile: Character) -> bool:
        return bool(profile.lorebook or profile.extra)  # A Tavern card stays one.

    def _parse(self, file_name: str, data: bytes) -> Character:
        return read_card(file_name, data)

    def _write(self, profile: Character, is_json: bool) -> bytes:
        return write_json_card(profile) if is_json else write_yaml_card(profile)


class PersonaLibrary(ProfileLibrary[UserPersona]):
    what = "persona"

    def _parse(self, file_name: str, data: bytes) -> UserPersona:
        return read_persona(file_name, data)

    def _write(self, profile: UserPersona, is_json: bool) -> bytes:
        return (write_json if is_json else write_yaml)({"name": profile.name, "user_bio": profile.bio})
