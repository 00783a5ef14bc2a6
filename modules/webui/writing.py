"""Text that a model is writing for the page: what was ordered, and what has come so far."""

import asyncio
import textwrap
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace

from modules.contracts.constraints import Constraint
from modules.contracts.generation import (
    Event,
    Finished,
    ReasoningDelta,
    ReplySettings,
    Rewritten,
    Started,
    TextDelta,
    TokenScore,
)
from modules.conversation.chat import Chat, Prompt
from modules.conversation.turn import Turn
from modules.store.chat_records import ReplyFacts

_REDRAW_SECONDS = 0.04


@dataclass(frozen=True)
class Order:
    prompt: Prompt
    settings: ReplySettings
    constraint: Constraint | None
    turn: Turn | None = None  # The Chat tab's, which has called some of the extensions' hooks already.


class Writing:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.text = ""
        self.is_rewritten = False  # By an extension, so the scores no longer spell it.
        self.reasoning = ""
        self.scores: list[TokenScore] = []
        self.facts = ReplyFacts("writing", constraint="incomplete" if order.constraint else None)
        self.has_ended = False  # Its text and facts are final.
        self.is_done = False  # It has also been kept.
        self.must_stop = asyncio.Event()
        self._changed = asyncio.Event()
        self._began: float | None = None

    async def changes(self) -> AsyncGenerator[None, None]:
        """At once, then after changes at a pace that an eye can follow, and last when it is done."""
        while True:
            changed, was_done, has_text = self._changed, self.is_done, bool(self.text or self.reasoning)
            began = time.monotonic()
            yield
            if was_done:
                return
            if has_text:  # A text that is slow to draw is drawn less often.
                await asyncio.sleep(max(_REDRAW_SECONDS, min(1, 2 * (time.monotonic() - began))))
            await changed.wait()

    def take(self, event: Event) -> None:
        match event:
            case Started():
                self._began = time.monotonic()
            case TextDelta():
                self.text += event.text
            case Rewritten():
                self.text, self.is_rewritten = event.text, True
            case ReasoningDelta():
                self.reasoning += event.text
            case TokenScore():
                self.scores.append(event)
            case Finished():
                self.facts = _finished(self.facts, event, self.order.prompt)
        self.facts = replace(self.facts, seconds=time.monotonic() - self._began if self._began else 0)
        self.announce()

    async def compose(self, write: Callable[[], Awaitable[None]]) -> None:
        """`write` has the model answer `order`. A chat's reply does that several times."""
        await write()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _finished(facts: ReplyFacts, event: Finished, prompt: Prompt) -> ReplyFacts:
    warnings = event.warnings
    if isinstance(prompt, Chat) and (count := event.num_dropped_messages):
        first_kept = [message for message in prompt.messages if message["role"] != "system"][count]["content"]
        excerpt = textwrap.shorten(first_kept[:200], 60, placeholder="…")
        warnings += (
            f"The {count} oldest messages no longer fit the context and were left out. "
            f"The model saw the system prompt and everything from “{excerpt}” on.",
        )
    return replace(
        facts,
        state="finished",
        constraint=event.constraint_status,
        reached_limit=event.reason == "length",
        was_steered=event.was_steered,
        num_prompt_tokens=event.usage.num_prompt_tokens,
        num_tokens=event.usage.num_completion_tokens,
        warnings=warnings,
    )
