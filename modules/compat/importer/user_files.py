"""Brings the chats in an installation's logs folder, and in SillyTavern's chats folders."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modules.compat.chat_files import MAX_CHAT_BYTES, graft, read_chat, save_chat
from modules.compat.importer.job import REMOVED, ImportJob, TargetLibrary, digest
from modules.contracts.constraints import Constraint
from modules.contracts.errors import GramaryeError
from modules.contracts.parameters import SamplingParams, parse_sampling
from modules.contracts.users import OWNER
from modules.grammar.service import GrammarService
from modules.store.cards import embedded_picture
from modules.store.character import UserPersona
from modules.store.chat_export import ChatDocument
from modules.store.chat_records import ChatSetup, ChatSummary
from modules.store.chats import ChatStore
from modules.store.files import UnusableFileError, read_bytes
from modules.store.grammar_files import GrammarLibrary, read_constraint
from modules.store.named_files import files_in, list_named, safe_file_name, save_named
from modules.store.paths import BUNDLED_GRAMMARS
from modules.store.pictures import MAX_PICTURE_BYTES
from modules.store.presets import PresetLibrary, read_preset
from modules.store.profiles import CharacterLibrary, PersonaLibrary, Profile, ProfileLibrary
from modules.store.prompts import TEMPLATE_SUFFIXES, PromptLibrary, read_instruction_template, read_template_file

_WRITES_START_TOKEN = re.compile(r"bos_token|(?<!</s>)<s>|<bos>|<\|begin_of_text\|>")

_KIND = "Chats"
_ENDINGS = (".json", ".jsonl")


# MERGED libraries: Brings presets, grammars, instruction templates and notebook prompts.


class ImportedPreset(NamedTuple):
    name: str | None  # Here.
    values: dict[str, Any]


def bring_presets(job: ImportJob) -> dict[str, ImportedPreset]:
    """By their names in the source."""
    library, presets = PresetLibrary(job.data.presets), dict[str, ImportedPreset]()
    shelf = TargetLibrary[dict[str, Any]](
        "Presets",
        library.names,
        lambda name: _changed(parse_sampling(library.read(name))),
        lambda name, values: library.save(name, parse_sampling(values)),
    )
    for path in job.files(job.source.every("presets"), (".yaml", ".yml")):
        with job.trying(path):
            values = _changed(parse_sampling(read_preset(path)))
            presets.setdefault(path.stem, ImportedPreset(job.place(path, shelf, values, path.stem), values))
    return presets


def bring_grammars(job: ImportJob) -> None:
    library, kept = GrammarLibrary(BUNDLED_GRAMMARS, job.data.grammars), {}
    shelf = TargetLibrary("Grammars", library.names, library.read, library.save)
    for path in job.files(job.source.every("grammars"), (".gbnf",)):
        with job.trying(path):
            grammar = read_constraint(path)
            if job.place(path, shelf, grammar, path.stem, ".gbnf"):
                kept[path] = grammar
    asyncio.run(_check_grammars(job, kept))


def bring_templates(job: ImportJob) -> dict[str, str]:
    """Their Jinja text, by their names in the source."""
    folder, templates = job.data.instruction_templates, dict[str, str]()
    shelf = TargetLibrary[str](
        "Instruction templates",
        partial(list_named, folder, TEMPLATE_SUFFIXES),
        partial(read_instruction_template, job.data),
        lambda name, text: save_named(folder, name, (".jinja",), text.encode(errors="replace"), read_template_file),
    )
    for source_folder in job.source.every("instruction-templates", "characters/instruction-following"):
        paths = job.files([source_folder], TEMPLATE_SUFFIXES)
        for path in sorted(paths, key=lambda path: TEMPLATE_SUFFIXES.index(path.suffix.lower())):
            with job.trying(path):
                text = with_start_token(read_template_file(path))
                templates.setdefault(path.stem, text)
                job.place(path, shelf, text, path.stem)
    return templates


def with_start_token(template: str) -> str:
    """There the tokenizer adds it; here a chat's prompt is only what its template writes."""
    return (
        template
        if _WRITES_START_TOKEN.search(template)
        else "{% if wants_bos %}{{ bos_token }}{% endif %}\n" + template
    )


