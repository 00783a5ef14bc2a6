"""Runs each of the page's replies as a task of the server, so that no browser's pace or absence affects it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import aclosing
from dataclasses import replace

from modules.access.redaction import model_name, redacted
from modules.catalog.host import ModelHost
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import (
    Engine,
)
from modules.conversation.extended_responder import ExtendedResponder
from modules.webui.writing import Order, Writing

logger = logging.getLogger(__name__)

_KEEP_SECONDS = 0.4
_COUNTING_SECONDS = 0.5

Keeper = Callable[[Writing], Awaitable[None]]


class Writer:
    """A key names a place that one text at a time is written for, such as a user's chat."""

    def __init__(self, host: ModelHost, responder: ExtendedResponder) -> None:
        self._host = host
        self._responder = responder
        self._running: dict[Hashable, tuple[Writing, asyncio.Task[None]]] = {}

    def require_idle(self, key: Hashable) -> None:
        if key in self._running:
            raise GramaryeError(ErrorCode.OVERLOADED, "The model is still writing here. Wait for it, or press Stop.")

    def start(self, key: Hashable, order: Order, keep: Keeper | None = None) -> Writing:
        return self.begin(key, Writing(order), keep)

    def begin(self, key: Hashable, writing: Writing, keep: Keeper | None = None) -> Writing:
        """`keep` stores the text, a few times a second and at the end. A failure ends up in the writing's facts."""
        self.require_idle(key)
        self._running[key] = (writing, asyncio.create_task(self._run(key, writing, keep)))
        return writing

    async def watch(self, key: Hashable, order: Order, keep: Keeper | None = None) -> AsyncGenerator[Writing, None]:
        """For a text that only its handler shows: closing this stops it."""
        writing = self.start(key, order, keep)
        try:
            async for _ in writing.changes():
                yield writing
        finally:
            writing.must_stop.set()

    async def stop(self, key: Hashable) -> None:
        if key in self._running:
            writing, task = self._running[key]
            writing.must_stop.set()
            await asyncio.wait([task])

    async def aclose(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._running)))

    async def _run(self, key: Hashable, writing: Writing, keep: Keeper | None) -> None:
        tasks = [asyncio.create_task(self._generate(writing)), asyncio.create_task(writing.must_stop.wait())]
        try:
            try:
                while not (await asyncio.wait(tasks, timeout=_KEEP_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if keep:
                        await keep(writing)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if writing.facts.state == "writing":
                writing.facts = replace(writing.facts, state="stopped", num_tokens=await self._count(writing))
            writing.has_ended = True
            if keep:
                await keep(writing)
        except Exception as error:
            writing.facts = replace(writing.facts, state="failed", error=f"It could not be saved. {as_coded(error)}")
            logger.error("A reply failed. %s", writing.facts.error)
        finally:
            del self._running[key]
            writing.is_done = True
            writing.announce()

    async def _generate(self, writing: Writing) -> None:
        async def get_engine() -> Engine:
            name, engine = await self._host.find()
            writing.facts = replace(writing.facts, model=model_name(name))
            return engine

        async def write() -> None:
            order = writing.order
            events = self._responder.respond(
                get_engine, order.prompt, order.settings, order.constraint, order.turn or "page"
            )
            async with aclosing(events):
                async for event in events:
                    writing.take(event)

        try:
            await writing.compose(write)
        except Exception as error:
            writing.facts = replace(writing.facts, state="failed", error=redacted(as_coded(error)).message)

    async def _count(self, writing: Writing) -> int:
        """The engine reports no usage for a reply that was cancelled. 0 if the worker is too busy to count."""
        try:
            async with asyncio.timeout(_COUNTING_SECONDS):
                text = writing.reasoning + writing.text
                return len(await (await self._host.engine()).tokenize(text)) if text else 0
        except (TimeoutError, GramaryeError):
            return 0
