"""One user's chats in the database, and their trash.

A chat is a tree of messages. Editing or regenerating a message adds a sibling, so that nothing is overwritten.
"""

import json
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Literal

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store import message_index
from modules.store.chat_pictures import PictureStore
from modules.store.chat_records import (
    ChatDraft,
    ChatSetup,
    ChatSummary,
    MessageBody,
    SavedChat,
    SavedMessage,
)
from modules.store.database import Database
from modules.store.message_rows import MessageRow, attachments_of, message_of, updatable_columns

MAX_TITLE_CHARACTERS = 200
KEPT_DAYS = 30  # How long deleted items and unused chats are kept.

_CHATS = "SELECT * FROM chats WHERE user = :user AND deleted_at IS NULL"
_IS_USED = "(title IS NOT NULL OR is_pinned OR id IN (SELECT chat_id FROM drafts))"
_LISTED = f"{_CHATS} AND {_IS_USED} ORDER BY is_pinned DESC, updated_at DESC"
_IS_EXPIRED = "deletion IS NOT NULL AND deleted_at < :before AND chat_id IN (SELECT id FROM chats WHERE user = :user)"
_TRASH_ITEMS = """
    SELECT id, title, NULL, 0, '', deleted_at FROM chats WHERE user = :user AND deleted_at IS NOT NULL
    UNION ALL
    SELECT chat_id, title, deletion, count, (SELECT substr(content, 1, 200) FROM messages WHERE id = first_id), at
    FROM chats JOIN (
        SELECT chat_id, deletion, count(*) AS count, min(id) AS first_id, max(deleted_at) AS at
        FROM messages WHERE deletion IS NOT NULL GROUP BY chat_id, deletion
    ) ON chat_id = id WHERE user = :user AND deleted_at IS NULL
    ORDER BY 6 DESC LIMIT :limit
"""
_IN_DELETION = "chat_id = :chat AND deletion = :deletion"
_PATH_TO_DELETION = f"""
    WITH RECURSIVE path(id) AS (
        SELECT min(id) FROM messages WHERE {_IN_DELETION}
        UNION SELECT parent_id FROM messages JOIN path USING (id)
    ) SELECT id, deletion FROM messages JOIN path USING (id)
"""


