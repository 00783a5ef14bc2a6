import pytest

from modules.store.paths import UserData
from modules.store.prompts import read_instruction_template


def saved(root, relative, data):
    (root / relative).parent.mkdir()
    (root / relative).write_bytes(data.encode() if isinstance(data, str) else data)
    return UserData(root)


@pytest.mark.parametrize(
    ("file", "text"),
    [("T.jinja", "{{ a }}\r\n{{ b }}"), ("T.yaml", "instruction_template: |-\r\n {{ a }}\r\n {{ b }}")],
)
def test_windows_line_ends_do_not_reach_the_prompt(tmp_path, file, text):
    data = saved(tmp_path, f"instruction-templates/{file}", text.encode("utf-16"))
    assert read_instruction_template(data, "T") == "{{ a }}\n{{ b }}"
