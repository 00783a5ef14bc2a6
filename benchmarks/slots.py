"""How showing the schema changes a model's answers, on the SNIPS slot-filling jobs and on the orders workload.

    .venv/bin/python server.py --model MODEL --nowebui &
    .venv/bin/python -m benchmarks.slots SNIPS_FOLDER [--rows 30] [--quote] [--answers answers.jsonl]

The folder has one folder for each job, with `schema.json` and `answers.csv`: a `text` column, and one for each field.
A job's score is F1 over (field, value) pairs, which must match but for letter case and outer spaces. An empty value is
no pair. The orders' score is the share of fields that are exactly right.
"""

import argparse
import csv
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.accuracy import count_fields
from benchmarks.workloads import Prompt, extraction

WAYS = ("hidden", "pasted", "shown")  # No schema in the prompt, its JSON in the prompt, and the server's description.
_ORDERS = Path(__file__).with_name("orders.json")
_REQUEST = "Extract the fields from this request: "
_PASTED = "Answer in JSON that follows this schema:\n"
_MAX_TOKENS = 160
_NUM_CLIENTS = 16


def read_job(folder: Path, has_quotes: bool) -> list[Prompt]:
    schema = json.loads((folder / "schema.json").read_text(encoding="utf-8"))
    for field in schema["properties"].values() if has_quotes else ():
        field["x-quote"] = True
    with (folder / "answers.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row.pop("text"), row) for row in csv.DictReader(file)]
    return [Prompt([{"role": "user", "content": _REQUEST + text}], _MAX_TOKENS, schema, row) for text, row in rows]


def f1(replies: Sequence[str], expected: Sequence[Mapping[str, Any]]) -> float:
    """In percent. A reply that was cut off gives no pair."""
    num_right = num_pairs = 0
    for reply, record in zip(replies, expected, strict=True):
        try:
            given = _pairs(json.loads(reply))
        except json.JSONDecodeError:
            given = set()
        num_right += len(given & _pairs(record))
        num_pairs += len(given) + len(_pairs(record))
    return 200 * num_right / max(1, num_pairs)


def _pairs(record: Mapping[str, Any]) -> set[tuple[str, str]]:
    return {(name, value.strip().lower()) for name, value in record.items() if value and value.strip()}


def _share_right(replies: Sequence[str], expected: Sequence[Any]) -> float:
    num_right, num_fields = map(sum, zip(*map(count_fields, replies, expected), strict=True))
    return float(100 * num_right / num_fields)


def _pasted(prompt: Prompt) -> Prompt:
    """Puts the schema in the system message, where it is no source for quotes."""
    *system, user = prompt.messages
    text = "\n\n".join([*(message["content"] for message in system), _PASTED + json.dumps(prompt.schema)])
    return replace(prompt, messages=[{"role": "system", "content": text}, user])


def _ask(client: httpx.Client, way: str, prompt: Prompt) -> str:
    messages = (_pasted(prompt) if way == "pasted" else prompt).messages
    body = {"messages": messages, "json_schema": prompt.schema, "max_tokens": prompt.max_tokens, "temperature": 0}
    response = client.post("/v1/chat/completions", json=body | {"show_schema": way == "shown", "drafts": False})
    return str(response.raise_for_status().json()["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("snips", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    parser.add_argument("--rows", type=int, default=100, help="The first so many of each job.")
    parser.add_argument("--orders", type=int, default=100, help="The first so many orders; 0 leaves them out.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--quote", action="store_true", help="Mark each SNIPS field with x-quote.")
    parser.add_argument("--answers", type=Path, help="Append each reply to this JSON Lines file.")
    flags = parser.parse_args()
    folders = sorted(path.parent for path in flags.snips.glob("*/schema.json"))
    jobs = {folder.name: read_job(folder, flags.quote)[: flags.rows] for folder in folders}
    jobs = {name: job for name, job in (jobs | {"Orders": extraction(_ORDERS)[: flags.orders]}).items() if job}
    print(f"| Schema | {' | '.join(jobs)} |\n|---|{'--:|' * len(jobs)}")
    with httpx.Client(base_url=flags.url, timeout=None) as client, ThreadPoolExecutor(_NUM_CLIENTS) as clients:
        for way in flags.ways:
            scores = []
            for name, prompts in jobs.items():
                ask = partial(_ask, client, way)
                replies = [ask(prompts[0]), *clients.map(ask, prompts[1:])]  # The first fills the prefix cache.
                expected = [prompt.expected for prompt in prompts]
                scores.append((_share_right if name == "Orders" else f1)(replies, expected))
                if flags.answers:
                    with flags.answers.open("a", encoding="utf-8") as file:
                        for reply, record in zip(replies, expected, strict=True):
                            print(json.dumps({"way": way, "job": name, "reply": reply, "expected": record}), file=file)
            print(f"| {way} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
