import re

import pytest

from tests.support.server import ROOT

EXAMPLES = {
    f"{page} {number}": code
    for page in ("api.md", "other-apis.md")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_prints_its_answer(gguf_server, capsys, name):
    exec(EXAMPLES[name].replace("http://127.0.0.1:7860", gguf_server.url), {"__name__": "example"})
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) >= EXAMPLES[name].count("print(")
    assert lines[0].strip() not in ("", "None")
