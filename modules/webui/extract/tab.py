"""The Extract tab: a table in, a record for each row out."""

import asyncio
import logging
from dataclasses import replace

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.tables.table import ReadOptions
from modules.webui.calls import Call, Updates
from modules.webui.extract.results import ResultRoutes, prepare_download
from modules.webui.extract.runs import Run, Runs
from modules.webui.extract.setup import Setup
from modules.webui.extract.source import Source
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render
from modules.webui.shell import Shell
from modules.webui.wiring import widget

logger = logging.getLogger(__name__)

_MAX_TOKENS = 2**24


class ExtractTab:
    def __init__(self, shell: Shell, runs: Runs) -> None:
        self._runs = runs
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                with gr.Column(elem_classes="card"):
                    self._source = Source(shell, runs)
                with gr.Column(elem_classes="card"):
                    self._build_recipe(shell)
            with gr.Column(scale=3, min_width=320), gr.Column(elem_classes="card"):
                panel = widget(render("extract", "panel"), elem_id="extract-panel")
                problem = widget(elem_id="extract-problem")
        self._source.wire(shell, self._prompt)
        own = {"prompt": self._prompt, "system": self._system, "max_tokens": self._max_tokens}
        for name, control in own.items():
            shell.wiring.remember(f"extract_{name}", control)
        inputs = [*own.values(), *self._source.inputs, *self.grammar.inputs]
        shell.wiring.for_users(panel.submit, self._act, inputs, self._source.outputs, problem=problem)
        shell.wiring.on_load(self._adopt_setup, inputs)
        self.router = ResultRoutes(runs, shell.services.data).router

    def _build_recipe(self, shell: Shell) -> None:
        self._prompt = gr.Textbox(
            label="Prompt",
            info="Asked once for each row. A column's name in braces stands for its cell.",
            placeholder="Extract the customer and the product from this message: {message}",
            lines=3,
            max_lines=14,
            elem_id="extract-prompt",
        )
        self.grammar = GrammarPicker(shell, "extract")
        with gr.Accordion("More", open=False):
            self._system = gr.Textbox(label="System prompt", lines=2, max_lines=8)
            self._max_tokens = gr.Number(1024, label="Tokens for each row", precision=0)

    async def _act(self, call: Call) -> Updates:
        run = await self._runs.of(call.data.extraction)
        call.run_script("extract", "poll")
        match call.action:
            case "try" | "start":
                run.require_input()
                await self._runs.start(run, await self._setup(call), call.user, is_afresh=True)
            case "resume":
                await self._runs.start(run, await self._own_setup(call, run), call.user, is_afresh=False)
            case "cancel":
                await run.cancel()
            case "discard":
                async with run.resting():
                    await asyncio.to_thread(run.put_aside)
            case "open":
                async with run.resting():
                    await asyncio.to_thread(run.open_earlier, call.field("key"))
                return await self._source.show_another(call, (run.setup and run.setup.options) or ReadOptions())
            case "delete":
                async with run.lock:
                    await asyncio.to_thread(run.delete_earlier, call.field("key"))
            case "download":
                for warning in await prepare_download(run, call.field("suffix")):
                    call.tell(warning, "warning")
                call.run_script("extract", "download", call.field("suffix"))
        return await self._source.show(call)  # Another window may have replaced the input.

    async def _setup(self, call: Call) -> Setup:
        """As the form has it."""
        options, max_tokens = self._source.options(call), call[self._max_tokens]
        if (constraint := await self.grammar.constraint(call)) is None:
            message = (
                "Choose a schema or a grammar for the records. The Grammar tab can build one from a list of fields."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        if not isinstance(max_tokens, int) or not 1 <= max_tokens <= _MAX_TOKENS:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"Tokens for each row must be from 1 to {_MAX_TOKENS:,}.")
        prompt, system = call.text(self._prompt), call.text(self._system)
        return Setup(prompt, system, constraint, max_tokens, options, is_trial=call.action == "try")

    async def _own_setup(self, call: Call, run: Run) -> Setup:
        """The form gives what a job of format 1 did not record."""
        if not run.can_resume:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no stopped run to resume.")
        if run.setup is None:
            return await self._setup(call)
        return replace(run.setup, options=run.setup.options or self._source.options(call))

    async def _adopt_setup(self, call: Call) -> None:
        """As the page loads, and so before anything can change the form."""
        run = await self._runs.of(call.data.extraction)
        if run.setup is None and run.can_resume:
            try:
                await self._runs.adopt(run, await self._setup(call), call.user)
            except GramaryeError as error:  # Resume will tell the user.
                logger.debug("The form does not hold the stopped run's setup: %s", error)
