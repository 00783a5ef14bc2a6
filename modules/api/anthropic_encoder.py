"""The engine's events as a message of Anthropic's API."""

import json
import uuid
from collections.abc import Iterator, Sequence

from modules.api.anthropic_errors import in_anthropic_shape
from modules.api.blocks import Block, BlockEncoder, Change
from modules.api.delivery import Json, frame
from modules.api.errors import error_body
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class AnthropicEncoder(BlockEncoder):
    def __init__(self, stop_sequences: Sequence[str]) -> None:
        super().__init__()
        self._id = f"msg_{uuid.uuid4().hex}"
        self._stop_sequences = stop_sequences

    def whole(self) -> Json:
        content = [_content(block, block.text) for block in self.usable_blocks]
        return self._message(content, self.finished.usage) | self._ending() | self.own_fields()

    def opening_frames(self) -> list[str]:
        return [_frame("message_start", {"message": self._message([], Usage())})]  # message_delta has the counts.

    def frames(self, index: int, event: Event) -> list[str]:
        return [_frame(kind, data) for change in self.changes for kind, data in _events(change)]

    def closing_frames(self) -> list[str]:
        ending: Json = {"delta": self._ending(), "usage": _usage(self.finished.usage)}
        return [_frame("message_delta", ending | self.own_fields()), _frame("message_stop", {})]

    def failure_frames(self, error: GramaryeError) -> list[str]:
        return [_frame("error", in_anthropic_shape(error_body(error), error.code.status))]

    def _message(self, content: list[Json], usage: Usage) -> Json:
        header = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _ending(self) -> Json:
        if self.finished.stop_string in self._stop_sequences:  # A template can bring stop strings of its own.
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finished.stop_string}
        return {"stop_reason": _STOP_REASONS[self.finished.reason], "stop_sequence": None}


def _events(change: Change) -> Iterator[tuple[str, Json]]:
    block = change.block
    start = "content_block_start", {"index": block.index, "content_block": _content(block, "")}
    stop: tuple[str, Json] = "content_block_stop", {"index": block.index}
    if block.kind != "call":
        yield {"opened": start, "grew": _delta(block, change.text), "closed": stop}[change.step]
    elif change.step == "closed" and block.is_whole:
        yield from (start, _delta(block, block.text), stop)
    else:  # A call waits for its end: clients mend partial JSON, so one that was cut short would look whole.
        yield "ping", {}


def _delta(block: Block, text: str) -> tuple[str, Json]:
    deltas = {
        "thought": {"type": "thinking_delta", "thinking": text},
        "text": {"type": "text_delta", "text": text},
        "call": {"type": "input_json_delta", "partial_json": text},
    }
    return "content_block_delta", {"index": block.index, "delta": deltas[block.kind]}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text or "{}")}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _input(arguments: str) -> object:
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # 1e999 parses, but cannot be sent on.
    except ValueError as error:
        message = f"The call holds a value that cannot be sent ({error}). Set limits in the tool's input_schema."
        raise GramaryeError(ErrorCode.CONSTRAINT_VIOLATED, message) from error
    return value


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,  # Here the cached ones count apart.
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.num_reasoning_tokens},
    }


def _frame(kind: str, data: Json) -> str:
    return frame({"type": kind, **data}, kind)