class ChatTree:
    """The messages of one chat. It is valid only inside the transaction that opened it."""

    def __init__(self, connection: sqlite3.Connection, summary: ChatSummary, pictures: PictureStore) -> None:
        self._connection = connection
        self.summary = summary
        self.pictures = pictures

    def read(self) -> SavedChat:
        """Returns the path of selected versions, which is what the user sees."""
        children, chosen_at = self.structure()
        query = "SELECT id FROM messages WHERE chat_id = ? AND is_taken_back"
        taken_back = {row["id"] for row in self._connection.execute(query, (self.summary.id,))}
        path: list[int] = []
        next_id = max(children[None], key=chosen_at.__getitem__, default=None)
        while next_id is not None and next_id not in taken_back:
            path.append(next_id)
            next_id = max(children[next_id], key=chosen_at.__getitem__, default=None)
        return SavedChat(self.summary, self._read_messages(path, children), next_id)

    def messages(self, ids: Sequence[int]) -> list[SavedMessage]:
        """`ids` must belong to this chat, but need not be selected versions."""
        return self._read_messages(ids, self.structure()[0])

    def all_messages(self) -> list[SavedMessage]:
        children, _ = self.structure()
        query = "SELECT * FROM messages WHERE chat_id = ? AND deletion IS NULL ORDER BY id"
        return [message_of(row, children) for row in self._connection.execute(query, (self.summary.id,))]

    def add(self, parent_id: int | None, *bodies: MessageBody) -> int:
        """Adds each message as the selected child of the one before it. Returns the id of the last."""
        with self.adding() as add:
            for body in bodies:
                parent_id = add(parent_id, MessageRow(body))
        return parent_id or 0

    @contextmanager
    def adding(self) -> Iterator[Callable[[int | None, MessageRow], int]]:
        """Yields a function that adds a message as a parent's selected child, for bulk inserts.

        The block may do nothing else, since the search index and the revision are updated only at its end.
        """
        texts: dict[int, str] = {}

        def add(parent_id: int | None, row: MessageRow) -> int:
            cursor = self._connection.execute(
                "INSERT INTO messages (chat_id, parent_id, chosen_at, role, created_at, facts, content, reasoning,"
                " steps, visible_html, attachments, index_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (self.summary.id, parent_id, self.summary.revision + len(texts) + 1, *row.columns),
            )
            texts[message_id := cursor.lastrowid or 0] = row.searchable
            self.pictures.add_uses(self.summary.id, message_id, row.pictures)
            return message_id

        yield add
        message_index.add(self._connection, texts)
        self._update(replace(self.summary, revision=self.summary.revision + len(texts)))

    def update_message(self, message_id: int, body: MessageBody) -> None:
        """Saves the progress of a reply that is being generated. Call `add_uses` for any new pictures first."""
        query = (
            "UPDATE messages SET facts = ?, content = ?, reasoning = ?, steps = ?, visible_html = ?"
            " WHERE id = ? AND chat_id = ?"
        )
        self._connection.execute(query, (*updatable_columns(body), message_id, self.summary.id))
        self._next_revision()

    def choose(self, message_id: int) -> None:
        """Selects this version of a message."""
        query = "UPDATE messages SET chosen_at = ?, is_taken_back = 0 WHERE id = ? AND chat_id = ?"
        self._connection.execute(query, (self._next_revision(), message_id, self.summary.id))

    def take_back(self, message: SavedMessage) -> None:
        """Hides the message and all after it, until it is selected again or gets another version."""
        query = "UPDATE messages SET is_taken_back = 1 WHERE id = ? AND chat_id = ?"
        self._connection.execute(query, (message.id, self.summary.id))
        self._next_revision()

    def remove(self, message: SavedMessage) -> int:
        """Moves the message and its descendants to the trash. Returns the deletion number, which restores them."""
        deletion = self._next_revision()
        self._connection.execute(
            "UPDATE messages SET deletion = :deletion, deleted_at = :now"
            f" WHERE deletion IS NULL AND id IN {_with_descendants('id = :id AND chat_id = :chat')}",
            {"deletion": deletion, "now": time.time(), "id": message.id, "chat": self.summary.id},
        )
        return deletion

    def erase(self, message: SavedMessage) -> None:
        """Deletes a message permanently, unless it has children. Use it only for one that holds no user's work."""
        self._connection.execute(
            "DELETE FROM messages WHERE id = :id AND chat_id = :chat"
            " AND NOT EXISTS (SELECT 1 FROM messages WHERE parent_id = :id)",
            {"id": message.id, "chat": self.summary.id},
        )
        self._next_revision()

    def draft(self) -> ChatDraft:
        row = self._connection.execute("SELECT * FROM drafts WHERE chat_id = ?", (self.summary.id,)).fetchone()
        return ChatDraft(row["text"], attachments_of(row)) if row else ChatDraft()

    def save_draft(self, draft: ChatDraft) -> None:
        if draft == ChatDraft():
            self._connection.execute("DELETE FROM drafts WHERE chat_id = ?", (self.summary.id,))
        else:
            values = (self.summary.id, draft.text, json.dumps(list(map(asdict, draft.attachments))))
            self._connection.execute("REPLACE INTO drafts VALUES (?, ?, ?)", values)
        self.pictures.set_draft_uses(self.summary.id, draft.pictures)

    def rename(self, title: str) -> None:
        self._update(replace(self.summary, title=" ".join(title.split())[:MAX_TITLE_CHARACTERS] or "Untitled"))

    def set_setup(self, setup: ChatSetup) -> None:
        self._update(replace(self.summary, setup=setup))

    def set_updated_at(self, updated_at: float) -> None:
        """Sets the time by which the list of chats is sorted."""
        self._update(replace(self.summary, updated_at=updated_at))

    def _read_messages(self, ids: Sequence[int], children: dict[int | None, list[int]]) -> list[SavedMessage]:
        query = "SELECT * FROM messages WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
        return [message_of(row, children) for row in self._connection.execute(query, (json.dumps(ids),))]

    def _next_revision(self) -> int:
        self._update(replace(self.summary, revision=self.summary.revision + 1))
        return self.summary.revision

    def _update(self, summary: ChatSummary) -> None:
        self.summary = summary
        values = (summary.title, json.dumps(asdict(summary.setup)), summary.updated_at, summary.revision, summary.id)
        query = "UPDATE chats SET title = ?, setup = ?, updated_at = ?, revision = ? WHERE id = ?"
        self._connection.execute(query, values)

    def structure(self) -> tuple[dict[int | None, list[int]], dict[int, int]]:
        """Returns the children of each message, and the revision at which each message was last selected."""
        children: dict[int | None, list[int]] = defaultdict(list)
        chosen_at = {}
        query = "SELECT id, parent_id, chosen_at FROM messages WHERE chat_id = ? AND deletion IS NULL ORDER BY id"
        for message_id, parent_id, revision in self._connection.execute(query, (self.summary.id,)):
            children[parent_id].append(message_id)
            chosen_at[message_id] = revision
        return children, chosen_at


