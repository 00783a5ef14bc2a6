"""Answers `generate` through the API's own request bodies, so that each field means the same in both."""

import difflib
import json
from collections.abc import Callable
from typing import Any

from modules.api.bodies import ChatBody, CompletionBody, GenerationBody
from modules.api.endpoints import MAX_BODY_BYTES, fits_without_pictures
from modules.api.misnamed import wire_names
from modules.api.openai import warnings_field
from modules.api.replies import Encoder, Json, generate
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, TextDelta
from modules.contracts.parameter_groups import Guidance, Repetition
from modules.conversation.result import GenerationResult
from modules.serving.services import Services
from modules.store.paths import UserData
from modules.store.presets import DEFAULT_PRESET

_NOT_RETURNED = {"model", "n", "stream", "stream_options", "logprobs", "top_logprobs", "echo"}
_LIBRARY_NAMES = {"schema": "schema", "pictures": "pictures", "images": "pictures", "system": "system", "raw": "raw"}


class _TextRelay(Encoder):
    def __init__(self, on_text: Callable[[str], None]) -> None:
        super().__init__()
        self._on_text = on_text

    def add(self, index: int, event: Event) -> None:
        super().add(index, event)
        if isinstance(event, TextDelta) and event.text:
            self._on_text(event.text)

    def response_body(self) -> Json:
        return {}


async def generate_reply(
    services: Services, fields: dict[str, Any], is_raw: bool, on_text: Callable[[str], None]
) -> dict[str, Any]:
    body, relay = _read_body(fields, CompletionBody if is_raw else ChatBody, services.data), _TextRelay(on_text)
    await generate(services, body, relay)
    result = relay.choices[0]
    finished = result.finished
    return {
        "text": result.text,
        "answer_start": body.answer_start or "",
        "reasoning": result.reasoning,
        "calls": [(call.call_id, call.name, call.arguments) for call in result.complete_calls],
        "finish_reason": finished.reason,
        "num_tokens": (finished.usage.num_prompt_tokens, finished.usage.num_completion_tokens),
        "cut": _cut(body, result),
        **warnings_field([finished]),
    }


def _read_body(fields: dict[str, Any], body_type: type[GenerationBody], data: UserData) -> GenerationBody:
    """Refuses unknown fields. The API ignores them, since it must serve clients written for other servers."""
    known = wire_names(body_type) - _NOT_RETURNED
    for name in fields.keys() - known:
        names = {own: own for own in known} | _LIBRARY_NAMES
        close = difflib.get_close_matches(name[:100], names, 1, 0.75)
        advice = f"Did you mean {names[close[0]]}?" if close else "See docs/python.md."
        advice = "Call the model's stream method." if name == "stream" else advice
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name[:100]} is not an option here. {advice}", name[:100])
    encoded = json.dumps(fields, ensure_ascii=False).encode(errors="replace")  # A str can hold lone surrogates.
    if not fits_without_pictures(encoded):
        message = (
            f"A call may have at most {MAX_BODY_BYTES >> 20} MiB beside its pictures. For a long text, use extract."
        )
        raise GramaryeError(ErrorCode.TOO_LARGE, message, "prompt")
    body = body_type.model_validate_json(encoded)
    if body.answer_start is None:
        body = body.model_copy(update={"answer_start": _answer_start(body, data)})
    if body.max_tokens is None and body.max_completion_tokens is None:
        body = body.model_copy(update={"auto_max_new_tokens": True})  # The API ends a plain completion at 16 tokens.
    # A default preset applies unless the caller set a sampler. Bans and penalties do not count: they suit any preset.
    if not (body.preset or body.given_values().keys() - {*Guidance.model_fields, *Repetition.model_fields}):
        # Structured output is greedy, as in extraction. Free text uses the Chat tab's default preset.
        wants_best = body.constraint(data) or fields.get("tools")
        body = body.model_copy(update={"preset": "Greedy" if wants_best else DEFAULT_PRESET})
    return body


def _answer_start(body: GenerationBody, data: UserData) -> str:
    """The old text that the reply continues.

    The API would search for it or start afresh, but here it must be known, since it is part of the returned value.
    """
    if isinstance(body, ChatBody):
        last = body.messages[-1]
        goes_on = body.continue_ and last.role == "assistant" and not last.tool_calls
        return last.content if goes_on and isinstance(last.content, str) else ""
    if body.continue_ and body.constraint(data):
        message = "To continue a raw text under a constraint, give the old reply that it ends with as answer_start."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "answer_start")
    return ""


def _cut(body: GenerationBody, result: GenerationResult) -> Json | None:
    """Why the reply is incomplete, if it is. Free text may end at a limit that the caller has set."""
    finished, limit = result.finished, body.max_completion_tokens or body.max_tokens
    num_tokens = finished.usage.num_completion_tokens
    cut_calls = [call.arguments for call in result.calls if not call.is_complete]
    if finished.reason != "length" and finished.constraint_status != "incomplete" and not cut_calls:
        return None
    text = result.text + "".join(cut_calls)
    if finished.reason == "length" and (limit is None or num_tokens < limit):
        cause = f"The context was full after {num_tokens:,} tokens of the reply. Raise ctx_size, or set max_tokens."
        return {"code": ErrorCode.CONTEXT_LENGTH_EXCEEDED.name, "message": cause, "text": text}
    must_call = isinstance(body, ChatBody) and (use := body.tool_use()) and use.is_required
    if not (finished.constraint_status or must_call or cut_calls or (result.reasoning and not text)):
        return None
    cause = f"The reply was cut off after {num_tokens:,} tokens. Raise max_tokens, or ask for less."
    return {"code": ErrorCode.CONSTRAINT_VIOLATED.name, "message": cause, "text": text}
