"""The Extract tab, which has the model turn each row of an uploaded table into a record."""

import asyncio
import logging
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.recipe import digest, named_columns
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import MAX_HEADER_ROWS, QUOTES, ReadOptions, Row, Table
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.extract.results import ResultRoutes, prepare_download
from modules.webui.extract.review import ReviewRoutes
from modules.webui.extract.runs import TRIAL_ROWS, Run, Runs, RunSetup, input_name, store_upload, stored_input
from modules.webui.grammar_picker import GrammarPicker
from modules.webui.markup import notice, render

logger = logging.getLogger(__name__)

_EXAMPLES = {"encoding": "cp1252", "delimiter": ";", "sheet": "Sheet1", "header-row": "3", "header-rows": "2"}
_MAX_HEADER_ROW = 10**6
_MAX_TOKENS = 2**24


class ExtractTab:
    def __init__(self, context: PageContext, runs: Runs) -> None:
        self._runs = runs
        with gr.Row(elem_classes="columns"):
            with gr.Column(scale=2, min_width=320):
                with gr.Column(elem_classes="card"):
                    self._input = _InputPanel(context, runs)
                with gr.Column(elem_classes="card"):
                    self._build_prompt(context)
            with gr.Column(scale=3, min_width=320), gr.Column(elem_classes="card"):
                panel = widget(render("extract", "panel"), elem_id="extract-panel")
                problem = widget(elem_id="extract-problem")
        self._input.connect(context, self._prompt)
        own = {"prompt": self._prompt, "system": self._system, "max_tokens": self._max_tokens}
        own |= {"show_schema": self._show_schema}
        for name, control in own.items():
            context.events.remember(f"extract_{name}", control)
        inputs = [*own.values(), *self._input.inputs, *self.grammar.inputs]
        context.events.for_users(panel.submit, self._act, inputs, self._input.outputs, problem=problem)
        context.events.on_load(self._adopt_setup, inputs)
        self.router = ResultRoutes(runs, context.services.data).router
        self.router.include_router(ReviewRoutes(runs, context.services).router)

    def _build_prompt(self, context: PageContext) -> None:
        self._prompt = gr.Textbox(
            label="Prompt",
            info="Asked once for each row. A column's name in braces stands for its cell.",
            placeholder="Extract the customer and the product from this message: {message}",
            lines=3,
            max_lines=14,
            elem_id="extract-prompt",
        )
        self.grammar = GrammarPicker(context, "extract")
        with gr.Accordion("More", open=False):
            self._system = gr.Textbox(label="System prompt", lines=2, max_lines=8)
            self._max_tokens = gr.Number(1024, label="Tokens for each row", precision=0)
            self._show_schema = gr.Checkbox(
                True, label="Show the schema", info="Tell the model the fields' names, descriptions and choices."
            )

    async def _act(self, event: UiEvent) -> Updates:
        run = await self._runs.of(event.data.extraction)
        event.run_script("extract", "poll")
        match event.action:
            case "try" | "start":
                run.require_input()
                await self._runs.start(run, await self._setup(event), event.user, is_afresh=True)
            case "resume":
                await self._runs.start(run, await self._resume_setup(event, run), event.user, is_afresh=False)
            case "cancel":
                await run.cancel()
            case "discard":
                async with run.while_idle():
                    await asyncio.to_thread(run.archive)
            case "open":
                async with run.while_idle():
                    await asyncio.to_thread(run.open_earlier, event.field("key"))
                return await self._input.show_new_input(event, (run.setup and run.setup.options) or ReadOptions())
            case "delete":
                async with run.lock:
                    await asyncio.to_thread(run.delete_earlier, event.field("key"))
            case "download":
                for warning in await prepare_download(run, event.field("suffix")):
                    event.toast(warning, "warning")
                event.run_script("extract", "download", event.field("suffix"))
        return await self._input.show(event)  # Another window may have replaced the input.

    async def _setup(self, event: UiEvent) -> RunSetup:
        """Reads the form."""
        options, max_tokens = self._input.options(event), event[self._max_tokens]
        if (constraint := await self.grammar.constraint(event)) is None:
            message = (
                "Choose a schema or a grammar for the records. The Grammar tab can build one from a list of fields."
            )
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
        if not isinstance(max_tokens, int) or not 1 <= max_tokens <= _MAX_TOKENS:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"Tokens for each row must be from 1 to {_MAX_TOKENS:,}.")
        prompt, system = event.text(self._prompt), event.text(self._system)
        is_trial, show_schema = event.action == "try", event[self._show_schema] is True
        return RunSetup(prompt, system, constraint, max_tokens, options, is_trial, show_schema)

    async def _resume_setup(self, event: UiEvent, run: Run) -> RunSetup:
        """The run's saved setup. The form supplies whatever a job of format 1 did not record."""
        if not run.can_resume:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no stopped run to resume.")
        if run.setup is None:
            return await self._setup(event)
        return replace(run.setup, options=run.setup.options or self._input.options(event))

    async def _adopt_setup(self, event: UiEvent) -> None:
        """Runs at page load, before the user can change the form that a job of format 1 was started from."""
        run = await self._runs.of(event.data.extraction)
        if run.setup is None and run.can_resume:
            try:
                await self._runs.adopt_setup(run, await self._setup(event), event.user)
            except GramaryeError as error:  # Resume will tell the user.
                logger.debug("The form does not hold the stopped run's setup: %s", error)


