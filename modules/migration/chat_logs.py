"""Brings the chats in an installation's logs folder, and in SillyTavern's chats folders."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modules.contracts.users import OWNER
from modules.migration.chats import MAX_CHAT_BYTES, graft, read_chat, save_chat
from modules.migration.job import REMOVED, Job
from modules.migration.ledger import digest
from modules.store.chat_export import ChatDocument
from modules.store.chat_records import ChatSetup, ChatSummary
from modules.store.chats import ChatStore
from modules.store.named_files import fit_name
from modules.store.text_files import read_bytes

_KIND = "Chats"
_ENDINGS = (".json", ".jsonl")


def bring_chats(job: Job, characters: Mapping[str, str], usual: ChatSetup) -> None:
    """`usual` has what counted for every chat there: the persona, the system prompt, and how characters answer."""
    for path, folder_name in _histories(job):
        with job.trying(path):
            document, images = read_chat(path.stem, read_bytes(path, MAX_CHAT_BYTES), path.stat().st_mtime)
            if not any(node.body.role == "user" or node.parent is not None for node in document.messages):
                job.skip(path, "It is empty, or has only its greeting.")
                continue
            character = document.setup.character if folder_name is None else folder_name
            setup = _setup(characters.get(character) or (character and fit_name(character)), usual)
            if not _bring(job, path, replace(document, setup=setup)):
                continue
            if images:
                job.skip(path, f"Its images and linked files are left out: {', '.join(images)}.")
            if character and character not in characters:
                job.warn(path, f"Its character, {character}, was not imported. Choose one on the page to go on.")


def _histories(job: Job) -> list[tuple[Path, str | None]]:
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


def _by_character(job: Job, folder: Path) -> list[tuple[Path, str | None]]:
    folders = [each for each in job.children(folder) if os.path.isdir(each)]
    loose = [(each, None) for each in job.children(folder) if each not in folders]
    return [*loose, *((file, each.name) for each in folders for file in job.files([each], _ENDINGS))]


def _setup(character: str, usual: ChatSetup) -> ChatSetup:
    if not character:
        return ChatSetup(system_prompt=usual.system_prompt)
    if usual.mode == "chat-instruct":
        return replace(usual, character=character)
    return ChatSetup("chat", character, usual.persona)


def _bring(job: Job, path: Path, document: ChatDocument) -> bool:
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


def _catch_up(job: Job, path: Path, summary: ChatSummary, document: ChatDocument, is_untouched: bool) -> str:
    """Where the user has gone on with it here, that stays the version in view."""
    with ChatStore(job.database, OWNER).open(summary.id) as tree:
        shown = tree.read().messages
        num_added = graft(tree, document.messages)
        for message in () if is_untouched else shown:
            tree.choose(message.id)
        tree.date(max(summary.updated_at, document.updated_at))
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
