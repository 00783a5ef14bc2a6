"""Where chats are worked on: one change at a time for each, and at most one reply being written."""

import asyncio
import textwrap
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.chat_records import ChatDraft, ChatSummary, MessageBody, SavedChat
from modules.store.chats import ChatStore, ChatTree
from modules.store.database import Database
from modules.webui.chat.generation import ChatGeneration, Decision, no_longer_waiting
from modules.webui.chat.prompt import Participants
from modules.webui.generation import GenerationTasks, LiveGeneration

MAX_MESSAGE_CHARACTERS = 1_000_000
_TITLE_CHARACTERS = 60

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_POLL_SECONDS = 0.01


# MERGED editing: The changes that a user makes to a chat's tree. None of them overwrites a message.


def checked_text(text: str) -> str:
    if len(text) > MAX_MESSAGE_CHARACTERS:
        message = f"A message may have at most {MAX_MESSAGE_CHARACTERS:,} characters. Shorten it."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    return text


def index_of(chat: SavedChat, message_id: str) -> int:
    for index, message in enumerate(chat.messages):
        if str(message.id) == message_id:
            return index
    raise _changed_elsewhere()


def greet(tree: ChatTree, participants: Participants) -> None:
    """Gives a chat that has not been used yet its greetings, as versions of the first message."""
    if tree.summary.title is not None:
        return
    for message in tree.all_messages():
        tree.erase(message)
    if ids := [tree.add(None, MessageBody("assistant", text)) for text in participants.greetings]:
        tree.choose(ids[0])


def touch(tree: ChatTree, body: MessageBody) -> None:
    """Brings the chat to the top of the list, and names it after the first thing that is said."""
    if tree.summary.title is None:
        text = " ".join([body.content[:200], *(file.name for file in body.attachments)])
        tree.rename(next(iter(textwrap.wrap(text, _TITLE_CHARACTERS)), tree.summary.setup.character))
    tree.set_updated_at(time.time())


def append(tree: ChatTree, parent_id: int | None, *bodies: MessageBody) -> int:
    touch(tree, bodies[0])
    return tree.add(parent_id, *bodies)


def edit(tree: ChatTree, message_id: str, text: str) -> None:
    """The new version is followed by copies of the later messages, so that each version reads whole."""
    chat = tree.read()
    old, *later = chat.messages[index_of(chat, message_id) :]
    edited = replace(old.body, content=checked_text(text), facts=None, visible_html="", created_at=time.time())
    append(tree, old.parent_id, edited, *(message.body for message in later))


def swipe(tree: ChatTree, message_id: str, step: int) -> None:
    chat = tree.read()
    message = chat.messages[index_of(chat, message_id)]
    versions = message.version_ids
    tree.choose(versions[(versions.index(message.id) + step) % len(versions)])


def delete(tree: ChatTree, message_id: str, last_seen_id: str) -> int:
    chat = _as_last_seen(tree, last_seen_id)
    return tree.remove(chat.messages[index_of(chat, message_id)])


def take_back(tree: ChatTree, last_seen_id: str) -> MessageBody:
    """Steps back before the last message, and before the user's that it answers. Returns the first of them."""
    messages = _as_last_seen(tree, last_seen_id).messages
    is_exchange = [message.body.role for message in messages[-2:]] == ["user", "assistant"]
    tree.take_back(first := messages[-2 if is_exchange else -1])
    return first.body


def bring_back(tree: ChatTree, message_id: str) -> MessageBody:
    """The turn that was taken back. Returns its first message."""
    chat = tree.read()
    if chat.taken_back_id is None or str(chat.taken_back_id) != message_id:
        raise _changed_elsewhere()
    tree.choose(chat.taken_back_id)
    return tree.read().messages[len(chat.messages)].body


def branch(store: ChatStore, chat_id: str, message_id: str, character: str | None = None) -> str:
    """A new chat with the messages up to this one, and with the same character unless another is given."""
    chat = store.read(chat_id)
    setup = chat.summary.setup
    with store.create(setup if character is None else replace(setup, character=character)) as tree:
        tree.add(None, *(message.body for message in chat.messages[: index_of(chat, message_id) + 1]))
        tree.rename(f"{chat.summary.title or setup.character} (branch)")
        return tree.summary.id


def _as_last_seen(tree: ChatTree, last_seen_id: str) -> SavedChat:
    """So that nobody removes a message that they have not seen."""
    if str((chat := tree.read()).last_id) != last_seen_id:
        raise _changed_elsewhere()
    return chat


def _changed_elsewhere() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "This chat was changed in another tab. Look at it, and try again.")


# MERGED desk: Where chats are worked on: one change at a time for each, and at most one reply being written.


class ChatKey(NamedTuple):
    user: str
    chat_id: str


@dataclass(frozen=True)
class LiveReply:
    message_id: int
    generation: ChatGeneration

    @property
    def body(self) -> MessageBody:
        return self.generation.body


class ChatSessions:
    def __init__(self, database: Database, generations: GenerationTasks) -> None:
        self._database = database
        self._generations = generations
        self._locks: WeakValueDictionary[ChatKey, asyncio.Lock] = WeakValueDictionary()
        self._live: dict[ChatKey, LiveReply] = {}  # One that could not be saved stays, so that it can be copied.

    def store(self, user: str) -> ChatStore:
        return ChatStore(self._database, user)

    async def read(self, key: ChatKey) -> SavedChat:
        return await asyncio.to_thread(self.store(key.user).read, key.chat_id)

    async def draft(self, key: ChatKey) -> ChatDraft:
        def read() -> ChatDraft:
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

    async def snapshot(self, key: ChatKey) -> tuple[SavedChat, LiveReply | None]:
        async with self._lock(key):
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

    def is_generating(self, key: ChatKey) -> bool:
        return key in self._live and not self._live[key].generation.is_done

    @asynccontextmanager
    async def exclusive(self, key: ChatKey) -> AsyncIterator[None]:
        """For a change to the messages. It is refused while a reply is being written."""
        async with self._lock(key):
            self._generations.require_idle(key)
            yield

    def write(self, key: ChatKey, message_id: int, reply: ChatGeneration) -> None:
        kept = reply.prefix

        async def keep(generation: LiveGeneration) -> None:
            nonlocal kept
            if is_last := generation.has_ended:
                await reply.finish()
            if (body := reply.body) != kept:
                await self.change(key, ChatTree.update_message, message_id, body)
                kept = body
            if is_last:
                del self._live[key]

        self._generations.begin(key, reply, keep)
        self._live[key] = LiveReply(message_id, reply)

    async def decide(self, key: ChatKey, call_id: str, decision: Decision) -> None:
        """The key holds the user, so nobody decides on another's call."""
        if key not in self._live:
            raise no_longer_waiting()
        await self._live[key].generation.decide(call_id, decision)

    async def delete(self, key: ChatKey) -> None:
        async with self._lock(key):
            await self._generations.stop(key)
            await asyncio.to_thread(self.store(key.user).delete, key.chat_id)
            self._live.pop(key, None)

    def _lock(self, key: ChatKey) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())
