"""One reply as a row of blocks, which is how both the Responses API and Anthropic's show it."""

import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from modules.api.delivery import Encoder, Json
from modules.api.replies import constraint_field, warnings_field
from modules.contracts.generation import ArgumentsDelta, CallBegan, Event, Finished, ReasoningDelta, TextDelta

BlockKind = Literal["thought", "text", "call"]


@dataclass
class Block:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""  # For a call, its arguments.
    is_whole: bool = False
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Change(NamedTuple):
    step: Literal["opened", "grew", "closed"]
    block: Block
    text: str = ""


class BlockEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[Change] = []  # What the latest event did.
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._held_blank = ""  # White space that only leads up to a call is no block of text.

    @property
    def finished(self) -> Finished:
        return self.choices[0].finished

    @property
    def usable_blocks(self) -> list[Block]:
        """Without a call that was cut short."""
        return [block for block in self._blocks if block.is_whole or block.kind != "call"]

    def own_fields(self) -> Json:
        """What Gramarye adds to a finished reply."""
        return constraint_field(self.finished) | warnings_field([self.finished])

    def take(self, index: int, event: Event) -> None:
        super().take(index, event)
        self.changes = []
        match event:
            case ReasoningDelta(text):
                self._write("thought", text)
            case TextDelta(text):
                self._held_blank += text
                if text.strip() or (self._open and self._open.kind == "text"):
                    self._write_held()
            case CallBegan(call_id, name):
                self._held_blank = ""
                self._begin("call", call_id, name)
            case ArgumentsDelta(text, is_last):
                self._write("call", text)
                if is_last:
                    self._close(is_whole=True)
            case Finished(reason):
                self._write_held()
                self._close(is_whole=reason == "stop")

    def _write_held(self) -> None:
        if self._held_blank:
            self._write("text", self._held_blank)
            self._held_blank = ""

    def _write(self, kind: BlockKind, text: str) -> None:
        block = self._open if self._open and self._open.kind == kind else self._begin(kind)
        block.text += text
        self.changes.append(Change("grew", block, text))

    def _begin(self, kind: BlockKind, call_id: str = "", name: str = "") -> Block:
        self._close(is_whole=True)
        self._open = block = Block(kind, len(self._blocks), call_id, name)
        self._blocks.append(block)
        self.changes.append(Change("opened", block))
        return block

    def _close(self, is_whole: bool) -> None:
        if self._open:
            self._open.is_whole = is_whole
            self.changes.append(Change("closed", self._open))
            self._open = None