def bring_prompts(job: ImportJob) -> None:
    library = PromptLibrary(job.data.prompts)
    shelf = TargetLibrary("Notebook prompts", library.names, library.read, library.save)
    for path in job.files(job.source.every("logs/notebook", "prompts"), (".txt",)):
        with job.trying(path):
            if (text := PromptLibrary(path.parent).read(path.name)).strip():
                job.place(path, shelf, text, re.sub(r"(?i)\.(?=txt$)", "_", path.stem))
            else:
                job.skip(path, "It is empty.")


def _changed(params: SamplingParams) -> dict[str, Any]:
    return params.model_dump(exclude_defaults=True)


async def _check_grammars(job: ImportJob, grammars: Mapping[Path, Constraint]) -> None:
    async with aclosing(GrammarService()) as service:
        for path, grammar in grammars.items():
            if not (report := await service.check(grammar, ())).is_ok:
                fault = report.diagnostics[0]
                place = f" at line {fault.position[0]}" if fault.position else ""
                job.warn(path, f"It is kept, but does not compile{place}: {fault.message}")


# MERGED profiles: Brings characters and personas, with their pictures.


class _SourceCharacters(CharacterLibrary):
    """With CHARX archives, each of which is a card and its picture."""

    def pictures(self) -> dict[str, Path]:
        return {path.stem: path for path in self._archives()} | super().pictures()

    def _candidates(self) -> list[Path]:
        return super()._candidates() + self._archives()

    def _archives(self) -> list[Path]:
        return files_in(self._folder, (".charx",))


def bring_characters(job: ImportJob) -> dict[str, str]:
    """Each name here, by its name in the source."""
    ours, names = CharacterLibrary(job.data.characters), dict[str, str]()
    for folder in job.source.every("characters"):
        names = _import_profiles(job, "Characters", folder, _SourceCharacters(folder), ours) | names
    return names


def bring_personas(job: ImportJob) -> dict[str, str]:
    ours, names = PersonaLibrary(job.data.personas), dict[str, str]()
    for folder in job.source.every("users"):
        names = _import_profiles(job, "Personas", folder, PersonaLibrary(folder), ours) | names
    return names


def bring_own_persona(job: ImportJob, settings_file: Path, persona: UserPersona) -> str | None:
    """The one that the settings describe."""
    picture = next(iter(job.source.every("cache/pfp_me.png")), None)
    shelf = _shelf(job, "Personas", PersonaLibrary(job.data.personas), picture)
    return job.place(settings_file, shelf, persona, persona.name)


