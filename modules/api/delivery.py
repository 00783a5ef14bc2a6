"""Sends a reply over HTTP, whole or as server-sent events, and cancels it when the client leaves."""

import json
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from modules.api.bodies import GenerationBody
from modules.api.errors import error_body, error_response
from modules.api.reading import wait_for_disconnect
from modules.api.replies import CompletionReply, Json
from modules.contracts.errors import as_coded
from modules.contracts.generation import EventStream, Finished, ReasoningDelta, TextDelta
from modules.isolation.racing import first_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    """Holds its headers back until there is text, so that an early error gets its true status."""

    def __init__(self, events: EventStream, reply: CompletionReply, body: GenerationBody) -> None:
        super().__init__()
        self._events = events
        self._reply = reply
        self._request = body
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await first_of(self._deliver(scope, receive, send), wait_for_disconnect(receive))

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._events):
                if self._request.stream:
                    await self._stream(send)
                else:
                    await JSONResponse(await self._collect())(scope, receive, send)
        except Exception as error:
            if self._is_streaming:
                await self._send_chunk(send, error_body(as_coded(error)))
            else:
                await error_response(as_coded(error))(scope, receive, send)
        if self._is_streaming:
            await send({"type": "http.response.body"})

    async def _collect(self) -> Json:
        pieces, thoughts = [], []
        while not isinstance(event := await anext(self._events), Finished):
            if isinstance(event, TextDelta):
                pieces.append(event.text)
            elif isinstance(event, ReasoningDelta):
                thoughts.append(event.text)
        return self._reply.whole("".join(pieces), "".join(thoughts), event)

    async def _stream(self, send: Send) -> None:
        while not isinstance(event := await anext(self._events), Finished):
            if isinstance(event, TextDelta):
                await self._send_chunk(send, self._reply.chunk(event.text))
            elif isinstance(event, ReasoningDelta):
                await self._send_chunk(send, self._reply.chunk(reasoning=event.text))
        await self._send_chunk(send, self._reply.chunk(finished=event))
        if self._request.stream_options.include_usage:
            await self._send_chunk(send, self._reply.usage_chunk(event))
        await _send_data(send, "[DONE]")

    async def _send_chunk(self, send: Send, chunk: Json) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            for opening in self._reply.opening_chunks():
                await _send_data(send, json.dumps(opening))
        await _send_data(send, json.dumps(chunk))


async def _send_data(send: Send, data: str) -> None:
    await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})
