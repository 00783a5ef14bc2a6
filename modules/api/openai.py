"""OpenAI's completions and chat completions: the routes, their encoders, and log-probabilities in both shapes."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import ClassVar

from fastapi import APIRouter, Request
from fastapi.sse import format_sse_event
from pydantic_core import to_jsonable_python
from starlette.responses import Response

from modules.api.bodies import ChatBody, CompletionBody, GenerationBody
from modules.api.endpoints import add_post
from modules.api.replies import Encoder, Json, frame, generate
from modules.contracts.generation import (
    AlteredValue,
    ArgumentsDelta,
    CallBegan,
    Candidate,
    Event,
    Finished,
    ReasoningDelta,
    TextDelta,
    TokenScore,
)
from modules.conversation.result import GeneratedCall, GenerationResult
from modules.serving.services import Services


def completion_routes(services: Services) -> APIRouter:
    async def text_of(prompt: str | tuple[int, ...], model: str | None) -> str:
        return prompt if isinstance(prompt, str) else await (await services.host.find(model))[1].decode(prompt)

    async def complete(body: CompletionBody, _: Request) -> Response:
        echoes = [await text_of(prompt, body.model) for prompt in body.plain_prompts()] if body.echo else []
        return await generate(services, body, _CompletionEncoder(body, echoes))

    async def chat(body: ChatBody, _: Request) -> Response:
        return await generate(services, body, _ChatEncoder(body))

    router = APIRouter()
    add_post(router, "/v1/completions", CompletionBody, complete, "Continue a text, or fill in its middle")
    add_post(router, "/v1/chat/completions", ChatBody, chat, "Answer a chat")
    return router


class _OpenAIEncoder(Encoder):
    """What the two routes' responses share: the choices, the usage and the end of a stream."""

    id_prefix: ClassVar[str]
    whole_type: ClassVar[str]
    chunk_type: ClassVar[str]

    def __init__(self, body: GenerationBody) -> None:
        super().__init__()
        self._body = body
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._scores: dict[int, PendingScores] = defaultdict(PendingScores)
        self._num_sent_scores: Counter[int] = Counter()

    def add(self, index: int, event: Event) -> None:
        super().add(index, event)
        self._scores[index].add(event)

    def response_body(self) -> Json:
        choices = [
            self._choice(index, self._whole_content(index, choice) | self._token_scores(choice.scores), choice.finished)
            for index, choice in enumerate(self.choices)
        ]
        return self._object(self.whole_type, choices, [c.finished for c in self.choices]) | {"usage": self._usage()}

    def frames(self, index: int, event: Event) -> list[bytes]:
        if (content := self._chunk_content(index, event)) is None:
            return []
        finished = event if isinstance(event, Finished) else None
        scores = self.choices[index].scores[self._num_sent_scores[index] :]
        self._num_sent_scores[index] += len(scores)
        choice = self._choice(index, content | self._token_scores(scores), finished)
        return [frame(self._object(self.chunk_type, [choice], [finished] if finished else []))]

    def closing_frames(self) -> list[bytes]:
        usage = frame(self._object(self.chunk_type, []) | {"usage": self._usage()})
        return [usage] * bool(self._body.stream_options.include_usage) + [format_sse_event(data_str="[DONE]")]

    def _whole_content(self, index: int, choice: GenerationResult) -> Json:
        raise NotImplementedError

    def _chunk_content(self, index: int, event: Event) -> Json | None:
        raise NotImplementedError

    def _logprobs(self, index: int) -> Json:
        raise NotImplementedError

    def _token_scores(self, scores: Sequence[TokenScore]) -> Json:
        return {"token_scores": to_jsonable_python(scores, bytes_mode="base64")} if self._body.token_scores else {}

    def _choice(self, index: int, content: Json, finished: Finished | None) -> Json:
        scores = self._logprobs(index) if self._body.scoring() else None
        choice = {"index": index, **content, "logprobs": scores, "finish_reason": finished and finished.reason}
        choice |= {"stop_reason": finished.stop_string} if finished and finished.stop_string else {}
        return choice | (constraint_field(finished) if finished else {})

    def _object(self, object_type: str, choices: list[Json], finishes: Sequence[Finished] = ()) -> Json:
        return {
            **self._header,
            "model": self.model,
            "object": object_type,
            "choices": choices,
            **warnings_field(finishes),
        }

    def _usage(self) -> Json:
        usages = [choice.finished.usage for choice in self.choices]
        # A prompt counts once however many choices it has: one choice prefilled it, and the others copied its KV cache.
        groups = (usages[start : start + self._body.n] for start in range(0, len(usages), self._body.n))
        prompts = [min(group, key=lambda usage: usage.num_cached_tokens) for group in groups]
        num_prompt, num_completion = (
            sum(u.num_prompt_tokens for u in prompts),
            sum(u.num_completion_tokens for u in usages),
        )
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.num_cached_tokens for usage in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.num_reasoning_tokens for usage in usages),
                "forced_tokens": sum(usage.num_forced_tokens for usage in usages),
                "accepted_prediction_tokens": sum(usage.num_accepted_draft_tokens for usage in usages),
                "rejected_prediction_tokens": sum(usage.num_rejected_draft_tokens for usage in usages),
                "repaired_logits": sum(usage.num_repaired_logits for usage in usages),
            },
        }


