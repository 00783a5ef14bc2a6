"""Reads what a model is to be trained on: a file or a folder of chats or texts, or the user's saved chats."""

import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.users import OWNER
from modules.conversation.attachments import is_document
from modules.conversation.chat import Chat, Message
from modules.conversation.history import merged_by_role
from modules.conversation.participants import Participants, past_messages
from modules.conversation.prompt import render_prompt
from modules.extraction.tables.decoding import TextFile, as_text_file, check_encoding, has_undecoded, replace_undecoded
from modules.extraction.tables.folder import walk_files
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.signatures import is_old_office, is_zip, other_format, read_head
from modules.extraction.tables.table import ReadOptions, Row, Table, column_key, format_names, reporting_read_errors
from modules.store.character import Character
from modules.store.chat_export import FORMAT, ChatDocument, from_json
from modules.store.chat_records import MessageBody
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.store.files import UnusableFileError
from modules.store.paths import UserData
from modules.training.chat_rows import ROW_FORMATS, TEXT_ROWS, BadRowError, RowFormat, read_chat
from modules.training.encoding import target_replies
from modules.training.samples import CountedNotes, Sample

MAX_CHARACTERS = 200_000_000
MAX_SAMPLES = 500_000
_MAX_NAMED_ROWS = 5
_TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_COLUMN_NAME = re.compile(r"[\w-]*( [\w-]+)?")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?", re.IGNORECASE)
_KEY_COLUMNS = tuple(dict.fromkeys(column for row_format in ROW_FORMATS for column in row_format.columns))
# Metadata columns that text corpora often have. Any other column beside `text` is taken for a value to extract.
_METADATA = re.compile(
    r"(.*[_ ])?(id|idx|index|url|file|path|source|title|meta|metadata|timestamp|lang|language|license|split|dump)"
    r"|column \d+|unnamed: \d+"
)
_EMPTY = "Skipped, since there is no reply or text to learn"

_UNFINISHED = "A reply that failed, was stopped or was cut short is read, but not learnt"
_CALLS = "Tool calls are read, but not learnt, since a chat does not save which tools were offered"
PICTURES_NOTE = "A chat is learnt only up to its first picture, since training reads only text"
_CHARACTER = "A chat with a character is learnt in the model's own template, with the character as its system prompt"


class Dataset(NamedTuple):
    samples: list[Sample]
    description: str  # Such as "120 chats in ShareGPT's format".
    notes: list[str]  # What was guessed or skipped.


def read_dataset(path: Path, options: ReadOptions = ReadOptions(), prefers_text: bool = False) -> Dataset:
    """Detects the format. It blocks, so call it outside the event loop.

    With `prefers_text`, a table's `text` column is read whatever other columns it has.
    """
    collector, name = _Collector(options, prefers_text), replace_undecoded(path.name or str(path))
    with reporting_read_errors(name):
        if path.is_dir():
            _read_folder(path, collector)
        elif not _read_file(path, name, collector):
            kind = other_format(read_head(path)) if path.is_file() else "a pipe or a device"
            raise UnusableFileError(f"it is {kind or 'a binary file'}. Save it as text, JSON Lines, CSV or XLSX.")
    return collector.dataset(f"{name} has nothing to learn. Give chats with replies, or some text.")


def saved_chats(data: UserData, user: str = OWNER, chat_ids: Sequence[str] | None = None) -> Dataset:
    """Reads the selected branch of each of the user's chats. A server may be using the database meanwhile."""
    with closing(Database(data.database)) as database:
        return stored_chats(ChatStore(database, user), data.of(user), chat_ids)


def stored_chats(store: ChatStore, own_data: UserData, chat_ids: Sequence[str] | None = None) -> Dataset:
    """Like `saved_chats`, for an open store. `own_data` is the user's folder, which has the characters."""
    collector = _Collector()
    if chat_ids is None:
        chat_ids = [summary.id for summary in reversed(store.search("", MAX_SAMPLES + 1))]
    for chat in map(store.read, dict.fromkeys(chat_ids)):
        participants = Participants.for_display(own_data, chat.summary.setup)
        place = f"the chat {chat.summary.title or 'Untitled'!r}"
        sample, notes = _chat_sample(place, participants, [message.body for message in chat.messages])
        collector.add(sample, "from the Chat tab", notes)
    return collector.dataset("No saved chat has a finished reply to learn. Chat first, or give a file of chats.")


