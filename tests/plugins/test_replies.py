"""Hooks around the API's replies, from a real model."""

import re
from contextlib import contextmanager

import pytest

from tests.support.extensions import switched_on, write_extension
from tests.support.probes import scrape
from tests.support.server import ROOT, error_of, sse_chunks, text_of, wait_until

SEA = 'root ::= "salty" | "sweet"'
# Only what text-generation-webui documents.
PEER = """
from modules import chat, shared
from modules.logging_colors import logger
from modules.text_generation import decode, encode, generate_reply

params = {"display_name": "Peer", "is_tab": False, "word": " banana"}
calls = []

class Insist:
    def __call__(self, input_ids, scores):
        scores[0, shared.tokenizer.encode(params["word"])[-1]] += 100
        return scores

def setup(): logger.info("set up for %s", shared.args.extensions)
def ui(): pass
def custom_css(): return ""
def custom_js(): return ""

def history_modifier(history):
    calls[:] = ["history"]
    history["internal"].insert(0, ["Earlier question", "Earlier answer"])
    history["visible"].insert(0, ["Earlier question", "Earlier answer"])
    return history

def state_modifier(state):
    calls.append("state")
    state["max_new_tokens"] = 2
    state["custom_system_message"] = "Be " + shared.settings["peer-word"].strip()
    return state

def chat_input_modifier(text, visible_text, state):
    calls.append("chat_input")
    return text + " one", visible_text

def input_modifier(string, state, is_chat=False):
    calls.append(f"input {is_chat}")
    return string + " two"

def bot_prefix_modifier(string, state):
    calls.append("prefix")
    return string + "Well,"

def custom_generate_chat_prompt(user_input, state, **kwargs):
    prompt = chat.generate_chat_prompt(user_input, state, **kwargs)
    calls.append(decode(encode("ids")[0]) + " " + prompt)
    return prompt

def tokenizer_modifier(state, prompt, input_ids, input_embeds):
    return prompt, input_ids[:, -5:], input_embeds

def logits_processor_modifier(processor_list, input_ids):
    processor_list.append(Insist())
    return processor_list

def output_modifier(string, state, is_chat=False):
    return "|".join([*calls, string])
"""


@pytest.fixture(scope="module")
def extension_server(serve, smollm_gguf):
    with serve("--model", smollm_gguf("q8_0"), "--ctx-size", "1024", "--nowebui") as server:
        yield server


@pytest.fixture
def running(extension_server):
    @contextmanager
    def run(script, name="probe", **params):
        write_extension(extension_server.data, name, script)
        with switched_on(extension_server, name, **params):
            yield extension_server

    return run


def warnings_of(response):
    return " ".join(response.json().get("warnings", []))


def test_an_extension_for_text_generation_webui_runs_unchanged(running):
    with running(PEER, "peer") as server:
        reply = server.chat("Hello")
    prompt = (
        "<|im_start|>system\nBe banana<|im_end|>\n<|im_start|>user\nEarlier question<|im_end|>\n<|im_start|>assistant\n"
        "Earlier answer<|im_end|>\n<|im_start|>user\nHello one two<|im_end|>\n<|im_start|>assistant\nWell,"
    )
    calls = ["history", "state", "chat_input", "input True", "prefix", f"ids {prompt}", " banana banana"]
    assert (text_of(reply), warnings_of(reply)) == ("|".join(calls), "")
    assert reply.json()["usage"]["prompt_tokens"] == 5


def test_the_documented_example(running):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extensions.md").read_text(), re.DOTALL)
    with running(example, "polite", tone="briefly") as server:
        assert re.fullmatch(r"\D+ -- Gramarye", text_of(server.chat("What is 2 + 2?", max_tokens=10)))
        assert server.http.get("/extensions/polite/tone").json() == {"tone": "briefly"}
        digit = server.chat("What is 2 + 2?", grammar="root ::= [0-9]")
    assert re.fullmatch(r"\d", text_of(digit))
    assert len(digit.json()["warnings"]) == 2


def test_the_logged_speed_is_the_models_while_an_extension_holds_the_text_back(running, caplog):
    with running("def output_modifier(string): return string") as server, caplog.at_level("INFO", "modules"):
        server.chat("Count to fifty.", max_tokens=12, ignore_eos=True)
        [speed] = wait_until(lambda: re.findall(r"tokens_per_s=([\d.]+)", caplog.text), 20)
    assert float(speed) < 2000


def test_an_extensions_own_generation_is_counted(running):
    script = """
from modules.text_generation import generate_reply
def input_modifier(string, state): return string + list(generate_reply("1, 2,", state | {"max_new_tokens": 2}))[-1]
"""
    with running(script) as server:
        before = scrape(server)("requests_total", route="extension")
        assert warnings_of(server.chat("Hello", max_tokens=1)) == ""
        assert scrape(server)("requests_total", route="extension") == before + 1


