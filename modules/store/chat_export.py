"""Exports a chat as JSON, which is complete and can be imported again, or as Markdown for people to read."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from modules.store.chat_records import ChatSetup, MessageBody, SavedChat, SavedPicture
from modules.store.chats import ChatTree
from modules.store.files import UnusableFileError

FORMAT = "gramarye-chat"
# Only a chat with pictures is written as version 2, so that older releases refuse it instead of dropping them.
_TEXT_VERSION, _PICTURES_VERSION = 1, 2
_MAX_TIMESTAMP = 2**34  # Every system can format times up to this as a date.


@dataclass(frozen=True)
class ChatNode:
    """A message in an exported chat. The tree is a flat list, since JSON parsers limit nesting."""

    parent: int | None  # The index of an earlier node.
    is_chosen: bool  # Whether it is the selected version among its siblings.
    body: MessageBody


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True)
class ChatDocument:
    title: str
    setup: ChatSetup
    updated_at: float
    messages: Sequence[ChatNode]
    pictures: Mapping[str, str] = field(default_factory=dict)  # In Base64, by digest. They are not validated yet.

    def used_pictures(self) -> dict[str, SavedPicture]:
        return {picture.digest: picture for node in self.messages for picture in node.body.pictures}


_DOCUMENT = TypeAdapter(ChatDocument)


def as_json(tree: ChatTree) -> bytes:
    messages, (_, chosen_at) = tree.all_messages(), tree.structure()
    indexes: dict[int | None, int] = {message.id: index for index, message in enumerate(messages)}
    nodes = [
        ChatNode(
            indexes.get(message.parent_id),
            message.id == max(message.version_ids, key=chosen_at.__getitem__),
            message.body,
        )
        for message in messages
    ]
    document = ChatDocument(tree.summary.title or "", tree.summary.setup, tree.summary.updated_at, nodes)
    pictures = {each: base64.b64encode(tree.pictures.read(each).data).decode() for each in document.used_pictures()}
    version = _PICTURES_VERSION if pictures else _TEXT_VERSION
    fields = {"format": FORMAT, "version": version, **asdict(document), "pictures": pictures}
    return (json.dumps(fields, ensure_ascii=False, indent=2) + "\n").encode(errors="replace")


def from_json(fields: dict[str, object]) -> ChatDocument:
    """Validates a parsed file whose "format" is FORMAT."""
    if fields.get("version") not in (_TEXT_VERSION, _PICTURES_VERSION):
        found = json.dumps(fields.get("version"))[:20]
        raise UnusableFileError(
            f"its format version is {found}, and this release reads up to {_PICTURES_VERSION}. Update Gramarye."
        )
    try:
        document = _DOCUMENT.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise _damaged(".".join(map(str, first["loc"])), first["msg"]) from error
    if not 0 <= document.updated_at < _MAX_TIMESTAMP:
        raise _damaged("updated_at", "Input should be seconds since 1970")
    for index, node in enumerate(document.messages):
        if node.parent is not None and not 0 <= node.parent < index:
            raise _damaged(f"messages.{index}.parent", "Input should be the index of an earlier message")
        if not 0 <= node.body.created_at < _MAX_TIMESTAMP:
            raise _damaged(f"messages.{index}.body.created_at", "Input should be seconds since 1970")
    if missing := document.used_pictures().keys() - document.pictures.keys():
        raise _damaged(f"pictures.{min(missing)[:64]}", "Field required")
    # The file may come from anybody, and stored HTML is shown without sanitizing.
    return replace(document, messages=[replace(n, body=replace(n.body, visible_html="")) for n in document.messages])


def as_markdown(chat: SavedChat, user_name: str, bot_name: str) -> bytes:
    """Includes only the selected version of each message, and of a picture only its name."""
    blocks = [f"# {_escaped(chat.summary.title or 'Untitled')}"]
    if chat.summary.setup.system_prompt.strip():
        blocks += ["## System", chat.summary.setup.system_prompt]
    for body in (message.body for message in chat.messages):
        blocks.append(f"## {_escaped(user_name if body.role == 'user' else bot_name)}")
        if body.facts and body.facts.models:
            blocks.append(f"*Written by {_escaped(', then '.join(body.facts.models))}*")
        if body.reasoning.strip():
            blocks.append("\n".join(f"> {line}".rstrip() for line in ["*Reasoning*", "", *body.reasoning.splitlines()]))
        for step in body.steps:
            blocks.append(step.text)
            for call in step.settled().calls:
                blocks += [
                    f"*Called {_escaped(call.name)} ({call.state})*",
                    *map(_fenced, (call.arguments, call.result)),
                    *map(_picture_line, call.pictures),
                ]
        blocks.append(body.content)
        for attachment in body.attachments:
            if attachment.text or not attachment.pictures:
                blocks += [f"*Attached: {_escaped(attachment.name)}*", _fenced(attachment.text)]
            blocks += map(_picture_line, attachment.pictures)
    return ("\n\n".join(block.strip("\n") for block in blocks if block.strip()) + "\n").encode(errors="replace")


def _picture_line(picture: SavedPicture) -> str:
    return f"*Picture: {_escaped(picture.title)}*"


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def _escaped(name: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&#$~]", r"\\\g<0>", " ".join(name.split()))


def _damaged(place: str, problem: str) -> UnusableFileError:
    return UnusableFileError(f"{place} is faulty ({problem}). Correct it, or export the chat again.")
