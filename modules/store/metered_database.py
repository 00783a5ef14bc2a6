"""The database, with each transaction's growth charged to the guest for whom it runs."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modules.store.database import Database
from modules.store.quota import charged_quota

_ROW_BYTES = 200  # For its numbers and index entries. Marking a row as deleted thus takes no room.
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
_OF_USER = {"user": "user = ?", "chat_id": "chat_id IN (SELECT id FROM chats WHERE user = ?)"}  # By column.


class MeteredDatabase(Database):
    """Triggers that live only in the connection report each row's change, whatever the table and the query."""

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
            # The page makes a new chat when it opens, and when the open one is deleted.
            quota.charge_rows(self._growth.total(), may_overdraw=self._growth["chats"] > 0)

    def bytes_of(self, user: str) -> int:
        total = 0
        with self.transaction(writes=False) as connection:
            for table, columns in _columns_by_table(connection).items():
                [condition, *_] = (condition for column, condition in _OF_USER.items() if column in columns)
                query = f"SELECT total({_size(table, columns)}) FROM {table} WHERE {condition}"
                total += int(connection.execute(query, (user,)).fetchone()[0])
        return total

    def _open(self) -> sqlite3.Connection:
        connection = super()._open()
        connection.create_function("grow", 2, lambda table, num_bytes: self._growth.update({table: num_bytes}))
        connection.execute("PRAGMA recursive_triggers = ON")  # Or REPLACE would not report the row that it removes.
        for table, columns in _columns_by_table(connection).items():
            new, old = _size("new", columns), _size("old", columns)
            for event, growth in (("INSERT", new), ("UPDATE", f"{new} - {old}"), ("DELETE", f"-{old}")):
                connection.execute(
                    f"CREATE TEMP TRIGGER meter_{table}_{event} AFTER {event} ON {table}"
                    f" BEGIN SELECT grow('{table}', {growth}); END"
                )
        return connection


def _columns_by_table(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """The columns that hold text or bytes."""
    query = "SELECT name FROM pragma_table_info(?) WHERE type NOT IN ('INTEGER', 'REAL')"
    tables = [row["name"] for row in connection.execute(_TABLES)]
    return {table: [row["name"] for row in connection.execute(query, (table,))] for table in tables}


def _size(row: str, columns: list[str]) -> str:
    lengths = (f'coalesce(length(CAST({row}."{column}" AS BLOB)), 0)' for column in columns)
    return f"({' + '.join([str(_ROW_BYTES), *lengths])})"