def _import_profiles(
    job: ImportJob, kind: str, folder: Path, theirs: ProfileLibrary[Profile], ours: ProfileLibrary[Profile]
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


def _shelf(job: ImportJob, kind: str, library: ProfileLibrary[Profile], picture: Path | None) -> TargetLibrary[Profile]:
    def save(name: str, profile: Profile) -> None:
        library.save(name, profile)
        if picture and name not in library.pictures():
            try:
                data = read_bytes(picture, MAX_PICTURE_BYTES)
                library.set_avatar(name, embedded_picture(data) if picture.suffix.lower() == ".charx" else data)
            except (GramaryeError, UnusableFileError) as error:
                job.skip(picture, f"{name} comes without it. {error}")

    return TargetLibrary(kind, library.names, library.read, save)


# MERGED chat_logs: Brings the chats in an installation's logs folder, and in SillyTavern's chats folders.


def bring_chats(job: ImportJob, characters: Mapping[str, str], usual: ChatSetup) -> None:
    """`usual` has what counted for every chat there: the persona, the system prompt, and how characters answer."""
    for path, folder_name in _histories(job):
        with job.trying(path):
            document, images = read_chat(path.stem, read_bytes(path, MAX_CHAT_BYTES), path.stat().st_mtime)
            if not any(node.body.role == "user" or node.parent is not None for node in document.messages):
                job.skip(path, "It is empty, or has only its greeting.")
                continue
            character = document.setup.character if folder_name is None else folder_name
            setup = _setup(characters.get(character) or (character and safe_file_name(character)), usual)
            if not _import_chat(job, path, replace(document, setup=setup)):
                continue
            if images:
                job.skip(path, f"Its images and linked files are left out: {', '.join(images)}.")
            if character and character not in characters:
                job.warn(path, f"Its character, {character}, was not imported. Choose one on the page to go on.")


def _histories(job: ImportJob) -> list[tuple[Path, str | None]]:
    """Each with its character's name: empty for none, and None where the file tells."""
    found: list[tuple[Path, str | None]] = []
    for logs in reversed(job.source.every("logs")):  # Of two copies of a chat, the newer has the last word.
        for path in job.children(logs):
            if path.name == "instruct":
                found += [(file, "") for file in job.files([path], _ENDINGS)]
            elif path.name == "chat":
                found += _by_character(job, path)
            elif path.suffix.lower() in _ENDINGS and path.name != "chat_state.json" and os.path.isfile(path):
                found.append((path, None))
            elif path.name not in ("notebook", "chat_state.json"):
                job.skip(path, "It is neither a chat nor a notebook prompt.")
    for folder in job.source.every("chats"):
        found += _by_character(job, folder)
    return found + [(file, None) for file in job.files(job.source.every("group chats"), _ENDINGS)]


def _by_character(job: ImportJob, folder: Path) -> list[tuple[Path, str | None]]:
    folders = [each for each in job.children(folder) if os.path.isdir(each)]
    loose = [(each, None) for each in job.children(folder) if each not in folders]
    return [*loose, *((file, each.name) for each in folders for file in job.files([each], _ENDINGS))]


def _setup(character: str, usual: ChatSetup) -> ChatSetup:
    if not character:
        return ChatSetup(system_prompt=usual.system_prompt)
    if usual.mode == "chat-instruct":
        return replace(usual, character=character)
    return ChatSetup("chat", character, usual.persona)


def _import_chat(job: ImportJob, path: Path, document: ChatDocument) -> bool:
    """Returns whether it is new here."""
    # Two installations may each have a chat of the same name, but hardly with the same beginning.
    beginning = next((node.body.content for node in document.messages if node.body.role == "user"), "")
    origin = f"text-generation-webui:{digest((job.source.key(path), beginning))}"
    content = digest([(node.parent, node.body.content, node.body.reasoning) for node in document.messages])
    store, earlier = ChatStore(job.database, OWNER), job.ledger.earlier(origin)
    with job.database.transaction(writes=not job.is_dry):
        summary = store.find_imported(origin)
        if summary and content in earlier:
            job.present(_KIND, summary.title or "")
        elif content in earlier and not job.restores:
            job.skip(path, REMOVED)
        elif job.is_dry:
            job.brought(_KIND, document.title)
            return summary is None
        elif summary:
            job.ledger.note(
                origin, content, _catch_up(job, path, summary, document, _state(summary) in earlier.values())
            )
        else:
            job.ledger.note(origin, content, _state(store.find(save_chat(store, document, origin))))
            job.brought(_KIND, document.title)
            return True
    return False


def _catch_up(job: ImportJob, path: Path, summary: ChatSummary, document: ChatDocument, is_untouched: bool) -> str:
    """Where the user has gone on with it here, that stays the version in view."""
    with ChatStore(job.database, OWNER).open(summary.id) as tree:
        shown = tree.read().messages
        num_added = graft(tree, document.messages)
        for message in () if is_untouched else shown:
            tree.choose(message.id)
        tree.set_updated_at(max(summary.updated_at, document.updated_at))
        if not num_added:
            job.present(_KIND, summary.title or "")
        else:
            job.brought(_KIND, f"{summary.title} ({num_added} more)")
            if not is_untouched and len(tree.read().messages) == len(shown):
                job.warn(
                    path, "It has gone on both there and here. The new messages are under a message's other version."
                )
        return _state(tree.summary) if is_untouched else ""


def _state(summary: ChatSummary | None) -> str:
    return f"{summary.id} at revision {summary.revision}" if summary else ""
