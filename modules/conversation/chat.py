"""What the front ends ask the generator to answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modules.contracts.generation import Engine
from modules.store.character import Lorebook

# `role` and a text `content`; perhaps `reasoning_content`, `tool_call_id`, or `tool_calls` as templates read them.
Message = Mapping[str, Any]
# Finds a request's engine, which may wait for a load. A bad constraint is refused before it is called.
EngineSource = Callable[[], Awaitable[Engine]]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool]
    is_required: bool = False
    allowed_names: Sequence[str] | None = None  # The model is still told of them all.
    is_parallel: bool | None = None
    parallel_only_if_native: bool = (
        False  # Where the above is None, only a model that has learned its format calls in parallel.
    )


@dataclass(frozen=True)
class Persona:
    """Makes the chat a transcript of two named speakers, for a model that plays a character."""

    user_name: str
    bot_name: str
    context: str = ""
    user_bio: str = ""
    greeting: str = ""
    template: str | None = None  # For the transcript.
    command: str | None = None  # Wraps the transcript in one instruction to the model's own template.
    instructions: str = ""  # Before all else.
    examples: str = ""
    reminder: str = ""  # After the transcript.
    lorebook: Lorebook | None = None
    recent_texts: Sequence[str] = ()  # Where the lorebook's keys are looked for.


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, such as enable_thinking.
    tool_use: ToolUse | None = None
    template: str | None = None  # In place of the model's.
    continues: bool = False  # The reply goes on from the last message, which may be the user's.
    may_drop_turns: bool = False  # The oldest go, though never the system prompt, until the rest fit.
    persona: Persona | None = None
    merges_same_role: bool = False  # Messages in a row from one side become one, as many templates demand.


@dataclass(frozen=True)
class Infill:
    before: str
    after: str


Prompt = Chat | Infill | str | tuple[int, ...]