class _Collector:
    """Gathers samples up to the limits, and the bad rows, so that several can be named at once."""

    def __init__(self, options: ReadOptions = ReadOptions(), prefers_text: bool = False) -> None:
        self.options, self.prefers_text = options, prefers_text
        self.remarks: list[str] = []
        self._samples: list[Sample] = []
        self._kinds = Counter[tuple[str, str]]()
        self._notes = CountedNotes()
        self._problems: list[str] = []
        self._num_problems = self._num_characters = 0

    def add(self, sample: Sample, format_name: str = "", notes: Sequence[str] = ()) -> None:
        if not (sample.text.strip() or target_replies(sample.messages)):
            self._notes.add(sample.place, [_EMPTY, *(note for note in notes if note == PICTURES_NOTE)])
            return
        self._samples.append(sample)
        self._kinds["chat" if sample.messages else "text", format_name] += 1
        self._notes.add(sample.place, notes)
        self._num_characters += len(sample.text) + _count_characters([sample.messages, list(map(vars, sample.tools))])
        if len(self._samples) > MAX_SAMPLES or self._num_characters > MAX_CHARACTERS:
            limit = f"{MAX_SAMPLES:,} samples and {MAX_CHARACTERS:,} characters"
            message = f"At {sample.place}, the data passes the limit of {limit}. Train on a part of it."
            raise GramaryeError(ErrorCode.TOO_LARGE, message)

    def refuse(self, place: str, problem: str) -> None:
        self._num_problems += 1
        if len(self._problems) < _MAX_NAMED_ROWS:
            self._problems.append(f"{place}: {problem}")

    def dataset(self, if_empty: str) -> Dataset:
        if self._problems:
            num_more = self._num_problems - len(self._problems)
            lines = self._problems + [f"{num_more:,} more cannot be used either."] * bool(num_more)
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "\n".join(lines))
        if not self._samples:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, if_empty)
        kinds = (f"{count:,} {noun}{'s' * (count != 1)} {name}".strip() for (noun, name), count in self._kinds.items())
        return Dataset(self._samples, " and ".join(kinds), self.remarks + self._notes.sentences())


def _read_folder(folder: Path, collector: _Collector) -> None:
    skipped: list[str] = []
    names = list(walk_files(folder, skipped))
    has_tables = any(name.lower().endswith(_TABLE_SUFFIXES) for name in names)
    for name in names:
        with reporting_read_errors(shown := replace_undecoded(name)):
            if (has_tables and _ABOUT_THE_DATA.fullmatch(name)) or not _read_file(folder / name, shown, collector):
                skipped.append(name)
    if skipped:
        collector.remarks.append(f"Skipped as hidden, linked or no data: {format_names(skipped)}.")


def _read_file(path: Path, name: str, collector: _Collector) -> bool:
    """False if the file is neither a table, a document nor text."""
    if not stat.S_ISREG(path.stat().st_mode):
        return False
    head, options = read_head(path), collector.options
    encoding = check_encoding(options.encoding) if options.encoding else None
    if path.suffix.lower() not in _TABLE_SUFFIXES and not is_document(path.name, head):
        if (
            is_zip(head)
            or is_old_office(head)
            or other_format(head)
            or not (file := as_text_file(path, head, encoding))
        ):
            return False
        is_laid_out = replace(options, encoding=None) != ReadOptions()
        if not (is_laid_out or _starts_as_table(head.decode(file.encoding, "replace").lstrip("\ufeff"))):
            _read_text(file, name, collector)
            return True
    _read_table(open_table(path, _KEY_COLUMNS, options), name, collector)
    return True


def _starts_as_table(start: str) -> bool:
    """Whether the text starts like JSON or a table's header, since spreadsheets save tables as .txt too."""
    names = {column_key(name).strip('"') for name in re.split("[\t,;]", re.split("[\r\n]", start)[0])}
    is_header = all(map(_COLUMN_NAME.fullmatch, names))
    return bool(_JSON_START.match(start)) or (
        is_header and len(names) > 1 and _format_of(names) not in (None, TEXT_ROWS)
    )


def _read_text(file: TextFile, name: str, collector: _Collector) -> None:
    try:
        with file.open() as stream:
            text = stream.read(MAX_CHARACTERS + 2).lstrip("\ufeff").rstrip("\x1a\0")
    except UnicodeError as error:
        raise UnusableFileError(f"it is cut off, or it is not {file.encoding}. Save it as UTF-8.") from error
    if has_undecoded(text):
        number = next(number for number, line in enumerate(text.split("\n"), 1) if has_undecoded(line))
        collector.refuse(f"{name}, line {number}", f"It has bytes that are not {file.encoding}. Save it as UTF-8.")
    else:
        guess = f"The encoding was guessed to be {file.encoding}. If that is wrong, save the file as UTF-8"
        collector.add(Sample(name, [], [], text), notes=[guess] * file.is_guessed)


def _read_table(table: Table, name: str, collector: _Collector) -> None:
    table = table.without_pictures()
    keys = list(map(column_key, table.columns))
    collector.remarks += [f"{name}: {note}" for note in table.notes]
    if {"role", "content"} <= set(keys) or {"from", "value"} <= set(keys):
        _read_message_rows(table, keys, name, collector)
        return
    row_format = (_text_format if collector.prefers_text else _checked_format)(keys, table.columns)
    for row in table.rows():
        place = name if row.place == table.name else f"{name}, {row.place}"
        fields = dict(zip(keys, row.values.values(), strict=False))
        collector.remarks += [f"{place}: {row.warning}"] * (bool(row.warning) and row.place == table.name)
        try:
            _check_readable(row)
            if fields.get("format") == FORMAT:
                sample, notes = _exported_sample(name, from_json(fields))
                collector.add(sample, "that Gramarye exported", notes)
            else:
                collector.add(row_format.read(place, fields), row_format.name)
        except BadRowError as error:
            collector.refuse(place, str(error))