class _CompletionEncoder(_OpenAIEncoder):
    id_prefix = "cmpl"
    whole_type = chunk_type = "text_completion"

    def __init__(self, body: GenerationBody, echoes: Sequence[str] = ()) -> None:
        """`echoes` has one text for each prompt, or is empty."""
        super().__init__(body)
        self._echoes = dict(enumerate(text for text in echoes for _ in range(body.n)))
        self._scores.update({index: PendingScores(text) for index, text in self._echoes.items()})

    def _whole_content(self, index: int, choice: GenerationResult) -> Json:
        return {"text": self._echoes.get(index, "") + choice.text, **_reasoning(choice.reasoning)}

    def _chunk_content(self, index: int, event: Event) -> Json | None:
        if not isinstance(event, TextDelta | ReasoningDelta | Finished):
            return None
        text = self._echoes.pop(index, "") + (event.text if isinstance(event, TextDelta) else "")
        return {"text": text, **_reasoning(event.text if isinstance(event, ReasoningDelta) else "")}

    def _logprobs(self, index: int) -> Json:
        return _completion_logprobs(self._scores[index])


class _ChatEncoder(_OpenAIEncoder):
    id_prefix = "chatcmpl"
    whole_type = "chat.completion"
    chunk_type = "chat.completion.chunk"

    def opening_frames(self) -> list[bytes]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [frame(self._object(self.chunk_type, [{"index": i, **opening}])) for i in range(len(self.choices))]

    def _whole_content(self, index: int, choice: GenerationResult) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None, **_reasoning(choice.reasoning)}
        if calls := choice.complete_calls:
            message |= {"content": choice.text if choice.text.strip() else None, "tool_calls": list(map(_call, calls))}
        return {"message": message}

    def _chunk_content(self, index: int, event: Event) -> Json | None:
        position = {"index": len(self.choices[index].calls) - 1}
        match event:
            case TextDelta(text):
                return {"delta": {"content": text}}
            case ReasoningDelta(text):
                return {"delta": _reasoning(text)}
            case CallBegan(call_id, name):
                return {"delta": {"tool_calls": [position | _call(GeneratedCall(call_id, name))]}}
            case ArgumentsDelta(text):
                return {"delta": {"tool_calls": [position | {"function": {"arguments": text}}]}}
        return {"delta": {}} if isinstance(event, Finished) else None

    def _logprobs(self, index: int) -> Json:
        return chat_logprobs(self._scores[index])


