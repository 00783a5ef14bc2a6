"""The changes that a user makes to a chat's tree. None of them overwrites a message."""

import textwrap
import time
from dataclasses import replace

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.chat_records import MessageBody, SavedChat
from modules.store.chats import ChatStore, ChatTree
from modules.webui.chat.cast import Cast

MAX_MESSAGE_CHARACTERS = 1_000_000
_TITLE_CHARACTERS = 60


def checked_text(text: str) -> str:
    if len(text) > MAX_MESSAGE_CHARACTERS:
        message = f"A message may have at most {MAX_MESSAGE_CHARACTERS:,} characters. Shorten it."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    return text


def place_of(chat: SavedChat, message_id: str) -> int:
    for index, message in enumerate(chat.messages):
        if str(message.id) == message_id:
            return index
    raise _changed_elsewhere()


def greet(tree: ChatTree, cast: Cast) -> None:
    """Gives a chat that has not been used yet its greetings, as versions of the first message."""
    if tree.summary.title is not None:
        return
    for message in tree.every_message():
        tree.erase(message)
    if ids := [tree.add(None, MessageBody("assistant", text)) for text in cast.greetings]:
        tree.choose(ids[0])


def take_up(tree: ChatTree, body: MessageBody) -> None:
    """Brings the chat to the top of the list, and names it after the first thing that is said."""
    if tree.summary.title is None:
        text = " ".join([body.content[:200], *(file.name for file in body.attachments)])
        tree.rename(next(iter(textwrap.wrap(text, _TITLE_CHARACTERS)), tree.summary.setup.character))
    tree.date(time.time())


def append(tree: ChatTree, parent_id: int | None, *bodies: MessageBody) -> int:
    take_up(tree, bodies[0])
    return tree.add(parent_id, *bodies)


def edit(tree: ChatTree, message_id: str, text: str) -> None:
    """The new version is followed by copies of the later messages, so that each version reads whole."""
    chat = tree.read()
    old, *later = chat.messages[place_of(chat, message_id) :]
    edited = replace(old.body, content=checked_text(text), facts=None, visible_html="", created_at=time.time())
    append(tree, old.parent_id, edited, *(message.body for message in later))


def swipe(tree: ChatTree, message_id: str, step: int) -> None:
    chat = tree.read()
    message = chat.messages[place_of(chat, message_id)]
    versions = message.version_ids
    tree.choose(versions[(versions.index(message.id) + step) % len(versions)])


def delete(tree: ChatTree, message_id: str, last_seen_id: str) -> int:
    chat = _as_last_seen(tree, last_seen_id)
    return tree.remove(chat.messages[place_of(chat, message_id)])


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
        tree.add(None, *(message.body for message in chat.messages[: place_of(chat, message_id) + 1]))
        tree.rename(f"{chat.summary.title or setup.character} (branch)")
        return tree.summary.id


def _as_last_seen(tree: ChatTree, last_seen_id: str) -> SavedChat:
    """So that nobody removes a message that they have not seen."""
    if str((chat := tree.read()).last_id) != last_seen_id:
        raise _changed_elsewhere()
    return chat


def _changed_elsewhere() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "This chat was changed in another tab. Look at it, and try again.")
