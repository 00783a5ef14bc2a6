"""From a chat file, ours, text-generation-webui's or SillyTavern's, to a saved chat."""

import json
import re
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import PurePath
from typing import NamedTuple

from modules.conversation.reasoning import split_reasoning
from modules.conversation.roleplay import fill_names
from modules.store.chat_export import FORMAT, ChatDocument, Node, from_json
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ReplyFacts, Role
from modules.store.chats import ChatStore, ChatTree
from modules.store.files import UnusableFileError, decode_text, reporting_unusable
from modules.store.named_files import safe_file_name

_GREETING_MARK = "<|BEGIN-VISIBLE-CHAT|>"
_FORM = "Choose a chat that Gramarye or text-generation-webui saved as JSON, or SillyTavern as JSONL."
_TIME_FORM = "%b %d, %Y %H:%M"

Fields = dict[str, object]

_TIME_FORMS = ("%B %d, %Y %I:%M%p", "%Y-%m-%dT%H:%M:%S.%f%z", "%Y-%m-%d@%Hh%Mm%Ss", "%Y-%m-%d @%Hh %Mm %Ss %fms")
_LATEST_MILLISECONDS = 1000 * 2**34

MAX_CHAT_BYTES = 256 * 2**20  # Images are inside.
MAX_MESSAGES = 50_000  # With all versions.
_MAX_TITLE_CHARACTERS = 60
_ID_FORM = "%Y%m%d-%H-%M-%S"
_GIVEN_BY_PROGRAM = re.compile(r"(.*_)?\d{8}-\d\d-?\d\d-?\d\d.*|(.*_)?persistent(_.*)?|(.* - )?\d{4}-\d+-\d+ ?@\d+h.*")
_VALUE_START = re.compile(r"\S")
_OLD_NAME = re.compile(r"(.+)_persistent|persistent_(.+)|(.+)_\d{8}-\d{6}")


# MERGED replies: Reads what text-generation-webui keeps beside a reply, such as its tool calls.


def tool_steps(sequence: object) -> list[str]:
    """Each call and each result, as text."""
    steps = []
    for item in maps_in(sequence):
        if content := item.get("content"):
            steps.append(f"Tool result: {_as_text(content)}" if item.get("role") == "tool" else _as_text(content))
        for call in maps_in(item.get("tool_calls")):
            function = as_map(call.get("function")) or call
            steps.append(f"Tool call: {function.get('name')}({_as_text(function.get('arguments', ''))})")
    return steps


def as_map(value: object) -> dict[str, object]:
    """All metadata is optional, so a faulty part counts as absent and does not cost the chat."""
    return value if isinstance(value, dict) else {}


def maps_in(value: object) -> list[dict[str, object]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# MERGED histories: Reads text-generation-webui's chat histories, which are rows of a user's text and a reply, as a tree.  # noqa: E501


@dataclass
class History:
    """Row by row, each message goes under the chosen version of the one before."""

    time: float  # The last one known, for messages that have none.
    nodes: list[Node] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # Names of those that were left out.
    _last: int | None = None
    _steps: list[str] = field(default_factory=list)  # Tool use that waits for the reply that it led to.
    _warnings: list[str] = field(default_factory=list)

    def add_row(self, row: Sequence[object], of_user: Fields, of_reply: Fields) -> None:
        question, reply, result, extra = [*row, None, None][:4]
        if question != _GREETING_MARK and (question or of_user.get("attachments") or of_user.get("versions")):
            self.finish()
            self._add("user", str(question or ""), of_user)
        self._steps += tool_steps([extra, {"role": "tool", "content": result}])
        if reply and as_map(extra).get("tool_calls"):  # Its answer is yet to come.
            self._steps.append(str(reply))
        elif reply or of_reply.get("versions") or of_reply.get("tool_sequence"):
            self._add("assistant", str(reply or ""), of_reply)

    def finish(self) -> None:
        if self._steps:
            self._add("assistant", "", {})

    def _add(self, role: Role, text: str, about: Fields) -> None:
        versions, current = _versions(text, about)
        attachments, parent = self._attachments(about), self._last
        for index, version in enumerate(versions):
            self.time = read_time(version.get("timestamp") or about.get("timestamp"), _TIME_FORM) or self.time
            if role == "user":
                body = MessageBody(role, str(version["content"]), "", attachments, None, self.time)
            else:  # The message's own fields describe its current version.
                body = self._reply(about | version if index == current else version, attachments)
            if index == current:
                self._last = len(self.nodes)
            self.nodes.append(Node(parent, index == current, body))
        if role == "assistant":
            self._steps, self._warnings = [], []

    def _reply(self, version: Fields, attachments: tuple[Attachment, ...]) -> MessageBody:
        """Tool use is folded away with the reasoning, since its tools are not imported."""
        thought, answer = split_reasoning(str(version["content"]))
        reasoning = "\n\n".join(filter(None, [*self._steps, *tool_steps(version.get("tool_sequence")), thought]))
        model = str(version.get("model_name") or "")
        facts = ReplyFacts(model=model, warnings=tuple(self._warnings)) if model or self._warnings else None
        return MessageBody("assistant", answer, reasoning, attachments, facts, self.time)

    def _attachments(self, about: Fields) -> tuple[Attachment, ...]:
        attachments = []
        for item in maps_in(about.get("attachments")):
            name, content = str(item.get("name") or "attachment"), str(item.get("content") or "")
            if item.get("type") == "image":
                self.images.append(name)
                self._warnings.append(f"The image {name} was not imported.")
            else:
                attachments.append(Attachment(name, f"{item['url']}\n\n{content}" if item.get("url") else content))
        return tuple(attachments)


def rows_of(document: object) -> list[list[object]]:
    """What the model saw. The rows that the page showed are HTML."""
    rows = as_map(document).get("internal", as_map(document).get("data"))
    if not isinstance(rows, list):
        raise UnusableFileError(f"it holds no chat. {_FORM}")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) < 2 or not all(isinstance(side, str | None) for side in row[:2]):
            raise UnusableFileError(f"its row {number} is not a pair of texts. {_FORM}")
    return rows


