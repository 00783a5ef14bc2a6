"""The Notebook's routes, which stream a completion and save the text as it is typed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Hashable
from dataclasses import replace
from typing import Annotated

import gradio as gr
from cachetools import TTLCache
from fastapi import APIRouter, Depends, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.api.access import identity_of
from modules.api.endpoints import read_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.reasoning import open_thought
from modules.store.database import Preferences
from modules.store.drafts import (
    MAX_DRAFTS,
    DraftVersion,
    NotebookDraft,
    NotebookDraftStore,
    UnsavedDraft,
    UnsavedDrafts,
)
from modules.store.prompts import PromptLibrary, check_length
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, script
from modules.webui.generation import GenerationInput, LiveGeneration
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render

_MAX_PENDING = 64
_PENDING_SECONDS = 60


class _DraftChange(BaseModel):
    draft: NotebookDraft
    basis: DraftVersion | None
    replaced: list[UnsavedDraft] = Field([], max_length=MAX_DRAFTS)  # Texts that the window has since replaced.


class CompletionRoutes:
    """Has the model continue the Notebook's text.

    A Gradio event reads the controls and returns a ticket, with which the browser opens the stream. The tokens do not
    go through Gradio, because each of its updates would hold up typing.
    """

    def __init__(self, context: PageContext, grammar: GrammarPicker) -> None:
        self._context = context
        self._grammar = grammar
        self._pending: TTLCache[Hashable, GenerationInput] = TTLCache(_MAX_PENDING, _PENDING_SECONDS)

    def connect(self, router: APIRouter, editor: gr.HTML, problem: gr.HTML) -> None:
        inputs = [*self._context.parameters.inputs, *self._grammar.inputs]
        submitted = self._context.events.for_users(editor.submit, self._submit, inputs, problem=problem)
        submitted.failure(None, js=f"() => {script('notebook', 'abandon', '')}")
        router.post("/replies/{ticket}/stop")(self._stop)

        @router.get("/replies/{ticket}", response_class=EventSourceResponse)
        async def stream(
            generation: Annotated[LiveGeneration, Depends(self._generate)],
        ) -> AsyncIterator[ServerSentEvent]:
            async for _ in generation.changes():
                yield ServerSentEvent(data=progress_message(generation))

    async def _submit(self, event: UiEvent) -> None:
        ticket = None
        try:
            generation_input, ticket = (
                await read_generation_input(event, self._context, self._grammar),
                secrets.token_hex(16),
            )
            self._pending[_key(event.user, ticket)] = generation_input
        finally:  # The editor waits for this script call, even if the request was refused.
            event.run_script("notebook", "follow", {"id": event.field("id"), "ticket": ticket})

    async def _generate(self, request: Request, response: Response, ticket: str) -> AsyncIterator[LiveGeneration]:
        """FastAPI resumes this dependency when the response ends, so a browser that leaves stops the generation."""
        if (generation_input := self._pending.pop(key := _key(identity_of(request.scope).user, ticket), None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That request is no longer waiting. Try again.")
        response.headers["Cache-Control"] = "no-store"  # FastAPI's own no-cache would let a browser keep the text.
        generation = self._context.generations.start(key, LiveGeneration(generation_input))
        try:
            yield generation
        finally:
            generation.stop_requested.set()

    async def _stop(self, request: Request, ticket: str) -> Response:
        await self._context.generations.stop(_key(identity_of(request.scope).user, ticket))
        return JSONResponse({})


def add_draft_routes(router: APIRouter, context: PageContext) -> None:
    def store(request: Request) -> NotebookDraftStore:
        user = identity_of(request.scope).user
        folder = context.services.data.of(user).prompts
        return NotebookDraftStore(Preferences(context.database, user), PromptLibrary(folder), UnsavedDrafts(folder))

    @router.get("/draft")
    async def read(request: Request) -> Response:
        draft = await asyncio.to_thread(store(request).read)
        return JSONResponse({"draft": draft and draft.model_dump(mode="json")}, headers={"Cache-Control": "no-store"})

    @router.post("/draft")
    async def write(request: Request) -> Response:
        change = await read_body(request, _DraftChange)
        return JSONResponse(await asyncio.to_thread(_save_change, store(request), change))


async def read_generation_input(event: UiEvent, context: PageContext, grammar: GrammarPicker) -> GenerationInput:
    settings = replace(context.parameters.settings(event), begun_with=editor_text(event, "begun"), may_lose_start=True)
    return GenerationInput(editor_text(event), settings, await grammar.constraint(event))


def progress_message(generation: LiveGeneration) -> dict[str, object]:
    """Builds one event of the stream.

    Under a grammar, the engine removes the closing tag of reasoning that the prompt opened. It is put back here.
    """
    reasoning, text = generation.result.reasoning, generation.result.text
    given = generation.input
    was_split = reasoning or (given.constraint and not given.settings.begun_with)  # The thought may be empty.
    if was_split and text and (tags := open_thought(str(given.prompt), given.constraint)):
        reasoning += f"{tags.closing}\n\n"
    return {
        "thought": to_editor_text(reasoning),
        "answer": to_editor_text(text),
        "facts": render("parts", "facts", generation.facts),
        "is_open": generation.facts.constraint == "incomplete",
        "is_done": generation.is_done,
    }


def editor_text(event: UiEvent, field: str = "text") -> str:
    """Reads a field of the event, and undoes `to_editor_text`."""
    check_length(text := event.field(field))
    return text.replace("␍", "\r")


def to_editor_text(text: str) -> str:
    """A browser's text box cannot hold a carriage return, so ␍ stands for it."""
    return text.replace("\r", "␍")


def _key(user: str, ticket: str) -> Hashable:
    return "notebook", user, ticket


def _save_change(store: NotebookDraftStore, change: _DraftChange) -> dict[str, bool]:
    kept = [store.keep_unsaved(draft) for draft in change.replaced]
    return {"isSetAside": any(kept), "isDisplaced": store.write(change.draft, change.basis)}
