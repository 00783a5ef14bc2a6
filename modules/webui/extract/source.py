"""The input of the Extract tab: the upload, how it is read, and its first rows."""

import asyncio
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import gradio as gr

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.extraction.prompt_template import named_columns
from modules.store.named_files import fit_name
from modules.tables.reading import open_table
from modules.tables.table import ReadOptions, Table
from modules.webui.calls import Call, Updates
from modules.webui.extract.runs import TRIAL_ROWS, Runs
from modules.webui.markup import notice, render
from modules.webui.shell import Shell
from modules.webui.transfers import File
from modules.webui.wiring import widget

MAX_FILES = 2000
_TEXT_SUFFIXES = (".txt", ".md", ".eml", ".html")  # One such file is one row, not a table.
_OPTIONS = {"encoding": "cp1252", "delimiter": ";", "sheet": "Sheet1", "header-row": "3"}


class Source:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._view = widget(render("extract", "source", None), elem_id="extract-source")
        with gr.Accordion("How it is read", open=False), gr.Row():
            self._options = [
                gr.Textbox(
                    label=f"--{name}", placeholder=f"Found out, or as in {example}", max_length=100, min_width=150
                )
                for name, example in _OPTIONS.items()
            ]
        self.inputs = tuple(self._options)

    def wire(self, shell: Shell, prompt: gr.Textbox) -> None:
        self._prompt, inputs = prompt, [*self._options, prompt]
        for name, control in zip(_OPTIONS, self._options, strict=True):
            shell.wiring.remember(f"extract_{name}", control)
        changes = [shell.tabs["extract"].select, *(e for box in self._options for e in (box.blur, box.submit))]
        shell.wiring.for_users(changes, self._show_source, inputs, [self._view], repeats="always_last")
        shell.wiring.for_users(self._view.submit, self._upload, inputs, [self._view, *self._options])

    def reader(self, call: Call) -> Callable[[], Table]:
        """The handler must have `inputs` and the prompt among its own."""
        if (path := stored_input(call.data.extraction)) is None:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "There is no input yet. Choose a file first.")
        encoding, delimiter, sheet, header_row = (call.text(box) or None for box in self._options)
        if header_row and not (header_row.strip().isdecimal() and 0 < len(header_row.strip().lstrip("0")) < 8):
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, "--header-row takes a row's number, counted from 1.")
        options = ReadOptions(encoding, delimiter, sheet, int(header_row) if header_row else None)
        return partial(open_table, path, named_columns(call.text(self._prompt)), options)

    async def _upload(self, call: Call) -> Updates:
        (await self._runs.of(call.data.extraction)).require_rest()
        await asyncio.to_thread(_store, call.data.extraction, call.files())
        cleared = dict.fromkeys(self._options, "")  # They were for the file before.
        return cleared | await self._show_source(replace(call, values={**call.values, **cleared}))

    async def _show_source(self, call: Call) -> Updates:
        call.run_script("extract", "watch")
        if (path := stored_input(call.data.extraction)) is None:
            return {self._view: render("extract", "source", None)}
        name = f"{len(list(path.iterdir())):,} text files" if path.is_dir() else path.name
        try:
            table = await asyncio.to_thread(self.reader(call))
            rows = await asyncio.to_thread(list, islice(table.rows(), TRIAL_ROWS))
        except GramaryeError as error:
            return {self._view: render("extract", "source", name) + notice(error.message)}
        cells = [[row.values.get(column) for column in table.columns] for row in rows]
        return {self._view: render("extract", "source", name) + render("extract", "preview", table, cells)}


def stored_input(folder: Path) -> Path | None:
    return next((folder / "input").glob("*"), None)


def _store(folder: Path, files: Sequence[File]) -> None:
    if not 0 < len(files) <= MAX_FILES:
        message = f"Choose one table, or up to {MAX_FILES:,} text files. The extract command takes any number."
        raise GramaryeError(ErrorCode.TOO_LARGE, message)
    names = [_plain_name(file.name) for file in files]
    if len({name.casefold() for name in names}) < len(names):
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "Two of the files have the same name. Rename one.")
    is_table = len(files) == 1 and (not names[0].lower().endswith(_TEXT_SUFFIXES) or _has_tabbed_header(files[0]))
    if (folder / "input").exists():
        shutil.rmtree(folder / "input")
    place = folder / "input" if is_table else folder / "input" / "texts"
    place.mkdir(parents=True)
    for name, file in zip(names, files, strict=True):
        (place / name).write_bytes(file.data)


def _has_tabbed_header(file: File) -> bool:
    """As Excel's "Unicode Text" has, which ends in .txt."""
    return bool(re.match(rb"[^\t\r\n]+\t", file.data))


def _plain_name(name: str) -> str:
    """The ending by itself, so that a long name keeps it."""
    return ".".join(map(fit_name, name.rsplit(".", 1)))
