"""The Notebook's list of saved prompts."""

import asyncio

import gradio as gr

from modules.store.saved_prompts import PromptLibrary
from modules.store.unsaved_drafts import UnsavedDrafts
from modules.webui.calls import Call, Updates
from modules.webui.markup import render
from modules.webui.recovery import recovery_lists
from modules.webui.shell import Shell
from modules.webui.wiring import widget


class PromptList:
    def __init__(self, shell: Shell, editor: gr.HTML) -> None:
        self._list, problem = widget(elem_id="notebook-prompts"), widget()
        triggers = [shell.tabs["notebook"].select, self._list.submit, editor.apply]
        shell.wiring.for_users(triggers, self._use_prompts, outputs=[self._list], problem=problem)

    async def _use_prompts(self, call: Call) -> Updates:
        library, name = PromptLibrary(call.data.prompts), call.field("name")
        if call.action == "open":
            call.run_script("notebook", "open", {"text": await asyncio.to_thread(library.read, name), "name": name})
        elif call.action == "open-draft":
            draft = await asyncio.to_thread(UnsavedDrafts(call.data.prompts).read, call.field("id"))
            call.run_script("notebook", "open", {"text": draft.text, "name": draft.name})
        elif call.action == "remove":
            await asyncio.to_thread(library.remove, name)
            call.tell(f"Removed the prompt {name}. It can be restored below the list.")
        elif call.action == "restore":
            call.tell(f"Restored the prompt {await asyncio.to_thread(library.restore, call.field('id'))}.")
        elif call.action == "save":
            await _save(call, library, name.strip())
        names, recovery = await asyncio.to_thread(lambda: (library.names(), recovery_lists(call.data.prompts)))
        return {self._list: render("notebook", "prompts", names, recovery)}


async def _save(call: Call, library: PromptLibrary, name: str) -> None:
    replaced = await asyncio.to_thread(library.replaced_by, name)
    if replaced not in (None, call.field("replaces")):
        call.run_script("notebook", "confirmReplacing", replaced)
        return
    name = await asyncio.to_thread(library.save, name, call.field("text"))
    await asyncio.to_thread(UnsavedDrafts(call.data.prompts).discard, call.field("text"))
    call.run_script("notebook", "rename", name)
    call.tell(f"Saved the prompt {name}.")
