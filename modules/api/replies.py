"""Sends replies over HTTP, whole or as server-sent events, and cancels them when the client leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from modules.api.bodies import GenerationBody
from modules.api.endpoints import wait_for_disconnect
from modules.api.errors import error_body, error_response
from modules.contracts.errors import GramaryeError, as_coded
from modules.contracts.generation import (
    Engine,
    Event,
    EventStream,
    ReplySettings,
)
from modules.conversation.result import GenerationResult
from modules.isolation.child import cancel_all, first_of
from modules.serving.request_context import model_name, redacted
from modules.serving.services import Services

Json = dict[str, object]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


# MERGED delivery: Sends replies over HTTP, whole or as server-sent events, and cancels them when the client leaves.


def frame(data: object, event: str | None = None) -> str:
    return (f"event: {event}\n" if event else "") + f"data: {json.dumps(data, allow_nan=False)}\n\n"


class Encoder:
    """One wire format. Frames are made only when streaming."""

    def __init__(self) -> None:
        self.model = ""  # Known once the request has found its engine.
        self.choices: list[GenerationResult] = []

    def take(self, index: int, event: Event) -> None:
        self.choices[index].add(event)

    def whole(self) -> Json:
        raise NotImplementedError

    def opening_frames(self) -> list[str]:
        """Sent just before the first other frame."""
        return []

    def frames(self, index: int, event: Event) -> list[str]:
        """Called after `take`."""
        raise NotImplementedError

    def closing_frames(self) -> list[str]:
        return []

    def failure_frames(self, error: GramaryeError) -> list[str]:
        return [frame(error_body(error))]


class Delivery(Response):
    """Holds its headers back until there is something to say, so that an early error gets its true status."""

    def __init__(self, streams: Sequence[EventStream], encoder: Encoder, should_stream: bool) -> None:
        super().__init__()
        encoder.choices = [GenerationResult() for _ in streams]
        self._streams = streams
        self._encoder = encoder
        self._should_stream = should_stream
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await first_of(self._deliver(scope, receive, send), wait_for_disconnect(receive))

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        encoder = self._encoder
        try:
            async with aclosing(_merged(self._streams)) as events:
                async for index, event in events:
                    encoder.take(index, event)
                    if self._should_stream:
                        await self._send_frames(send, encoder.frames(index, event))
            if self._should_stream:
                await self._send_frames(send, encoder.closing_frames())
            else:
                await JSONResponse(encoder.whole())(scope, receive, send)
        except Exception as error:
            if self._is_streaming:
                await self._send_frames(send, encoder.failure_frames(redacted(as_coded(error))))
            else:
                await error_response(as_coded(error))(scope, receive, send)
        if self._is_streaming:
            await send({"type": "http.response.body"})

    async def _send_frames(self, send: Send, frames: list[str]) -> None:
        if frames and not self._is_streaming:
            frames = self._encoder.opening_frames() + frames
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if frames:
            await send({"type": "http.response.body", "body": "".join(frames).encode(), "more_body": True})


async def _merged(streams: Sequence[EventStream]) -> AsyncGenerator[tuple[int, Event], None]:
    """The first failure ends them all."""
    arrivals: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue()

    async def relay(index: int, stream: EventStream) -> None:
        try:
            async with aclosing(stream):
                async for event in stream:
                    arrivals.put_nowait((index, event))
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    tasks = [asyncio.create_task(relay(index, stream)) for index, stream in enumerate(streams)]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        await cancel_all(tasks)


# MERGED generation: Starts the replies that a body asks for. Every wire format comes through here.


def generate(services: Services, body: GenerationBody, encoder: Encoder) -> Response:
    async def get_engine() -> Engine:
        name, engine = await services.host.find(body.model)
        encoder.model = model_name(name)
        return engine

    settings, constraint = body.settings(services.callers_data()), body.constraint()
    streams = [
        services.generator.generate(get_engine, prompt, _for_choice(settings, index), constraint)
        for prompt in body.prompts(services.callers_data())
        for index in range(body.n)
    ]
    return Delivery(streams, encoder, body.stream)


def _for_choice(settings: ReplySettings, index: int) -> ReplySettings:
    """With one seed, the choices would all be the same."""
    seed = settings.sampling.seed
    if seed is None or seed == -1 or not index:
        return settings
    return replace(settings, sampling=settings.sampling.model_copy(update={"seed": (seed + index) % 2**64}))
