"""The pictures of a user's chats in the database. Each is stored once, and erased with the last thing that uses it."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.pictures import Picture
from modules.store.chat_records import SavedPicture
from modules.store.database import Database

_BY_DIGEST = "FROM pictures WHERE user = ? AND digest = ?"


@dataclass(frozen=True)
class PreparedPicture:
    """A checked picture, ready to be stored."""

    picture: Picture
    thumbnail: bytes = field(repr=False)

    def saved_as(self, name: str, page: int | None = None) -> SavedPicture:
        return SavedPicture(self.picture.digest, name, self.picture.width, self.picture.height, page)


@dataclass(frozen=True)
class PictureStore:
    """One user's pictures. Another user's are never found, whatever their digest."""

    database: Database
    user: str

    def read(self, digest: str) -> Picture:
        return Picture(*self._row("data, width, height", digest))

    def thumbnail(self, digest: str) -> bytes:
        return bytes(self._row("thumbnail", digest)[0])

    def find(self, digest: str) -> PreparedPicture | None:
        with self.database.transaction(writes=False) as connection:
            if connection.execute(f"SELECT 1 {_BY_DIGEST}", (self.user, digest)).fetchone() is None:
                return None
            return PreparedPicture(self.read(digest), self.thumbnail(digest))

    def put(self, pictures: Iterable[PreparedPicture]) -> None:
        """Call it in the transaction that records the pictures' uses, since a picture without a use is never erased."""
        with self.database.transaction() as connection:
            for each in pictures:
                picture = each.picture
                connection.execute(
                    "INSERT OR IGNORE INTO pictures (user, digest, width, height, thumbnail, data)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    (self.user, picture.digest, picture.width, picture.height, each.thumbnail, picture.data),
                )

    def add_uses(self, chat_id: str, message_id: int | None, pictures: Iterable[SavedPicture]) -> None:
        """Records that a message has these pictures, or the chat's draft if `message_id` is None."""
        for picture in pictures:
            with self.database.transaction() as connection:
                connection.execute(
                    "INSERT INTO picture_uses SELECT :chat, :message, :picture EXCEPT"
                    " SELECT * FROM picture_uses WHERE chat_id = :chat AND message_id IS :message",
                    {"chat": chat_id, "message": message_id, "picture": self._row("id", picture.digest)[0]},
                )

    def set_draft_uses(self, chat_id: str, pictures: Sequence[SavedPicture]) -> None:
        with self.database.transaction() as connection:
            self.add_uses(chat_id, None, pictures)
            connection.execute(
                "DELETE FROM picture_uses WHERE chat_id = ? AND message_id IS NULL"
                " AND (SELECT digest FROM pictures WHERE id = picture_id) NOT IN (SELECT value FROM json_each(?))",
                (chat_id, json.dumps([picture.digest for picture in pictures])),
            )

    def _row(self, columns: str, digest: str) -> sqlite3.Row:
        with self.database.transaction(writes=False) as connection:
            row: sqlite3.Row | None = connection.execute(
                f"SELECT {columns} {_BY_DIGEST}", (self.user, digest)
            ).fetchone()
        if row is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That picture is not stored here. Attach it again.")
        return row
