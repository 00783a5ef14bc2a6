"""Reads SillyTavern's chats, which have a header and then one message on each line, as a tree."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from modules.conversation.placeholders import fill_names
from modules.conversation.reasoning import split_reasoning
from modules.migration.histories import Fields, read_time
from modules.migration.replies import as_map, maps_in
from modules.store.chat_export import Node
from modules.store.chat_records import Attachment, MessageBody, ReplyFacts
from modules.store.text_files import UnusableFileError

_TIME_FORMS = ("%B %d, %Y %I:%M%p", "%Y-%m-%dT%H:%M:%S.%f%z", "%Y-%m-%d@%Hh%Mm%Ss", "%Y-%m-%d @%Hh %Mm %Ss %fms")
_LATEST_MILLISECONDS = 1000 * 2**34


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
