"""Runs the generations that a request asks for, and sends them whole or as a stream, in any wire format."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace

from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from modules.api.bodies import ChatBody, GenerationBody
from modules.api.defaults import with_defaults
from modules.api.endpoints import wait_for_disconnect
from modules.api.errors import error_body
from modules.api.pictures import has_pictures, read_chat
from modules.contracts.errors import GramaryeError, as_coded
from modules.contracts.generation import Engine, Event, EventStream, ReplySettings
from modules.contracts.pictures import Picture
from modules.contracts.users import OWNER
from modules.conversation.chat import EngineSource, Prompt
from modules.conversation.result import GenerationResult, with_warnings
from modules.isolation.child import cancel_all, first_of
from modules.serving.request_context import current_request, model_name, redact, redacted
from modules.serving.services import Services

Json = dict[str, object]


class Encoder:
    """Writes a request's events in one wire format: as a whole JSON body, or as the frames of a stream."""

    media_type = "text/event-stream"  # The media type when streaming.

    def __init__(self) -> None:
        self.model = ""  # Known once the request has found its engine.
        self.choices: list[GenerationResult] = []

    def add(self, index: int, event: Event) -> None:
        self.choices[index].add(event)

    def response_body(self) -> Json:
        raise NotImplementedError

    def opening_frames(self) -> list[bytes]:
        """Called only when the first other frame is ready. These frames are sent before it."""
        return []

    def frames(self, index: int, event: Event) -> list[bytes]:
        """Called after `add`."""
        raise NotImplementedError

    def closing_frames(self) -> list[bytes]:
        raise NotImplementedError

    def failure_frames(self, error: GramaryeError) -> list[bytes]:
        return [frame(error_body(error))]


def frame(data: object, event: str | None = None) -> bytes:
    """One server-sent event whose data is JSON."""
    return format_sse_event(data_str=json.dumps(data, allow_nan=False), event=event)


async def generate(services: Services, body: GenerationBody, encoder: Encoder) -> Response:
    """A stream is returned only once it has its first frame, so that an early error gets its true HTTP status.

    FastAPI's generator routes are not used, because they send 200 before they run.
    """

    async def get_engine() -> Engine:
        name, engine = await services.host.find(body.model)
        encoder.model = model_name(name)
        return engine

    body, data = with_defaults(body, services), services.callers_data()
    settings, constraint = body.settings(data), body.constraint(data)
    prompts, warnings = await _prompts_of(services, body, get_engine)
    streams = [
        services.generator.generate(get_engine, prompt, _settings_for_choice(settings, index), constraint)
        for prompt in prompts
        for index in range(body.n)
    ]
    streams = [with_warnings(stream, warnings) for stream in streams] if warnings else streams
    encoder.choices = [GenerationResult() for _ in streams]
    if body.stream:
        chunks = _chunks(streams, encoder)
        return _ReplyStream(await anext(chunks), chunks, encoder)
    async with aclosing(_interleaved(streams)) as events:
        async for index, event, _ in events:
            encoder.add(index, event)
    return JSONResponse(encoder.response_body())


async def render_prompt_of(
    services: Services, body: ChatBody, engine: Engine, user: str
) -> tuple[str, Sequence[Picture]]:
    """The prompt that `generate` would send for this body, and the pictures whose marks stand in it."""
    body, data = with_defaults(body, services), services.callers_data()
    settings = replace(body.settings(data), user=user)
    chat, _ = await read_chat(body, data, await engine.describe(), services.generator, user)
    return (await services.generator.render(engine, chat, settings, body.constraint(data))).text, chat.pictures


async def _prompts_of(
    services: Services, body: GenerationBody, get_engine: EngineSource
) -> tuple[list[Prompt], list[str]]:
    """Returns the prompts and warnings. Only a request with pictures waits for its model here, to check for vision."""
    data = services.callers_data()
    if not (isinstance(body, ChatBody) and has_pictures(body)):
        return body.prompts(data), []
    info = await (await get_engine()).describe()
    user = request.user if (request := current_request()) else OWNER
    chat, warnings = await read_chat(body, data, info, services.generator, user)
    return [chat], list(map(redact, warnings))


class _ReplyStream(EventSourceResponse):
    def __init__(self, first_chunk: bytes, chunks: AsyncGenerator[bytes, None], encoder: Encoder) -> None:
        self._chunks = chunks
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._content(first_chunk, encoder), headers=headers, media_type=encoder.media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Closes the iterator, which Starlette never does, so that a disconnect frees the generation's slot."""
        async with aclosing(self._chunks):
            await first_of(self.stream_response(send), wait_for_disconnect(receive))

    async def _content(self, first_chunk: bytes, encoder: Encoder) -> AsyncIterator[bytes]:
        try:
            yield b"".join([*encoder.opening_frames(), first_chunk])
            async for chunk in self._chunks:
                yield chunk
        except Exception as error:
            yield b"".join(encoder.failure_frames(redacted(as_coded(error))))


async def _chunks(streams: Sequence[EventStream], encoder: Encoder) -> AsyncGenerator[bytes, None]:
    """Yields the events' frames, then the closing frames. Frames that are ready together are sent in one write."""
    frames: list[bytes] = []
    try:
        async with aclosing(_interleaved(streams)) as events:
            async for index, event, is_next_ready in events:
                encoder.add(index, event)
                frames += encoder.frames(index, event)
                if frames and not is_next_ready:
                    yield b"".join(frames)
                    frames = []
        frames += encoder.closing_frames()
    except Exception:
        if frames:
            yield b"".join(frames)
        raise
    yield b"".join(frames)


async def _interleaved(streams: Sequence[EventStream]) -> AsyncGenerator[tuple[int, Event, bool], None]:
    """Runs the streams at once. The first failure ends them all.

    Yields each event with its stream's index, and with whether another event or the end follows without a wait.
    """
    queue: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue()

    async def relay(index: int, stream: EventStream) -> None:
        try:
            async with aclosing(stream):
                async for event in stream:
                    queue.put_nowait((index, event))
            queue.put_nowait(None)
        except Exception as error:
            queue.put_nowait(error)

    tasks = [asyncio.create_task(relay(index, stream)) for index, stream in enumerate(streams)]
    try:
        for num_others in reversed(range(len(tasks))):
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                # Up to `num_others` queued items may only mark the end of another stream.
                yield *item, queue.qsize() > num_others
    finally:
        await cancel_all(tasks)


def _settings_for_choice(settings: ReplySettings, index: int) -> ReplySettings:
    """Gives each choice its own seed, since the same seed would make them all identical."""
    seed = settings.sampling.seed
    if seed is None or seed == -1 or not index:
        return settings
    return replace(settings, sampling=settings.sampling.model_copy(update={"seed": (seed + index) % 2**64}))