@dataclass(frozen=True)
class ChatStore:
    """The chats of one user."""

    database: Database
    user: str

    @property
    def pictures(self) -> PictureStore:
        return PictureStore(self.database, self.user)

    @contextmanager
    def create(self, setup: ChatSetup, origin: str | None = None) -> Iterator[ChatTree]:
        """`origin` identifies the source of an imported chat."""
        summary = ChatSummary(secrets.token_hex(12), None, setup, now := time.time(), 0)
        with self.database.transaction() as connection:
            _erase_expired(connection, self.user, before=now - KEPT_DAYS * 86400)
            query = "UPDATE chats SET origin = NULL WHERE user = ? AND origin = ? AND deleted_at IS NOT NULL"
            connection.execute(query, (self.user, origin))
            connection.execute(
                "INSERT INTO chats (id, user, setup, origin, created_at, updated_at) VALUES (?, ?, ?, ?, ?, ?)",
                (summary.id, self.user, json.dumps(asdict(setup)), origin, now, now),
            )
            yield ChatTree(connection, summary, self.pictures)

    @contextmanager
    def open(self, chat_id: str, *, writes: bool = True) -> Iterator[ChatTree]:
        with self.database.transaction(writes=writes) as connection:
            if (summary := self.find(chat_id)) is None:
                raise GramaryeError(ErrorCode.NOT_FOUND, "This chat has been deleted. Restore it, or start a new one.")
            yield ChatTree(connection, summary, self.pictures)

    def read(self, chat_id: str) -> SavedChat:
        with self.open(chat_id, writes=False) as tree:
            return tree.read()

    def find(self, chat_id: str) -> ChatSummary | None:
        return next(iter(self._select(f"{_CHATS} AND id = :id", id=chat_id)), None)

    def find_imported(self, origin: str) -> ChatSummary | None:
        return next(iter(self._select(f"{_CHATS} AND origin = :origin", origin=origin)), None)

    def search(self, words: str, limit: int) -> list[ChatSummary]:
        """Returns the chats that have each of the words somewhere: the pinned ones, and then the newest."""
        with self.database.transaction(writes=False) as connection:
            search = message_index.WordSearch(connection, words)
            found = (
                row
                for row in connection.execute(_LISTED, {"user": self.user}).fetchall()
                if not words or search.matches(row["id"], *_texts_beside_messages(connection, row))
            )
            return _summaries(islice(found, limit))

    def rename_speaker(self, role: Literal["character", "persona"], old: str, new: str) -> list[ChatSummary]:
        """Updates the chats of a renamed character or persona, deleted ones too, and returns them."""
        query = "SELECT * FROM chats WHERE user = :user AND json_extract(setup, '$.' || :role) = :old"
        with self.database.transaction() as connection:
            trees = [ChatTree(connection, chat, self.pictures) for chat in self._select(query, role=role, old=old)]
            for tree in trees:
                setup = tree.summary.setup
                tree.set_setup(replace(setup, character=new) if role == "character" else replace(setup, persona=new))
                # A chat that began without a message is titled after its character.
                if role == "character" and (title := tree.summary.title or "").replace(" (branch)", "") == old:
                    tree.rename(title.replace(old, new, 1))
        return [tree.summary for tree in trees]

    def pin(self, chat_id: str, is_pinned: bool) -> None:
        with self.database.transaction() as connection, self.open(chat_id):
            connection.execute("UPDATE chats SET is_pinned = ? WHERE id = ?", (is_pinned, chat_id))

    def delete(self, chat_id: str) -> None:
        """Moves the chat to the trash."""
        with self.database.transaction() as connection:
            query = "UPDATE chats SET deleted_at = ? WHERE user = ? AND id = ? AND deleted_at IS NULL"
            connection.execute(query, (time.time(), self.user, chat_id))

    def _select(self, query: str, **values: object) -> list[ChatSummary]:
        with self.database.transaction(writes=False) as connection:
            return _summaries(connection.execute(query, {"user": self.user, **values}))


