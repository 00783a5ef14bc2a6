"""Imports an installation's presets, grammars, templates, notebook prompts, characters, personas and chats."""

import asyncio
import os
import re
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modules.compat.chat_files import MAX_CHAT_BYTES, merge_messages, read_chat, save_chat
from modules.compat.importer.job import REMOVED_REASON, ImportJob, TargetLibrary, digest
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

_WRITES_BOS = re.compile(r"bos_token|(?<!</s>)<s>|<bos>|<\|begin_of_text\|>")
_CHATS = "Chats"
_CHAT_SUFFIXES = (".json", ".jsonl")


class ImportedPreset(NamedTuple):
    name: str | None  # Its name here, or None if the user has removed it.
    values: dict[str, Any]


def import_presets(job: ImportJob) -> dict[str, ImportedPreset]:
    """Returns the presets by their names in the installation."""
    library, presets = PresetLibrary(job.data.presets), dict[str, ImportedPreset]()
    target = TargetLibrary[dict[str, Any]](
        "Presets",
        library.names,
        lambda name: _non_default(parse_sampling(library.read(name))),
        lambda name, values: library.save(name, parse_sampling(values)),
    )
    for path in job.files(job.source.existing("presets"), (".yaml", ".yml")):
        with job.skipping_on_error(path):
            values = _non_default(parse_sampling(read_preset(path)))
            presets.setdefault(path.stem, ImportedPreset(job.add_to_library(path, target, values, path.stem), values))
    return presets


def _non_default(params: SamplingParams) -> dict[str, Any]:
    return params.model_dump(exclude_defaults=True)


def import_grammars(job: ImportJob) -> None:
    library, kept = GrammarLibrary(BUNDLED_GRAMMARS, job.data.grammars), {}
    target = TargetLibrary("Grammars", library.names, library.read, library.save)
    for path in job.files(job.source.existing("grammars"), (".gbnf",)):
        with job.skipping_on_error(path):
            grammar = read_constraint(path)
            if job.add_to_library(path, target, grammar, path.stem, ".gbnf"):
                kept[path] = grammar
    asyncio.run(_check_grammars(job, kept))


async def _check_grammars(job: ImportJob, grammars: Mapping[Path, Constraint]) -> None:
    async with aclosing(GrammarService()) as service:
        for path, grammar in grammars.items():
            if not (report := await service.check(grammar, ())).is_ok:
                fault = report.diagnostics[0]
                where = f" at line {fault.position[0]}" if fault.position else ""
                job.warn(path, f"It is kept, but does not compile{where}: {fault.message}")


def import_templates(job: ImportJob) -> dict[str, str]:
    """Returns the Jinja templates by their names in the installation."""
    folder, templates = job.data.instruction_templates, dict[str, str]()
    target = TargetLibrary[str](
        "Instruction templates",
        partial(list_named, folder, TEMPLATE_SUFFIXES),
        partial(read_instruction_template, job.data),
        lambda name, text: save_named(folder, name, (".jinja",), text.encode(errors="replace"), read_template_file),
    )
    for source_folder in job.source.existing("instruction-templates", "characters/instruction-following"):
        paths = job.files([source_folder], TEMPLATE_SUFFIXES)
        for path in sorted(paths, key=lambda path: TEMPLATE_SUFFIXES.index(path.suffix.lower())):
            with job.skipping_on_error(path):
                text = with_bos_token(read_template_file(path))
                templates.setdefault(path.stem, text)
                job.add_to_library(path, target, text, path.stem)
    return templates


def with_bos_token(template: str) -> str:
    """text-generation-webui's tokenizer adds the BOS token, but here the template must write it."""
    if _WRITES_BOS.search(template):
        return template
    return "{% if wants_bos %}{{ bos_token }}{% endif %}\n" + template


def import_prompts(job: ImportJob) -> None:
    library = PromptLibrary(job.data.prompts)
    target = TargetLibrary("Notebook prompts", library.names, library.read, library.save)
    for path in job.files(job.source.existing("logs/notebook", "prompts"), (".txt",)):
        with job.skipping_on_error(path):
            if (text := PromptLibrary(path.parent).read(path.name)).strip():
                job.add_to_library(path, target, text, re.sub(r"(?i)\.(?=txt$)", "_", path.stem))
            else:
                job.skip(path, "It is empty.")