def read_history(document: object, started_at: float) -> History:
    history, metadata = History(started_at), as_map(as_map(document).get("metadata"))
    for index, row in enumerate(rows_of(document)):
        history.add_row(row, as_map(metadata.get(f"user_{index}")), as_map(metadata.get(f"assistant_{index}")))
    history.finish()
    return history


def read_time(text: object, form: str) -> float | None:
    """It is local time."""
    try:
        moment = datetime.strptime(str(text), form)
    except ValueError:
        return None
    return moment.timestamp() if 1971 < moment.year < 2500 else None


def _versions(text: str, about: Fields) -> tuple[list[Fields], int]:
    """The row has the last word: continuing a reply or replacing it does not always update its version."""
    versions = [version for version in maps_in(about.get("versions")) if isinstance(version.get("content"), str)]
    index = about.get("current_version_index")
    if isinstance(index, int) and 0 <= index < len(versions):
        saved = str(versions[index]["content"])
        if text.startswith(saved) or not text:
            versions[index] = versions[index] | {"content": text or saved}
            return versions, index
    contents = [version["content"] for version in versions]
    return (versions, contents.index(text)) if text in contents else ([*versions, {"content": text}], len(versions))


# MERGED tavern_chats: Reads SillyTavern's chats, which have a header and then one message on each line, as a tree.


class TavernChat(NamedTuple):
    character: str  # Empty for a group.
    nodes: Sequence[Node]
    left_out: Sequence[str]  # The names of pictures and files that the chat only points to.


def is_tavern_line(line: object) -> bool:
    return bool(as_map(line).keys() & {"mes", "chat_metadata", "user_name", "character_name"})


def read_tavern_chat(lines: Sequence[object], started_at: float) -> TavernChat:
    header = {} if "mes" in as_map(lines[0]) else as_map(lines[0])  # A group's chat may have none.
    messages = [as_map(line) for line in lines[bool(header) :]]
    for number, message in enumerate(messages, 1):
        if not isinstance(message.get("mes"), str):
            raise UnusableFileError(f'its message {number} has no text under "mes". Export the chat again.')
    spoken = [each for each in messages if not each.get("is_system") and not as_map(each.get("extra")).get("type")]
    cast = [str(each["name"]) for each in spoken if each.get("name") and not each.get("is_user")]
    is_group = len(set(map(_plain, cast))) > 1
    character = _name(header, "character_name") or ("" if is_group else next(iter(cast), ""))
    user = next((str(each.get("name") or "") for each in spoken if each.get("is_user")), _name(header, "user_name"))
    tree = _Tree(_time(header.get("create_date")) or started_at, character, user or "You")
    for message in messages:
        tree.add(message)
    return TavernChat(character, tree.finish(), tree.left_out)


