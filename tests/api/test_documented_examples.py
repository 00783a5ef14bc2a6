"""Runs the examples of the manual in order, and compares what they print with what the page shows.

A `text` block after an example is its whole output, with `...` for the working folder. A `json` block has the part of a
response that never varies. An example with neither must print nothing. The shared server has a smaller model than the
pages show, so their questions are ones that both answer correctly by a wide margin. Only `sh` and `python` blocks are
run, so a block that installs or sets up another program is marked `bash`.
"""

import json
import re
import subprocess

import pytest

from tests.support.commands import run_command
from tests.support.manual import START, examples_of

OUR_COMMAND = re.compile(rf"^{re.escape(START)} ((?:.*\\\n)*.*)\n", re.MULTILINE)  # With its continued lines.


def part_shown(actual, shown):
    """`actual` without the keys that the page leaves out."""
    if isinstance(shown, dict):
        return {key: part_shown(actual[key], value) for key, value in shown.items()}
    if isinstance(shown, list):
        return [part_shown(*pair) for pair in zip(actual, shown, strict=True)]
    return actual


def run_shell(code, folder):
    result = subprocess.run(["sh", "-ec", code], cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_example(code, folder):
    """Our own commands run in this process, which has done their imports. The shell still splits their arguments."""
    before, *rest = OUR_COMMAND.split(code)
    output = run_shell(before, folder)
    for arguments, after in zip(rest[::2], rest[1::2], strict=True):
        result = run_command(folder, *run_shell(f"printf '%s\\0' {arguments}", folder).split("\0")[:-1])
        assert result.returncode == 0, result.stderr
        output += result.stdout + run_shell(after, folder)
    return output.replace(str(folder), "...").replace("\ufeff", "")  # A terminal hides a CSV file's BOM.


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/api.md"])
def test_each_example_prints_what_the_page_shows(gguf_server, tmp_path, capsys, monkeypatch, page):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    examples = list(examples_of(page))
    assert any(shown for _, _, shown in examples)
    for language, documented, shown in examples:
        code = documented.replace("http://127.0.0.1:7860", gguf_server.url)
        if language == "python":
            capsys.readouterr()
            exec(code, {"__name__": "example"})
            output = capsys.readouterr().out
        else:
            output = run_example(code, tmp_path)
        assert (output if isinstance(shown, str) else part_shown(json.loads(output), shown)) == shown, documented
