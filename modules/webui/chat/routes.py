"""The routes from which the browser reads the list of chats and streams a conversation.

The conversation is not a gr.Chatbot, whose whole history is processed again at each token. Here the browser says which
messages it has and gets only the others, so a long chat does not slow a streaming reply.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse, Response

from modules.api.access import identity_of
from modules.api.endpoints import read_body
from modules.contracts.errors import GramaryeError, as_coded
from modules.conversation.participants import Participants
from modules.store.chat_records import ChatSetup, SavedChat
from modules.store.chats import KEPT_DAYS, ChatStore, ChatTrash
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.chat.session import ChatKey, ChatSessions
from modules.webui.chat.view import ChatView, Comparisons, Speaker, read_comparisons
from modules.webui.markup import notice, render
from modules.webui.routes import avatar_url, picture_response

_WAIT_SECONDS = 0.5


class _ChatQuery(BaseModel):
    known: set[str] = Field(max_length=1_000_000)  # The keys of the messages that the browser has.
    wanted: set[int] = Field(set(), max_length=1_000_000)  # The ids of the messages that it needs fully rendered.
    compared: set[int] = Field(set(), max_length=10_000)  # See `read_comparisons`.
    awaits_reply: bool = False


async def _read_query(request: Request) -> _ChatQuery:
    """A dependency, so that a bad body is refused with its status before the stream begins."""
    return await read_body(request, _ChatQuery)


class ChatRoutes:
    def __init__(self, sessions: ChatSessions, data: UserData) -> None:
        self._sessions = sessions
        self._data = data
        self.router = router = APIRouter(include_in_schema=False)
        router.get("/page/chats")(self.listing)
        router.post("/page/chats/{chat_id}", response_class=EventSourceResponse)(self.conversation)
        router.get("/page/pictures/{digest}")(self.picture)
        router.get("/page/pictures/{digest}/thumbnail")(self.thumbnail)

    async def listing(self, request: Request, words: str = "", limit: int = 100, deleted: bool = False) -> Response:
        store, limit = self._sessions.store(identity_of(request.scope).user), max(1, min(limit, 100_000))
        render_list = partial(_trash_html, store, limit) if deleted else partial(_chats_html, store, words, limit)
        try:
            return HTMLResponse(await asyncio.to_thread(render_list))
        except GramaryeError as error:
            return HTMLResponse(notice(error.message))

    async def conversation(
        self, chat_id: str, request: Request, query: Annotated[_ChatQuery, Depends(_read_query)]
    ) -> AsyncIterator[ServerSentEvent]:
        """Sends the chat, and then each new state of the reply that is being generated, if there is one."""
        key = ChatKey(identity_of(request.scope).user, chat_id)
        if query.awaits_reply:
            await self._sessions.wait_for_generation(key, _WAIT_SECONDS)
        try:
            chat, active = await self._sessions.snapshot(key)
            speakers = await asyncio.to_thread(self._speakers, self._data.of(key.user), chat.summary.setup)
            view = ChatView(chat, active, speakers, await self._comparisons(key, chat, query.compared))
            snapshot = await asyncio.to_thread(
                view.snapshot, query.known, query.wanted, await self._sessions.draft(key)
            )
            yield ServerSentEvent(raw_data=json.dumps(snapshot))  # FastAPI's encoder is slow for so many values.
            if active and snapshot["isGenerating"]:
                async for _ in active.generation.changes():
                    yield ServerSentEvent(data=await asyncio.to_thread(view.reply_update, active))
        except Exception as error:
            yield ServerSentEvent(data={"problem": notice(as_coded(error).message)})

    async def picture(self, request: Request, digest: str) -> Response:
        pictures = self._sessions.store(identity_of(request.scope).user).pictures
        return picture_response((await asyncio.to_thread(pictures.read, digest)).data)

    async def thumbnail(self, request: Request, digest: str) -> Response:
        pictures = self._sessions.store(identity_of(request.scope).user).pictures
        return picture_response(await asyncio.to_thread(pictures.thumbnail, digest))

    async def _comparisons(self, key: ChatKey, chat: SavedChat, parent_ids: Collection[int]) -> Comparisons:
        return await self._sessions.change(key, read_comparisons, chat, parent_ids) if parent_ids else {}

    def _speakers(self, data: UserData, setup: ChatSetup) -> dict[str, Speaker]:
        if setup.mode == "instruct":
            return {}
        names = Participants.for_display(data, setup).names
        user_picture = PersonaLibrary(data.personas).pictures().get(setup.persona)
        bot_picture = CharacterLibrary(data.characters).pictures().get(setup.character)
        return {
            "user": Speaker(names["user"], avatar_url("personas", user_picture)),
            "assistant": Speaker(names["assistant"], avatar_url("characters", bot_picture)),
        }


def _chats_html(store: ChatStore, words: str, limit: int) -> str:
    found = store.search(words, limit + 1)
    rows = [(chat, (datetime.now().date() - datetime.fromtimestamp(chat.updated_at).date()).days) for chat in found]
    return render("chat", "listing", rows[:limit], len(rows) > limit, words)


def _trash_html(store: ChatStore, limit: int) -> str:
    items = ChatTrash(store).items(limit + 1)
    return render("chat", "trash", items[:limit], len(items) > limit, KEPT_DAYS)
