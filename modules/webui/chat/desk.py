"""Where chats are worked on: one change at a time for each, and at most one reply being written."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from modules.store.chat_records import ChatSummary, Draft, MessageBody, SavedChat
from modules.store.chats import ChatStore, ChatTree
from modules.store.database import Database
from modules.webui.chat.reply import Decision, Reply, no_longer_waiting
from modules.webui.writer import Writer
from modules.webui.writing import Writing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_POLL_SECONDS = 0.01


class ChatKey(NamedTuple):
    user: str
    chat_id: str


@dataclass(frozen=True)
class LiveReply:
    message_id: int
    writing: Reply

    @property
    def body(self) -> MessageBody:
        return self.writing.body


class Desk:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._turns: WeakValueDictionary[ChatKey, asyncio.Lock] = WeakValueDictionary()
        self._live: dict[ChatKey, LiveReply] = {}  # One that could not be saved stays, so that it can be copied.

    def store(self, user: str) -> ChatStore:
        return ChatStore(self._database, user)

    async def read(self, key: ChatKey) -> SavedChat:
        return await asyncio.to_thread(self.store(key.user).read, key.chat_id)

    async def draft(self, key: ChatKey) -> Draft:
        def read() -> Draft:
            with self.store(key.user).open(key.chat_id, writes=False) as tree:
                return tree.draft()

        return await asyncio.to_thread(read)

    async def find(self, key: ChatKey) -> ChatSummary | None:
        return await asyncio.to_thread(self.store(key.user).find, key.chat_id)

    async def await_reply(self, key: ChatKey, seconds: float) -> None:
        """For a browser that has just sent a message, and would hear of the reply only after Gradio's own work."""
        deadline = time.monotonic() + seconds
        while key not in self._live and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def look(self, key: ChatKey) -> tuple[SavedChat, LiveReply | None]:
        async with self._turn(key):
            live = self._live.get(key)  # Before the chat is read, or a reply that ends meanwhile would look cut off.
            return await self.read(key), live

    async def change(
        self,
        key: ChatKey,
        work: Callable[Concatenate[ChatTree, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """In one transaction."""

        def run() -> Result:
            with self.store(key.user).open(key.chat_id) as tree:
                return work(tree, *arguments, **keywords)

        return await asyncio.to_thread(run)

    def is_writing(self, key: ChatKey) -> bool:
        return key in self._live and not self._live[key].writing.is_done

    @asynccontextmanager
    async def alone(self, key: ChatKey) -> AsyncIterator[None]:
        """For a change to the messages. It is refused while a reply is being written."""
        async with self._turn(key):
            self._writer.require_idle(key)
            yield

    def write(self, key: ChatKey, message_id: int, reply: Reply) -> None:
        kept = reply.begun

        async def keep(writing: Writing) -> None:
            nonlocal kept
            if is_last := writing.has_ended:
                await reply.finish()
            if (body := reply.body) != kept:
                await self.change(key, ChatTree.grow, message_id, body)
                kept = body
            if is_last:
                del self._live[key]

        self._writer.begin(key, reply, keep)
        self._live[key] = LiveReply(message_id, reply)

    async def decide(self, key: ChatKey, call_id: str, decision: Decision) -> None:
        """The key holds the user, so nobody decides on another's call."""
        if key not in self._live:
            raise no_longer_waiting()
        await self._live[key].writing.decide(call_id, decision)

    async def delete(self, key: ChatKey) -> None:
        async with self._turn(key):
            await self._writer.stop(key)
            await asyncio.to_thread(self.store(key.user).delete, key.chat_id)
            self._live.pop(key, None)

    def _turn(self, key: ChatKey) -> asyncio.Lock:
        return self._turns.setdefault(key, asyncio.Lock())
