"""The engine's events as a response of OpenAI's Responses API."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import cast

from modules.api import logprobs
from modules.api.blocks import Block, BlockEncoder, Change
from modules.api.chat_body import ChatBody
from modules.api.delivery import Json, frame
from modules.api.errors import error_body
from modules.api.responses_body import ResponsesBody
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Event

_ECHOED_FIELDS = {
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "top_logprobs", "truncation", "metadata"),
}
_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesEncoder(BlockEncoder):
    def __init__(self, body: ResponsesBody, chat: ChatBody) -> None:
        super().__init__()
        samplers = chat.given_values()
        self._header: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            **{name: samplers.get(name) for name in ("temperature", "top_p")},
            # Through text, because a schema may hold a number such as 1e999, which JSON replies cannot.
            **json.loads(body.model_dump_json(include=_ECHOED_FIELDS, by_alias=True)),
        }
        self._sequence_numbers = itertools.count(2)  # The opening frames are made after the first others.
        self._pending_scores = logprobs.PendingScores()
        self._new_scores: list[Json] = []
        self._scores: list[Json] = []

    def take(self, index: int, event: Event) -> None:
        super().take(index, event)
        self._pending_scores.take(event)
        if any(change.block.kind == "text" for change in self.changes):
            self._new_scores = cast("list[Json]", logprobs.for_chat(self._pending_scores)["content"])
            self._scores += self._new_scores

    def whole(self) -> Json:
        usage, is_cut = self.finished.usage, self.finished.reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "output": list(map(self._item, self.usable_blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.num_completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
                "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
            },
            **self.own_fields(),
        }

    def opening_frames(self) -> list[str]:
        return [
            frame({"type": kind, "sequence_number": number, "response": self._response("in_progress")}, kind)
            for number, kind in enumerate(("response.created", "response.in_progress"))
        ]

    def frames(self, index: int, event: Event) -> list[str]:
        return [self._frame(f"response.{kind}", data) for change in self.changes for kind, data in self._events(change)]

    def closing_frames(self) -> list[str]:
        response = self.whole()
        return [self._frame(f"response.{response['status']}", {"response": response})]

    def failure_frames(self, error: GramaryeError) -> list[str]:
        """A response's error has a fixed list of codes, so ours goes in the last event. Its `error` key raises."""
        response = self._response("failed") | {
            "output": list(map(self._item, self.usable_blocks)),
            "error": {"code": "server_error", "message": error.message},
        }
        cause = {"code": error.code, "message": error.message, "param": error.param, **error_body(error)}
        return [self._frame("response.failed", {"response": response}), self._frame("error", cause)]

    def _events(self, change: Change) -> Iterator[tuple[str, Json]]:
        block = change.block
        stem, has_part = _EVENT_STEMS[block.kind], block.kind != "call"
        place: Json = {"item_id": _item_id(block), "output_index": block.index}
        place |= {"content_index": 0} if has_part else {}
        if change.step == "opened":
            empty: Json = {"content": []} if has_part else {"arguments": ""}
            item = self._item(block) | empty | {"status": "in_progress"}
            yield "output_item.added", {"output_index": block.index, "item": item}
            if has_part:
                yield "content_part.added", place | {"part": _part(block, "", [])}
        elif change.step == "grew":
            yield f"{stem}.delta", place | {"delta": change.text} | _with_scores(block, self._new_scores)
        else:
            if has_part:
                yield f"{stem}.done", place | {"text": block.text} | _with_scores(block, self._scores)
                yield "content_part.done", place | {"part": _part(block, block.text, self._scores)}
            elif block.is_whole:
                yield f"{stem}.done", place | {"name": block.name, "arguments": block.text}
            yield "output_item.done", {"output_index": block.index, "item": self._item(block)}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        item |= {"content": [_part(block, block.text, self._scores)]}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str) -> Json:
        unknown: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**self._header, "model": self.model, "status": status, **unknown}

    def _frame(self, kind: str, data: Json) -> str:
        return frame({"type": kind, "sequence_number": next(self._sequence_numbers), **data}, kind)


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _part(block: Block, text: str, scores: list[Json]) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}


def _with_scores(block: Block, scores: list[Json]) -> Json:
    return {"logprobs": scores} if block.kind == "text" else {}
