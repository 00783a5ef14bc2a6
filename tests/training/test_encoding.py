"""The loss falls on what a model must write, after the engine's own prompt, for the server to return a message."""

import json
import re
from itertools import groupby

import pytest
from transformers import AutoConfig, AutoTokenizer

from loaders.hf_tokenizer import HFTokenizer
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ChatFormat
from modules.contracts.reply_format import TAG
from modules.conversation.chat import Chat, Tool, ToolUse
from modules.training.encoding import SampleEncoder
from modules.training.samples import Sample
from tests.support.chat_templates import BARE_JSON, NO_TOOLS, STYLES, chat_template
from tests.support.grammars import constraint_of
from tests.support.reciting_engine import END, RecitingEngine, RecitingLoader, open_generator
from tests.support.tiny_models import TOKENIZER_KINDS

pytestmark = pytest.mark.anyio

TOOLS = [Tool("look", "Looks.", {"type": "object", "properties": {"at": {"type": "string"}}})]
# It opens a thought in each prompt, and shows none in the history.
MUST_THINK = chat_template("{{ m.content }}", prompt_end="<think>{{ '\\n' }}")
TEMPLATES = STYLES | {"no tools": NO_TOOLS, "must think": MUST_THINK}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*places):
    return [
        {"id": f"id{at}", "type": "function", "function": {"name": "look", "arguments": {"at": at}}} for at in places
    ]


def results(*places):
    return [{"role": "tool", "tool_call_id": f"id{at}", "content": f"Saw {at}"} for at in places]


class Model:
    def __init__(self, template, max_length=10_000, stops=("<|over|>", "<|wait|>")):
        self.loader = RecitingLoader(
            [tag for tag in TAG.findall(template or "") if not re.search("[{}=]", tag)], (), stops
        )
        self.engine = RecitingEngine(self.loader, ChatFormat(template))
        self.encoder = SampleEncoder(ChatFormat(template), self.loader.tokenize, self.loader.vocabulary, max_length)

    def encode(self, messages, tools=(), **variables):
        return self.encoder.encode(Sample("line 7", messages, tools), variables)

    def exchanges(self, messages, tools=(), **variables):
        """The text before each run of targets, and its own."""
        found, write = [], self.loader.vocabulary.write
        for token_ids, is_target in self.encode(messages, tools, **variables):
            for is_run, run in groupby(range(len(token_ids)), is_target.__getitem__):
                run = list(run)  # noqa: PLW2901
                found += [(write(token_ids[: run[0]]).decode(), write(token_ids[run]).decode())] * bool(is_run)
        return found

    def targets(self, messages, tools=(), **variables):
        return [target for _, target in self.exchanges(messages, tools, **variables)]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def generator():
    async with open_generator() as opened:
        yield opened


@pytest.mark.parametrize("style", TEMPLATES)
async def test_a_model_that_writes_the_targets_gives_each_message_back(generator, style):
    model = Model(TEMPLATES[style])
    messages = [user("Go."), assistant("Let me see.", reasoning_content="Hm.", tool_calls=calls("a", "b"))]
    messages += [*results("a", "b"), assistant("1 < 2", reasoning_content="So."), user("More?"), assistant("No.")]
    for index, (prompt, target) in zip((1, 4, 6), model.exchanges(messages, TOOLS), strict=True):
        result = await model.engine.recite(generator, target + "more", Chat(messages[:index], tool_use=ToolUse(TOOLS)))
        assert model.engine.prompt == prompt
        # The engine needs no stop token once a list of calls is closed.
        assert target in (model.engine.written, model.engine.written + "<|over|>" * bool(result.calls))
        message = messages[index]
        assert (result.reasoning, result.text) == (message.get("reasoning_content", ""), message["content"])
        made = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in result.complete_calls]
        assert made == [call["function"] for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("style", ["tagged", "channels", "open thought", "must think"])
async def test_without_thinking_the_targets_lead_straight_to_the_answer(generator, style):
    model, messages = Model(TEMPLATES[style]), [{"role": "system", "content": ""}, user("Go.")]
    reply = assistant('{"a": 1}', reasoning_content="Hm.")
    ((before, target),) = model.exchanges([*messages, reply], enable_thinking=False)
    chat = Chat(messages, {"enable_thinking": False})
    schema = constraint_of({"properties": {"a": {"type": "integer"}}, "required": ["a"]})
    for budget in (None, 0):  # With 0, the engine itself closes a thought that the prompt opens.
        result = await model.engine.recite(generator, target, chat, schema, reasoning_budget=budget, show_schema=False)
        assert (result.reasoning, result.text, model.engine.prompt) == ("", reply["content"], before)
        assert target.startswith(model.engine.written)
    assert model.encoder.notes == ["A thought is left out, since the prompt does not let the model think (line 7)."]


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_a_plain_chat_has_the_tokens_and_the_mask_of_transformers(tiny_model, kind):
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role + ':\\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
        "{% endfor %}{{ 'assistant:\\n' if add_generation_prompt }}"
    )
    messages = [user("one two"), assistant("Hello there"), user("up"), assistant("Yes or No")]
    encoder, tokenizer = encoder_of(tiny_model(kind), 100, template)
    ((token_ids, is_target),) = encoder.encode(Sample("line 7", messages))
    reference = AutoTokenizer.from_pretrained(tiny_model(kind)).apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    assert token_ids.tolist() == reference["input_ids"][: len(token_ids)]
    assert tokenizer.pieces[token_ids[-1]] == "<|im_end|>"
    assert is_target.tolist() == list(map(bool, reference["assistant_masks"][: len(token_ids)]))


