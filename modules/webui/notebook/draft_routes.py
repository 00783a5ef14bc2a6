"""Keeps the Notebook's text on the server as it is typed."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response

from modules.access.policy import identity_of
from modules.api.reading import read_body
from modules.store.notebook_draft import Draft, DraftStore, Stamp
from modules.store.preferences import Preferences
from modules.store.saved_prompts import PromptLibrary
from modules.store.unsaved_drafts import MAX_DRAFTS, UnsavedDraft, UnsavedDrafts
from modules.webui.shell import Shell


class _Change(BaseModel):
    draft: Draft
    basis: Stamp | None
    replaced: list[UnsavedDraft] = Field([], max_length=MAX_DRAFTS)  # What the window held before it opened another.


def add_draft_routes(router: APIRouter, shell: Shell) -> None:
    def store(request: Request) -> DraftStore:
        user = identity_of(request.scope).user
        folder = shell.services.data.of(user).prompts
        return DraftStore(Preferences(shell.database, user), PromptLibrary(folder), UnsavedDrafts(folder))

    @router.get("/draft")
    async def read(request: Request) -> Response:
        draft = await asyncio.to_thread(store(request).read)
        return JSONResponse({"draft": draft and draft.model_dump(mode="json")}, headers={"Cache-Control": "no-store"})

    @router.post("/draft")
    async def write(request: Request) -> Response:
        change = await read_body(request, _Change)
        return JSONResponse(await asyncio.to_thread(_apply, store(request), change))


def _apply(store: DraftStore, change: _Change) -> dict[str, bool]:
    kept = [store.set_aside(draft) for draft in change.replaced]
    return {"isSetAside": any(kept), "isDisplaced": store.write(change.draft, change.basis)}
