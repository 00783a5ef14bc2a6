from contextlib import aclosing
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat, GenerationRequest, ReplySettings
from modules.conversation.chat import Chat
from modules.conversation.templates import render_chat
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.tiny_models import TOKENIZER_KINDS

MESSAGES = [{"role": "user", "content": "süß <b> {{ 1 }}"}]


@pytest.mark.parametrize("back_end", ["transformers", "llama.cpp"])
def test_a_real_chat_gets_the_ids_that_transformers_gives(smollm_folder, smollm_loader, back_end):
    loader = smollm_loader(back_end)
    expected = AutoTokenizer.from_pretrained(smollm_folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert loader.tokenize(render_chat(loader.chat_format, MESSAGES)) == expected["input_ids"]


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_a_prompt_has_one_bos_and_the_same_ids_on_every_loader(tiny_engine, kind):
    prompts = set()
    for engine in (tiny_engine("transformers", kind), tiny_engine("llama.cpp", kind)):
        chat = render_chat(engine.loader.chat_format, [{"role": "user", "content": "up"}])
        for text, is_chat in ((chat, True), (chat, False), (chat.removeprefix("<s>"), False)):
            prompts.add(tuple(engine.admission.admit(GenerationRequest(text, is_chat=is_chat)).tokens))
    (prompt,) = prompts
    assert (prompt[0], prompt.count(1)) == (1, 1)


def test_the_helpers_that_real_templates_use_exist():
    template = "{% generation %}{{ messages[0] | tojson }}{% endgeneration %}{{ strftime_now('%%') }}"
    assert render_chat(ChatFormat(template), MESSAGES) == '{"role": "user", "content": "süß <b> {{ 1 }}"}%'


def test_a_model_with_no_template_gets_a_transcript():
    assert render_chat(ChatFormat(None, {"bos_token": "<s>"}, True), MESSAGES) == "<s>User: süß <b> {{ 1 }}\nAssistant:"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("template", "code", "words"),
    [
        ("{{ messages.__class__.__name__ }}", "model_invalid", "may not read the attribute __class__"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "model_invalid", "limit"),
        ("{% for a in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "model_invalid", "wrote more than the limit"),
        ("{% if %}", "model_invalid", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "invalid_parameter", "roles must alternate"),
    ],
)
@pytest.mark.slow
async def test_a_bad_template_ends_in_an_error(monkeypatch, template, code, words):
    monkeypatch.setattr("modules.serving.preparation.MAX_TEMPLATE_SECONDS", 0.7)

    async def describe():
        return SimpleNamespace(chat_format=ChatFormat(template), context_length=512)

    async def get_engine():
        return SimpleNamespace(describe=describe)

    async with aclosing(Generator(GrammarService(), Monitor(512))) as generator:
        with pytest.raises(GramaryeError, match=words) as raised:
            await anext(generator.generate(get_engine, Chat(MESSAGES), ReplySettings(), None))
    assert raised.value.code == code