def encoder_of(folder, max_length, template=None):
    config = AutoConfig.from_pretrained(folder)
    tokenizer = HFTokenizer(folder, config)
    chat_format = ChatFormat(template, tokenizer.chat_format().special_tokens, wants_bos=True)
    vocabulary = tokenizer.vocabulary(config.vocab_size, config.vocab_size)
    return SampleEncoder(chat_format, tokenizer.tokenize, vocabulary, max_length), tokenizer


def test_a_greeting_and_a_reply_without_weight_are_only_read():
    messages = [assistant("Hi."), user("A?"), assistant("Bad.", weight=0), user("B?"), assistant("Good."), user("C?")]
    ((prompt, target),) = Model(NO_TOOLS).exchanges(messages)
    assert ("Hi." in prompt, "Bad." in prompt, target) == (True, True, "Good.<|over|>")


def test_a_chat_is_split_only_where_its_history_differs():
    messages = [user("A?"), assistant("a"), user("B?"), assistant("b")]
    plain, thinking = Model(NO_TOOLS), Model(MUST_THINK)
    assert (len(plain.encode(messages)), plain.encoder.notes) == (1, [])
    assert len(thinking.encode(messages)) == 2
    assert "separate sequences" in thinking.encoder.notes[0]


def test_a_token_never_reaches_back_into_the_prompt():
    ((prompt, target),) = Model(NO_TOOLS).exchanges([user("A?"), assistant("\na")])  # Two line breaks are one token.
    assert (prompt[-10:], target) == ("assistant\n", "\na<|over|>")


def test_a_model_without_a_template_learns_the_transcript():
    messages = [user("A?"), assistant("a"), user("B?"), assistant("b")]
    assert Model(None).exchanges(messages) == [
        ("User: A?\nAssistant:", " a\nUser:"),
        ("User: A?\nAssistant: a\nUser: B?\nAssistant:", f" b{END}"),
    ]


@pytest.mark.parametrize(
    ("template", "stops", "ending"),
    [
        (chat_template("{{ m.content }}", ending="<|over|>\n<|wait|>"), ["<|over|>", "<|wait|>"], "<|over|>"),
        (chat_template("{{ m.content }}", ending=""), ["<|turn|>"], "<|turn|>"),  # The next turn's tag ends it.
        (NO_TOOLS, [], "<|over|>"),  # The model does not list it as a stop token.
        ("{% for m in messages %}{{ m.content }}\n\n{% endfor %}", [], END),
    ],
)
def test_the_last_target_is_the_token_that_ends_the_turn(template, stops, ending):
    assert Model(template, stops=stops).targets([user("A?"), assistant("a")]) == [f"a{ending}"]


def test_white_space_that_changes_in_the_history_is_no_part_of_the_reply():
    template = NO_TOOLS.replace(
        "{{ m.content }}<|over|>{% endif", "{{ m.content }}{{ ' ' * loop.revindex0 }}<|over|>{% endif"
    )
    assert template != NO_TOOLS
    assert Model(template).targets([user("A?"), assistant("a")]) == ["a<|over|>"]


def test_a_model_that_writes_one_call_alone_learns_one_at_a_time():
    model = Model(BARE_JSON)
    targets = model.targets([user("Go."), assistant("Wait.", tool_calls=calls("a", "b")), *results("a", "b")], TOOLS)
    assert targets == [f'{{"name": "look", "arguments": {{"at": "{at}"}}}}<|over|>' for at in "ab"]
    assert any("text beside a tool call is left out" in note for note in model.encoder.notes)


@pytest.mark.parametrize("style", ["json in tags", "python", "numbered calls"])
async def test_text_beside_a_call_is_learnt_although_the_template_drops_it(generator, style):
    model = Model(
        STYLES[style].replace(
            "{{ m.content }}{% if m.tool_calls", "{{ m.content if not m.tool_calls }}{% if m.tool_calls"
        )
    )
    (target,) = model.targets([user("Go."), assistant("Wait.", reasoning_content="Hm.", tool_calls=calls("a"))], TOOLS)
    result = await model.engine.recite(generator, target, Chat([user("Go.")], tool_use=ToolUse(TOOLS)))
    assert (result.reasoning, result.text, len(result.complete_calls), model.encoder.notes) == ("Hm.", "Wait.", 1, [])


