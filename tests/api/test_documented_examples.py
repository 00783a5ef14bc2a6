"""Runs the examples of the manual in order, and compares what they print with what the page shows.

A `text` block after an example is its whole output, with `...` for the working folder. A `json` block has the part of a
response that never varies. An example with neither must print nothing. The shared server has a smaller model than the
pages show, so their questions are ones that both answer correctly by a wide margin. Only `sh` and `python` blocks are
run, so a block that installs or sets up another program is marked `bash`.
"""

import json
import os
import shlex
import subprocess

import pytest

from tests.support.fork_server import QUICK_COMMAND
from tests.support.manual import START, examples_of


def part_shown(actual, shown):
    """`actual` without the keys that the page leaves out."""
    if isinstance(shown, dict):
        return {key: part_shown(actual[key], value) for key, value in shown.items()}
    if isinstance(shown, list):
        return [part_shown(*pair) for pair in zip(actual, shown, strict=True)]
    return actual


def run_shell(code, folder):
    variables = os.environ | {"XDG_DATA_HOME": str(folder)}
    result = subprocess.run(["sh", "-ec", code], cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.replace(str(folder), "...").replace("\ufeff", "")  # A terminal hides a CSV file's BOM.


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/api.md"])
def test_each_example_prints_what_the_page_shows(gguf_server, tmp_path, capsys, page):
    examples = list(examples_of(page))
    assert any(shown for _, _, shown in examples)
    for language, documented, shown in examples:
        code = documented.replace("http://127.0.0.1:7860", gguf_server.url)
        if language == "python":
            capsys.readouterr()
            exec(code, {"__name__": "example"})
            output = capsys.readouterr().out
        else:
            code = code.replace(START, shlex.join(QUICK_COMMAND))
            output = run_shell(code, tmp_path)
        assert (output if isinstance(shown, str) else part_shown(json.loads(output), shown)) == shown, documented