def import_characters(job: ImportJob) -> dict[str, str]:
    """Maps each name in the installation to the name here."""
    library, names = CharacterLibrary(job.data.characters), dict[str, str]()
    for folder in job.source.existing("characters"):
        names = _import_profiles(job, "Characters", folder, _SourceCharacters(folder), library) | names
    return names


def import_personas(job: ImportJob) -> dict[str, str]:
    library, names = PersonaLibrary(job.data.personas), dict[str, str]()
    for folder in job.source.existing("users"):
        names = _import_profiles(job, "Personas", folder, PersonaLibrary(folder), library) | names
    return names


def import_settings_persona(job: ImportJob, settings_file: Path, persona: UserPersona) -> str | None:
    """Imports the persona that the settings file describes."""
    picture = next(iter(job.source.existing("cache/pfp_me.png")), None)
    target = _profile_target(job, "Personas", PersonaLibrary(job.data.personas), picture)
    return job.add_to_library(settings_file, target, persona, persona.name)


def _import_profiles(
    job: ImportJob, kind: str, folder: Path, source_library: ProfileLibrary[Profile], library: ProfileLibrary[Profile]
) -> dict[str, str]:
    names: dict[str, str] = {}
    with job.skipping_on_error(folder):
        files: dict[str, Path] = source_library.files()
        pictures: dict[str, Path] = source_library.pictures()
        for stem, path in files.items():
            with job.skipping_on_error(path):
                if name := job.add_to_library(
                    path, _profile_target(job, kind, library, pictures.get(stem)), source_library.read_file(path), stem
                ):
                    names[stem] = name
        used = {*files.values(), *map(pictures.get, files), folder / "instruction-following"}
        for path in job.children(folder):
            if path not in used:
                reason = f"{files[path.stem].name} is used for that name." if path.stem in files else None
                job.skip(path, reason or f"It is neither a {library.noun} nor the picture of one.")
    return names


def _profile_target(
    job: ImportJob, kind: str, library: ProfileLibrary[Profile], picture: Path | None
) -> TargetLibrary[Profile]:
    def save(name: str, profile: Profile) -> None:
        library.save(name, profile)
        if picture and name not in library.pictures():
            try:
                data = read_bytes(picture, MAX_PICTURE_BYTES)
                library.set_avatar(name, embedded_picture(data) if picture.suffix.lower() == ".charx" else data)
            except (GramaryeError, UnusableFileError) as error:
                job.skip(picture, f"{name} comes without it. {error}")

    return TargetLibrary(kind, library.names, library.read, save)


class _SourceCharacters(CharacterLibrary):
    """Also lists CHARX archives, each of which holds a card and its picture."""

    def pictures(self) -> dict[str, Path]:
        return {path.stem: path for path in self._archives()} | super().pictures()

    def _candidates(self) -> list[Path]:
        return super()._candidates() + self._archives()

    def _archives(self) -> list[Path]:
        return files_in(self._folder, (".charx",))


def import_chats(job: ImportJob, characters: Mapping[str, str], default_setup: ChatSetup) -> None:
    """`default_setup` has the mode, persona and system prompt, which the installation applied to every chat."""
    for path, folder_name in _chat_files(job):
        with job.skipping_on_error(path):
            document, images = read_chat(path.stem, read_bytes(path, MAX_CHAT_BYTES), path.stat().st_mtime)
            if not any(node.body.role == "user" or node.parent is not None for node in document.messages):
                job.skip(path, "It is empty, or has only its greeting.")
                continue
            if document.used_pictures():
                job.skip(path, "It has pictures, which only Upload a chat on the page imports.")
                continue
            character = document.setup.character if folder_name is None else folder_name
            setup = _setup(characters.get(character) or (character and safe_file_name(character)), default_setup)
            if not _import_chat(job, path, replace(document, setup=setup)):
                continue
            if images:
                job.skip(path, f"Its images and linked files are left out: {', '.join(images)}.")
            if character and character not in characters:
                job.warn(path, f"Its character, {character}, was not imported. Choose one on the page to go on.")


