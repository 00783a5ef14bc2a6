"""Runs each of the page's generations as a server task, so that a slow or closed browser does not affect it."""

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
from modules.contracts.generation import Engine, Event, Finished, ReplySettings, Started
from modules.contracts.pictures import without_marks
from modules.conversation.chat import Chat, Prompt
from modules.conversation.prompt import RenderedChat
from modules.conversation.result import GenerationResult
from modules.serving.generator import Generator
from modules.serving.host import ModelHost
from modules.serving.request_context import model_name, redacted
from modules.store.chat_records import ReplyMetadata
from modules.webui.chat.model import ChatModel

logger = logging.getLogger(__name__)

_REDRAW_SECONDS = 0.04
_SAVE_SECONDS = 0.4
_TOKENIZE_SECONDS = 0.5

Renderer = Callable[[Chat], Awaitable[RenderedChat]]


@dataclass(frozen=True)
class GenerationInput:
    prompt: Prompt
    settings: ReplySettings
    constraint: Constraint | None
    hooks: RequestHooks | None = None  # Set by the Chat tab, which has already run some of the extensions' hooks.
    model: ChatModel | None = None  # None for the main model.


class LiveGeneration:
    """A generation in progress, which any number of readers can follow."""

    def __init__(self, generation_input: GenerationInput) -> None:
        self.input = generation_input
        self.result = GenerationResult()
        self.facts = ReplyMetadata("writing", constraint="incomplete" if generation_input.constraint else None)
        self.engine: Engine | None = None  # Set once the model is found.
        self.has_ended = False  # The text and the facts are final.
        self.is_done = False  # The generation has ended and been saved.
        self.stop_requested = asyncio.Event()
        self._changed = asyncio.Event()
        self._started_at: float | None = None

    async def changes(self) -> AsyncGenerator[None, None]:
        """Yields at once, then after changes (throttled), and a last time when the generation is done."""
        while True:
            changed, was_done, has_text = self._changed, self.is_done, bool(self.result.text or self.result.reasoning)
            began = time.monotonic()
            yield
            if was_done:
                return
            if has_text:  # A text that is slow to render is rendered less often.
                await asyncio.sleep(max(_REDRAW_SECONDS, min(1, 2 * (time.monotonic() - began))))
            await changed.wait()

    def add(self, event: Event) -> None:
        self.result.add(event)
        match event:
            case Started():
                self._started_at = time.monotonic()
            case Finished():
                self.facts = _finished_facts(self.facts, event, self.input.prompt)
        self.facts = replace(self.facts, seconds=time.monotonic() - self._started_at if self._started_at else 0)
        self.notify()

    async def run(self, generate: Callable[[], Awaitable[None]], render: Renderer) -> None:
        """`generate` runs the model on `self.input`. A chat with tools overrides this, to call it once per round."""
        await generate()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


Saver = Callable[[LiveGeneration], Awaitable[None]]


class GenerationTasks:
    """The running generations, at most one for each key. A key says where the text goes, such as a user's chat."""

    def __init__(self, host: ModelHost, generator: Generator) -> None:
        self._host = host
        self._generator = generator
        self._running: dict[Hashable, tuple[LiveGeneration, asyncio.Task[None]]] = {}

    def require_idle(self, key: Hashable) -> None:
        if key in self._running:
            raise GramaryeError(ErrorCode.OVERLOADED, "The model is still writing here. Wait for it, or press Stop.")

    def start(self, key: Hashable, generation: LiveGeneration, save: Saver | None = None) -> LiveGeneration:
        """`save` is called a few times a second and at the end. A failure is reported in `generation.facts`."""
        self.require_idle(key)
        self._running[key] = (generation, asyncio.create_task(self._run(key, generation, save)))
        return generation

    async def stream(self, key: Hashable, generation_input: GenerationInput) -> AsyncGenerator[LiveGeneration, None]:
        """Starts a generation and yields it at each change. Closing the stream stops the generation."""
        generation = self.start(key, LiveGeneration(generation_input))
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

    async def stop_all_of(self, user: str) -> None:
        keys = [key for key, (generation, _) in self._running.items() if generation.input.settings.user == user]
        await asyncio.gather(*map(self.stop, keys))

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._running)))

    async def _run(self, key: Hashable, generation: LiveGeneration, save: Saver | None) -> None:
        tasks = [asyncio.create_task(self._generate(generation)), asyncio.create_task(generation.stop_requested.wait())]
        try:
            try:
                while not (await asyncio.wait(tasks, timeout=_SAVE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if save:
                        await save(generation)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if generation.facts.state == "writing":
                generation.facts = replace(
                    generation.facts, state="stopped", num_tokens=await self._count_tokens(generation)
                )
            generation.has_ended = True
            if save:
                await save(generation)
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
            name, engine = await (generation.input.model or self._host).find()
            generation.engine, generation.facts = engine, replace(generation.facts, model=model_name(name))
            return engine

        async def generate() -> None:
            prompt, settings, hooks = generation.input.prompt, generation.input.settings, generation.input.hooks
            events = self._generator.generate(
                get_engine, prompt, settings, generation.input.constraint, hooks or "page"
            )
            async with aclosing(events):
                async for event in events:
                    generation.add(event)

        async def render(chat: Chat) -> RenderedChat:
            return await self._generator.render(await get_engine(), chat, generation.input.settings, None)

        try:
            await generation.run(generate, render)
        except Exception as error:
            message = redacted(as_coded(error)).message
            generation.facts = replace(generation.facts, state="failed", error=message)

    async def _count_tokens(self, generation: LiveGeneration) -> int:
        """Counts a stopped generation's tokens, for which the engine reports no usage. 0 if the worker is too busy."""
        try:
            async with asyncio.timeout(_TOKENIZE_SECONDS):
                text = generation.result.reasoning + generation.result.text
                return len(await generation.engine.tokenize(text)) if text and generation.engine else 0
        except (TimeoutError, GramaryeError):
            return 0


def _finished_facts(facts: ReplyMetadata, event: Finished, prompt: Prompt) -> ReplyMetadata:
    warnings = event.warnings
    if isinstance(prompt, Chat) and (count := event.num_dropped_messages):
        first_kept = [message for message in prompt.messages if message["role"] != "system"][count]["content"]
        excerpt = textwrap.shorten(without_marks(first_kept)[:200], 60, placeholder="…") or "a picture"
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
