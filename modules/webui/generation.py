"""Runs each of the page's replies as a task of the server, so that no browser's pace or absence affects it."""

import asyncio
import logging
import textwrap
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import aclosing
from dataclasses import dataclass, replace

from modules.compat.hooks import RequestHooks
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import (
    Engine,
    Event,
    Finished,
    ReplySettings,
    Started,
)
from modules.conversation.chat import Chat, Prompt
from modules.conversation.result import GenerationResult
from modules.serving.generator import Generator
from modules.serving.host import ModelHost
from modules.serving.request_context import model_name, redacted
from modules.store.chat_records import ReplyFacts

_REDRAW_SECONDS = 0.04


logger = logging.getLogger(__name__)

_KEEP_SECONDS = 0.4
_COUNTING_SECONDS = 0.5


# MERGED writing: Text that a model is writing for the page: what was ordered, and what has come so far.


@dataclass(frozen=True)
class GenerationInput:
    prompt: Prompt
    settings: ReplySettings
    constraint: Constraint | None
    hooks: RequestHooks | None = None  # The Chat tab's, which has called some of the extensions' hooks already.


class LiveGeneration:
    def __init__(self, generation_input: GenerationInput) -> None:
        self.input = generation_input
        self.result = GenerationResult()
        self.facts = ReplyFacts("writing", constraint="incomplete" if generation_input.constraint else None)
        self.has_ended = False  # Its text and facts are final.
        self.is_done = False  # It has also been kept.
        self.stop_requested = asyncio.Event()
        self._changed = asyncio.Event()
        self._began: float | None = None

    async def changes(self) -> AsyncGenerator[None, None]:
        """At once, then after changes at a pace that an eye can follow, and last when it is done."""
        while True:
            changed, was_done, has_text = self._changed, self.is_done, bool(self.result.text or self.result.reasoning)
            began = time.monotonic()
            yield
            if was_done:
                return
            if has_text:  # A text that is slow to draw is drawn less often.
                await asyncio.sleep(max(_REDRAW_SECONDS, min(1, 2 * (time.monotonic() - began))))
            await changed.wait()

    def take(self, event: Event) -> None:
        self.result.add(event)
        match event:
            case Started():
                self._began = time.monotonic()
            case Finished():
                self.facts = _finished(self.facts, event, self.input.prompt)
        self.facts = replace(self.facts, seconds=time.monotonic() - self._began if self._began else 0)
        self.notify()

    async def run(self, write: Callable[[], Awaitable[None]]) -> None:
        """`write` has the model answer `order`. A chat's reply does that several times."""
        await write()

    def notify(self) -> None:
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


# MERGED writer: Runs each of the page's replies as a task of the server, so that no browser's pace or absence affects it.  # noqa: E501


Saver = Callable[[LiveGeneration], Awaitable[None]]


class GenerationTasks:
    """A key names a place that one text at a time is written for, such as a user's chat."""

    def __init__(self, host: ModelHost, generator: Generator) -> None:
        self._host = host
        self._generator = generator
        self._running: dict[Hashable, tuple[LiveGeneration, asyncio.Task[None]]] = {}

    def require_idle(self, key: Hashable) -> None:
        if key in self._running:
            raise GramaryeError(ErrorCode.OVERLOADED, "The model is still writing here. Wait for it, or press Stop.")

    def start(self, key: Hashable, generation_input: GenerationInput, keep: Saver | None = None) -> LiveGeneration:
        return self.begin(key, LiveGeneration(generation_input), keep)

    def begin(self, key: Hashable, generation: LiveGeneration, keep: Saver | None = None) -> LiveGeneration:
        """`keep` stores the text, a few times a second and at the end. A failure ends up in the writing's facts."""
        self.require_idle(key)
        self._running[key] = (generation, asyncio.create_task(self._run(key, generation, keep)))
        return generation

    async def watch(
        self, key: Hashable, generation_input: GenerationInput, keep: Saver | None = None
    ) -> AsyncGenerator[LiveGeneration, None]:
        """For a text that only its handler shows: closing this stops it."""
        generation = self.start(key, generation_input, keep)
        try:
            async for _ in generation.changes():
                yield generation
        finally:
            generation.stop_requested.set()

    async def stop(self, key: Hashable) -> None:
        if key in self._running:
            generation, task = self._running[key]
            generation.stop_requested.set()
            await asyncio.wait([task])

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._running)))

    async def _run(self, key: Hashable, generation: LiveGeneration, keep: Saver | None) -> None:
        tasks = [asyncio.create_task(self._generate(generation)), asyncio.create_task(generation.stop_requested.wait())]
        try:
            try:
                while not (await asyncio.wait(tasks, timeout=_KEEP_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if keep:
                        await keep(generation)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if generation.facts.state == "writing":
                generation.facts = replace(generation.facts, state="stopped", num_tokens=await self._count(generation))
            generation.has_ended = True
            if keep:
                await keep(generation)
        except Exception as error:
            generation.facts = replace(
                generation.facts, state="failed", error=f"It could not be saved. {as_coded(error)}"
            )
            logger.error("A reply failed. %s", generation.facts.error)
        finally:
            del self._running[key]
            generation.is_done = True
            generation.notify()

    async def _generate(self, generation: LiveGeneration) -> None:
        async def get_engine() -> Engine:
            name, engine = await self._host.find()
            generation.facts = replace(generation.facts, model=model_name(name))
            return engine

        async def write() -> None:
            generation_input = generation.input
            events = self._generator.generate(
                get_engine,
                generation_input.prompt,
                generation_input.settings,
                generation_input.constraint,
                generation_input.hooks or "page",
            )
            async with aclosing(events):
                async for event in events:
                    generation.take(event)

        try:
            await generation.run(write)
        except Exception as error:
            generation.facts = replace(generation.facts, state="failed", error=redacted(as_coded(error)).message)

    async def _count(self, generation: LiveGeneration) -> int:
        """The engine reports no usage for a reply that was cancelled. 0 if the worker is too busy to count."""
        try:
            async with asyncio.timeout(_COUNTING_SECONDS):
                text = generation.result.reasoning + generation.result.text
                return len(await (await self._host.engine()).tokenize(text)) if text else 0
        except (TimeoutError, GramaryeError):
            return 0
