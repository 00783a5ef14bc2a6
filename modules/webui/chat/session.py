"""Chat sessions: they serialize the changes to each chat and run at most one generation in it.

The functions below ChatSessions are the edits that a user can make to a chat's message tree. None of them overwrites a
message.
"""

import asyncio
import textwrap
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.participants import Participants
from modules.isolation.sandbox import Sandbox
from modules.serving.generator import Generator
from modules.serving.host import ModelHost
from modules.store.chat_records import ChatDraft, ChatSummary, MessageBody, SavedChat
from modules.store.chats import ChatStore, ChatTree
from modules.store.database import Database
from modules.webui.chat.generation import ChatGeneration, Decision, no_longer_waiting
from modules.webui.chat.model import ChatModel
from modules.webui.chat.pictures import ChatPictures
from modules.webui.generation import GenerationTasks, LiveGeneration

MAX_MESSAGE_CHARACTERS = 1_000_000
_TITLE_CHARACTERS = 60
_POLL_SECONDS = 0.01

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ChatKey(NamedTuple):
    user: str
    chat_id: str


@dataclass(frozen=True)
class ActiveReply:
    """A generation in progress, and the saved message that it fills."""

    message_id: int
    generation: ChatGeneration


class ChatSessions:
    """All users' chats, with a lock and the active generation for each."""

    def __init__(
        self, database: Database, generations: GenerationTasks, generator: Generator, host: ModelHost, sandbox: Sandbox
    ) -> None:
        self._database = database
        self._generations = generations
        self._generator = generator
        self._host = host
        self._sandbox = sandbox
        self._locks: WeakValueDictionary[ChatKey, asyncio.Lock] = WeakValueDictionary()
        # A reply that could not be saved stays here, so that the user can still copy it.
        self._active: dict[ChatKey, ActiveReply] = {}

    def store(self, user: str) -> ChatStore:
        return ChatStore(self._database, user)

    def model(self, name: str = "") -> ChatModel:
        return ChatModel(self._host, name)

    async def model_of(self, key: ChatKey) -> ChatModel:
        summary = await self.find(key)
        return self.model(summary.setup.model if summary else "")

    def pictures(self, user: str, model: ChatModel | None = None) -> ChatPictures:
        return ChatPictures(self.store(user), self._generator, model or self.model(), self._sandbox)

    async def read(self, key: ChatKey) -> SavedChat:
        return await asyncio.to_thread(self.store(key.user).read, key.chat_id)

    async def draft(self, key: ChatKey) -> ChatDraft:
        def read() -> ChatDraft:
            with self.store(key.user).open(key.chat_id, writes=False) as tree:
                return tree.draft()

        return await asyncio.to_thread(read)

    async def find(self, key: ChatKey) -> ChatSummary | None:
        return await asyncio.to_thread(self.store(key.user).find, key.chat_id)

    async def wait_for_generation(self, key: ChatKey, seconds: float) -> None:
        """Lets a browser that has just sent a message get the reply's first tokens before Gradio's event returns."""
        deadline = time.monotonic() + seconds
        while key not in self._active and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def snapshot(self, key: ChatKey) -> tuple[SavedChat, ActiveReply | None]:
        async with self._lock(key):
            # `active` is read before the chat, or a reply that ends in between would look cut off.
            active = self._active.get(key)
            return await self.read(key), active

    async def change(
        self,
        key: ChatKey,
        operation: Callable[Concatenate[ChatTree, Parameters], Result],
        *arguments: Parameters.args,
        **keywords: Parameters.kwargs,
    ) -> Result:
        """Runs `operation` on the chat's tree in a thread, as one transaction."""

        def run() -> Result:
            with self.store(key.user).open(key.chat_id) as tree:
                return operation(tree, *arguments, **keywords)

        return await asyncio.to_thread(run)

    def is_generating(self, key: ChatKey) -> bool:
        return key in self._active and not self._active[key].generation.is_done

    @asynccontextmanager
    async def exclusive(self, key: ChatKey) -> AsyncIterator[None]:
        """Locks the chat for a change to its messages. Raises if a reply is being generated."""
        async with self._lock(key):
            self._generations.require_idle(key)
            yield

    def start_generation(self, key: ChatKey, message_id: int, reply: ChatGeneration) -> None:
        """Generates into the saved message, which is updated as the text grows."""
        saved = reply.prefix

        async def save(generation: LiveGeneration) -> None:
            nonlocal saved
            if is_last := generation.has_ended:
                await reply.apply_output_hooks()
            if (body := reply.body) != saved:
                await self.change(key, _save_reply, message_id, body, reply.facts.model * reply.has_written)
                saved = body
            if is_last:
                del self._active[key]

        self._generations.start(key, reply, save)
        self._active[key] = ActiveReply(message_id, reply)

    async def decide(self, key: ChatKey, call_id: str, decision: Decision) -> None:
        """Approves or refuses a tool call. The key includes the user, so nobody decides on another user's call."""
        if key not in self._active:
            raise no_longer_waiting()
        await self._active[key].generation.decide(call_id, decision)

    async def delete(self, key: ChatKey) -> None:
        async with self._lock(key):
            await self._generations.stop(key)
            await asyncio.to_thread(self.store(key.user).delete, key.chat_id)
            self._active.pop(key, None)

    def _lock(self, key: ChatKey) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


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
    """Gives an unused chat the character's greetings, as versions of its first message."""
    if tree.summary.title is not None:
        return
    for message in tree.all_messages():
        tree.erase(message)
    if ids := [tree.add(None, MessageBody("assistant", text)) for text in participants.greetings]:
        tree.choose(ids[0])


