"""The SQLite database that holds chats, their pictures and preferences: its migrations, transactions and metering."""

import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.store import message_index
from modules.store.quota import charged_quota

# A file's format version is the number of migrations applied to it. Never change a released one; append instead.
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
        "ALTER TABLE messages ADD COLUMN deletion INTEGER",  # Shared by messages that were deleted together.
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
    (
        # SQLite reads a row's columns in order, so the large one comes last.
        """CREATE TABLE pictures (
            id INTEGER PRIMARY KEY,
            user TEXT NOT NULL,
            digest TEXT NOT NULL,
            width INTEGER NOT NULL,
            height INTEGER NOT NULL,
            thumbnail BLOB NOT NULL,
            data BLOB NOT NULL,
            UNIQUE (user, digest)
        )""",
        # A row with no message_id belongs to the chat's draft.
        """CREATE TABLE picture_uses (
            chat_id TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
            message_id INTEGER REFERENCES messages ON DELETE CASCADE,
            picture_id INTEGER NOT NULL REFERENCES pictures
        )""",
        "CREATE INDEX picture_uses_by_chat ON picture_uses (chat_id, message_id)",
        "CREATE INDEX picture_uses_by_message ON picture_uses (message_id)",
        "CREATE INDEX picture_uses_by_picture ON picture_uses (picture_id)",
        """CREATE TRIGGER erase_unused_picture AFTER DELETE ON picture_uses BEGIN
            DELETE FROM pictures WHERE id = old.picture_id
            AND NOT EXISTS (SELECT 1 FROM picture_uses WHERE picture_id = old.picture_id);
        END""",
    ),
    (
        "ALTER TABLE chats ADD COLUMN is_pinned INTEGER NOT NULL DEFAULT 0",
        # The message's estimated size in message_index.
        "ALTER TABLE messages ADD COLUMN index_bytes INTEGER NOT NULL DEFAULT 0",
        """CREATE VIRTUAL TABLE message_index USING fts5 (
            text, content = '', detail = none, columnsize = 0, tokenize = 'trigram case_sensitive 1'
        )""",
        """INSERT INTO message_index (rowid, text)
            SELECT id, searchable(CAST(content AS BLOB), CAST(reasoning AS BLOB), attachments, steps) FROM messages""",
        """UPDATE messages SET index_bytes =
            index_size(searchable(CAST(content AS BLOB), CAST(reasoning AS BLOB), attachments, steps))""",
    ),
)

MAX_VALUE_CHARACTERS = 4_000_000
_BUSY_SECONDS = 10
# A flat charge for a row's numeric columns and index entries, so that marking a row as deleted uses no quota.
_ROW_BYTES = 200
_TABLES = """SELECT name FROM sqlite_master
    WHERE type = 'table' AND name NOT LIKE 'sqlite%' AND name NOT LIKE 'message_index%'"""
_USER_FILTER_BY_COLUMN = {"user": "user = ?", "chat_id": "chat_id IN (SELECT id FROM chats WHERE user = ?)"}


