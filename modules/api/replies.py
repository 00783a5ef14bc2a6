"""The engine's events as OpenAI's objects."""

import time
import uuid
from typing import ClassVar

from modules.contracts.generation import Finished, Usage

Json = dict[str, object]


class CompletionReply:
    id_prefix: ClassVar[str] = "cmpl"
    whole_type: ClassVar[str] = "text_completion"
    chunk_type: ClassVar[str] = "text_completion"

    def __init__(self) -> None:
        self.model = ""  # Known once the request has found its engine.
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}

    def whole(self, text: str, reasoning: str, finished: Finished) -> Json:
        choice = _choice(self._whole_content(text, _reasoning(reasoning)), finished)
        return self._object(self.whole_type, [choice], finished) | {"usage": _usage(finished.usage)}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunk(self, text: str = "", reasoning: str = "", finished: Finished | None = None) -> Json:
        choice = _choice(self._chunk_content(text, _reasoning(reasoning)), finished)
        return self._object(self.chunk_type, [choice], finished)

    def usage_chunk(self, finished: Finished) -> Json:
        return self._object(self.chunk_type, []) | {"usage": _usage(finished.usage)}

    def _whole_content(self, text: str, reasoning: Json) -> Json:
        return {"text": text, **reasoning}

    def _chunk_content(self, text: str, reasoning: Json) -> Json:
        return {"text": text, **reasoning}

    def _object(self, object_type: str, choices: list[Json], finished: Finished | None = None) -> Json:
        warnings = {"warnings": finished.warnings} if finished and finished.warnings else {}
        return {**self._header, "model": self.model, "object": object_type, "choices": choices, **warnings}


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl"
    whole_type = "chat.completion"
    chunk_type = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        return [self._object(self.chunk_type, [_choice({"delta": {"role": "assistant", "content": ""}}, None)])]

    def _whole_content(self, text: str, reasoning: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **reasoning}}

    def _chunk_content(self, text: str, reasoning: Json) -> Json:
        return {"delta": {"content": text} if text else reasoning}


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text} if text else {}


def _choice(content: Json, finished: Finished | None) -> Json:
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": finished.reason if finished else None}
    if finished and finished.constraint_status:
        choice["constraint"] = {"status": finished.constraint_status} | (
            {"steered": True} if finished.was_steered else {}
        )
    return choice


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_completion_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.num_reasoning_tokens,
            "forced_tokens": usage.num_forced_tokens,
            "repaired_logits": usage.num_repaired_logits,
        },
    }