@dataclass(frozen=True)
class TrashItem:
    chat_id: str
    title: str | None
    deletion: int | None  # The number that `ChatTree.remove` returned. None for a whole chat.
    num_messages: int
    beginning: str
    deleted_at: float


@dataclass(frozen=True)
class ChatTrash:
    """A user's deleted chats and messages, until they are restored, erased or expire."""

    store: ChatStore

    def items(self, limit: int) -> list[TrashItem]:
        """Returns the deleted items, newest first."""
        with self.store.database.transaction(writes=False) as connection:
            return [
                TrashItem(*row) for row in connection.execute(_TRASH_ITEMS, {"user": self.store.user, "limit": limit})
            ]

    def restore_chat(self, chat_id: str) -> None:
        with self.store.database.transaction() as connection:
            query = "UPDATE chats SET deleted_at = NULL WHERE user = ? AND id = ?"
            if not connection.execute(query, (self.store.user, chat_id)).rowcount:
                raise _gone()

    def restore_messages(self, chat_id: str, deletion: int) -> None:
        """Restores and selects the messages and any deleted ancestors. Newer siblings stay as other versions."""
        with self.store.database.transaction() as connection, self.store.open(chat_id) as tree:
            path = connection.execute(_PATH_TO_DELETION, {"chat": chat_id, "deletion": deletion}).fetchall()
            if not path:
                raise _gone()
            connection.executemany(
                f"UPDATE messages SET deletion = NULL, deleted_at = NULL WHERE {_IN_DELETION}",
                [{"chat": chat_id, "deletion": number} for number in {row["deletion"] for row in path} - {None}],
            )
            for row in path:
                tree.choose(row["id"])

    def erase_chat(self, chat_id: str) -> None:
        with self.store.database.transaction() as connection:
            query = "DELETE FROM chats WHERE user = ? AND id = ? AND deleted_at IS NOT NULL"
            if connection.execute(query, (self.store.user, chat_id)).rowcount:
                message_index.purge(connection)

    def erase_messages(self, chat_id: str, deletion: int) -> None:
        """Also erases their descendants that were deleted earlier."""
        with self.store.database.transaction() as connection, self.store.open(chat_id):
            query = f"DELETE FROM messages WHERE id IN {_with_descendants(_IN_DELETION)}"
            if connection.execute(query, {"chat": chat_id, "deletion": deletion}).rowcount:
                message_index.purge(connection)


def _erase_expired(connection: sqlite3.Connection, user: str, before: float) -> None:
    values = {"user": user, "before": before}
    connection.execute(f"DELETE FROM chats WHERE user = :user AND NOT {_IS_USED} AND updated_at < :before", values)
    chats = connection.execute("DELETE FROM chats WHERE user = :user AND deleted_at < :before", values)
    messages = connection.execute(f"DELETE FROM messages WHERE id IN {_with_descendants(_IS_EXPIRED)}", values)
    if chats.rowcount or messages.rowcount:
        message_index.purge(connection)


def _texts_beside_messages(connection: sqlite3.Connection, chat: sqlite3.Row) -> list[str]:
    """A chat's other searchable texts. The system prompt is left out: new chats inherit it, so all would match."""
    texts = [chat["title"] or "", json.loads(chat["setup"]).get("character", "")]
    if draft := connection.execute("SELECT * FROM drafts WHERE chat_id = ?", (chat["id"],)).fetchone():
        texts += [draft["text"], *(text for file in attachments_of(draft) for text in (file.name, file.text))]
    return texts


def _with_descendants(condition: str) -> str:
    """Returns a subquery for the ids of the messages that meet `condition`, and of all their descendants."""
    return f"""(
        WITH RECURSIVE found(id) AS (
            SELECT id FROM messages WHERE {condition}
            UNION SELECT m.id FROM messages m JOIN found ON m.parent_id = found.id
        ) SELECT id FROM found
    )"""


def _summaries(rows: Iterable[sqlite3.Row]) -> list[ChatSummary]:
    return [
        ChatSummary(
            row["id"],
            row["title"],
            ChatSetup(**json.loads(row["setup"])),
            row["updated_at"],
            row["revision"],
            is_pinned=bool(row["is_pinned"]),
        )
        for row in rows
    ]


def _gone() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "That is no longer among the recently deleted.")