class Database:
    """Opens the file at first use, so that a damaged one does not stop the server. Calls block, so use a thread."""

    def __init__(self, path: Path, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
        self._path = path
        self._migrations = migrations
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """A nested transaction joins the outer one."""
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

    def erase_user(self, user: str) -> None:
        """Rows in tables without a `user` column are deleted with their chats, by cascade."""
        with self.transaction() as connection:
            for table, columns in _columns_by_table(connection).items():
                if "user" in columns:
                    connection.execute(f"DELETE FROM {table} WHERE user = ?", (user,))
            message_index.purge(connection)

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _open(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < (3, 34):  # The search index needs its trigram tokenizer.
            cause = f"this Python has SQLite {sqlite3.sqlite_version}. Install a Python with SQLite 3.34 or newer"
            raise self._unusable(cause)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._checked_version(connection)  # Refuses a newer format before anything is written.
            connection.row_factory = sqlite3.Row
            message_index.add_functions(connection)
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            self._migrate(connection)
            message_index.add_triggers(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for version in range(self._checked_version(connection), len(self._migrations)):
                for statement in self._migrations[version]:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version + 1}")

    def _checked_version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            known = len(self._migrations)
            raise self._unusable(f"its format version is {version}, and this release reads {known}. Update Gramarye")
        return version

    def _unusable(self, cause: str) -> GramaryeError:
        return GramaryeError(ErrorCode.INVALID_PARAMETER, f"{self._path} cannot be used: {cause}.")


class MeteredDatabase(Database):
    """Charges each transaction's growth to the current guest's quota.

    Temporary triggers report the change in size of every row, so that no query has to do its own accounting.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._growth: Counter[str] = Counter()  # By table, in the current transaction.
        self._is_metering = False

    @contextmanager
    def transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        with super().transaction(writes=writes) as connection:
            if not writes or self._is_metering or (quota := charged_quota()) is None:
                yield connection
                return
            quota.row_bytes()
            self._growth.clear()
            self._is_metering = True
            try:
                yield connection
            finally:
                self._is_metering = False
            # The web UI needs a new chat when it opens and when the open chat is deleted, even at the limit.
            quota.charge_rows(self._growth.total(), may_overdraw=self._growth["chats"] > 0)

    def bytes_of(self, user: str) -> int:
        total = 0
        with self.transaction(writes=False) as connection:
            for table, columns in _columns_by_table(connection).items():
                [condition, *_] = (
                    condition for column, condition in _USER_FILTER_BY_COLUMN.items() if column in columns
                )
                query = f"SELECT total({_row_size_sql(table, columns)}) FROM {table} WHERE {condition}"
                total += int(connection.execute(query, (user,)).fetchone()[0])
        return total

    def _open(self) -> sqlite3.Connection:
        connection = super()._open()
        connection.create_function("grow", 2, lambda table, num_bytes: self._growth.update({table: num_bytes}))
        connection.execute("PRAGMA recursive_triggers = ON")  # Otherwise REPLACE fires no DELETE trigger.
        for table, columns in _columns_by_table(connection).items():
            new, old = _row_size_sql("new", columns), _row_size_sql("old", columns)
            for event, growth in (("INSERT", new), ("UPDATE", f"{new} - {old}"), ("DELETE", f"-{old}")):
                connection.execute(
                    f"CREATE TEMP TRIGGER meter_{table}_{event} AFTER {event} ON {table}"
                    f" BEGIN SELECT grow('{table}', {growth}); END"
                )
        return connection


@dataclass(frozen=True)
class Preferences:
    """One user's settings in the web UI, as JSON values by name."""

    database: Database
    user: str

    def read(self) -> dict[str, Any]:
        with self.database.transaction(writes=False) as connection:
            rows = connection.execute("SELECT name, value FROM preferences WHERE user = ?", (self.user,))
            return {name: json.loads(value) for name, value in rows}

    def write(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if len(str(value)) > MAX_VALUE_CHARACTERS:
                message = f"{name} was not saved: it has more than {MAX_VALUE_CHARACTERS:,} characters. Shorten it."
                raise GramaryeError(ErrorCode.TOO_LARGE, message)
        rows = [(self.user, name, json.dumps(value)) for name, value in values.items()]
        with self.database.transaction() as connection:
            connection.executemany("REPLACE INTO preferences VALUES (?, ?, ?)", rows)


def _columns_by_table(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """Returns only the columns that hold text or bytes, or the size of the row's entries in the search index."""
    query = "SELECT name FROM pragma_table_info(?) WHERE type NOT IN ('INTEGER', 'REAL') OR name = 'index_bytes'"
    tables = [row["name"] for row in connection.execute(_TABLES)]
    return {table: [row["name"] for row in connection.execute(query, (table,))] for table in tables}


def _row_size_sql(row: str, columns: list[str]) -> str:
    lengths = (
        f"{row}.{column}" if column == "index_bytes" else f'coalesce(length(CAST({row}."{column}" AS BLOB)), 0)'
        for column in columns
    )
    return f"({' + '.join([str(_ROW_BYTES), *lengths])})"
