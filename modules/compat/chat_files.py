"""Imports a chat file that Gramarye, text-generation-webui or SillyTavern saved."""

import json
import re
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import zip_longest
from pathlib import PurePath
from typing import NamedTuple

from modules.conversation.reasoning import split_reasoning
from modules.conversation.roleplay import fill_names
from modules.store.chat_export import FORMAT, ChatDocument, ChatNode, from_json
from modules.store.chat_pictures import PreparedPicture
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ReplyMetadata, Role, SavedPicture
from modules.store.chats import ChatStore, ChatTree
from modules.store.files import UnusableFileError, decode_text, reporting_unusable
from modules.store.message_rows import MessageRow
from modules.store.named_files import safe_file_name

MAX_CHAT_BYTES = 256 * 2**20  # Chat files embed their images.
MAX_MESSAGES = 50_000  # Counting every version.
_MAX_TITLE_CHARACTERS = 60
_FORMAT_HINT = "Choose a chat that Gramarye or text-generation-webui saved as JSON, or SillyTavern as JSONL."
_VALUE_START = re.compile(r"\S")
_GENERATED_NAME = re.compile(r"(.*_)?\d{8}-\d\d-?\d\d-?\d\d.*|(.*_)?persistent(_.*)?|(.* - )?\d{4}-\d+-\d+ ?@\d+h.*")

_GREETING_MARK = "<|BEGIN-VISIBLE-CHAT|>"
_NAME_WITH_CHARACTER = re.compile(r"(.+)_persistent|persistent_(.+)|(.+)_\d{8}-\d{6}")
_FILE_NAME_TIME_FORMAT = "%Y%m%d-%H-%M-%S"
_HISTORY_TIME_FORMAT = "%b %d, %Y %H:%M"
_TAVERN_TIME_FORMATS = (
    "%B %d, %Y %I:%M%p",
    "%Y-%m-%dT%H:%M:%S.%f%z",
    "%Y-%m-%d@%Hh%Mm%Ss",
    "%Y-%m-%d @%Hh %Mm %Ss %fms",
)
_MAX_MILLISECONDS = 1000 * 2**34

_Fields = dict[str, object]


def read_upload(file_name: str, data: bytes) -> ChatDocument:
    """The chat is dated now, which puts it at the top of the list."""
    with reporting_unusable(file_name):
        document, _ = read_chat(PurePath(file_name).stem, data, time.time())
        if not document.messages:
            raise UnusableFileError("it has no messages. Choose another chat.")
    return replace(document, updated_at=time.time())


def save_upload(store: ChatStore, document: ChatDocument, pictures: Mapping[str, PreparedPicture]) -> str:
    """Returns the new chat's id. `pictures` maps each digest in the document to the validated picture."""

    def checked(picture: SavedPicture) -> SavedPicture:
        return pictures[picture.digest].saved_as(picture.name, picture.page)

    nodes = [replace(node, body=node.body.with_each_picture(checked)) for node in document.messages]
    return save_chat(store, replace(document, messages=nodes), pictures=pictures.values())


def read_chat(name: str, data: bytes, changed_at: float) -> tuple[ChatDocument, Sequence[str]]:
    """Returns the chat, and the names of the images and files that were left out. `name` is the file's stem."""
    if len(data) > MAX_CHAT_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_CHAT_BYTES >> 20} MiB. Split the chat.")
    name, values = name.encode(errors="replace").decode(), _parse_json_values(decode_text(data).text)
    fields = values[0]
    if len(values) > 1 or _is_tavern_line(fields):
        return _from_tavern(name, values, changed_at)
    if isinstance(fields, dict) and fields.get("format") == FORMAT:
        document = from_json(fields)
        _check_length(document.messages)
        return replace(document, title=document.title or _title(name, document.messages)), ()
    _check_length(_history_rows(fields))
    history = _read_history(fields, _parse_time(name, _FILE_NAME_TIME_FORMAT) or changed_at)
    _check_length(history.nodes)
    character = "".join(old.groups("")) if (old := _NAME_WITH_CHARACTER.fullmatch(name)) else ""
    character = "" if character == "instruct" else character
    is_greeted = bool(history.nodes) and history.nodes[0].body.role == "assistant"
    setup = ChatSetup("chat", character) if character or is_greeted else ChatSetup()
    return ChatDocument(_title(name, history.nodes), setup, changed_at, history.nodes), history.images