def touch(tree: ChatTree, body: MessageBody) -> None:
    """Moves the chat to the top of the list, and titles it after `body` if it has no title yet."""
    if tree.summary.title is None:
        text = " ".join([body.content[:200], *(file.name for file in body.attachments)])
        tree.rename(next(iter(textwrap.wrap(text, _TITLE_CHARACTERS)), tree.summary.setup.character))
    tree.set_updated_at(time.time())


def set_model(tree: ChatTree, name: str) -> None:
    tree.set_setup(replace(tree.summary.setup, model=name))


def append(tree: ChatTree, parent_id: int | None, *bodies: MessageBody) -> int:
    touch(tree, bodies[0])
    return tree.add(parent_id, *bodies)


def edit(tree: ChatTree, message_id: str, text: str) -> None:
    """Adds a new version of the message, with copies of the later messages, so that each version is a whole chat."""
    chat = tree.read()
    old, *later = chat.messages[index_of(chat, message_id) :]
    edited = replace(old.body, content=checked_text(text), facts=None, visible_html="", created_at=time.time())
    append(tree, old.parent_id, edited, *(message.body for message in later))


def swipe(tree: ChatTree, message_id: str, step: int) -> None:
    """Switches to the message's next or previous version."""
    chat = tree.read()
    message = chat.messages[index_of(chat, message_id)]
    versions = message.version_ids
    tree.choose(versions[(versions.index(message.id) + step) % len(versions)])


def choose_version(tree: ChatTree, message_id: str, version_id: str) -> int:
    """Returns the id of the message that the versions follow, or 0 if they begin the chat."""
    chat = tree.read()
    message = chat.messages[index_of(chat, message_id)]
    if version_id not in map(str, message.version_ids):
        raise _changed_elsewhere()
    tree.choose(int(version_id))
    return message.parent_id or 0


def delete(tree: ChatTree, message_id: str, last_seen_id: str) -> int:
    chat = _read_if_unchanged(tree, last_seen_id)
    return tree.remove(chat.messages[index_of(chat, message_id)])


def take_back(tree: ChatTree, last_seen_id: str) -> MessageBody:
    """Hides the last message, and the user's message that it answers. Returns the first of those."""
    messages = _read_if_unchanged(tree, last_seen_id).messages
    is_exchange = [message.body.role for message in messages[-2:]] == ["user", "assistant"]
    tree.take_back(first := messages[-2 if is_exchange else -1])
    return first.body


def bring_back(tree: ChatTree, message_id: str) -> MessageBody:
    """Undoes `take_back`. Returns the first of the restored messages."""
    chat = tree.read()
    if chat.taken_back_id is None or str(chat.taken_back_id) != message_id:
        raise _changed_elsewhere()
    tree.choose(chat.taken_back_id)
    return tree.read().messages[len(chat.messages)].body


def branch(store: ChatStore, chat_id: str, message_id: str, character: str | None = None) -> str:
    """Copies the messages up to this one into a new chat, with another character if one is given. Returns its id."""
    chat = store.read(chat_id)
    setup = chat.summary.setup
    with store.create(setup if character is None else replace(setup, character=character)) as tree:
        tree.add(None, *(message.body for message in chat.messages[: index_of(chat, message_id) + 1]))
        tree.rename(f"{chat.summary.title or setup.character} (branch)")
        return tree.summary.id


def _save_reply(tree: ChatTree, message_id: int, body: MessageBody, writer: str) -> None:
    """Saves the reply. If the chat has no model yet, the first model that writes in it becomes its model."""
    tree.update_message(message_id, body)
    if writer and not (tree.summary.setup.model or (body.facts and body.facts.has_own_model)):
        set_model(tree, writer)


def _read_if_unchanged(tree: ChatTree, last_seen_id: str) -> SavedChat:
    """Refuses if the chat has changed, so that nobody removes a message that they have not seen."""
    if str((chat := tree.read()).last_id) != last_seen_id:
        raise _changed_elsewhere()
    return chat


def _changed_elsewhere() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "This chat was changed in another tab. Look at it, and try again.")
