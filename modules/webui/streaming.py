"""Sends the page's scripts a stream of values, as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from starlette.responses import StreamingResponse

from modules.api.delivery import frame


def event_stream(values: AsyncGenerator[object, None]) -> StreamingResponse:
    async def frames() -> AsyncIterator[str]:
        async with aclosing(values):
            async for value in values:
                yield frame(value)

    return StreamingResponse(frames(), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})
