"""The routes from which the browser reads the list of chats and streams a conversation.

The conversation is not a gr.Chatbot, whose whole history is processed again at each token. Here the browser says which
messages it has and gets only the others, so a long chat does not slow a streaming reply.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from markupsafe import Markup
from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse, Response

from modules.api.access import identity_of
from modules.api.endpoints import read_body
from modules.contracts.errors import GramaryeError, as_coded
from modules.conversation.participants import Participants, arguments_of
from modules.store.chat_records import (
    ChatDraft,
    ChatSetup,
    MessageBody,
    ReplyFacts,
    SavedChat,
    SavedMessage,
    ToolCall,
    ToolStep,
)
from modules.store.chats import KEPT_DAYS, ChatStore, ChatTrash
from modules.store.paths import UserData
from modules.store.profiles import CharacterLibrary, PersonaLibrary
from modules.webui.chat.session import ActiveReply, ChatKey, ChatSessions
from modules.webui.markdown import render_markdown
from modules.webui.markup import notice, render
from modules.webui.routes import avatar_url, picture_response

_MAX_INDENTED_CHARACTERS = 2000  # Indenting deep JSON multiplies its size.
_WAIT_SECONDS = 0.5
_CUT_OFF = "The server stopped while this reply was being written. Continue it, or regenerate."


class _ChatQuery(BaseModel):
    known: set[str] = Field(max_length=1_000_000)  # The keys of the messages that the browser has.
    awaits_reply: bool = False


class _Speaker(NamedTuple):
    name: str
    avatar: str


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
            view = _ChatView(chat, active, speakers, await self._sessions.draft(key))
            snapshot = await asyncio.to_thread(view.snapshot, query.known)
            yield ServerSentEvent(data=snapshot)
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

    def _speakers(self, data: UserData, setup: ChatSetup) -> dict[str, _Speaker]:
        if setup.mode == "instruct":
            return {}
        names = Participants.for_display(data, setup).names
        user_picture = PersonaLibrary(data.personas).pictures().get(setup.persona)
        bot_picture = CharacterLibrary(data.characters).pictures().get(setup.character)
        return {
            "user": _Speaker(names["user"], avatar_url("personas", user_picture)),
            "assistant": _Speaker(names["assistant"], avatar_url("characters", bot_picture)),
        }


@dataclass(frozen=True)
class _ChatView:
    """Renders a chat for static/chat.js."""

    chat: SavedChat
    active: ActiveReply | None
    speakers: Mapping[str, _Speaker]  # Empty in instruct mode.
    draft: ChatDraft

    def snapshot(self, known: Collection[str]) -> dict[str, object]:
        messages = {self._key(message): message for message in map(self._current, self.chat.messages)}
        html = {key: self._html(message) for key, message in messages.items() if key not in known}
        return {
            "keys": list(messages),
            "html": html,
            "isGenerating": bool(self.active and not self.active.generation.is_done),
            "takenBack": render("chat", "taken_back", self.chat.taken_back_id).strip(),
            "attached": render("chat", "chips", self.draft.attachments, True).strip(),
        }

    def reply_update(self, active: ActiveReply) -> dict[str, object]:
        message = next((message for message in reversed(self.chat.messages) if message.id == active.message_id), None)
        return {"reply": self._html(self._current(message)) if message else ""}

    def _current(self, message: SavedMessage) -> SavedMessage:
        """The message with its live text if it is being generated, or marked as failed if a restart cut it off."""
        if self.active and self.active.message_id == message.id:
            return replace(message, body=self.active.generation.body)
        if message.body.facts and message.body.facts.state == "writing":
            facts = replace(message.body.facts, state="failed", error=_CUT_OFF)
            message = replace(message, body=replace(message.body, facts=facts))
        if steps := message.body.steps:
            return replace(message, body=replace(message.body, steps=tuple(step.settled() for step in steps)))
        return message

    def _key(self, message: SavedMessage) -> str:
        """Changes whenever the message's HTML would."""
        return f"{message.id}:{hash((message, self.speakers.get(message.body.role)))}"

    def _html(self, message: SavedMessage) -> str:
        body = message.body
        text, steps = self._text(body), list(map(_step_html, body.steps))
        when = datetime.fromtimestamp(body.created_at).strftime("%d %b %Y, %H:%M")
        return render("chat", "message", message, text, steps, self.speakers.get(body.role), when).strip()

    def _text(self, body: MessageBody) -> str:
        if body.visible_html:
            return Markup(body.visible_html)
        return render("parts", "verbatim", body.content) if self._is_verbatim(body) else render_markdown(body.content)

    def _is_verbatim(self, body: MessageBody) -> bool:
        """Markdown would swallow the asterisks and spaces of constrained output, or of pasted code."""
        if body.role == "user":
            return not self.speakers and "```" not in body.content
        return bool((body.facts or ReplyFacts()).constraint)


def _step_html(step: ToolStep) -> str:
    return render(
        "chat_tools", "step", render_markdown(step.text), [(call, _indented_arguments(call)) for call in step.calls]
    )


def _indented_arguments(call: ToolCall) -> str:
    arguments = arguments_of(call) if len(call.arguments) <= _MAX_INDENTED_CHARACTERS else None
    return call.arguments if arguments is None else json.dumps(arguments, ensure_ascii=False, indent=2)


def _chats_html(store: ChatStore, words: str, limit: int) -> str:
    found = store.search(words, limit + 1)
    rows = [(chat, (datetime.now().date() - datetime.fromtimestamp(chat.updated_at).date()).days) for chat in found]
    return render("chat", "listing", rows[:limit], len(rows) > limit, words)


def _trash_html(store: ChatStore, limit: int) -> str:
    items = ChatTrash(store).items(limit + 1)
    return render("chat", "trash", items[:limit], len(items) > limit, KEPT_DAYS)