def test_rewritten_output_is_checked_again_also_in_a_stream(running):
    def streamed(**fields):
        with server.stream("The sea is", **fields) as response:
            return "".join(choice["text"] for chunk in sse_chunks(response) for choice in chunk["choices"])

    script = "params = {'to': 'sweet'}\ndef output_modifier(string): return params['to']"
    unique = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 2, "minItems": 1}
    with running(script) as server:
        assert streamed(grammar=SEA) == streamed(max_tokens=2) == "sweet"
    with running(script, to="swe"):
        assert streamed(grammar=SEA) in ("salty", "sweet")
        assert "probe rewrote the reply against" in warnings_of(server.complete("The sea is", grammar=SEA))
        assert text_of(server.complete("The sea is", grammar='root ::= "s" [a-z]{90}', max_tokens=2)) == "swe"
    with running(script, to="[true,true]"):
        assert "its change was undone" in warnings_of(server.complete("One flag: ", json_schema=unique, seed=1))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("def output_modifier(string): return {}['x']", "in output_modifier() (script.py, line 1). KeyError"),
        ("def input_modifier(string, state): pass", "NoneType where str belongs"),
        ("def state_modifier(state): return state | {'top_p': 'high'}", "top_p cannot be 'high'"),
        ("def history_modifier(history): return {'internal': [5]}", "in history_modifier()"),
        ("def logits_hook(context): return lambda scores, ids: scores / 0 * 0", "NaN"),
    ],
)
def test_a_failed_hook_switches_its_extension_off_and_the_request_goes_on(running, script, words):
    with running(script) as server:
        first, second = (server.chat("Is the sea salty?", grammar=SEA) for _ in range(2))
    assert text_of(first) == text_of(second)
    assert "The extension probe was switched off" in warnings_of(first)
    assert words in warnings_of(first)
    assert warnings_of(second) == ""


def test_the_state_may_add_a_grammar_but_not_replace_one(running):
    with running("def state_modifier(state): return state | {'grammar_string': 'root ::= \"mine\"'}") as server:
        assert text_of(server.complete("Hi")) == "mine"
        kept = server.complete("Hi", grammar='root ::= "yours"')
    assert (text_of(kept), "may not change" in warnings_of(kept)) == ("yours", True)


@pytest.mark.parametrize("seed", ["seed, ", ""])
def test_a_custom_reply_with_either_signature_but_never_under_a_constraint(running, seed):
    script = f"""
    from modules.text_generation import generate_reply
    def custom_generate_reply(question, original_question, {seed}state, stopping_strings, is_chat):
        yield "Wait"
        if question == "fail":
            raise ConnectionError("no answer")
        for text in generate_reply(question + " the city of", state, is_chat=is_chat):
            yield text.upper()
    """
    with running(script) as server:
        assert text_of(server.complete("The capital of France is", max_tokens=1)) == " PARIS"
        refused = server.complete("Hi", grammar=SEA, stream=True)
        assert (error_of(refused), "probe writes replies itself" in refused.text) == ((400, "unsupported"), True)
        failed = server.complete("fail", max_tokens=2)
    assert "ConnectionError" in warnings_of(failed)
    assert "Wait" not in text_of(failed)


def test_the_bundled_character_bias_and_template(extension_server):
    server, question = extension_server, "Name a city."
    with switched_on(server, "character_bias", **{"bias string": "The capital of France is"}):
        assert text_of(server.chat(question, max_tokens=1)) == " Paris"
        assert text_of(server.chat(question, max_tokens=1, mode="chat")) == " Paris"
    with switched_on(server, "template", signature="Yours", max_temperature=0.000001):
        texts = {text_of(server.chat(question, max_tokens=4, temperature=5)) for _ in range(2)}
        assert [text.endswith("\n\nYours") for text in texts] == [True]
        assert server.http.get("/extensions/template/signature").json() == {"signature": "Yours"}


def test_a_hook_may_refuse_one_request_and_calls_are_not_rewritten(running):
    script = """
    from modules.contracts.errors import ErrorCode, GramaryeError
    def input_modifier(string):
        if "secret" in string:
            raise GramaryeError(ErrorCode.FORBIDDEN, "Not that word.")
        return string
    def output_modifier(string): return string.upper()
    """
    tools = [{"type": "function", "function": {"name": "ring", "parameters": {"type": "object"}}}]
    with running(script) as server:
        refused = server.chat("A secret")
        assert (error_of(refused), "extension probe: Not that word" in refused.text) == ((403, "forbidden"), True)
        assert text_of(server.chat("Say hello.", max_tokens=3)).isupper()
        [call] = server.chat("Ring.", tools=tools, tool_choice="required").json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "ring"


def test_stop_strings_are_text_and_a_late_change_is_told(running):
    source = """
    def state_modifier(state):
        state["custom_stopping_strings"] += ', "The end"'
        return state
    def bot_prefix_modifier(string, state, is_chat):
        state["max_new_tokens"] = 1
        return string
    """
    with running(source) as server:
        response = server.chat("Hi", grammar='root ::= "So far. " "The end."?', ignore_eos=True)
    assert text_of(response) == "So far. "
    assert "too late" in warnings_of(response)
