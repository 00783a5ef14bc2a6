"""Has the model go on from the Notebook's text.

A Gradio event reads the controls, and a route streams the reply, since each of Gradio's updates holds up typing.
"""

import secrets
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing
from dataclasses import replace

import gradio as gr
from cachetools import TTLCache
from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from modules.access.policy import identity_of
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation.reasoning import find_reasoning
from modules.webui.calls import Call
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render
from modules.webui.notebook.sheet import sent_text, to_sheet
from modules.webui.shell import Shell
from modules.webui.streaming import event_stream
from modules.webui.wiring import script
from modules.webui.writing import Order, Writing

_MAX_WAITING_ORDERS = 64
_WAITING_SECONDS = 60


async def read_order(call: Call, shell: Shell, grammar: GrammarPicker) -> Order:
    settings = replace(shell.parameters.settings(call), begun_with=sent_text(call, "begun"), may_lose_start=True)
    return Order(sent_text(call), settings, await grammar.constraint(call))


class Completing:
    def __init__(self, shell: Shell, grammar: GrammarPicker) -> None:
        self._shell = shell
        self._grammar = grammar
        self._orders: TTLCache[Hashable, Order] = TTLCache(_MAX_WAITING_ORDERS, _WAITING_SECONDS)

    def wire(self, router: APIRouter, editor: gr.HTML, problem: gr.HTML) -> None:
        inputs = [*self._shell.parameters.inputs, *self._grammar.inputs]
        ordering = self._shell.wiring.for_users(editor.submit, self._take_order, inputs, problem=problem)
        ordering.failure(None, js=f"() => {script('notebook', 'abandon', '')}")
        router.get("/replies/{ticket}")(self._stream)
        router.post("/replies/{ticket}/stop")(self._stop)

    async def _take_order(self, call: Call) -> None:
        ticket = None
        try:
            order, ticket = await read_order(call, self._shell, self._grammar), secrets.token_hex(16)
            self._orders[_key(call.user, ticket)] = order
        finally:  # The editor waits for this, also after a refusal.
            call.run_script("notebook", "follow", {"id": call.field("id"), "ticket": ticket})

    async def _stream(self, request: Request, ticket: str) -> Response:
        """The reply begins here, and stops when the browser leaves."""
        if (order := self._orders.pop(key := _key(identity_of(request.scope).user, ticket), None)) is None:
            raise GramaryeError(ErrorCode.NOT_FOUND, "That request is no longer waiting. Try again.")

        async def views() -> AsyncGenerator[object, None]:
            async with aclosing(self._shell.writer.watch(key, order)) as steps:
                async for writing in steps:
                    yield describe(writing)

        return event_stream(views())

    async def _stop(self, request: Request, ticket: str) -> Response:
        await self._shell.writer.stop(_key(identity_of(request.scope).user, ticket))
        return JSONResponse({})


def describe(writing: Writing) -> dict[str, object]:
    """Under a grammar, the engine takes the closing tag out of a thought that the text opened; the text needs it."""
    thought = writing.reasoning
    if thought and writing.text and (tags := find_reasoning(str(writing.order.prompt), "", writing.order.constraint)):
        thought += f"{tags.closing}\n\n"
    return {
        "thought": to_sheet(thought),
        "answer": to_sheet(writing.text),
        "facts": render("parts", "facts", writing.facts),
        "is_open": writing.facts.constraint == "incomplete",
        "is_done": writing.is_done,
    }


def _key(user: str, ticket: str) -> Hashable:
    return "notebook", user, ticket