def save_chat(
    store: ChatStore, document: ChatDocument, origin: str | None = None, pictures: Iterable[PreparedPicture] = ()
) -> str:
    rows = [MessageRow(node.body) for node in document.messages]
    with store.create(document.setup, origin) as tree:
        tree.pictures.put(pictures)
        merge_messages(tree, document.messages, rows)
        tree.rename(document.title)
        tree.set_updated_at(document.updated_at)
        return tree.summary.id


def merge_messages(tree: ChatTree, nodes: Sequence[ChatNode], rows: Sequence[MessageRow] = ()) -> int:
    """Adds the messages that the tree lacks, and selects the same versions. Returns how many were added.

    `rows` are the database rows for `nodes`, if the caller has built them in advance.
    """
    present: dict[object, deque[int]] = defaultdict(deque)
    for message in tree.all_messages():
        present[_identity(message.parent_id, message.body)].append(message.id)
    ids: list[int] = []
    num_added = 0
    with tree.adding() as add:
        for node, row in zip_longest(nodes, rows):
            parent_id = None if node.parent is None else ids[node.parent]
            matching = present[_identity(parent_id, node.body)]
            num_added += not matching
            ids.append(matching.popleft() if matching else add(parent_id, row or MessageRow(node.body)))
    have_versions = {each for versions in tree.structure()[0].values() if len(versions) > 1 for each in versions}
    for node, message_id in zip(nodes, ids, strict=True):
        if node.is_chosen and message_id in have_versions:
            tree.choose(message_id)
    return num_added


def _identity(parent_id: int | None, body: MessageBody) -> object:
    return parent_id, body.role, body.content, body.reasoning, body.attachments


def _parse_json_values(text: str) -> list[object]:
    """Parses one JSON value or several in a row. Lone surrogates are replaced, since SQLite cannot store them."""
    if not _VALUE_START.search(text):
        raise UnusableFileError("it is empty, which is not valid JSON. Save the chat again.")
    decoder, values, end = json.JSONDecoder(), list[object](), 0
    try:
        while start := _VALUE_START.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
            _check_length(range(1, len(values)))  # The first value may be a header, so it is not counted.
        return values
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"it is not valid JSON ({error}). Correct it, or save the chat again.") from error


