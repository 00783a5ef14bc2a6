"""A tiny model that can be trained in seconds, and data for it."""

import csv
import itertools
import json

from tests.support.tiny_models import write_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_OPTIONAL_TEXT = {"type": ["string", "null"]}
SCHEMA = {"type": "object", "properties": {"animal_kind": _OPTIONAL_TEXT, "direction": _OPTIONAL_TEXT}}
ROWS = [
    {"text": f"{start}{animal} jumps {direction}", "animal_kind": animal, "direction": direction}
    for start, animal, direction in itertools.product(["the ", "one ", "the lazy "], ["fox", "dog"], ["up", "down"])
]
QUICKLY = ("--threads", "1", "--learning-rate", "0.01", "--batch-size", "8")


def write_trainable(folder):
    write_model(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_rows(path, rows, columns=None):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns or rows[0], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_chats(path, exchanges):
    chats = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in exchanges)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path
