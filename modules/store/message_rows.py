"""A message as a row of the database, and back."""

import json
import sqlite3
from dataclasses import asdict

from pydantic import TypeAdapter

from modules.store import message_index
from modules.store.chat_records import Attachment, MessageBody, ReplyMetadata, SavedMessage, ToolStep

_ATTACHMENTS = TypeAdapter(tuple[Attachment, ...])
_FACTS = TypeAdapter(ReplyMetadata)
_STEPS = TypeAdapter(tuple[ToolStep, ...])


class MessageRow:
    """A message ready to insert. Building it is most of the work, so imports do that before locking the database."""

    def __init__(self, body: MessageBody) -> None:
        facts, content, reasoning, steps, html = updatable_columns(body)
        files = json.dumps(list(map(asdict, body.attachments)))
        self.pictures = body.pictures
        self.searchable = message_index.searchable(content.encode(), reasoning.encode(), files, steps)
        index_bytes = message_index.index_size(self.searchable)
        self.columns = (body.role, body.created_at, facts, content, reasoning, steps, html, files, index_bytes)


def updatable_columns(body: MessageBody) -> tuple[str | None, str, str, str, str]:
    facts = json.dumps(asdict(body.facts)) if body.facts else None
    return facts, body.content, body.reasoning, json.dumps(list(map(asdict, body.steps))), body.visible_html


def attachments_of(row: sqlite3.Row) -> tuple[Attachment, ...]:
    return _ATTACHMENTS.validate_python(json.loads(row["attachments"]))


def message_of(row: sqlite3.Row, children: dict[int | None, list[int]]) -> SavedMessage:
    attachments = attachments_of(row)
    facts = _FACTS.validate_json(row["facts"]) if row["facts"] else None
    texts, steps = (row["content"], row["reasoning"]), _STEPS.validate_json(row["steps"])
    body = MessageBody(row["role"], *texts, attachments, facts, row["created_at"], steps, row["visible_html"])
    return SavedMessage(row["id"], row["parent_id"], body, tuple(children[row["parent_id"]]))
