"""Reads text-generation-webui's chat histories, which are rows of a user's text and a reply, as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from modules.conversation.reasoning import split_reasoning
from modules.migration.replies import as_map, maps_in, tool_steps
from modules.store.chat_export import Node
from modules.store.chat_records import Attachment, MessageBody, ReplyFacts, Role
from modules.store.text_files import UnusableFileError

_GREETING_MARK = "<|BEGIN-VISIBLE-CHAT|>"
_FORM = "Choose a chat that Gramarye or text-generation-webui saved as JSON, or SillyTavern as JSONL."
_TIME_FORM = "%b %d, %Y %H:%M"

Fields = dict[str, object]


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
