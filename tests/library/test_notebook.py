"""The notebook, in a real kernel with its running event loop, against this checkout."""

import os
import re

import nbformat
from nbclient import NotebookClient

from tests.support.server import ROOT

_QUICK = "from tests.support.library import quick_library; quick_library(is_forked=False).start()"


def test_the_notebook_runs(smollm_gguf, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "scripts/editable")]))
    notebook = nbformat.read(ROOT / "notebooks/library.ipynb", as_version=4)
    load, generate, stream, extract, close = (cell for cell in notebook.cells if cell.cell_type == "code")
    load.source, count = re.subn(r'"HuggingFaceTB/.*"', f"{str(smollm_gguf('q8_0'))!r}, threads=1", load.source)
    assert count == 1
    load.source = f"import asyncio; asyncio.get_running_loop()\n{_QUICK}\n{load.source}"
    close.source += "\nprint(table[['product', 'quantity', 'city']].to_csv(header=False))"
    NotebookClient(notebook).execute()
    assert re.fullmatch(r"Order\(product='.+', quantity=2, city='Ghent'\)", generate.outputs[0].data["text/plain"])
    assert "".join(output.text for output in stream.outputs) == "It ended in 1945."
    assert "rows" in extract.outputs[0].text  # The progress bar is in its own cell.
    assert close.outputs[0].text.split() == ["1041,towels,30,Lyon", "1042,toasters,4,Cork"]