def _read_message_rows(table: Table, keys: Sequence[str], name: str, collector: _Collector) -> None:
    """The whole table is one chat."""
    if any(key.endswith("id") and key not in ("id", "tool_call_id") for key in keys):
        raise UnusableFileError(
            'its rows are single messages of several chats. Give a row {"messages": [...]} to each.'
        )
    rows = list(table.rows())
    for row in rows:
        if row.problem:
            collector.refuse(f"{name}, {row.place}", row.problem)
            return
    try:
        collector.add(read_chat(name, [dict(zip(keys, row.values.values(), strict=False)) for row in rows], {}))
    except BadRowError as error:
        collector.refuse(name, str(error))


def _check_readable(row: Row) -> None:
    if row.problem:
        raise BadRowError(row.problem)


def _format_of(keys: set[str]) -> RowFormat | None:
    return next((row_format for row_format in ROW_FORMATS if keys.issuperset(row_format.columns)), None)


def _text_format(keys: Sequence[str], columns: Sequence[str]) -> RowFormat:
    if (row_format := TEXT_ROWS if "text" in keys else _format_of(set(keys))) is None:
        raise UnusableFileError(f"its columns are {format_names(columns)}. Name the one with the texts text.")
    return row_format


def _checked_format(keys: Sequence[str], columns: Sequence[str]) -> RowFormat:
    row_format = _format_of(set(keys))
    if row_format is None:
        raise UnusableFileError(
            f"its columns are {format_names(columns)}. If these are extraction examples, add --schema. Otherwise name "
            "them prompt and completion, instruction and output, messages, conversations, or text."
        )
    others = [name for key, name in zip(keys, columns, strict=True) if key != "text" and not _METADATA.fullmatch(key)]
    if row_format is TEXT_ROWS and others:
        raise UnusableFileError(
            f"it has {format_names(others)} beside the text, like extraction examples. Add --schema to teach the "
            "model to extract them. To learn the texts themselves, remove the other columns."
        )
    return row_format


def _count_characters(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return len(str(value))


def _chat_sample(place: str, participants: Participants, history: Sequence[MessageBody]) -> tuple[Sample, list[str]]:
    """A chat of the Chat tab as a sample. Only the replies that ended well are learnt, and notes name the others."""
    # Training omits pictures, and a reply to an unseen picture would teach the model to make things up.
    has_pictures, history = any(body.pictures for body in history), list(takewhile(lambda b: not b.pictures, history))
    chat = participants.chat(history, None, {})
    num_shown = sum(message["role"] != "system" for message in chat.messages)  # A greeting may have been dropped.
    messages = [message for body in history for message in _weighted(body)]
    system = _system_prompt(chat)
    messages = [{"role": "system", "content": system}] * bool(system) + messages[len(messages) - num_shown :]
    findings = {
        _UNFINISHED: not all(map(_ended_well, history)),
        _CALLS: any(body.steps for body in history),
        PICTURES_NOTE: has_pictures,
        _CHARACTER: participants.character is not None,
    }
    return Sample(place, merged_by_role(messages), []), [note for note, is_found in findings.items() if is_found]


def _exported_sample(place: str, document: ChatDocument) -> tuple[Sample, list[str]]:
    """An exported chat's selected branch as a sample. The export has only the character's name, not its card."""
    history, parent, setup = [], None, document.setup
    for index, node in enumerate(document.messages):
        if node.parent == parent and node.is_chosen:
            history.append(node.body)
            parent = index
    character = Character(setup.character) if setup.character and setup.mode != "instruct" else None
    return _chat_sample(place, Participants(setup, character), history)


def _weighted(body: MessageBody) -> list[Message]:
    messages = past_messages(body)
    if body.role == "user":
        return messages
    unlearnt = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]
    if not (body.content and _ended_well(body)):
        return unlearnt
    # The reasoning of all tool-call rounds is saved as one text, so it cannot be attributed to the last reply.
    thought = {"reasoning_content": body.reasoning.strip()} if body.reasoning.strip() and not body.steps else {}
    return [*unlearnt[:-1], {**messages[-1], **thought}]


def _ended_well(body: MessageBody) -> bool:
    """Whether a reply finished normally. One that the user wrote or edited has no `facts`, and counts as finished."""
    if (facts := body.facts) is None:
        return True
    return facts.state == "finished" and not (
        facts.reached_limit or facts.was_steered or facts.constraint == "incomplete"
    )


def _system_prompt(chat: Chat) -> str:
    system = [message for message in chat.messages if message["role"] == "system"]
    if chat.persona is None:
        return str(system[0]["content"]) if system else ""
    # Renders a transcript with no turns. The lorebook is left out, since its entries change with each turn.
    persona = replace(chat.persona, command=None, lorebook=None)
    return render_prompt(ChatFormat(), Chat(system, persona=persona)).text.removesuffix(f"{persona.bot_name}:").strip()
