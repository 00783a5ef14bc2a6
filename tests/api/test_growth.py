"""A request's work is linear in its messages. Work is counted here, and benchmarks/growth.py times it."""

import sys
from functools import partial
from random import Random

import jinja2
import pytest

from benchmarks.growth import chat_of
from loaders.llama_cpp.tokenizer import PIECE_CHARACTERS, GgufTokenizer, TextSplitter
from modules.api.anthropic import MessagesBody
from modules.api.bodies import ChatBody
from modules.api.ollama_bodies import OllamaChatBody
from modules.api.replies import Encoder, _chunks
from modules.api.responses import ResponsesBody
from modules.contracts.constraints import SchemaDescription
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ChatFormat, TextDelta
from modules.conversation.prompt import render_prompt
from modules.conversation.result import GenerationResult
from modules.conversation.templates import render_chat
from modules.models.ollama_store import Modelfile
from modules.models.planner import Planner
from modules.serving.preparation import RequestPreparer
from modules.serving.routing import ModelLookup
from tests.support.chat_templates import NO_TOOLS, STYLES
from tests.support.scripted_loader import script

# For each message it looks back for the last speaker and ahead for an answer, and for each result for its call.
SEARCHING = """{{ tools | tojson if tools }}{% for m in messages %}{% set ns = namespace(found=false, name=m.name) %}
{% for i in range(loop.index0 - 1, -1, -1) %}{% if not ns.found %}
{{ messages[i].role }}{% set ns.found = true %}{% endif %}{% endfor %}
{% for later in messages[loop.index:] %}{% if later.role == 'user' %}{% set ns.old = true %}{% endif %}{% endfor %}
{% if m.role == 'tool' and not m.name %}{% for earlier in messages %}{% for call in earlier.tool_calls %}
{% if call.id == m.tool_call_id %}{% set ns.name = call.function.name %}{% endif %}{% endfor %}{% endfor %}{% endif %}
<{{ m.role }} {{ ns.name }} {{ ns.old }}>{{ m.content }}
{% for call in m.tool_calls %}<use>{{ call.function | tojson }}</use>{% endfor %}<end>{% endfor %}<assistant>"""
TOOLS = [{"type": "function", "function": {"name": "find"}}]


