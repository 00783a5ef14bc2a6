"""text-generation-webui's fields and routes."""

import pytest

from tests.support.scripted_loader import script
from tests.support.server import error_of, sse_chunks, text_of

HISTORY = [{"role": "user", "content": "Hi"}]


def post(server, route, **body):
    return server.http.post(f"/v1/internal/{route}", json=body)


def prompt_of(server, **fields):
    response = post(server, "chat-prompt", **{"messages": HISTORY} | fields)
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


def test_tokens_and_model_facts(gguf_server):
    encoded = post(gguf_server, "encode", text="süß 🦊").json()
    assert post(gguf_server, "token-count", text="süß 🦊").json() == {"length": len(encoded["tokens"])}
    assert post(gguf_server, "decode", tokens=encoded["tokens"]).json() == {"text": "süß 🦊"}
    info = gguf_server.http.get("/v1/internal/model/info").json()
    assert (info["model_name"], info["lora_names"]) == (gguf_server.health()["model"], [])
    assert gguf_server.http.get("/v1/internal/lora/list").json() == {"lora_names": []}
    assert error_of(post(gguf_server, "lora/load", lora_names=["nothing"])) == (404, "model_not_found")


def test_logits_before_and_after_the_samplers(gguf_server):
    asked = {"prompt": "The capital of France is", "top_logits": 5, "top_k": 2}
    before, after = (post(gguf_server, "logits", use_samplers=flag, **asked).json() for flag in (False, True))
    assert (" Paris" in before, len(before), sum(before.values()) < 1) == (True, 5, True)
    assert (list(after), sum(after.values())) == (list(before)[:2], pytest.approx(1, abs=1e-4))
    assert post(gguf_server, "logits", use_samplers=True, choice=["Hello there"], **asked).json() == {"Hello": 1}


def test_chat_modes_characters_and_templates(scripted_server):
    for name, text in {
        "characters/Ada.yaml": "name: Ada\ncontext: '{{char}} helps {{user}}.'\ngreeting: Hello, <USER>.",
        "instruction-templates/Plain.jinja": "{% for m in messages %}[{{ m.content }}]{% endfor %}",
        "canary.yaml": "instruction_template: leaked",
    }.items():
        (scripted_server.data / name).parent.mkdir(exist_ok=True)
        (scripted_server.data / name).write_text(text)
    transcript = "Ada helps Bo.\n\nAda: Hello, Bo.\nBo: Hi\n"
    assert prompt_of(scripted_server, mode="chat", character="Ada", name1="Bo") == f"{transcript}Ada:"
    wrapped = {
        "mode": "chat-instruct",
        "instruction_template": "Plain",
        "chat_instruct_command": "Be <|character|>. <|prompt|>",
    }
    assert prompt_of(scripted_server, character="Ada", user_name="Bo", **wrapped) == f"[Be Ada. {transcript}][Ada:"
    begun = [*HISTORY, {"role": "assistant", "content": "Well, "}]
    assert prompt_of(scripted_server, messages=begun, instruction_template="Plain", continue_=True) == "[Hi][Well, "
    response = post(scripted_server, "chat-prompt", messages=HISTORY, instruction_template="../canary")
    assert (error_of(response), "leaked" in response.text) == ((404, "not_found"), False)


def test_a_preset_lies_under_the_requests_own_fields(scripted_server):
    (scripted_server.data / "presets").mkdir(exist_ok=True)
    (scripted_server.data / "presets/Hot.yaml").write_text("temperature: 1000\n")
    body = {"prompt": script("calm words"), "preset": "Hot", "seed": 1, "max_new_tokens": 10, "unheard_of": 1}
    assert text_of(scripted_server.http.post("/v1/completions", json=body)) != "calm words"
    assert text_of(scripted_server.http.post("/v1/completions", json=body | {"temperature": 0})) == "calm words"


def test_only_truncation_length_cuts_a_prompt_and_it_says_so(gguf_server):
    reply = gguf_server.complete("word " * 2000, truncation_length=64, max_tokens=4).json()
    assert (reply["usage"]["prompt_tokens"], "lost its start" in reply["warnings"][0]) == (60, True)
    roomy = {
        "truncation_length": 64,
        "max_tokens": 20,
        "auto_max_new_tokens": True,
        "preset": "None",
        "ignore_eos": True,
    }
    guided = {"negative_prompt": "no " * 1100, "guidance_scale": 2}
    usage = gguf_server.complete("word " * 2000, **roomy | guided).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (44, 20)
    turns = [{"role": "user", "content": "word " * 30}, {"role": "assistant", "content": "Yes."}] * 5
    messages = [{"role": "system", "content": "Be brief."}, *turns, *HISTORY]
    reply = gguf_server.chat("", messages=messages, truncation_length=100, max_tokens=4).json()
    assert (reply["usage"]["prompt_tokens"] <= 96, "oldest messages" in reply["warnings"][0]) == (True, True)


def test_stop_generation_ends_a_reply_with_what_it_has(scripted_server):
    with scripted_server.stream(script("a", loop=True, delay=0.05), grammar='root ::= "a"+ "!"') as response:
        chunks = sse_chunks(response)
        next(chunks)
        assert post(scripted_server, "stop-generation").json() == "OK"
        *rest, last = (chunk["choices"][0] for chunk in chunks)
    assert (len(rest) < 500, last["finish_reason"], last["constraint"]) == (True, "length", {"status": "incomplete"})