def test_thinking_that_is_off_by_default_is_switched_on_for_a_chat_with_thoughts():
    model = Model(STYLES["open thought"].replace("enable_thinking is false", "not enable_thinking"))
    ((prompt, target),) = model.exchanges([user("Go."), assistant("a")])
    assert (prompt.endswith("</ponder>"), model.encoder.notes) == (True, [])
    ((prompt, target),) = model.exchanges([user("Go."), assistant("a", reasoning_content="Hm.")])
    assert (prompt.endswith("<ponder>"), target) == (True, "Hm.</ponder><|say|>a<|say_end|><|over|>")
    assert ["enable_thinking on" in note for note in model.encoder.notes] == [True]


def test_later_calls_begin_as_the_first_ones_do():
    template = STYLES["numbered calls"].replace("<|calls_begin|>", "{{ '<|calls_begin|>' if loop.index == 2 }}")
    rounds = [message for at in "ab" for message in (assistant("", tool_calls=calls(at)), *results(at))]
    first, second = Model(template).targets([user("Go."), *rounds], TOOLS)
    assert (first.startswith("<|calls_begin|>"), second) == (True, first.replace('"a"', '"b"'))


def test_the_name_of_a_special_token_is_spelt_out_in_targets_only():
    model = Model(STYLES["json in tags"])
    (over,) = model.loader.tokenize("<|over|>")
    reply = assistant("Say <|over|>.", reasoning_content="<|over|>?", tool_calls=calls("<|over|>"))
    ((token_ids, is_target),) = model.encode([user("What is <|over|>?"), reply])
    assert (token_ids[~is_target].tolist().count(over), token_ids[is_target].tolist().count(over)) == (2, 1)
    assert model.loader.vocabulary.write(token_ids[is_target]).count(b"<|over|>") == 4
    assert len(model.encoder.notes) == 2


def test_a_long_chat_loses_old_turns_but_no_reply():
    turns = [message for n in range(9) for message in (user(f"Q{n}"), assistant(f"Reply {n}"))]
    model, messages = Model(NO_TOOLS, max_length=110), [{"role": "system", "content": "Rules"}, *turns]
    exchanges = model.exchanges(messages)
    assert [target for _, target in exchanges] == [f"Reply {n}<|over|>" for n in range(9)]
    assert all("Rules" in prompt and f"Q{n}" in prompt for n, (prompt, _) in enumerate(exchanges))
    assert max(len(token_ids) for token_ids, _ in model.encode(messages)) <= 110
    assert model.encoder.notes == [
        "Too long for --max-length, so the later replies are learnt without the oldest turns (line 7, and 1 more)."
    ]


@pytest.mark.parametrize(
    ("template", "reply", "problem"),
    [
        (NO_TOOLS, "a" * 50, "has 71 tokens .* Raise --max-length"),
        ("{{ raise_exception('No.') }}", "a", "refuses these messages: No."),
        ("{{ messages[0].content }}", "a", "leaves a reply out"),
        (NO_TOOLS, " ", "no reply to learn"),
    ],
)
def test_an_error_names_the_place(template, reply, problem):
    with pytest.raises(GramaryeError, match=f"^line 7: .*{problem}"):
        Model(template, max_length=40).encode([user("A?"), assistant(reply)])


@pytest.mark.parametrize("length", range(1, 10))
def test_without_bos_each_token_of_a_text_but_the_first_is_learnt_once(length):
    model, text = Model(NO_TOOLS, max_length=4), "abcdefghi"[:length]
    windows = model.encoder.encode(Sample("a.txt", text=text))
    assert b"".join(model.loader.vocabulary.write(ids[mask]) for ids, mask in windows).decode() == text[1:] + END
    assert {(len(ids), mask[0]) for ids, mask in windows} == {(min(4, length + 1), False)}


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_each_window_begins_with_bos_and_only_the_end_is_a_stop_token(tiny_model, kind):
    (encoder, tokenizer), text = encoder_of(tiny_model(kind), 6), "one two <s>up</s> down the fox"
    windows = encoder.encode(Sample("a.txt", text=text))
    assert {(len(ids), ids[0], mask[0]) for ids, mask in windows} == {(6, 1, False)}
    *targets, end = (token_id for ids, mask in windows for token_id in ids[mask].tolist())
    assert (tokenizer.vocabulary(1000, 1000).spell(targets).decode().lstrip(), end) == (text, 2)
