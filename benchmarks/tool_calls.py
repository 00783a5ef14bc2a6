"""Counts how often a model makes the right tool calls, and how often it rightly makes none.

    .venv/bin/python server.py --model MODEL --nowebui &
    .venv/bin/python -m benchmarks.tool_calls [--url URL] [--split tuning|held_out] [--answers answers.jsonl]

The requests in `tool_calls.json` are model-written, and their expected calls are model-labelled. A reply is right if
it has exactly the expected names and arguments, in any order, and strings match but for letter case. Its text must
hold no JSON or tool tags. Where no call is expected, the text must hold the expected word.

Choose a wording on the `tuning` split only.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx

_WORKLOAD = Path(__file__).with_suffix(".json")
_SPLITS = ("tuning", "held_out")
_KINDS = ("one call", "two calls", "no call", "after a result")
_MAX_TOKENS = 100
_NUM_CLIENTS = 8

_Call = tuple[str, Mapping[str, Any]]


def is_right(reply: Mapping[str, Any], case: Mapping[str, Any]) -> bool:
    functions = [call["function"] for call in reply.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    text = (reply["content"] or "").lower()
    is_prose = "{" not in text and "<tool" not in text
    return (
        is_prose and case.get("says", "").lower() in text and _comparable(calls) == _comparable(case.get("calls", ()))
    )


def _comparable(calls: Iterable[_Call]) -> Counter[tuple[str, frozenset[tuple[str, Any]]]]:
    return Counter(
        (name, frozenset((key, value.lower() if isinstance(value, str) else value) for key, value in arguments.items()))
        for name, arguments in calls
    )


def _messages(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": case["ask"]}]
    if "called" in case:
        name, arguments = case["called"]
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "call_1", "content": json.dumps(case["result"])})
    return messages


def _kind(case: Mapping[str, Any]) -> str:
    if "called" in case:
        return "after a result"
    return ("no call", "one call", "two calls")[len(case.get("calls", ()))]


def _ask(client: httpx.Client, functions: Iterable[Mapping[str, Any]], case: Mapping[str, Any]) -> dict[str, Any]:
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": _messages(case), "tools": tools, "tool_choice": "auto", "temperature": 0}
    response = client.post("/v1/chat/completions", json=body | {"max_tokens": _MAX_TOKENS, "drafts": False})
    return dict(response.raise_for_status().json()["choices"][0]["message"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    parser.add_argument("--split", nargs="+", choices=_SPLITS, default=_SPLITS)
    parser.add_argument("--answers", type=Path, help="Append each reply to this JSON Lines file.")
    flags = parser.parse_args()
    workload = json.loads(_WORKLOAD.read_text(encoding="utf-8"))
    print(f"| Split | {' | '.join(_KINDS)} | all |\n|---|{'--:|' * (len(_KINDS) + 1)}")
    with httpx.Client(base_url=flags.url, timeout=None) as client, ThreadPoolExecutor(_NUM_CLIENTS) as clients:
        ask = partial(_ask, client, workload["tools"])
        for split in flags.split:
            cases = workload[split]
            replies = [ask(cases[0]), *clients.map(ask, cases[1:])]  # The first fills the prefix cache.
            marks = list(map(is_right, replies, cases))
            totals = Counter(map(_kind, cases))
            right = Counter(_kind(case) for case, mark in zip(cases, marks, strict=True) if mark)
            cells = [f"{right[kind]} of {totals[kind]}" for kind in _KINDS]
            print(f"| {split} | {' | '.join(cells)} | {sum(marks)} of {len(cases)} |", flush=True)
            if flags.answers:
                with flags.answers.open("a", encoding="utf-8") as file:
                    for case, reply, mark in zip(cases, replies, marks, strict=True):
                        print(json.dumps({"split": split, "case": case, "reply": reply, "is_right": mark}), file=file)


if __name__ == "__main__":
    main()
