"""Above the editor: open, save, remove, restore, upload and download."""

import asyncio
from dataclasses import replace

import gradio as gr

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.grammar.compiler import normalized_source
from modules.store.grammar_files import SUFFIXES, file_bytes, parse_constraint
from modules.store.unsaved_drafts import UnsavedDrafts
from modules.webui.calls import Call, Updates
from modules.webui.grammar_picker import grammar_library
from modules.webui.markup import render
from modules.webui.recovery import recovery_lists
from modules.webui.shell import Shell
from modules.webui.workbench.draft import Draft, draft_of
from modules.webui.workbench.editor import Editor, Provenance, is_confirmed

_ID = "workbench-library"


class LibraryBar:
    def __init__(self, shell: Shell, editor: Editor, bar: gr.HTML, problem: gr.HTML) -> None:
        self._editor, self._bar = editor, bar
        shell.wiring.for_users(bar.submit, self._manage_grammars, editor.controls, editor.controls, problem=problem)
        listing = [shell.tabs["grammar"].select, editor.provenance_changed]
        shell.wiring.for_users(listing, self._list_grammars, editor.controls, [bar], repeats="always_last")

    async def _list_grammars(self, call: Call) -> Updates:
        library, name = grammar_library(call), self._editor.provenance(call).name
        names, own = await asyncio.to_thread(lambda: (library.names(), library.own_names()))
        bundled = [each for each in names if each not in own]
        recovery = await asyncio.to_thread(recovery_lists, call.data.grammars, self._editor.draft(call).text)
        return {self._bar: render("workbench", "library", own, bundled, recovery, name, _stem(name))}

    async def _manage_grammars(self, call: Call) -> Updates | None:
        match call.action:
            case "save":
                return await self._save(call)
            case "remove":
                return await self._remove(call)
            case "download":
                constraint = self._as_file(call)
                name = _stem(self._editor.provenance(call).name) or "grammar"
                call.offer(name + SUFFIXES[constraint.kind], file_bytes(constraint))
                return None
        return await self._open(call)

    async def _open(self, call: Call) -> Updates:
        if call.action == "new":
            return await self._editor.open(call, Draft(""), Provenance())
        if call.action == "open-draft":
            kept = await asyncio.to_thread(UnsavedDrafts(call.data.grammars).read, call.field("id"))
            draft = Draft(kept.text, ConstraintKind(kept.kind) if kept.kind else None)
            return await self._editor.open(call, draft, Provenance(kept.name))
        if call.action == "upload":
            [file] = call.files()
            name, constraint = file.name, await asyncio.to_thread(parse_constraint, *file)
        else:
            name = await self._restore(call) if call.action == "restore" else call.field("name")
            constraint = await asyncio.to_thread(grammar_library(call).read, name)
        normalized_source(constraint)  # Refuses a text past the limit before it reaches the browser.
        draft = await asyncio.to_thread(draft_of, constraint)
        return await self._editor.open(
            call, draft, Provenance(name, "" if call.action == "upload" else draft.fingerprint)
        )

    async def _restore(self, call: Call) -> str:
        name = await asyncio.to_thread(grammar_library(call).restore, call.field("id"))
        call.tell(f"Restored {name}.")
        return name

    async def _save(self, call: Call) -> Updates | None:
        library, constraint, before = grammar_library(call), self._as_file(call), self._editor.provenance(call)
        name = _stem(call.field("text").strip()) + SUFFIXES[constraint.kind]
        if old := await asyncio.to_thread(library.replaced_by, name, constraint.kind):
            harmless = (self._editor.draft(call).fingerprint, before.saved if old == before.name else "")
            is_harmless = await asyncio.to_thread(_fingerprint, call, old) in harmless
            if not is_harmless and not is_confirmed(call, f"{old} holds another text. Replace it?", _ID):
                return None
        name = await asyncio.to_thread(library.save, name, constraint)
        call.tell(f"Saved {name}.")
        return self._editor.holding(replace(before, name=name, saved=self._editor.draft(call).fingerprint))

    async def _remove(self, call: Call) -> Updates:
        await asyncio.to_thread(grammar_library(call).remove, name := call.field("name"))
        call.tell(f"Removed {name}. It can be restored under Open.")
        return self._editor.holding(Provenance(id=self._editor.provenance(call).id))

    def _as_file(self, call: Call) -> Constraint:
        constraint = self._editor.filled_constraint(call)
        normalized_source(constraint)
        return constraint


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith((*SUFFIXES.values(), ".txt")) else name


def _fingerprint(call: Call, name: str) -> str:
    return draft_of(grammar_library(call).read(name)).fingerprint
