"""The input of the Extract tab: the upload, how it is read, and its first rows."""

import asyncio
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.prompt_template import named_columns
from modules.extraction.recipe import digest
from modules.tables.reading import open_table
from modules.tables.table import MAX_HEADER_ROWS, QUOTES, ReadOptions, Row, Table
from modules.webui.calls import Call, Updates
from modules.webui.extract.runs import TRIAL_ROWS, Runs
from modules.webui.extract.uploads import input_name, store_waiting, stored_input
from modules.webui.markup import notice, render
from modules.webui.shell import Shell
from modules.webui.wiring import widget

_EXAMPLES = {"encoding": "cp1252", "delimiter": ";", "sheet": "Sheet1", "header-row": "3", "header-rows": "2"}
_MAX_HEADER_ROW = 10**6


class Source:
    def __init__(self, shell: Shell, runs: Runs) -> None:
        self._runs = runs
        self._view = widget(render("extract", "source", None), elem_id="extract-source")
        self._shown = shell.wiring.carrier()  # A digest of what the view was made from.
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

    def wire(self, shell: Shell, prompt: gr.Textbox) -> None:
        self._prompt, inputs = prompt, [*self.inputs, prompt]
        for name, control in self._options.items():
            shell.wiring.remember(f"extract_{name}", control)
        # The prompt's columns choose the sheet, the header and the delimiter.
        changes = [shell.tabs["extract"].select, prompt.change]
        for control in self._options.values():
            changes += [control.blur, control.submit] if isinstance(control, gr.Textbox) else [control.input]
        shell.wiring.for_users(changes, self.show, inputs, [self._view, self._shown], repeats="always_last")
        shell.wiring.for_users(self._view.submit, self._upload, inputs, self.outputs)

    def options(self, call: Call) -> ReadOptions:
        """This and the other public methods need `inputs` and the prompt among the handler's own."""
        text = {name: call.text(control) for name, control in self._options.items()}
        return ReadOptions(
            encoding=text["encoding"] or None,
            delimiter=text["delimiter"] or None,
            sheet=text["sheet"] or None,
            header_row=_number("header-row", text["header-row"], _MAX_HEADER_ROW),
            header_rows=_number("header-rows", text["header-rows"], MAX_HEADER_ROWS),
            no_header=call[self._options["no-header"]] is True,
            quotes=text["quotes"] if text["quotes"] in QUOTES else None,
        )

    async def show(self, call: Call) -> Updates:
        call.run_script("extract", "watch")
        if (path := stored_input(call.data.extraction)) is None:
            return {self._view: render("extract", "source", None), self._shown: None}
        texts = list(map(call.text, self._options.values()))
        shown = [digest([path.name, path.stat().st_mtime_ns, self._wanted(call), texts])]
        if shown == call[self._shown]:  # Opening a large file at every keystroke would be slow.
            return {}
        return {self._view: await self._preview(call, path), self._shown: shown}

    async def show_another(self, call: Call, options: ReadOptions) -> Updates:
        """For when the input has been replaced, and the options in the form were for the one before."""
        values = {
            self._options[name.replace("_", "-")]: value if isinstance(value, bool) else str(value or "")
            for name, value in asdict(options).items()
        }
        return values | await self.show(replace(call, values={**call.values, **values, self._shown: None}))

    async def _upload(self, call: Call) -> Updates:
        run = await self._runs.of(call.data.extraction)
        async with run.resting():
            if call.action == "upload":
                new = await asyncio.to_thread(store_waiting, run.folder, call.files())
                if (old := stored_input(run.folder)) and (refusal := await self._refusal(call, new)):
                    return {self._view: await self._preview(call, old) + render("extract", "refused", refusal)}
            await asyncio.to_thread(run.take_upload)
        return await self.show_another(call, ReadOptions())

    async def _refusal(self, call: Call, path: Path) -> str | None:
        try:
            await asyncio.to_thread(_first_rows, path, self._wanted(call), ReadOptions())
        except GramaryeError as error:
            return error.message
        return None

    async def _preview(self, call: Call, path: Path) -> str:
        heading = render("extract", "source", input_name(path))
        try:
            table, rows = await asyncio.to_thread(_first_rows, path, self._wanted(call), self.options(call))
        except GramaryeError as error:
            return heading + notice(error.message)
        cells = [[row.values.get(column) for column in table.columns] for row in rows[:TRIAL_ROWS]]
        return heading + render("extract", "preview", table, cells, len(rows) > TRIAL_ROWS)

    def _wanted(self, call: Call) -> list[str]:
        return named_columns(call.text(self._prompt))


def _first_rows(path: Path, wanted: list[str], options: ReadOptions) -> tuple[Table, list[Row]]:
    table = open_table(path, wanted, options)
    if not (rows := list(islice(table.rows(), TRIAL_ROWS + 1))):
        message = f"{table.name} has a header but no rows. If its one line is a row, set --no-header."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return table, rows


def _number(name: str, text: str, most: int) -> int | None:
    if not (text := text.strip()):
        return None
    if not (text.isdecimal() and len(text) <= len(str(most)) and 1 <= int(text) <= most):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--{name} takes a number from 1 to {most:,}.")
    return int(text)