def _chat_files(job: ImportJob) -> list[tuple[Path, str | None]]:
    """Returns each file with its character's name: empty for no character, None if it must be read from the file."""
    found: list[tuple[Path, str | None]] = []
    for logs in reversed(job.source.existing("logs")):  # The newer layout comes last, so that its copy of a chat wins.
        for path in job.children(logs):
            if path.name == "instruct":
                found += [(file, "") for file in job.files([path], _CHAT_SUFFIXES)]
            elif path.name == "chat":
                found += _by_character(job, path)
            elif path.suffix.lower() in _CHAT_SUFFIXES and path.name != "chat_state.json" and os.path.isfile(path):
                found.append((path, None))
            elif path.name not in ("notebook", "chat_state.json"):
                job.skip(path, "It is neither a chat nor a notebook prompt.")
    for folder in job.source.existing("chats"):
        found += _by_character(job, folder)
    return found + [(file, None) for file in job.files(job.source.existing("group chats"), _CHAT_SUFFIXES)]


def _by_character(job: ImportJob, folder: Path) -> list[tuple[Path, str | None]]:
    folders = [each for each in job.children(folder) if os.path.isdir(each)]
    loose = [(each, None) for each in job.children(folder) if each not in folders]
    return [*loose, *((file, each.name) for each in folders for file in job.files([each], _CHAT_SUFFIXES))]


def _setup(character: str, default_setup: ChatSetup) -> ChatSetup:
    if not character:
        return ChatSetup(system_prompt=default_setup.system_prompt)
    if default_setup.mode == "chat-instruct":
        return replace(default_setup, character=character)
    return ChatSetup("chat", character, default_setup.persona)


def _import_chat(job: ImportJob, path: Path, document: ChatDocument) -> bool:
    """Returns whether the chat is new here."""
    # Chats of two installations may share a file name, so the first user message is part of the key.
    beginning = next((node.body.content for node in document.messages if node.body.role == "user"), "")
    origin = f"text-generation-webui:{digest((job.source.key(path), beginning))}"
    content = digest([(node.parent, node.body.content, node.body.reasoning) for node in document.messages])
    store, previous = ChatStore(job.database, OWNER), job.log.previous(origin)
    with job.database.transaction(writes=not job.is_dry_run):
        summary = store.find_imported(origin)
        if summary and content in previous:
            job.present(_CHATS, summary.title or "")
        elif content in previous and not job.restores_removed:
            job.skip(path, REMOVED_REASON)
        elif job.is_dry_run:
            job.imported(_CHATS, document.title)
            return summary is None
        elif summary:
            is_untouched = _chat_state(summary) in previous.values()
            job.log.record(origin, content, _update_chat(job, path, summary, document, is_untouched))
        else:
            job.log.record(origin, content, _chat_state(store.find(save_chat(store, document, origin))))
            job.imported(_CHATS, document.title)
            return True
    return False


def _update_chat(job: ImportJob, path: Path, summary: ChatSummary, document: ChatDocument, is_untouched: bool) -> str:
    """Merges new messages into a chat imported earlier. If the user continued it here, that branch stays selected."""
    with ChatStore(job.database, OWNER).open(summary.id) as tree:
        selected = tree.read().messages
        num_added = merge_messages(tree, document.messages)
        for message in () if is_untouched else selected:
            tree.choose(message.id)
        tree.set_updated_at(max(summary.updated_at, document.updated_at))
        if not num_added:
            job.present(_CHATS, summary.title or "")
        else:
            job.imported(_CHATS, f"{summary.title} ({num_added} more)")
            if not is_untouched and len(tree.read().messages) == len(selected):
                reason = "It has gone on both there and here. The new messages are under a message's other version."
                job.warn(path, reason)
        return _chat_state(tree.summary) if is_untouched else ""


def _chat_state(summary: ChatSummary | None) -> str:
    return f"{summary.id} at revision {summary.revision}" if summary else ""