def _check_length(messages: Sequence[object]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise UnusableFileError(f"it has more than the limit of {MAX_MESSAGES:,} messages. Split the chat.")


def _title(name: str, nodes: Sequence[ChatNode]) -> str:
    if not _GENERATED_NAME.fullmatch(name):
        return name
    bodies = sorted((node.body for node in nodes if node.is_chosen), key=lambda body: body.role != "user")
    words = next((" ".join(body.content.split()) for body in bodies if body.content.strip()), "")
    return words if len(words) <= _MAX_TITLE_CHARACTERS else f"{words[:_MAX_TITLE_CHARACTERS].rstrip()}…"


@dataclass
class _HistoryBuilder:
    """Builds a message tree from text-generation-webui's history, whose rows pair a user's text with a reply."""

    time: float  # The last timestamp seen, for messages that have none.
    nodes: list[ChatNode] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # The names of the images that were left out.
    _last: int | None = None
    _steps: list[str] = field(default_factory=list)  # Tool calls and results, held for the reply that follows them.
    _warnings: list[str] = field(default_factory=list)

    def add_row(self, row: Sequence[object], user_metadata: _Fields, reply_metadata: _Fields) -> None:
        question, reply, result, extra = [*row, None, None][:4]
        if question != _GREETING_MARK and (
            question or user_metadata.get("attachments") or user_metadata.get("versions")
        ):
            self.finish()
            self._add("user", str(question or ""), user_metadata)
        self._steps += _tool_steps([extra, {"role": "tool", "content": result}])
        if reply and _as_map(extra).get("tool_calls"):  # The final answer comes in a later row.
            self._steps.append(str(reply))
        elif reply or reply_metadata.get("versions") or reply_metadata.get("tool_sequence"):
            self._add("assistant", str(reply or ""), reply_metadata)

    def finish(self) -> None:
        if self._steps:
            self._add("assistant", "", {})

    def _add(self, role: Role, text: str, metadata: _Fields) -> None:
        versions, current = _versions(text, metadata)
        attachments, parent = self._attachments(metadata), self._last
        for index, version in enumerate(versions):
            self.time = (
                _parse_time(version.get("timestamp") or metadata.get("timestamp"), _HISTORY_TIME_FORMAT) or self.time
            )
            if role == "user":
                body = MessageBody(role, str(version["content"]), "", attachments, None, self.time)
            else:  # The message's own fields describe its current version.
                body = self._reply(metadata | version if index == current else version, attachments)
            if index == current:
                self._last = len(self.nodes)
            self.nodes.append(ChatNode(parent, index == current, body))
        if role == "assistant":
            self._steps, self._warnings = [], []

    def _reply(self, version: _Fields, attachments: tuple[Attachment, ...]) -> MessageBody:
        """Tool use goes into the reasoning, since the tools themselves are not imported."""
        thought, answer = split_reasoning(str(version["content"]))
        reasoning = "\n\n".join(filter(None, [*self._steps, *_tool_steps(version.get("tool_sequence")), thought]))
        model = str(version.get("model_name") or "")
        facts = ReplyMetadata(model=model, warnings=tuple(self._warnings)) if model or self._warnings else None
        return MessageBody("assistant", answer, reasoning, attachments, facts, self.time)

    def _attachments(self, metadata: _Fields) -> tuple[Attachment, ...]:
        attachments = []
        for item in _maps_in(metadata.get("attachments")):
            name, content = str(item.get("name") or "attachment"), str(item.get("content") or "")
            if item.get("type") == "image":
                self.images.append(name)
                self._warnings.append(f"The image {name} was not imported.")
            else:
                attachments.append(Attachment(name, f"{item['url']}\n\n{content}" if item.get("url") else content))
        return tuple(attachments)


def _read_history(document: object, started_at: float) -> _HistoryBuilder:
    history, metadata = _HistoryBuilder(started_at), _as_map(_as_map(document).get("metadata"))
    for index, row in enumerate(_history_rows(document)):
        history.add_row(row, _as_map(metadata.get(f"user_{index}")), _as_map(metadata.get(f"assistant_{index}")))
    history.finish()
    return history


def _history_rows(document: object) -> list[list[object]]:
    """Returns the internal rows, which the model saw. The visible rows are HTML."""
    rows = _as_map(document).get("internal", _as_map(document).get("data"))
    if not isinstance(rows, list):
        raise UnusableFileError(f"it holds no chat. {_FORMAT_HINT}")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) < 2 or not all(isinstance(side, str | None) for side in row[:2]):
            raise UnusableFileError(f"its row {number} is not a pair of texts. {_FORMAT_HINT}")
    return rows


def _versions(text: str, metadata: _Fields) -> tuple[list[_Fields], int]:
    """Returns a message's versions and the index of the current one.

    The row's text wins over the metadata, which is not always updated when a reply is continued or replaced.
    """
    versions = [version for version in _maps_in(metadata.get("versions")) if isinstance(version.get("content"), str)]
    index = metadata.get("current_version_index")
    if isinstance(index, int) and 0 <= index < len(versions):
        saved = str(versions[index]["content"])
        if text.startswith(saved) or not text:
            versions[index] = versions[index] | {"content": text or saved}
            return versions, index
    contents = [version["content"] for version in versions]
    return (versions, contents.index(text)) if text in contents else ([*versions, {"content": text}], len(versions))


