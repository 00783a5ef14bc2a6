"""The full-text index of the messages: what is searched, how it is folded, and which messages hold a word.

The index is an FTS5 table of trigrams, so it finds parts of words, and scripts without spaces. It keeps neither the
text nor positions, which makes it small: it names the messages that may hold a word, and those are then read.
"""

import json
import re
import sqlite3
import unicodedata
from collections.abc import Collection, Mapping

from modules.contracts.errors import ErrorCode, GramaryeError

MAX_QUERY_CHARACTERS = 1000
_COUNTED_AT_ONCE = 2**16
# The accents of Latin, Greek and Cyrillic, and the vowel points of Hebrew and Arabic, which people leave out.
_ACCENTS = re.compile(r"[\u0300-\u036f\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652]")
# Unicode does not decompose these letters. NUL is replaced since SQLite would end the text there.
_PLAIN_FORMS = (*zip("øłđħ\u0131\u2019\0", "oldhi' ", strict=True), ("æ", "ae"), ("œ", "oe"))

# Cast to blobs, since an SQL function receives a text only up to its first NUL.
_PARTS = "CAST({0}.content AS BLOB), CAST({0}.reasoning AS BLOB), {0}.attachments, {0}.steps"
_TEXT = f"searchable({_PARTS})"
_ADD = f"""INSERT INTO message_index (rowid, text) VALUES (new.id, {_TEXT.format("new")});
    UPDATE messages SET index_bytes = index_size({_TEXT.format("new")}) WHERE id = new.id;"""
_REMOVE = f"INSERT INTO message_index (message_index, rowid, text) VALUES ('delete', old.id, {_TEXT.format('old')});"
_TRIGGERS = {
    "index_changed_message": f"UPDATE OF content, reasoning, attachments, steps ON messages BEGIN {_REMOVE} {_ADD} END",
    "unindex_message": f"DELETE ON messages BEGIN {_REMOVE} END",
}


def add_functions(connection: sqlite3.Connection) -> None:
    """For the triggers, and for the migration that fills the index."""
    connection.create_function("searchable", 4, searchable, deterministic=True)
    connection.create_function("index_size", 1, index_size, deterministic=True)


def add_triggers(connection: sqlite3.Connection) -> None:
    """The triggers are temporary, so that a program without our SQL functions can still work on the file."""
    for name, definition in _TRIGGERS.items():
        connection.execute(f"CREATE TEMP TRIGGER {name} AFTER {definition}")


def add(connection: sqlite3.Connection, texts: Mapping[int, str]) -> None:
    """Indexes new messages, from their `searchable` texts by id.

    A trigger would be slow: FTS5 writes out a segment, and merges older ones, at each statement that has a trigger.
    """
    connection.executemany("INSERT INTO message_index (rowid, text) VALUES (?, ?)", texts.items())


def purge(connection: sqlite3.Connection) -> None:
    """FTS5 only marks an entry as deleted. This rewrites the index, so that erased words leave the file."""
    connection.execute("INSERT INTO message_index (message_index) VALUES ('optimize')")


class WordSearch:
    """Tells which chats have every word of a query. It is valid only inside the transaction that made it."""

    def __init__(self, connection: sqlite3.Connection, query: str) -> None:
        if len(query) > MAX_QUERY_CHARACTERS:
            message = f"A search may have at most {MAX_QUERY_CHARACTERS:,} characters. Shorten it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)
        self._connection = connection
        self._words = set(_fold(query).split())
        # A word of one or two characters has no trigram, so any message may hold it.
        self._candidates = {word: self._look_up(word) for word in self._words if len(word) >= 3}

    def matches(self, chat_id: str, *other_texts: str) -> bool:
        """Each word may be in any of `other_texts`, or in any version of any message."""
        if not (missing := _absent(self._words, _fold(" ".join(other_texts)))):
            return True
        ids = [row["id"] for row in self._connection.execute("SELECT id FROM messages WHERE chat_id = ?", (chat_id,))]
        if any(self._candidates[word].isdisjoint(ids) for word in missing & self._candidates.keys()):
            return False
        query = f"SELECT {_TEXT.format('messages')} FROM messages WHERE id = ? AND deletion IS NULL"
        for message_id in ids:
            if any(word not in self._candidates or message_id in self._candidates[word] for word in missing):
                row = self._connection.execute(query, (message_id,)).fetchone()
                if row and not (missing := _absent(missing, row[0])):
                    return True
        return False

    def _look_up(self, word: str) -> set[int]:
        """The ids of the messages that may hold the word. Trigrams are quoted, so FTS5 sees no operators in them."""
        terms = " ".join('"' + trigram.replace('"', '""') + '"' for trigram in _trigrams(word))
        return {row[0] for row in self._connection.execute("SELECT rowid FROM message_index(?)", (terms,))}


def _absent(words: Collection[str], text: str) -> set[str]:
    return {word for word in words if word not in text}


def _fold(text: str) -> str:
    """Removes the differences of case, accents and width. A change here needs a migration that rebuilds the index."""
    if text.isascii():
        return text.lower().replace("\0", " ")
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()).casefold())
    for letter, plain in _PLAIN_FORMS:
        text = text.replace(letter, plain)
    return unicodedata.normalize("NFC", text).encode(errors="replace").decode()


def searchable(content: bytes | None, reasoning: bytes | None, attachments: str, steps: str) -> str:
    """The text to index for a message: its distinct words, folded."""
    texts = [(text or b"").decode(errors="replace") for text in (content, reasoning)]
    texts += [file[key] for file in json.loads(attachments) for key in ("name", "text")]
    for step in json.loads(steps):
        texts += [step["text"], *(call[key] for call in step["calls"] for key in ("arguments", "result"))]
    words = dict.fromkeys(" ".join(texts).split())
    return _fold(" ".join(words))


def _trigrams(text: str) -> set[str]:
    return {text[start : start + 3] for start in range(len(text) - 2)}


def index_size(text: str) -> int:
    """Estimates the text's size in the index, for the quota: from 1 byte per trigram in ASCII to 13 in Chinese."""
    chunks = {text[start : start + _COUNTED_AT_ONCE] for start in range(0, len(text), _COUNTED_AT_ONCE)}
    return sum(2 * len("".join(trigrams).encode()) - 5 * len(trigrams) for trigrams in map(_trigrams, chunks))
