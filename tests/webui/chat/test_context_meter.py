"""The meter's readings, beside what a real model then reports."""

from dataclasses import replace

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import Finished, ReplySettings
from modules.conversation.participants import Participants
from modules.store.character import Character
from modules.store.chat_records import ChatSetup, MessageBody
from modules.webui.chat.context_meter import measure

SETTINGS = ReplySettings(max_tokens=40, shrink_to_fit=True, min_room=512, context_limit=160, stop=tuple(' "eo'))
SCHEMA = Constraint(ConstraintKind.JSON_SCHEMA, '{"enum": ["yes", "no"], "description": "The answer"}')


@pytest.fixture(scope="module")
def server(serve, smollm_gguf):
    with serve("--model", smollm_gguf("q8_0"), "--ctx-size", "512", "--nowebui") as server:
        server.wait_for("ready")
        yield server


def chat_of(num_messages, mode="instruct", text="Tell me of whales."):
    history = [MessageBody("assistant" if index % 2 else "user", text) for index in range(num_messages)]
    return Participants(ChatSetup(mode, system_prompt="Be brief."), Character("Ada", "A sailor.")).chat(
        history, None, {}
    )


def read_meter(server, chat, constraint=None):
    status = server.services.host.status()
    return server.call(measure, server.services, status.name, status.info, chat, SETTINGS, constraint)


@pytest.mark.parametrize(
    ("chat", "constraint", "is_cut"),
    [(chat_of(1), SCHEMA, False), (chat_of(21), None, True), (chat_of(21, "chat-instruct"), None, True)],
)
def test_the_meter_foretells_the_prompt(server, chat, constraint, is_cut):
    async def generate():
        events = server.services.generator.generate(server.services.host.engine, chat, SETTINGS, constraint)
        return [event async for event in events if isinstance(event, Finished)]

    use, [finished] = read_meter(server, chat, constraint), server.call(generate)
    assert (use.num_tokens, use.num_left_out) == (finished.usage.num_prompt_tokens, finished.num_dropped_messages)
    assert (use.context, bool(use.num_left_out), use.fits, use.is_exact) == (160, is_cut, True, True)


@pytest.mark.parametrize("num_words", [130, 100_000])
def test_a_message_that_is_too_long_does_not_fit(server, num_words):
    assert not read_meter(server, chat_of(3, text="word " * num_words)).fits


def test_a_resting_model_is_not_woken(server):
    exact = read_meter(server, chat_of(1), SCHEMA)
    server.call(server.call(server.services.host.engine).sleep)
    estimate = read_meter(server, chat_of(1), SCHEMA)
    assert server.services.host.status().state == "idle"
    assert estimate == replace(exact, num_tokens=pytest.approx(exact.num_tokens, rel=0.5), is_exact=False)
