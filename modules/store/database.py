"""The SQLite file that holds chats and preferences, and its migrations."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from modules.contracts.errors import ErrorCode, GramaryeError

# A file's format version is the number of these that it has had. Released ones never change; add to the end.
MIGRATIONS = (
    (
        """CREATE TABLE chats (
            id TEXT PRIMARY KEY,
            user TEXT NOT NULL,
            title TEXT,
            setup TEXT NOT NULL,
            origin TEXT,
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            revision INTEGER NOT NULL DEFAULT 0,
            UNIQUE (user, origin)
        )""",
        "CREATE INDEX chats_by_age ON chats (user, updated_at)",
        """CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
            parent_id INTEGER REFERENCES messages,
            chosen_at INTEGER NOT NULL,
            role TEXT NOT NULL,
            created_at REAL NOT NULL,
            facts TEXT,
            content TEXT NOT NULL,
            reasoning TEXT NOT NULL,
            attachments TEXT NOT NULL,
            steps TEXT NOT NULL,
            visible_html TEXT NOT NULL
        )""",
        "CREATE INDEX messages_by_chat ON messages (chat_id)",
        "CREATE INDEX messages_by_parent ON messages (parent_id)",
        """CREATE TABLE preferences (
            user TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (user, name)
        )""",
    ),
    (
        "ALTER TABLE chats ADD COLUMN deleted_at REAL",
        "ALTER TABLE messages ADD COLUMN is_taken_back INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE messages ADD COLUMN deletion INTEGER",  # The same for all that were deleted together.
        "ALTER TABLE messages ADD COLUMN deleted_at REAL",
        "CREATE INDEX deleted_messages ON messages (chat_id, deletion, deleted_at) WHERE deletion IS NOT NULL",
        """CREATE TABLE drafts (
            chat_id TEXT PRIMARY KEY REFERENCES chats ON DELETE CASCADE, text TEXT NOT NULL, attachments TEXT NOT NULL
        )""",
        # Unsent attachments were a preference of the user. They become the draft of a new chat.
        """INSERT INTO chats (id, user, setup, origin, created_at, updated_at)
            SELECT lower(hex(randomblob(12))), user, '{}', name, strftime('%s'), strftime('%s') FROM preferences
            WHERE name = 'attached_files' AND json_array_length(value)""",
        """INSERT INTO drafts SELECT id, '', value FROM chats JOIN preferences USING (user)
            WHERE name = 'attached_files' AND origin = name""",
        "DELETE FROM preferences WHERE name = 'attached_files'",
    ),
)
_BUSY_SECONDS = 10


class Database:
    """Opens at first use, so that a damaged file costs the chats and not the server. Calls block: use a thread."""

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
        self._path = path
        self._migrations = migrations
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """One that is begun inside another is part of it."""
        with self._lock:
            try:
                connection = self._connection = self._connection or self._open()
                if connection.in_transaction:
                    yield connection
                    return
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                    yield connection
            except (sqlite3.Error, OSError) as error:
                raise self._unusable(f"{error}. Check the disk; if the file is damaged, move it away") from error

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._version(connection)  # Before the first write.
            connection.row_factory = sqlite3.Row
            connection.create_function("casefold", 1, str.casefold, deterministic=True)
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for version in range(self._version(connection), len(self._migrations)):
                for statement in self._migrations[version]:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version + 1}")

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            known = len(self._migrations)
            raise self._unusable(f"its format version is {version}, and this release reads {known}. Update Gramarye")
        return version

    def _unusable(self, cause: str) -> GramaryeError:
        return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{self._path} cannot be used: {cause}.")
