"""The kinds of prompt that the generator takes: a chat, a fill-in-the-middle pair, a text or token ids."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modules.contracts.generation import Engine
from modules.contracts.pictures import Picture, without_marks
from modules.store.character import Lorebook

# Has `role` and a string `content`. It may have `reasoning_content`, `tool_call_id`, or `tool_calls` in the form that
# templates read.
Message = Mapping[str, Any]
# Finds a request's engine, and may wait for a load. The constraint is compiled first, so a bad one fails at once.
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
    allowed_names: Sequence[str] | None = None  # The prompt still lists all the tools.
    is_parallel: bool | None = None
    parallel_only_if_native: bool = False  # Applies when is_parallel is None.
    extra_properties: bool = False  # Also allow the arguments that a tool's schema does not name.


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
    instructions: str = ""  # Goes before everything else.
    examples: str = ""
    reminder: str = ""  # Goes after the transcript.
    lorebook: Lorebook | None = None
    recent_texts: Sequence[str] = ()  # Where the lorebook's keys are looked for.


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, such as enable_thinking.
    tool_use: ToolUse | None = None
    template: str | None = None  # Replaces the model's.
    continues: bool = False  # The reply continues the last message, which may be the user's.
    may_drop_turns: bool = False  # Drop the oldest turns, but never the system prompt, until the rest fit.
    persona: Persona | None = None
    merges_same_role: bool = False  # Merge consecutive messages of one role, as many templates require.
    quotable: Sequence[str] | None = None  # What `x-quote` values are taken from, if not the user's messages.
    pictures: Sequence[Picture] = ()  # The pictures whose markers appear in the messages.


@dataclass(frozen=True)
class Infill:
    before: str
    after: str


Prompt = Chat | Infill | str | tuple[int, ...]


async def quotable_texts(engine: Engine, prompt: Prompt, begun_with: str) -> list[str]:
    """What an `x-quote` value may be taken from: the user's messages, or a completion's prompt."""
    if isinstance(prompt, Chat) and prompt.quotable is not None:
        return list(map(without_marks, prompt.quotable))
    if isinstance(prompt, Chat):
        return [without_marks(message["content"]) for message in prompt.messages if message["role"] == "user"]
    if isinstance(prompt, Infill):
        return [prompt.before, prompt.after]
    return [(prompt if isinstance(prompt, str) else await engine.decode(prompt)).removesuffix(begun_with)]
