"""Gives each request its id, turns any failure into a coded error, and records requests that led to no reply."""

import json
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modules.access.policy import IDENTITY_KEY
from modules.access.redaction import showing_to
from modules.api.anthropic_errors import reshaping_errors
from modules.api.errors import error_response
from modules.api.subpath import route_path
from modules.contracts.errors import as_coded
from modules.operations.monitor import Monitor
from modules.operations.reports import CANCELLED, Report
from modules.operations.visits import Visit, new_request_id, working_for

_ROUTE_LABELS = {
    "/v1/completions": "completions",
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/v1/grammar/check": "grammar_check",
}


class Tracking:
    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        visit = Visit(_route_label(route_path(scope)), new_request_id(Headers(scope=scope).get("x-request-id")))
        exchange = _Exchange(visit, scope, receive, send)
        with working_for(visit):
            try:
                await self._app(scope, exchange.receive, exchange.send)
            except Exception as error:
                coded = as_coded(error)
                if not visit.is_answering:  # Otherwise the connection is closed with the answer unfinished.
                    send_error = reshaping_errors(exchange.send) if visit.route == "messages" else exchange.send
                    with showing_to(scope.get(IDENTITY_KEY)):
                        await error_response(coded)(scope, exchange.receive, send_error)
            finally:
                if exchange.is_worth_recording:
                    self._monitor.record(exchange.report())
                visit.is_over = True


class _Exchange:
    """Watches one request's messages."""

    def __init__(self, visit: Visit, scope: Scope, receive: Receive, send: Send) -> None:
        self._visit = visit
        self._scope = scope
        self._receive = receive
        self._send = send
        self._report = Report(visit.route, texts={"request": f"{scope['method']} {scope['path']}"})
        self._is_api_call = (path := route_path(scope)).startswith("/v1/") and path != "/v1/internal/health"
        self._is_abandoned = False
        self._is_refused = False
        self._error_body = b""

    @property
    def is_worth_recording(self) -> bool:
        """Replies are recorded by the responder, and clients poll the routes that only read."""
        is_poll = self._scope["method"] != "POST" and not self._is_refused
        return self._is_api_call and not is_poll and not self._visit.num_replies

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._visit.is_answering:
            self._is_abandoned = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["X-Request-ID"] = self._visit.request_id
            self._visit.is_answering = True
            self._is_refused = self._is_api_call and message["status"] >= HTTPStatus.BAD_REQUEST
        elif self._is_refused:
            self._error_body += message.get("body", b"")
        await self._send(message)

    def report(self) -> Report:
        if self._is_abandoned or not self._visit.is_answering:
            self._report.end(CANCELLED)
        elif self._error_body:  # Read from the wire, so that it does not matter who wrote the error.
            error = json.loads(self._error_body)["error"]
            self._report.end(error["code"])
            self._report.texts["error"] = error["message"]
        else:
            self._report.end("ok")
        return self._report


def _route_label(path: str) -> str:
    return _ROUTE_LABELS.get(path, "embeddings" if path.endswith("/embeddings") else "other")
