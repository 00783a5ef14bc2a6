"""Several models on one server, and their embeddings, through the official client."""

import numpy as np
import psutil
import pytest

from tests.support.back_ends import gguf_of
from tests.support.checkpoints import inspection_of
from tests.support.clients import openai_client
from tests.support.fork_server import child_processes
from tests.support.scripted_loader import write_scripted_model
from tests.support.server import FORKED, Server, error_of, text_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ADA = "text-embedding-ada-002"


@pytest.fixture(scope="module")
def pair(serve, smollm_gguf, minilm_folder):
    models = ("--model", smollm_gguf("q8_0"), "--embedding-model", MINILM)
    with serve(*models, "--alias", f"{ADA}={MINILM}", "--alias", "gpt-4", "--nowebui") as server:
        yield server


def embed(server, texts, **fields):
    return server.http.post("/v1/embeddings", json={"input": texts} | fields)


def load(server, name, **fields):
    return server.http.post("/v1/internal/model/load", json={"model_name": str(name)} | fields)


def test_a_chat_model_and_an_embedding_model_serve_side_by_side(pair):
    client = openai_client(pair)
    reply = client.embeddings.create(
        model="anything", input=["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
    )
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert (reply.model, reply.usage.prompt_tokens, cat.shape) == (MINILM, 19, (384,))
    assert cat @ cat == pytest.approx(1)
    assert cat @ kitten > 0.5 > cat @ rates
    assert embed(pair, "A cat sleeps.").json()["data"][0]["embedding"] == pytest.approx(cat, abs=1e-5)
    short = np.array(embed(pair, "A cat sleeps.", dimensions=8).json()["data"][0]["embedding"])
    assert short == pytest.approx(cat[:8] / np.linalg.norm(cat[:8]), abs=1e-4)
    assert text_of(pair.chat("Is snow cold?", model="anything", choice=["Yes", "No"])) in ("Yes", "No")
    assert len(embed(pair, "A cat sleeps.", model="gpt-4").json()["data"][0]["embedding"]) == 576


def test_an_alias_reports_and_enforces_the_real_models_limits(pair):
    response = pair.http.post(f"/v1/engines/{ADA}/embeddings", json={"input": ["short", "word " * 1000]})
    assert error_of(response) == (400, "context_length_exceeded")
    assert "Input 1 has 1002 tokens, but this model embeds at most 256" in response.text
    entry = pair.http.get(f"/v1/models/{ADA}").json()
    assert (entry["root"], entry["context_length"], entry["embedding_dimensions"]) == (MINILM, 256, 384)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"input": [[9906, 1917]]}, "unsupported", "check_embedding_ctx_length=False"),
        ({"input": []}, "invalid_parameter", "at least 1"),
        ({"input": ["a"] * 2049}, "invalid_parameter", "at most 2048"),
        ({"input": "a" * 10**6}, "context_length_exceeded", "1000000 characters"),
        ({"dimensions": 1536}, "invalid_parameter", "gives 384"),
    ],
)
def test_bad_embedding_input_is_refused(pair, fields, code, words):
    response = embed(pair, "hi", **fields)
    assert (error_of(response), words in response.text) == ((400, code), True)


def test_an_embedding_model_does_not_chat_and_is_switched_by_itself(pair, minilm_gguf):
    assert "cannot write text" in pair.chat("hi", model=MINILM).text
    chat_pid = pair.wait_for("ready")["worker_pid"]
    assert load(pair, minilm_gguf).status_code == 200
    assert embed(pair, "hi").json()["model"] == str(minilm_gguf)
    assert (pair.health()["worker_pid"], len(pair.health()["models"])) == (chat_pid, 2)


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        ({"trust_remote_code": True}, 403, "--trust-remote-code"),
        ({"n_ctx": -5}, 400, "ctx_size must be from 0"),
        ({"device": "gpu"}, 400, "cuda:0,2"),
        ({"loader": "nonesuch"}, 400, "no loader named"),
        ({"chat_template": "ok\n{% if %}"}, 400, "The template override is not valid Jinja, at line 2"),
        ({"chat_template": "é" * 600_000}, 400, "up to 1 MiB"),
    ],
)
def test_bad_load_settings_are_refused(pair, args, status, words):
    response = load(pair, "anything", args=args)
    assert (response.status_code, words in response.text) == (status, True)


def test_a_load_sets_the_template_and_a_requests_own_still_wins(pair, tiny_model):
    def prompt(**fields):
        body = {"model": name, "messages": [{"role": "user", "content": "up"}]} | fields
        return pair.http.post("/v1/internal/chat-prompt", json=body)

    name = str(gguf_of(tiny_model()))
    (pair.data / "instruction-templates").mkdir()
    (pair.data / "instruction-templates/Plain.yaml").write_text("instruction_template: '[{{ messages[0].content }}]'")
    assert load(pair, name, instruction_template="Plain", keep_others=True).status_code == 200
    assert prompt().json()["prompt"] == "[up]"
    assert prompt(instruction_template_str="own").json()["prompt"] == "own"
    assert "The template given with this chat failed" in prompt(instruction_template_str="{{ 1 / 0 }}").text
    assert load(pair, name, instruction_template_str="{{ 1 / 0 }}", keep_others=True).status_code == 200
    assert "The template override failed with ZeroDivisionError" in pair.chat("up", model=name).text
    assert pair.http.post("/v1/internal/model/unload", json={"model_name": name}).status_code == 200


def test_an_embedding_batch_is_halved_until_it_fits(serve, tmp_path, caplog):
    with serve("--model", write_scripted_model(tmp_path / "m", most_batch_tokens=300), "--nowebui") as server:
        texts = ["a" * length for length in (250, 10, 120, 90) * 8]
        response = server.http.post(f"/v1/engines/{ADA}/embeddings", json={"input": texts})
        lengths = [round(ord("a") * x / y) for x, y in (item["embedding"] for item in response.json()["data"])]
        assert lengths == list(map(len, texts))
        response = embed(server, ["a", "a" * 400])
        assert (error_of(response), "400 tokens was too much" in response.text) == ((503, "out_of_memory"), True)
        assert embed(server, "fine").status_code == 200
        assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_twenty_loads_and_unloads_leave_nothing_behind(tmp_path, tiny_model):
    inspection_of(tiny_model())  # This saves transformers' answers, for which the server would import it twice.
    with Server(tmp_path, "--nowebui", command=FORKED) as server:
        process = psutil.Process(server.process.pid)
        server.health()
        bytes_before, others = process.memory_info().rss, child_processes()
        for cycle in range(20):
            assert load(server, gguf_of(tiny_model()) if cycle else tiny_model()).status_code == 200
            assert server.complete("hi", max_tokens=2).status_code == 200
            assert server.http.post("/v1/internal/model/unload").status_code == 200
            assert not process.children()
            assert not child_processes() - others
        assert process.memory_info().rss - bytes_before < 50 * 10**6
        assert error_of(server.complete("hi")) == (503, "model_unloaded")