def _tool_steps(sequence: object) -> list[str]:
    """Returns each tool call and each result as a line of text."""
    steps = []
    for item in _maps_in(sequence):
        if content := item.get("content"):
            steps.append(f"Tool result: {_as_text(content)}" if item.get("role") == "tool" else _as_text(content))
        for call in _maps_in(item.get("tool_calls")):
            function = _as_map(call.get("function")) or call
            steps.append(f"Tool call: {function.get('name')}({_as_text(function.get('arguments', ''))})")
    return steps


class _TavernChat(NamedTuple):
    character: str  # Empty for a group.
    nodes: Sequence[ChatNode]
    left_out: Sequence[str]  # The names of pictures and files that the chat only links to.


def _from_tavern(name: str, lines: Sequence[object], changed_at: float) -> tuple[ChatDocument, Sequence[str]]:
    if not _is_tavern_line(lines[0]):
        raise UnusableFileError("it is JSON Lines, but not a chat of SillyTavern. Choose another file.")
    chat = _read_tavern_chat(lines, changed_at)
    _check_length(chat.nodes)
    setup = ChatSetup("chat", chat.character and safe_file_name(chat.character))
    return ChatDocument(_title(name, chat.nodes), setup, changed_at, chat.nodes), chat.left_out


def _is_tavern_line(line: object) -> bool:
    return bool(_as_map(line).keys() & {"mes", "chat_metadata", "user_name", "character_name"})


def _read_tavern_chat(lines: Sequence[object], started_at: float) -> _TavernChat:
    """SillyTavern writes a header, and then one message on each line."""
    header = {} if "mes" in _as_map(lines[0]) else _as_map(lines[0])  # A group's chat may have none.
    messages = [_as_map(line) for line in lines[bool(header) :]]
    for number, message in enumerate(messages, 1):
        if not isinstance(message.get("mes"), str):
            raise UnusableFileError(f'its message {number} has no text under "mes". Export the chat again.')
    spoken = [each for each in messages if not each.get("is_system") and not _as_map(each.get("extra")).get("type")]
    speakers = [str(each["name"]) for each in spoken if each.get("name") and not each.get("is_user")]
    is_group = len(set(map(_name_key, speakers))) > 1
    character = _header_name(header, "character_name") or ("" if is_group else next(iter(speakers), ""))
    user = next(
        (str(each.get("name") or "") for each in spoken if each.get("is_user")), _header_name(header, "user_name")
    )
    tree = _TavernBuilder(_tavern_time(header.get("create_date")) or started_at, character, user or "You")
    for message in messages:
        tree.add(message)
    return _TavernChat(character, tree.finish(), tree.left_out)


