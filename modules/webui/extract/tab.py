"""The Extract tab: a table in, a record for each row out."""

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.extraction.recipe import Recipe
from modules.webui.calls import Call
from modules.webui.extract.results import ResultRoutes, prepare_download
from modules.webui.extract.runs import Run, Runs
from modules.webui.extract.source import Source
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import render
from modules.webui.shell import Shell
from modules.webui.wiring import widget

_MAX_TOKENS = 2**24


class ExtractTab:
    def __init__(self, shell: Shell, runs: Runs) -> None:
        self._runs = runs
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                with gr.Column(elem_classes="card"):
                    self._source = Source(runs)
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
        shell.wiring.for_users(panel.submit, self._act, inputs, problem=problem)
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

    async def _act(self, call: Call) -> None:
        run = await self._runs.of(call.data.extraction)
        call.run_script("extract", "poll")
        match call.action:
            case "try" | "start":
                await self._start(call, run)
            case "cancel":
                await run.cancel()
            case "discard":
                run.require_rest()
                run.discard()
            case "download":
                for warning in await prepare_download(run, call.field("suffix")):
                    call.tell(warning, "warning")
                call.run_script("extract", "download", call.field("suffix"))

    async def _start(self, call: Call, run: Run) -> None:
        read, max_tokens = self._source.reader(call), call[self._max_tokens]
        if (constraint := await self.grammar.constraint(call)) is None:
            message = (
                "Choose a schema or a grammar for the records. The Grammar tab can build one from a list of fields."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        if not isinstance(max_tokens, int) or not 1 <= max_tokens <= _MAX_TOKENS:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"Tokens for each row must be from 1 to {_MAX_TOKENS:,}.")
        settings = ReplySettings(SamplingParams(do_sample=False), max_tokens, shrink_to_fit=True, user=call.user)
        prompt, system = call.text(self._prompt), call.text(self._system)
        self._runs.start(
            run, read, lambda model: Recipe(model, prompt, constraint, settings, system), call.action == "try"
        )