class _Tree:
    """Each message goes under the chosen swipe of the one before."""

    def __init__(self, time: float, character: str, user: str) -> None:
        self._time, self._character, self._user = time, character, user
        self._nodes: list[Node] = []
        self._last: int | None = None
        self._hidden: list[str] = []  # The model did not see these, so they are folded above the next reply.
        self._warnings: list[str] = []
        self.left_out: list[str] = []

    def add(self, message: Fields) -> None:
        swipes, current = _swipes(message)
        if message.get("is_system"):
            self._hidden += [f"Hidden message of {message.get('name')}: {swipe['mes']}" for swipe in swipes]
            return
        attachments, parent = self._attachments(as_map(message.get("extra"))), self._last
        for index, swipe in enumerate(swipes):
            self._time = _time(swipe.get("send_date")) or self._time
            if message.get("is_user"):
                body = MessageBody("user", str(swipe["mes"]), "", attachments, None, self._time)
            else:
                body = self._reply(str(message.get("name") or ""), swipe, attachments, is_greeting=parent is None)
            if index == current:
                self._last = len(self._nodes)
            self._nodes.append(Node(parent, index == current, body))
        if not message.get("is_user"):
            self._hidden, self._warnings = [], []

    def finish(self) -> list[Node]:
        if self._hidden:
            self.add({"mes": ""})
        return self._nodes

    def _reply(self, name: str, swipe: Fields, attachments: tuple[Attachment, ...], is_greeting: bool) -> MessageBody:
        extra = as_map(swipe.get("extra"))
        thought, text = split_reasoning(str(swipe["mes"]))
        if is_greeting:  # Its swipes are copied from the card, placeholders included.
            text = fill_names(text, self._user, name or self._character)
        if name and _plain(name) != _plain(self._character):
            text = f"{name}: {text}"
        reasoning = "\n\n".join(filter(None, [*self._hidden, str(extra.get("reasoning") or ""), thought]))
        model = str(extra.get("model") or "")
        facts = ReplyFacts(model=model, warnings=tuple(self._warnings)) if model or self._warnings else None
        return MessageBody("assistant", text, reasoning, attachments, facts, self._time)

    def _attachments(self, extra: Fields) -> tuple[Attachment, ...]:
        """Most files are kept elsewhere, with only their address in the chat."""
        attachments = []
        for item in maps_in([extra.get("file"), {"url": extra.get("image")}, *_listed(extra, "files", "media")]):
            address = str(item.get("url") or "")
            name = str(item.get("name") or ("image" if address.startswith("data:") else address.rpartition("/")[2]))
            if item.get("text"):
                attachments.append(Attachment(name or "attachment", str(item["text"])))
            elif name:
                self.left_out.append(name)
                self._warnings.append(f"The file {name} was not imported.")
        return tuple(attachments)


def _swipes(message: Fields) -> tuple[list[Fields], int]:
    """The message has the last word on the swipe in view, since editing it does not always update the list."""
    infos, texts = _listed(message, "swipe_info"), _listed(message, "swipes")
    swipes = [as_map(infos[index] if index < len(infos) else None) | {"mes": text} for index, text in enumerate(texts)]
    current = message.get("swipe_id")
    if not isinstance(current, int) or not 0 <= current < len(swipes):
        current = texts.index(message["mes"]) if message["mes"] in texts else len(swipes)
    swipes[current : current + 1] = [message]
    kept = [swipe for swipe in swipes if isinstance(swipe["mes"], str)]
    return kept, next(index for index, swipe in enumerate(kept) if swipe is message)


def _listed(fields: Fields, *keys: str) -> list[object]:
    return [item for key in keys if isinstance(items := fields.get(key), list) for item in items]


def _name(header: Fields, key: str) -> str:
    return "" if header.get(key) in (None, "unused") else str(header[key])  # Newer versions write that word.


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _time(given: object) -> float | None:
    if isinstance(given, int | float):
        return given / 1000 if 0 < given < _LATEST_MILLISECONDS else None
    return next(filter(None, (read_time(given, form) for form in _TIME_FORMS)), None)


# MERGED chats: From a chat file, ours, text-generation-webui's or SillyTavern's, to a saved chat.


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
        tree.set_updated_at(document.updated_at)
        return tree.summary.id


def graft(tree: ChatTree, nodes: Sequence[Node]) -> int:
    """Adds those that the tree lacks, and takes over their chosen versions. Returns how many it added."""
    present: dict[object, deque[int]] = defaultdict(deque)
    for message in tree.all_messages():
        present[_identity(message.parent_id, message.body)].append(message.id)
    ids: list[int] = []
    num_added = 0
    for node in nodes:
        parent_id = None if node.parent is None else ids[node.parent]
        twins = present[_identity(parent_id, node.body)]
        num_added += not twins
        ids.append(twins.popleft() if twins else tree.add(parent_id, node.body))
    have_versions = {message.id for message in tree.all_messages() if len(message.version_ids) > 1}
    for node, message_id in zip(nodes, ids, strict=True):
        if node.is_chosen and message_id in have_versions:
            tree.choose(message_id)
    return num_added


def _from_tavern(name: str, lines: Sequence[object], changed_at: float) -> tuple[ChatDocument, Sequence[str]]:
    if not is_tavern_line(lines[0]):
        raise UnusableFileError("it is JSON Lines, but not a chat of SillyTavern. Choose another file.")
    chat = read_tavern_chat(lines, changed_at)
    _check_length(chat.nodes)
    setup = ChatSetup("chat", chat.character and safe_file_name(chat.character))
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
