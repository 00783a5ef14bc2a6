"""Brings characters and personas, with their pictures."""

from pathlib import Path

from modules.contracts.errors import GramaryeError
from modules.migration.job import Job, Shelf
from modules.store.card_containers import embedded_picture
from modules.store.characters import CharacterLibrary, PersonaLibrary, UserPersona
from modules.store.named_files import files_in
from modules.store.pictures import MAX_PICTURE_BYTES
from modules.store.profiles import Profile, ProfileLibrary
from modules.store.text_files import UnusableFileError, read_bytes


class _SourceCharacters(CharacterLibrary):
    """With CHARX archives, each of which is a card and its picture."""

    def pictures(self) -> dict[str, Path]:
        return {path.stem: path for path in self._archives()} | super().pictures()

    def _candidates(self) -> list[Path]:
        return super()._candidates() + self._archives()

    def _archives(self) -> list[Path]:
        return files_in(self._folder, (".charx",))


def bring_characters(job: Job) -> dict[str, str]:
    """Each name here, by its name in the source."""
    ours, names = CharacterLibrary(job.data.characters), dict[str, str]()
    for folder in job.source.every("characters"):
        names = _bring(job, "Characters", folder, _SourceCharacters(folder), ours) | names
    return names


def bring_personas(job: Job) -> dict[str, str]:
    ours, names = PersonaLibrary(job.data.personas), dict[str, str]()
    for folder in job.source.every("users"):
        names = _bring(job, "Personas", folder, PersonaLibrary(folder), ours) | names
    return names


def bring_own_persona(job: Job, settings_file: Path, persona: UserPersona) -> str | None:
    """The one that the settings describe."""
    picture = next(iter(job.source.every("cache/pfp_me.png")), None)
    shelf = _shelf(job, "Personas", PersonaLibrary(job.data.personas), picture)
    return job.place(settings_file, shelf, persona, persona.name)


def _bring(
    job: Job, kind: str, folder: Path, theirs: ProfileLibrary[Profile], ours: ProfileLibrary[Profile]
) -> dict[str, str]:
    names: dict[str, str] = {}
    with job.trying(folder):
        files: dict[str, Path] = theirs.files()
        pictures: dict[str, Path] = theirs.pictures()
        for stem, path in files.items():
            with job.trying(path):
                if name := job.place(path, _shelf(job, kind, ours, pictures.get(stem)), theirs.read_file(path), stem):
                    names[stem] = name
        used = {*files.values(), *map(pictures.get, files), folder / "instruction-following"}
        for path in job.children(folder):
            if path not in used:
                reason = f"{files[path.stem].name} is used for that name." if path.stem in files else None
                job.skip(path, reason or f"It is neither a {ours.what} nor the picture of one.")
    return names


def _shelf(job: Job, kind: str, library: ProfileLibrary[Profile], picture: Path | None) -> Shelf[Profile]:
    def save(name: str, profile: Profile) -> None:
        library.save(name, profile)
        if picture and name not in library.pictures():
            try:
                data = read_bytes(picture, MAX_PICTURE_BYTES)
                library.set_avatar(name, embedded_picture(data) if picture.suffix.lower() == ".charx" else data)
            except (GramaryeError, UnusableFileError) as error:
                job.skip(picture, f"{name} comes without it. {error}")

    return Shelf(kind, library.names, library.read, save)
