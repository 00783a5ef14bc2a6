"""HTTP to an outside server. Reads are bounded, failures get our codes, and no message holds the key."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.models.settings import KEY_VARIABLE, Secret
from modules.serving.request_context import current_request, new_request_id

_Shape = TypeVar("_Shape", bound=BaseModel)

KEY_ADVICE = f"Give the key as api_key, or put it in {KEY_VARIABLE} and give the address with --model."

_CONNECT_SECONDS = 10
_MAX_BODY_BYTES = 256 * 2**20  # Enough for thousands of embeddings.
_MAX_ERROR_BYTES = 2**20
_MAX_CHUNK_BYTES = 32 * 2**20  # One chunk may hold a whole prompt's log-probabilities.
_MAX_STREAM_BYTES = 2**30
_MAX_QUOTED_CHARACTERS = 1000
_MAX_RETRY_SECONDS = 60
_HOP, _MAX_HOPS = ".hop", 4
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max_model_len|max_num_tokens|max_seq_len|(prompt|input)( is)? too (long|large)",
    re.IGNORECASE,
)
_CODES_BY_STATUS: Mapping[int, ErrorCode] = {
    HTTPStatus.NOT_FOUND: ErrorCode.MODEL_NOT_FOUND,
    HTTPStatus.METHOD_NOT_ALLOWED: ErrorCode.UNSUPPORTED,
    HTTPStatus.REQUEST_TIMEOUT: ErrorCode.WORKER_STALLED,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: ErrorCode.TOO_LARGE,
    HTTPStatus.TOO_MANY_REQUESTS: ErrorCode.RATE_LIMITED,
    HTTPStatus.NOT_IMPLEMENTED: ErrorCode.UNSUPPORTED,
    # Not `overloaded`, which callers keep retrying: a proxy also sends these for a server that is gone for good.
    HTTPStatus.BAD_GATEWAY: ErrorCode.WORKER_CRASHED,
    HTTPStatus.SERVICE_UNAVAILABLE: ErrorCode.WORKER_CRASHED,
    HTTPStatus.GATEWAY_TIMEOUT: ErrorCode.WORKER_STALLED,
}


class Connection:
    """Paths begin at the server's root, which is its address without `/v1`."""

    def __init__(self, address: str, key: Secret | None, kind: str = "server", counts_hops: bool = False) -> None:
        """`counts_hops` marks each hop in the request id, to catch Gramarye servers that forward in a loop."""
        self.address = address.rstrip("/")
        self.name = f"The {kind} at {self.address}"
        self._key, self._kind, self._counts_hops = key, kind, counts_hops
        headers = {"Accept-Encoding": "identity", **({"Authorization": f"Bearer {key.value}"} if key else {})}
        # Neither a redirect nor a proxy from the environment may take the key elsewhere.
        self._client = httpx2.AsyncClient(
            base_url=self.address.removesuffix("/v1"),
            headers=headers,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            # Servers close idle connections after 2 to 5 seconds.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
            follow_redirects=False,
            trust_env=False,
        )

    async def ask(self, shape: type[_Shape], path: str, body: object = None, *, seconds: float) -> _Shape:
        """Sends a GET, or a POST if there is a body, and parses the response as `shape`."""
        try:
            async with asyncio.timeout(seconds), self._open(path, body) as response:
                data = await self._read(response, _MAX_BODY_BYTES)
        except TimeoutError:
            raise self.stalled(seconds) from None
        return await asyncio.to_thread(self.parse, shape, data)

    async def stream(self, path: str, body: object) -> AsyncGenerator[str | bytes, None]:
        """Yields the data of each SSE event or JSON line. Closing it disconnects, which cancels the request."""
        num_bytes = 0
        async with self._open(path, body) as response:
            async for data in self._pieces(response):
                if (num_bytes := num_bytes + len(data)) > _MAX_STREAM_BYTES:
                    raise self._too_large(_MAX_STREAM_BYTES)
                yield data

    def parse(self, shape: type[_Shape], data: str | bytes) -> _Shape:
        try:
            return shape.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            cause = self.quote(": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]])))
            problem = f"sent something that is not its API's JSON ({cause}). Check the address, and its log."
            raise self.error(ErrorCode.GENERATION_FAILED, problem) from None

    def error(self, code: ErrorCode, problem: str, param: str | None = None, **details: int | str) -> GramaryeError:
        """`problem` continues a sentence that begins with the server's name."""
        return GramaryeError(code, self.without_key(f"{self.name} {problem}"), param, **details, server=self._kind)

    def stalled(self, seconds: float) -> GramaryeError:
        problem = f"sent nothing for {seconds:.0f} seconds. Try again; if it is just slow, raise --stall-timeout."
        return self.error(ErrorCode.WORKER_STALLED, problem)

    def reported(self, report: Any, status: int = HTTPStatus.INTERNAL_SERVER_ERROR, **details: int) -> GramaryeError:
        """The error that the server has described, in a response or in the middle of a stream."""
        report = report.get("error") or report if isinstance(report, dict) else report
        fields = report if isinstance(report, dict) else {"message": report}
        message, given = self.quote(str(fields.get("message") or fields.get("detail") or "")), fields.get("code")
        status = given if isinstance(given, int) and given in range(400, 600) else status
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return self._refused_key(status, message)
        code, param = _CODES_BY_STATUS.get(status), None
        if "request_id" in fields and (
            ours := next((each for each in ErrorCode if each == given), None)
        ):  # The error is from a Gramarye server, so its code is kept.
            code, status, param = ours, ours.status, fields.get("param") and self.quote(str(fields["param"]))
        elif code is None and _TOO_LONG.search(f"{message} {given}"):
            code = ErrorCode.CONTEXT_LENGTH_EXCEEDED
        is_refusal = status < HTTPStatus.INTERNAL_SERVER_ERROR
        code = code or (ErrorCode.INVALID_PARAMETER if is_refusal else ErrorCode.GENERATION_FAILED)
        return self.error(code, f"answered {int(status)}: {message or '(no message)'}", param, **details)

    def without_key(self, text: str) -> str:
        for spelling in {self._key.value, json.dumps(self._key.value)[1:-1]} if self._key else ():
            text = text.replace(spelling, "[key]")
        return text

    def quote(self, text: str) -> str:
        """Makes the server's text safe to quote in a message: one line of bounded length, without the key."""
        return " ".join(self.without_key(text).encode(errors="replace").decode().split())[:_MAX_QUOTED_CHARACTERS]

    async def aclose(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[httpx2.Response]:
        content = None if body is None else json.dumps(body).encode()
        method, headers = ("POST", {"Content-Type": "application/json"}) if content else ("GET", {})
        headers |= {"X-Request-ID": self._id_with_hop()} if self._counts_hops else {}
        try:
            async with self._client.stream(method, path, content=content, headers=headers) as response:
                # The size limits could not bound a compressed body.
                if response.headers.get("content-encoding", "identity") != "identity":
                    raise self.error(ErrorCode.GENERATION_FAILED, "compressed its answer, though asked not to.")
                if not response.is_success:
                    raise await self._failure(response)
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            problem = f"cannot be reached ({self.quote(str(error)) or 'timed out'}). Check that it is running there."
            raise self.error(ErrorCode.WORKER_CRASHED, problem) from None
        except httpx2.HTTPError as error:
            raise self.broken(self.quote(str(error)) or type(error).__name__) from None

    def _id_with_hop(self) -> str:
        request_id = context.request_id if (context := current_request()) else new_request_id()
        if request_id.endswith(_HOP * _MAX_HOPS):
            problem = f"would be past the limit of {_MAX_HOPS} servers in a row. Check that they do not form a loop."
            raise self.error(ErrorCode.MODEL_INVALID, problem)
        return request_id + _HOP

    def broken(self, cause: str) -> GramaryeError:
        return self.error(ErrorCode.WORKER_CRASHED, f"broke off its answer ({cause}). Try again, and see its log.")

    async def _pieces(self, response: httpx2.Response) -> AsyncIterator[str | bytes]:
        content_type = response.headers.get("content-type", "").lower()
        if content_type.startswith("text/event-stream"):
            async for event in httpx2.EventSource(response, _MAX_CHUNK_BYTES):
                if event.data:
                    yield event.data
        elif content_type.startswith("application/x-ndjson"):
            rest = b""
            async for data in response.aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > _MAX_CHUNK_BYTES:
                    raise self._too_large(_MAX_CHUNK_BYTES)
                for line in filter(bytes.strip, lines):
                    yield line
        else:  # The server sent one whole response instead of a stream.
            yield await self._read(response, _MAX_CHUNK_BYTES)

    async def _read(self, response: httpx2.Response, limit: int) -> bytes:
        data = bytearray()
        async for part in response.aiter_bytes():
            data += part
            if len(data) > limit:
                raise self._too_large(limit)
        return bytes(data)

    async def _failure(self, response: httpx2.Response) -> GramaryeError:
        if response.status_code < HTTPStatus.BAD_REQUEST:
            problem = "answered with a redirect, which is never followed. Give the address that it leads to."
            return self.error(ErrorCode.MODEL_INVALID, problem)
        report: object = (await self._read(response, _MAX_ERROR_BYTES)).decode(errors="replace")
        with suppress(ValueError, RecursionError):  # A proxy's error page is not JSON, and is quoted as it is.
            report = json.loads(str(report))
        wait = re.fullmatch(r"[0-9]{1,9}", response.headers.get("retry-after", ""))
        details = {"retry_after": min(int(wait[0]), _MAX_RETRY_SECONDS)} if wait else {}
        return self.reported(report, response.status_code, **details)

    def _refused_key(self, status: int, message: str) -> GramaryeError:
        """The code is not `unauthorized`, which would tell our client that its own key is wrong."""
        # If a key was sent, the server's message is dropped, since some servers quote a part of the key.
        problem = f"refuses the key ({status})." if self._key else f"answered {status}: {message.rstrip('.')}."
        return self.error(ErrorCode.MODEL_INVALID, f"{problem} {KEY_ADVICE}", "api_key")

    def _too_large(self, limit: int) -> GramaryeError:
        return self.error(ErrorCode.GENERATION_FAILED, f"sent more than the limit of {limit >> 20} MiB. See its log.")