class _TavernBuilder:
    """Builds a message tree from SillyTavern's messages. Each swipe becomes a version."""

    def __init__(self, time: float, character: str, user: str) -> None:
        self._time, self._character, self._user = time, character, user
        self._nodes: list[ChatNode] = []
        self._last: int | None = None
        self._hidden: list[str] = []  # The model never saw these, so they go into the next reply's reasoning.
        self._warnings: list[str] = []
        self.left_out: list[str] = []

    def add(self, message: _Fields) -> None:
        swipes, current = _swipes(message)
        if message.get("is_system"):
            self._hidden += [f"Hidden message of {message.get('name')}: {swipe['mes']}" for swipe in swipes]
            return
        attachments, parent = self._attachments(_as_map(message.get("extra"))), self._last
        for index, swipe in enumerate(swipes):
            self._time = _tavern_time(swipe.get("send_date")) or self._time
            if message.get("is_user"):
                body = MessageBody("user", str(swipe["mes"]), "", attachments, None, self._time)
            else:
                body = self._reply(str(message.get("name") or ""), swipe, attachments, is_greeting=parent is None)
            if index == current:
                self._last = len(self._nodes)
            self._nodes.append(ChatNode(parent, index == current, body))
        if not message.get("is_user"):
            self._hidden, self._warnings = [], []

    def finish(self) -> list[ChatNode]:
        if self._hidden:
            self.add({"mes": ""})
        return self._nodes

    def _reply(self, name: str, swipe: _Fields, attachments: tuple[Attachment, ...], is_greeting: bool) -> MessageBody:
        extra = _as_map(swipe.get("extra"))
        thought, text = split_reasoning(str(swipe["mes"]))
        if is_greeting:  # A greeting's swipes still have the card's placeholders.
            text = fill_names(text, self._user, name or self._character)
        if name and _name_key(name) != _name_key(self._character):
            text = f"{name}: {text}"
        reasoning = "\n\n".join(filter(None, [*self._hidden, str(extra.get("reasoning") or ""), thought]))
        model = str(extra.get("model") or "")
        facts = ReplyMetadata(model=model, warnings=tuple(self._warnings)) if model or self._warnings else None
        return MessageBody("assistant", text, reasoning, attachments, facts, self._time)

    def _attachments(self, extra: _Fields) -> tuple[Attachment, ...]:
        """SillyTavern stores most files elsewhere, with only their URL in the chat."""
        attachments = []
        for item in _maps_in([extra.get("file"), {"url": extra.get("image")}, *_list_items(extra, "files", "media")]):
            address = str(item.get("url") or "")
            name = str(item.get("name") or ("image" if address.startswith("data:") else address.rpartition("/")[2]))
            if item.get("text"):
                attachments.append(Attachment(name or "attachment", str(item["text"])))
            elif name:
                self.left_out.append(name)
                self._warnings.append(f"The file {name} was not imported.")
        return tuple(attachments)


def _swipes(message: _Fields) -> tuple[list[_Fields], int]:
    """Returns a message's swipes and the index of the current one.

    The message's text wins over the list, which is not always updated when the message is edited.
    """
    infos, texts = _list_items(message, "swipe_info"), _list_items(message, "swipes")
    swipes = [_as_map(infos[index] if index < len(infos) else None) | {"mes": text} for index, text in enumerate(texts)]
    current = message.get("swipe_id")
    if not isinstance(current, int) or not 0 <= current < len(swipes):
        current = texts.index(message["mes"]) if message["mes"] in texts else len(swipes)
    swipes[current : current + 1] = [message]
    kept = [swipe for swipe in swipes if isinstance(swipe["mes"], str)]
    return kept, next(index for index, swipe in enumerate(kept) if swipe is message)


def _header_name(header: _Fields, key: str) -> str:
    return "" if header.get(key) in (None, "unused") else str(header[key])  # Newer versions write "unused".


def _name_key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _tavern_time(given: object) -> float | None:
    if isinstance(given, int | float):
        return given / 1000 if 0 < given < _MAX_MILLISECONDS else None
    return next(filter(None, (_parse_time(given, time_format) for time_format in _TAVERN_TIME_FORMATS)), None)


def _parse_time(text: object, time_format: str) -> float | None:
    """Reads the text as local time."""
    try:
        moment = datetime.strptime(str(text), time_format)
    except ValueError:
        return None
    return moment.timestamp() if 1971 < moment.year < 2500 else None


def _as_map(value: object) -> dict[str, object]:
    """All metadata is optional, so a malformed part is ignored and the chat is still imported."""
    return value if isinstance(value, dict) else {}


def _maps_in(value: object) -> list[dict[str, object]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _list_items(fields: _Fields, *keys: str) -> list[object]:
    return [item for key in keys if isinstance(items := fields.get(key), list) for item in items]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