def with_calls(num_messages):
    call = {"id": "a", "function": {"name": "find", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "found"}]
    return [*chat_of(0), *turns] * (num_messages // 3)


BODIES = {
    "tools": lambda n: ChatBody(messages=with_calls(n), tools=TOOLS),
    "one role": lambda n: ChatBody(messages=chat_of(0) * n),
    "role play": lambda n: ChatBody(messages=chat_of(n), mode="chat-instruct"),
    "responses": lambda n: ResponsesBody(input=chat_of(n)).for_chat(),
    "anthropic": lambda n: MessagesBody(messages=chat_of(n), max_tokens=1).for_chat(),
    "ollama": lambda n: OllamaChatBody(messages=with_calls(n), tools=TOOLS).translated(Modelfile("", [], {})),
}


def count_calls(function):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("template", [NO_TOOLS, STYLES["json in tags"], SEARCHING], ids=["plain", "tools", "searching"])
@pytest.mark.parametrize("kind", BODIES)
def test_ten_times_the_messages_take_ten_times_the_calls(kind, template):
    def read_and_render(num_messages):
        schema = SchemaDescription("Answer in JSON.", ("name",), ())
        render_prompt(ChatFormat(template), BODIES[kind](num_messages).chat(None), schema)

    read_and_render(3)
    few, many = (count_calls(partial(read_and_render, count)) for count in (12, 120))
    assert many < 11 * few


@pytest.mark.parametrize(
    "body",
    [
        "{% if ns.done %}{% elif i == 2 %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not ns.done %}{{ i }}{% set ns.done = i > 0 %}{% endif %}",
        "{% if not ns.done %}{% set ns.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if ns.done %}{% set ns.done = false %}{{ i }}{% else %}{% set ns.done = true %}{% endif %}",
        "{% if i.real %}{{ i }}{% endif %}",
        "{% if loop.last %}{{ i }}{% endif %}",
        "{% if i %}{% set ns.done = i %}{% endif %}",
        "{% if i == 1 %}{% set ns.done = true %}{% elif i == 3 %}{% set ns.done = false %}{% endif %}",
        "{% if not ns.seen.append(i) %}{% set ns.done = true %}{% endif %}",
        "{% if ns.done %}{{ i }}{% endif %}{% else %}none",
    ],
)
def test_a_loop_that_is_ended_early_writes_the_same(body):
    source = "{% set ns = namespace(done=false, seen=[]) %}{% for i in range(5) %}" + body + "{% endfor %}{{ ns }}"
    assert render_chat(ChatFormat(source), []) == jinja2.Template(source).render()


def test_turns_far_beyond_the_context_are_never_rendered(scripted_server, monkeypatch):
    def ask():
        messages = [*chat_of(2000)[:-1], {"role": "user", "content": script("ok")}]
        template = "{% for m in messages | reverse %}{{ m.content }}{% endfor %}\n"
        reply = scripted_server.chat("", messages=messages, chat_template=template, truncation_length=500).json()
        return reply["usage"]["prompt_tokens"], reply["warnings"]

    async def counted(preparer, chat_format, chat, *rest):
        sizes.append(len(chat.messages))
        return await render(preparer, chat_format, chat, *rest)

    async def unchanged(_preparer, _engine, chat, _settings):
        return chat

    sizes, render = [], RequestPreparer._render
    monkeypatch.setattr(RequestPreparer, "_render", counted)
    reply = ask()
    assert sum(sizes) < 300
    monkeypatch.setattr(RequestPreparer, "without_surplus_turns", unchanged)
    assert ask() == reply


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_llama_cpp_gets_a_long_chat_in_pieces_and_gives_the_same_ids(tiny_engine, monkeypatch, kind):
    def counted(tokenizer, text, add_special=False):
        sizes.append(len(text))
        return whole(tokenizer, text, add_special)

    loader, sizes, whole = tiny_engine("llama.cpp", kind).loader, [], GgufTokenizer._tokenize_whole
    text = "".join(Random(0).choices(["<s>", "</s>", "<|im_end|>", "<", " ", "\n", "one", " süß"], k=8000))
    monkeypatch.setattr(GgufTokenizer, "_tokenize_whole", counted)
    in_pieces = loader.tokenize(text)
    assert max(sizes) < 2 * PIECE_CHARACTERS < len(text)
    monkeypatch.setattr("loaders.llama_cpp.tokenizer.PIECE_CHARACTERS", len(text))
    assert in_pieces == loader.tokenize(text)


def test_special_tokens_that_overlap_are_not_cut_apart(monkeypatch):
    def longest_first(text):
        name = next((name for name in ids if name in text), None)
        if name is None:
            return list(text.encode())
        before, _, after = text.partition(name)
        return [*longest_first(before), ids[name], *longest_first(after)]

    ids, rng = {"b><a>": -1, "<<a>": -2, "<a>": -3, "<b>": -4, "aa": -5}, Random(0)
    monkeypatch.setattr("loaders.llama_cpp.tokenizer.PIECE_CHARACTERS", 3)
    for _ in range(300):
        text = "".join(rng.choices([*ids, "<", "a", " "], k=8))
        assert TextSplitter(ids).tokenize(text, longest_first) == longest_first(text)


@pytest.mark.anyio
async def test_an_unknown_name_is_looked_for_again_only_when_the_disk_changes(scripted_server, monkeypatch):
    def counted(planner, name):
        asked.append(name)
        return listed_matches(planner, name)

    asked, listed_matches, planner = [], Planner.listed_matches, scripted_server.services.host.planner
    monkeypatch.setattr(Planner, "listed_matches", counted)
    monkeypatch.setattr("modules.serving.routing._KEPT_SECONDS", 1000)
    lookup = ModelLookup(planner)
    assert ([await lookup.listed_matches("gpt-4o") for _ in range(3)], asked) == ([[], [], []], ["gpt-4o"])
    (planner.models_dir / "gpt-4o").mkdir()
    assert await lookup.listed_matches("gpt-4o") == ["gpt-4o"]


@pytest.mark.anyio
async def test_text_that_is_ready_together_is_one_write_and_comes_before_a_failure():
    class Plain(Encoder):
        def frames(self, _index, event):
            return [event.text.encode()]

    async def events():
        for text in "abc":
            yield TextDelta(text)
        raise GramaryeError(ErrorCode.WORKER_CRASHED, "It died.")

    encoder = Plain()
    encoder.choices = [GenerationResult()]
    chunks = _chunks([events()], encoder)
    assert await anext(chunks) == b"abc"
    with pytest.raises(GramaryeError, match="It died"):
        await anext(chunks)
