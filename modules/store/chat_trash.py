"""The chats and the messages that a user has deleted, until they are restored, erased or too old."""

from dataclasses import dataclass

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store.chats import ChatStore, with_descendants

_ITEMS = """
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


@dataclass(frozen=True)
class TrashItem:
    chat_id: str
    title: str | None
    deletion: int | None  # None for a whole chat, which leaves the next two empty.
    num_messages: int
    beginning: str
    deleted_at: float


@dataclass(frozen=True)
class ChatTrash:
    store: ChatStore

    def items(self, limit: int) -> list[TrashItem]:
        """The latest first."""
        with self.store.database.transaction(writes=False) as connection:
            return [TrashItem(*row) for row in connection.execute(_ITEMS, {"user": self.store.user, "limit": limit})]

    def restore_chat(self, chat_id: str) -> None:
        with self.store.database.transaction() as connection:
            query = "UPDATE chats SET deleted_at = NULL WHERE user = ? AND id = ?"
            if not connection.execute(query, (self.store.user, chat_id)).rowcount:
                raise _gone()

    def restore_messages(self, chat_id: str, deletion: int) -> None:
        """They come into view, with any deleted messages that lead to them. What took their place stays a version."""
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
            connection.execute(query, (self.store.user, chat_id))

    def erase_messages(self, chat_id: str, deletion: int) -> None:
        """Messages that followed them and were deleted earlier go too."""
        with self.store.database.transaction() as connection, self.store.open(chat_id):
            query = f"DELETE FROM messages WHERE id IN {with_descendants(_IN_DELETION)}"
            connection.execute(query, {"chat": chat_id, "deletion": deletion})


def _gone() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "That is no longer among the recently deleted.")
