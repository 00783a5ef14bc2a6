"""The Chat tab."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import gradio as gr

from modules.catalog.host import ModelHost
from modules.contracts.errors import as_coded
from modules.contracts.generation import Finished, ReasoningDelta, TextDelta
from modules.conversation.chat import Chat
from modules.conversation.responder import Responder
from modules.store.grammar_files import GrammarLibrary
from modules.store.presets import PresetLibrary
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.model_picker import ModelPicker
from modules.webui.sampling_controls import SamplingControls
from modules.webui.transcript import Transcript, Turn

MAX_MESSAGE_CHARACTERS = 1_000_000
_REDRAW_SECONDS = 0.05

Values = dict[object, Any]


class ChatTab:
    def __init__(
        self, page: gr.Blocks, host: ModelHost, responder: Responder, grammars: GrammarLibrary, presets: PresetLibrary
    ) -> None:
        self._host = host
        self._responder = responder
        self._writing: dict[str | None, asyncio.Task[None]] = {}  # By browser tab.
        self._transcript = gr.State(Transcript())
        with gr.Row():
            with gr.Column(scale=5, min_width=320):
                self._build_conversation()
            with gr.Column(scale=3, min_width=300):
                ModelPicker(page, host)
                self._grammar = GrammarPicker(page, grammars)
                self._sampling = SamplingControls(presets)
        self._unsent = gr.Textbox(visible="hidden")
        replying = gr.on(
            [self._message.submit, self._send.click],
            self._reply,
            {self._message, self._transcript, *self._grammar.inputs, *self._sampling.inputs},
            [self._chat, self._message, self._unsent, self._send, self._stop],
            concurrency_limit=None,  # Gradio's default is one reply at a time over all users.
            show_progress="hidden",
        )
        # A message that failed goes back into the box, unless the next one is already being typed there.
        replying.then(None, [self._message, self._unsent], self._message, js="(typed, unsent) => typed || unsent")
        self._stop.click(self._stop_writing, queue=False)
        self._new_chat.click(self._start_over, self._transcript, self._chat, show_progress="hidden")
        page.unload(self._stop_writing)

    def _build_conversation(self) -> None:
        self._chat = gr.Chatbot(
            show_label=False,
            height="calc(100vh - 270px)",
            min_height=300,
            render_markdown=False,
            latex_delimiters=[],
            buttons=[],
            group_consecutive_messages=False,
            placeholder="Pick a grammar and say something. Every reply will obey it.",
            elem_id="chat",
        )
        self._message = gr.Textbox(
            label="Message",
            show_label=False,
            container=False,
            placeholder="Send a message",
            max_lines=8,
            max_length=MAX_MESSAGE_CHARACTERS,
            autofocus=True,
            elem_id="message",
        )
        with gr.Row():
            self._send = gr.Button("Send", variant="primary", min_width=80)
            self._stop = gr.Button("Stop", interactive=False, min_width=80)
            self._new_chat = gr.Button("New chat", min_width=80)

    async def _reply(self, values: Values, request: gr.Request) -> AsyncIterator[Values]:
        transcript: Transcript = values[self._transcript]
        message = values[self._message] or ""
        if not message.strip() or request.session_hash in self._writing:
            yield {self._unsent: ""}
            return
        turn = Turn(message)
        chat = Chat(transcript.messages_with(message), may_drop_turns=True)
        transcript.turns.append(turn)
        # A task of its own, so that Stop works during a prefill and the pace of the page never slows the engine.
        writing = self._writing[request.session_hash] = asyncio.create_task(self._write(turn, chat, values))
        writing.add_done_callback(lambda _: self._writing.pop(request.session_hash))
        yield {self._chat: transcript.render(), self._message: "", **self._buttons(is_writing=True)}
        shown = ("", "")
        while not (await asyncio.wait([writing], timeout=_REDRAW_SECONDS))[0]:
            if (turn.reasoning, turn.reply) != shown:
                shown = (turn.reasoning, turn.reply)
                yield {self._chat: transcript.render()}
        turn.was_stopped = writing.cancelled()
        yield {
            self._chat: transcript.render(),
            self._unsent: message if turn.error else "",
            **self._buttons(is_writing=False),
        }

    async def _write(self, turn: Turn, chat: Chat, values: Values) -> None:
        try:
            await self._stream_into(turn, chat, values)
        except Exception as error:
            turn.error = as_coded(error)

    async def _stream_into(self, turn: Turn, chat: Chat, values: Values) -> None:
        began = time.monotonic()
        constraint = self._grammar.constraint(values)
        turn.is_constrained = constraint is not None
        events = self._responder.respond(self._host.engine, chat, self._sampling.settings(values), constraint)
        async with aclosing(events):
            async for event in events:
                if isinstance(event, TextDelta):
                    turn.reply += event.text
                elif isinstance(event, ReasoningDelta):
                    turn.reasoning += event.text
                elif isinstance(event, Finished):
                    turn.finished, turn.seconds = event, time.monotonic() - began
                    turn.num_messages_left_out = event.num_dropped_messages

    def _buttons(self, is_writing: bool) -> Values:
        return {self._send: gr.Button(interactive=not is_writing), self._stop: gr.Button(interactive=is_writing)}

    async def _stop_writing(self, request: gr.Request) -> None:
        if writing := self._writing.get(request.session_hash):
            writing.cancel()

    async def _start_over(self, transcript: Transcript, request: gr.Request) -> list[dict[str, object]]:
        await self._stop_writing(request)
        transcript.turns.clear()
        return transcript.render()