class _InputPanel:
    """The upload, the options for reading it, and a preview. Its handlers must list `inputs` and the prompt."""

    def __init__(self, context: PageContext, runs: Runs) -> None:
        self._runs = runs
        self._view = widget(render("extract", "source", None), elem_id="extract-source")
        self._shown = context.events.client_state()  # A digest of the file and options behind the preview.
        with gr.Accordion("How it is read", open=False):
            with gr.Row():
                self._options: dict[str, Any] = {
                    name: gr.Textbox(
                        label=f"--{name}", placeholder=f"Found out, or as in {example}", max_length=100, min_width=150
                    )
                    for name, example in _EXAMPLES.items()
                }
            self._options["quotes"] = gr.Radio(
                [("Found out", ""), *((name, name) for name in QUOTES)],
                value="",
                label="--quotes",
                info='In a quoted cell, "" or \\"; or cells in single quotes; or none if no cell is quoted.',
            )
            self._options["no-header"] = gr.Checkbox(
                label="--no-header", info="The columns are {column 1}, {column 2} and so on."
            )
        self.inputs = (*self._options.values(), self._shown)
        self.outputs = (*self.inputs, self._view)

    def connect(self, context: PageContext, prompt: gr.Textbox) -> None:
        self._prompt, inputs = prompt, [*self.inputs, prompt]
        for name, control in self._options.items():
            context.events.remember(f"extract_{name}", control)
        # The columns that the prompt names help to detect the sheet, the header and the delimiter.
        changes = [context.tabs["extract"].select, prompt.change]
        for control in self._options.values():
            changes += [control.blur, control.submit] if isinstance(control, gr.Textbox) else [control.input]
        context.events.for_users(changes, self.show, inputs, [self._view, self._shown], trigger_mode="always_last")
        context.events.for_users(self._view.submit, self._upload, inputs, self.outputs)

    def options(self, event: UiEvent) -> ReadOptions:
        text = {name: event.text(control) for name, control in self._options.items()}
        return ReadOptions(
            encoding=text["encoding"] or None,
            delimiter=text["delimiter"] or None,
            sheet=text["sheet"] or None,
            header_row=_number("header-row", text["header-row"], _MAX_HEADER_ROW),
            header_rows=_number("header-rows", text["header-rows"], MAX_HEADER_ROWS),
            no_header=event[self._options["no-header"]] is True,
            quotes=text["quotes"] if text["quotes"] in QUOTES else None,
        )

    async def show(self, event: UiEvent) -> Updates:
        event.run_script("extract", "watch")
        if (path := stored_input(event.data.extraction)) is None:
            return {self._view: render("extract", "source", None), self._shown: None}
        texts = list(map(event.text, self._options.values()))
        shown = [digest([path.name, path.stat().st_mtime_ns, self._prompt_columns(event), texts])]
        if shown == event[self._shown]:  # Opening a large file at every keystroke would be slow.
            return {}
        return {self._view: await self._preview(event, path), self._shown: shown}

    async def show_new_input(self, event: UiEvent, options: ReadOptions) -> Updates:
        """Replaces the form's options too, since those were for the previous input."""
        values = {
            self._options[name.replace("_", "-")]: value if isinstance(value, bool) else str(value or "")
            for name, value in asdict(options).items()
        }
        return values | await self.show(replace(event, values={**event.values, **values, self._shown: None}))

    async def _upload(self, event: UiEvent) -> Updates:
        run = await self._runs.of(event.data.extraction)
        async with run.while_idle():
            if event.action == "upload":
                new = await asyncio.to_thread(store_upload, run.folder, event.files())
                if (old := stored_input(run.folder)) and (error := await self._read_error(event, new)):
                    return {self._view: await self._preview(event, old) + render("extract", "refused", error)}
            await asyncio.to_thread(run.accept_upload)
        return await self.show_new_input(event, ReadOptions())

    async def _read_error(self, event: UiEvent, path: Path) -> str | None:
        try:
            await asyncio.to_thread(_first_rows, path, self._prompt_columns(event), ReadOptions())
        except GramaryeError as error:
            return error.message
        return None

    async def _preview(self, event: UiEvent, path: Path) -> str:
        heading = render("extract", "source", input_name(path))
        try:
            table, rows = await asyncio.to_thread(_first_rows, path, self._prompt_columns(event), self.options(event))
        except GramaryeError as error:
            return heading + notice(error.message)
        cells = [[row.values.get(column) for column in table.columns] for row in rows[:TRIAL_ROWS]]
        return heading + render("extract", "preview", table, cells, len(rows) > TRIAL_ROWS)

    def _prompt_columns(self, event: UiEvent) -> list[str]:
        return named_columns(event.text(self._prompt))


def _first_rows(path: Path, columns: list[str], options: ReadOptions) -> tuple[Table, list[Row]]:
    table = open_table(path, columns, options)
    if not (rows := list(islice(table.rows(), TRIAL_ROWS + 1))):
        message = f"{table.name} has a header but no rows. If its one line is a row, set --no-header."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return table, rows


def _number(name: str, text: str, maximum: int) -> int | None:
    if not (text := text.strip()):
        return None
    if not (text.isdecimal() and len(text) <= len(str(maximum)) and 1 <= int(text) <= maximum):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--{name} takes a number from 1 to {maximum:,}.")
    return int(text)
