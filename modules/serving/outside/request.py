"""A request for a server that has its own chat template and grammar compiler, fitted to that server's context."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modules.contracts.constraints import CallConstraint, Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, Engine, GenerationRequest
from modules.contracts.pictures import Picture, split_at_marks
from modules.conversation.chat import Chat, Message, Prompt, ToolUse, quotable_texts
from modules.conversation.prompt import without_oldest_turns
from modules.serving.token_counts import count_tokens

Json = dict[str, Any]

_SPARE_TOKENS = 8

# The server's template is not known. This one stands in where a prompt is counted, shown or given to an extension.
TRANSCRIPT_FORMAT = ChatFormat(
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class OutsideRequest(GenerationRequest):
    """A request that also keeps the unrendered chat and the uncompiled constraints."""

    chat: Chat | None = None  # None for a plain prompt.
    rendered: str = ""  # The rendered prompt, before any extension changed it.
    source: Constraint | None = None
    tool_schemas: tuple[tuple[str, Constraint], ...] = ()  # Of the tools that may be called.
    quotable: tuple[str, ...] = ()  # For `x-quote`.
    warnings: tuple[str, ...] = ()


async def for_outside(
    engine: Engine,
    request: GenerationRequest,
    prompt: Prompt,
    constraint: Constraint | None,
    messages: Sequence[Message],
    calls: CallConstraint | None,
) -> OutsideRequest:
    """`messages` are the chat template's input. A role-play transcript has none, and is sent as a plain prompt."""
    chat = prompt if isinstance(prompt, Chat) else None
    has_quotes = any(each and each.quoted for each in (request.constraint, request.calls and request.calls.constraint))
    quotable = await quotable_texts(engine, prompt, request.settings.begun_with) if has_quotes else []
    if chat and not messages and (request.pictures or calls):
        message = "An outside engine takes no pictures or tools in the mode chat. Use instruct or chat-instruct."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, "mode")
    if chat and messages:
        variables = {**chat.variables, **({"enable_thinking": False} if request.settings.reasoning_budget == 0 else {})}
        continues = chat.continues or chat.persona is not None
        chat = replace(chat, messages=messages, variables=variables, continues=continues, persona=None)
        chat = replace(chat, tool_use=_with_only(chat.tool_use, calls) if calls and chat.tool_use else None)
    return OutsideRequest(
        **vars(request),
        chat=chat if messages else None,
        rendered=str(request.prompt),
        source=constraint,
        tool_schemas=calls.schemas if calls else (),
        quotable=tuple(quotable),
    )


def openai_message(message: Message, pictures: Sequence[Picture]) -> Json:
    parts = split_at_marks(message["content"], pictures)
    written = dict(message)
    if any(isinstance(part, Picture) for part in parts):
        written["content"] = list(map(_content_part, parts))
    if calls := message.get("tool_calls"):
        written["tool_calls"] = [{**call, "function": _with_text_arguments(call["function"])} for call in calls]
    return written


def as_base64(picture: Picture) -> str:
    return base64.b64encode(picture.data).decode()


def _with_only(use: ToolUse, calls: CallConstraint) -> ToolUse:
    """Leaves out the tools whose schemas are broken."""
    return replace(use, tools=[tool for tool in use.tools if use.allowed_names or tool.name in dict(calls.schemas)])


def _content_part(part: str | Picture) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = "png" if part.data.startswith(b"\x89PNG") else "jpeg"
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{as_base64(part)}"}}


def _with_text_arguments(function: Mapping[str, Any]) -> Json:
    given = function["arguments"]
    return {**function, "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)}


async def within_context(engine: Engine, request: OutsideRequest, context_length: int) -> OutsideRequest:
    """Applies `context_limit` and `min_room`, which the server lacks. A plain prompt may be cut at its start."""
    settings, prompt = request.settings, request.prompt
    if not (settings.context_limit or settings.may_lose_start or settings.min_room > 1):
        return request
    context = settings.context_within(context_length)
    is_fixed = settings.max_tokens is not None and not settings.shrink_to_fit
    room = context - (settings.max_tokens or 0 if is_fixed else min(settings.min_room, context // 2))
    may_cut = request.chat is None and request.suffix is None and (settings.may_lose_start or settings.context_limit)
    count = await _count_prompt(engine, request)
    while count > room > 1 and may_cut:
        request = replace(request, prompt=request.prompt[-(len(request.prompt) * (room - 1) // count or 1) :])
        count = await _count_prompt(engine, request) if len(request.prompt) > 1 else 1
    has_old_turns = request.chat and request.chat.may_drop_turns and without_oldest_turns(request.chat)
    if count > room and (has_old_turns or context < context_length):  # Otherwise the server's own count decides.
        message = (
            f"The prompt has about {count:,} tokens, which leaves the reply no room in a context of {context:,}. "
            "Shorten it, or lower max_tokens."
        )
        raise GramaryeError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
    if context < context_length:
        settings = replace(settings, max_tokens=min(settings.max_tokens or context, context - count))
    warnings = [f"The prompt lost its start, and only about its last {count} tokens were read."] * (
        request.prompt != prompt
    )
    return replace(request, settings=settings, warnings=(*request.warnings, *warnings))


async def tokens_left(engine: Engine, request: OutsideRequest, context_length: int) -> int:
    return max(1, context_length - await _count_prompt(engine, request) - _SPARE_TOKENS)


async def _count_prompt(engine: Engine, request: OutsideRequest) -> int:
    if not isinstance(request.prompt, str):
        return len(request.prompt)
    return await count_tokens(engine, request.prompt + (request.suffix or ""), request.pictures)
