"""From a chat file, ours, text-generation-webui's or SillyTavern's, to a saved chat."""

import json
import re
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from modules.migration.histories import read_history, read_time, rows_of
from modules.migration.tavern_chats import is_tavern_line, read_tavern_chat
from modules.store.chat_export import FORMAT, ChatDocument, Node, from_json
from modules.store.chat_records import ChatSetup, MessageBody
from modules.store.chats import ChatStore, ChatTree
from modules.store.named_files import fit_name
from modules.store.text_files import UnusableFileError, decode_text, reporting_unusable

MAX_CHAT_BYTES = 256 * 2**20  # Images are inside.
MAX_MESSAGES = 50_000  # With all versions.
_MAX_TITLE_CHARACTERS = 60
_ID_FORM = "%Y%m%d-%H-%M-%S"
_GIVEN_BY_PROGRAM = re.compile(r"(.*_)?\d{8}-\d\d-?\d\d-?\d\d.*|(.*_)?persistent(_.*)?|(.* - )?\d{4}-\d+-\d+ ?@\d+h.*")
_VALUE_START = re.compile(r"\S")
_OLD_NAME = re.compile(r"(.+)_persistent|persistent_(.+)|(.+)_\d{8}-\d{6}")


def import_chat(store: ChatStore, file_name: str, data: bytes) -> str:
    """For an upload, which always makes a new chat at the top of the list. Returns its id."""
    with reporting_unusable(file_name):
        document, _ = read_chat(PurePath(file_name).stem, data, time.time())
        if not document.messages:
            raise UnusableFileError("it has no messages. Choose another chat.")
    return save_chat(store, replace(document, updated_at=time.time()))


def read_chat(name: str, data: bytes, changed_at: float) -> tuple[ChatDocument, Sequence[str]]:
    """The chat, and the names of the images and files that it leaves out. `name` is the file's, without its ending."""
    if len(data) > MAX_CHAT_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_CHAT_BYTES >> 20} MiB. Split the chat.")
    name, values = name.encode(errors="replace").decode(), _parse(decode_text(data))
    fields = values[0]
    if len(values) > 1 or is_tavern_line(fields):
        return _from_tavern(name, values, changed_at)
    if isinstance(fields, dict) and fields.get("format") == FORMAT:
        document = from_json(fields)
        _check_length(document.messages)
        return replace(document, title=document.title or _title(name, document.messages)), ()
    _check_length(rows_of(fields))
    history = read_history(fields, read_time(name, _ID_FORM) or changed_at)
    _check_length(history.nodes)
    character = "".join(old.groups("")) if (old := _OLD_NAME.fullmatch(name)) else ""
    character = "" if character == "instruct" else character
    is_greeted = bool(history.nodes) and history.nodes[0].body.role == "assistant"
    setup = ChatSetup("chat", character) if character or is_greeted else ChatSetup()
    return ChatDocument(_title(name, history.nodes), setup, changed_at, history.nodes), history.images


def save_chat(store: ChatStore, document: ChatDocument, origin: str | None = None) -> str:
    with store.create(document.setup, origin) as tree:
        graft(tree, document.messages)
        tree.rename(document.title)
        tree.date(document.updated_at)
        return tree.summary.id


def graft(tree: ChatTree, nodes: Sequence[Node]) -> int:
    """Adds those that the tree lacks, and takes over their chosen versions. Returns how many it added."""
    present: dict[object, deque[int]] = defaultdict(deque)
    for message in tree.every_message():
        present[_identity(message.parent_id, message.body)].append(message.id)
    ids: list[int] = []
    num_added = 0
    for node in nodes:
        parent_id = None if node.parent is None else ids[node.parent]
        twins = present[_identity(parent_id, node.body)]
        num_added += not twins
        ids.append(twins.popleft() if twins else tree.add(parent_id, node.body))
    have_versions = {message.id for message in tree.every_message() if len(message.version_ids) > 1}
    for node, message_id in zip(nodes, ids, strict=True):
        if node.is_chosen and message_id in have_versions:
            tree.choose(message_id)
    return num_added


def _from_tavern(name: str, lines: Sequence[object], changed_at: float) -> tuple[ChatDocument, Sequence[str]]:
    if not is_tavern_line(lines[0]):
        raise UnusableFileError("it is JSON Lines, but not a chat of SillyTavern. Choose another file.")
    chat = read_tavern_chat(lines, changed_at)
    _check_length(chat.nodes)
    setup = ChatSetup("chat", chat.character and fit_name(chat.character))
    return ChatDocument(_title(name, chat.nodes), setup, changed_at, chat.nodes), chat.left_out


def _parse(text: str) -> list[object]:
    """One value, or several in a row. JSON can spell half a character, which SQLite cannot store."""
    if not _VALUE_START.search(text):
        raise UnusableFileError("it is empty, which is not valid JSON. Save the chat again.")
    decoder, values, end = json.JSONDecoder(), list[object](), 0
    try:
        while start := _VALUE_START.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
            _check_length(range(1, len(values)))  # The first may be a header.
        return values
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"it is not valid JSON ({error}). Correct it, or save the chat again.") from error


def _identity(parent_id: int | None, body: MessageBody) -> object:
    return parent_id, body.role, body.content, body.reasoning, body.attachments


def _check_length(messages: Sequence[object]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise UnusableFileError(f"it has more than the limit of {MAX_MESSAGES:,} messages. Split the chat.")


def _title(name: str, nodes: Sequence[Node]) -> str:
    if not _GIVEN_BY_PROGRAM.fullmatch(name):
        return name
    bodies = sorted((node.body for node in nodes if node.is_chosen), key=lambda body: body.role != "user")
    words = next((" ".join(body.content.split()) for body in bodies if body.content.strip()), "")
    return words if len(words) <= _MAX_TITLE_CHARACTERS else f"{words[:_MAX_TITLE_CHARACTERS].rstrip()}…"
