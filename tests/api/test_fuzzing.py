"""schemathesis against the server's own document. FUZZ_EXAMPLES and FUZZ_SEED make a longer or another run."""

import json
import os
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from modules.contracts.errors import ErrorCode
from tests.support.checkpoints import inspection_of
from tests.support.scripted_loader import write_scripted_model
from tests.support.server import FORKED, Server

NUM_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "4"))
SEED = int(os.environ.get("FUZZ_SEED", "1"))
LOADING = ("/v1/internal/model/load", "/v1/internal/model/unload", "/v1/internal/lora/load", "/v1/internal/lora/unload")


def operations_of(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    return [result.ok() for result in schema.get_all_operations()]


def fuzz(server, operation, adjust, num_examples):
    """Returns how often each status came."""
    statuses = Counter()

    def run(mode):
        @seed(SEED)
        @settings(
            max_examples=num_examples,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode), st.data())
        def send(case, data):
            for body in adjust(case.body, data):
                case.body = body
                response = case.call(base_url=server.url, timeout=60, proxies={"http": ""})
                check(response, case)
                statuses[response.status_code] += 1

        send()

    run(GenerationMode.POSITIVE)
    if list(operation.body):
        run(GenerationMode.NEGATIVE)
    return statuses


def check(response, case):
    told = f"{case.method} {case.formatted_path} {case.body!r} gave {response.status_code} {response.text[-500:]}"
    assert response.status_code != 500, told
    if response.status_code >= 400:
        error = response.json() if case.path.startswith("/api/") else response.json()["error"]
        assert ErrorCode(error["code"]).status == response.status_code, told
        assert error["request_id"], told
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    if events and (error := events[-1].get("error")):
        assert ErrorCode(error["code"]).status != 500, told


def near(example):
    """A random body is nearly always refused, so its fields are also tried a few at a time in one that works."""

    def adjust(body, data):
        if not (example and body and isinstance(body, dict)):
            return [body]
        few = st.lists(st.sampled_from(sorted(body)), min_size=1, max_size=3)
        bases = [example, example, example | {"stream": True}]
        return [body, *(base | {name: body[name] for name in data.draw(few)} for base in bases)]

    return adjust


def example_of(operation):
    content = operation.definition.raw.get("requestBody", {}).get("content", {})
    example = content.get("application/json", {}).get("example", {})
    return {name: value for name, value in example.items() if name not in ("grammar", "choice")}


@pytest.mark.slow
def test_no_request_gives_500_or_an_error_without_a_code(tmp_path, tiny_model):
    inspection_of(tiny_model())  # This saves transformers' answers, for which the server would import it twice.
    flags = ("--model", tiny_model(), "--nowebui", "--ctx-size", "128", "--threads", "1")
    with Server(tmp_path, *flags, command=FORKED, variables={"HF_HUB_OFFLINE": "1"}) as server:
        worker_pid = server.wait_for("ready")["worker_pid"]
        for operation in operations_of(server):
            if operation.path not in LOADING:
                statuses = fuzz(server, operation, near(example_of(operation)), NUM_EXAMPLES)
                print(operation.label, dict(statuses))
                assert statuses[200] or not example_of(operation), f"{operation.label} only ever refused"
        assert server.health()["worker_pid"] == worker_pid


@pytest.mark.slow
def test_the_loading_routes_with_local_names_only(tmp_path):
    broken = str(write_scripted_model(tmp_path / "no-loader-reads-this"))

    def with_local_names(body, data):
        if not isinstance(body, dict):
            return [body]
        names = {
            "model_name": data.draw(st.sampled_from([broken, str(tmp_path / "missing")])),
            "lora_names": ["missing"],
        }
        # Adapters can be named among the loading flags too.
        if isinstance(flags := body.get("args"), dict):
            body = body | {"args": {name: value for name, value in flags.items() if "lora" not in name.lower()}}
        return [body | names]

    with Server(tmp_path, "--nowebui", command=FORKED, variables={"HF_HUB_OFFLINE": "1"}) as server:
        chosen = [operation for operation in operations_of(server) if operation.path in LOADING]
        assert len(chosen) == len(LOADING)
        for operation in chosen:
            assert fuzz(server, operation, with_local_names, NUM_EXAMPLES)