def constraint_field(finished: Finished) -> Json:
    steered = {"steered": True} if finished.was_steered else {}
    fields: Json = (
        {"constraint": {"status": finished.constraint_status, **steered}} if finished.constraint_status else {}
    )
    if finished.altered_values:
        fields["altered_values"] = list(map(_altered_value, finished.altered_values))
    return fields


def _altered_value(value: AlteredValue) -> Json:
    call = {} if value.call_index is None else {"tool_call": value.call_index}
    return {"path": value.path, "cause": value.cause, **call}


def warnings_field(finishes: Sequence[Finished]) -> Json:
    warnings = [warning for finished in finishes for warning in finished.warnings]
    if num_dropped := max((finished.num_dropped_messages for finished in finishes), default=0):
        warnings.append(f"The {num_dropped} oldest messages were left out to fit truncation_length.")
    return {"warnings": list(dict.fromkeys(warnings))} if warnings else {}


def _call(call: GeneratedCall) -> Json:
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text} if text else {}


class PendingScores:
    """Holds each token's log-probability back until its text is sent, so that a stop string's tokens are left out."""

    def __init__(self, echo: str | None = None) -> None:
        """With `echo` the stop token is scored too, because evaluation tools treat the last log-prob as generated."""
        self._roles = ("text",) if echo is None else ("prompt", "text", "stop")
        self._remaining_echo = memoryview((echo or "").encode())
        self._scores: list[TokenScore] = []
        self._num_unscored_bytes = 0
        self._releases_all = False
        self._num_characters = 0

    def add(self, event: Event) -> None:
        if isinstance(event, TokenScore) and event.role in self._roles:
            self._scores.append(event)
        elif isinstance(event, TextDelta):
            self._num_unscored_bytes += len(event.text.encode())
        elif isinstance(event, Finished):
            self._releases_all = not (
                event.stop_string or event.reason == "tool_calls" or event.constraint_status == "incomplete"
            )

    def release(self) -> list[TokenScore]:
        count = 0
        for score in self._scores:
            if score.role == "text":
                if self._num_unscored_bytes <= 0 and not self._releases_all:
                    break
                self._num_unscored_bytes -= len(score.token.piece)
            count += 1
        released, self._scores = self._scores[:count], self._scores[count:]
        return released

    def next_offset(self, score: TokenScore) -> int:
        """Where the token starts in the text. The echoed prompt lacks the tokenizer's BOS or leading space."""
        offset, piece = self._num_characters, score.token.piece
        if score.role == "prompt":
            spellings = (piece, piece.removeprefix(b" "), b"")
            piece = next(spelling for spelling in spellings if self._remaining_echo[: len(spelling)] == spelling)
            self._remaining_echo = self._remaining_echo[len(piece) :]
        self._num_characters += sum(byte & 0xC0 != 0x80 for byte in piece)
        return offset


def chat_logprobs(pending: PendingScores) -> Json:
    def entry(token: Candidate) -> Json:
        return {"token": _token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}

    content = [entry(score.token) | {"top_logprobs": list(map(entry, score.top))} for score in pending.release()]
    return {"content": content, "refusal": None}


def _completion_logprobs(pending: PendingScores) -> Json:
    scores = pending.release()
    return {
        "tokens": [_token_text(score.token) for score in scores],
        "token_logprobs": [score.token.logprob for score in scores],
        "top_logprobs": [None if s.token.logprob is None else _logprobs_by_text([*s.top, s.token]) for s in scores],
        "text_offset": list(map(pending.next_offset, scores)),
    }


def _logprobs_by_text(tokens: Sequence[Candidate]) -> dict[str, float | None]:
    """If two tokens have the same text, the first counts."""
    found: dict[str, float | None] = {}
    for token in tokens:
        found.setdefault(_token_text(token), token.logprob)
    return found


def _token_text(token: Candidate) -> str:
    return token.piece.decode(errors="backslashreplace")
