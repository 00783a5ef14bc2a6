"""Keeps the Notebook's text on the server as it is typed."""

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
from modules.conversation.reasoning import find_reasoning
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

_MAX_WAITING_ORDERS = 64
_WAITING_SECONDS = 60


# MERGED sheet: Between the model's text and the editor's. A browser's text box cannot hold a carriage return, so ␍ stands for it.  # noqa: E501


def to_sheet(text: str) -> str:
    return text.replace("\r", "␍")


def sent_text(event: UiEvent, field: str = "text") -> str:
    check_length(text := event.field(field))
    return text.replace("␍", "\r")


# MERGED completing: Has the model go on from the Notebook's text. A Gradio event reads the controls, and a route streams the reply, since each of Gradio's updates holds up typing.  # noqa: E501


async def read_order(event: UiEvent, context: PageContext, grammar: GrammarPicker) -> GenerationInput:
    settings = replace(context.parameters.settings(event), begun_with=sent_text(event, "begun"), may_lose_start=True)
    return GenerationInput(sent_text(event), settings, await grammar.constraint(event))


class Completing:
    def __init__(self, context: PageContext, grammar: GrammarPicker) -> None:
        self._context = context
        self._grammar = grammar
        self._orders: TTLCache[Hashable, GenerationInput] = TTLCache(_MAX_WAITING_ORDERS, _WAITING_SECONDS)

    def wire(self, router: APIRouter, editor: gr.HTML, problem: gr.HTML) -> None:
        inputs = [*self._context.parameters.inputs, *self._grammar.inputs]
        ordering = self._context.events.for_users(editor.submit, self._take_order, inputs, problem=problem)
        ordering.failure(None, js=f"() => {script('notebook', 'abandon', '')}")
        router.post("/replies/{ticket}/stop")(self._stop)

        @router.get("/replies/{ticket}", response_class=EventSourceResponse)
        async def stream(
            generation: Annotated[LiveGeneration, Depends(self._generate)],
        ) -> AsyncIterator[ServerSentEvent]:
            async for _ in generation.changes():
                yield ServerSentEvent(data=describe(generation))

    async def _take_order(self, event: UiEvent) -> None:
        ticket = None
        try:
            generation_input, ticket = await read_order(event, self._context, self._grammar), secrets.token_hex(16)
            self._orders[_key(event.user, ticket)] = generation_input
        finally:  # The editor waits for this, also after a refusal.
            event.run_script("notebook", "follow", {"id": event.field("id"), "ticket": ticket})

    async def _generate(self, request: Request, response: Response, ticket: str) -> AsyncIterator[LiveGeneration]:
        """A dependency of the stream: FastAPI resumes it when the response ends, so a browser that leaves stops it."""
        if (generation_input := self._orders.pop(key := _key(identity_of(request.scope).user, ticket), None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That request is no longer waiting. Try again.")
        response.headers["Cache-Control"] = "no-store"  # FastAPI's own no-cache would let a browser keep the text.
        generation = self._context.generations.start(key, generation_input)
        try:
            yield generation
        finally:
            generation.stop_requested.set()

    async def _stop(self, request: Request, ticket: str) -> Response:
        await self._context.generations.stop(_key(identity_of(request.scope).user, ticket))
        return JSONResponse({})


def describe(generation: LiveGeneration) -> dict[str, object]:
    """Under a grammar, the engine takes the closing tag out of a thought that the text opened; the text needs it."""
    thought = generation.result.reasoning
    if (
        thought
        and generation.result.text
        and (tags := find_reasoning(str(generation.input.prompt), "", generation.input.constraint))
    ):
        thought += f"{tags.closing}\n\n"
    return {
        "thought": to_sheet(thought),
        "answer": to_sheet(generation.result.text),
        "facts": render("parts", "facts", generation.facts),
        "is_open": generation.facts.constraint == "incomplete",
        "is_done": generation.is_done,
    }


def _key(user: str, ticket: str) -> Hashable:
    return "notebook", user, ticket


# MERGED draft_routes: Keeps the Notebook's text on the server as it is typed.


class _Change(BaseModel):
    draft: NotebookDraft
    basis: DraftVersion | None
    replaced: list[UnsavedDraft] = Field([], max_length=MAX_DRAFTS)  # What the window held before it opened another.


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
        change = await read_body(request, _Change)
        return JSONResponse(await asyncio.to_thread(_apply, store(request), change))


def _apply(store: NotebookDraftStore, change: _Change) -> dict[str, bool]:
    kept = [store.keep_unsaved(draft) for draft in change.replaced]
    return {"isSetAside": any(kept), "isDisplaced": store.write(change.draft, change.basis)}
