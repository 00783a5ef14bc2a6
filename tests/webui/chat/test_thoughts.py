"""A message's thoughts, with the real engine and a model that writes each format as it was trained to."""

from contextlib import aclosing

import pytest

from modules.contracts.chat_tools import ChatTool
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ChatFormat, ReplySettings
from modules.contracts.parameters import SamplingParams
from modules.contracts.reply_format import TAG
from modules.contracts.users import OWNER, Identity
from modules.conversation.participants import Participants
from modules.store.chat_records import ChatSetup, MessageBody, ReplyMetadata, ToolCall, ToolStep
from modules.webui.chat.generation import ChatGeneration
from modules.webui.chat.pictures import ChatPictures
from modules.webui.chat.prompt import ChatRequest
from modules.webui.chat.tools import ToolRunner
from modules.webui.generation import GenerationTasks
from tests.support.chat_templates import NO_TOOLS, STYLES
from tests.support.reciting_engine import RecitingEngine, RecitingLoader, open_generator

pytestmark = pytest.mark.anyio

TAGS, CHANNELS, OPEN = STYLES["json in tags"], STYLES["channels"], STYLES["open thought"]
NOTES, TO_USER = "<|lane|>notes<|body|>", "<|next|><|turn|>assistant<|lane|>user<|body|>"
CALL = '<use>\n{"name": "clock", "arguments": {}}\n</use>'
WRITTEN = ReplyMetadata(num_tokens=9)


class Model(RecitingEngine):
    """Writes one text in each round. It is also its own host."""

    name = "reciting"

    def __init__(self, template, texts):
        special = [tag for tag in TAG.findall(template) if tag.startswith("<|")]
        super().__init__(RecitingLoader(special, stops=["<|over|>"]), ChatFormat(template))
        self._texts = list(texts)

    async def find(self):
        return "reciting", self

    async def engine(self):
        return self

    def generate(self, request):
        self._loader.wanted = self._texts.pop(0).encode()
        return super().generate(request)


async def tell_time(arguments, identity):
    return "Noon"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def reply():
    async def run(template, *texts, start="", constraint=None, has_tools=False, mode="instruct", **variables):
        """Returns the message and the last prompt. `start` is a typed text, or a message to continue."""
        model, settings = Model(template, texts), ReplySettings(SamplingParams(temperature=0), max_tokens=200)
        tools = ToolRunner(Identity(OWNER), {"clock"} if has_tools else (), None, model, None)
        tools.set_available([ChatTool("clock", "", {"type": "object"}, tell_time, needs_approval=False)])
        history = [MessageBody("user", "Time?")]
        pictures = ChatPictures(None, generator, model, None)
        request = ChatRequest(Participants(ChatSetup(mode)), history, variables, settings, constraint, None, pictures)
        prefix = MessageBody("assistant", start, facts=ReplyMetadata("writing")) if isinstance(start, str) else start
        async with aclosing(GenerationTasks(model, generator)) as generations:
            generation = generations.start("chat", ChatGeneration(request, prefix, tools))
            async for _ in generation.changes():
                pass
        assert generation.body.facts.error == ""
        return generation.body, model.prompt

    async with open_generator() as generator:
        yield run


@pytest.mark.parametrize(
    ("template", "start", "text", "reasoning"),
    [
        (TAGS, "", "<ponder>\nHm\n</ponder>\n\nNoon", "Hm"),
        (CHANNELS, "", f"{NOTES}Hm{TO_USER}Noon", "Hm"),
        (OPEN, "", "Hm</ponder><|say|>Noon<|say_end|>", "Hm"),
        (NO_TOOLS, "", "<think>Hm</think>Noon", "Hm"),
        (TAGS, "<ponder>", "\nHm\n</ponder>\n\nNoon", "Hm"),
        (TAGS, "<ponder>\n", "</ponder>\n\nNoon", ""),
        (TAGS.replace("ponder", "think"), "<think>", "Hm\n</think>\n\nNoon", "Hm"),
        (CHANNELS, NOTES, f"Hm{TO_USER}Noon", "Hm"),
        (TAGS, "<ponder>\nOkay,", " hm\n</ponder>\n\nNoon", "Okay, hm"),
        (OPEN, "<ponder>Okay,", " hm</ponder><|say|>Noon", "Okay, hm"),
        (NO_TOOLS, "<think>", "Hm</think>Noon", "Hm"),
        (TAGS, "<ponder>Mine</ponder>\n\nNo", "on", "Mine"),
        (NO_TOOLS, "<think>\n\n</think>", "\n\nNoon", ""),
    ],
    ids=range(13),
)
async def test_no_markup_is_left_whoever_began_the_thought(reply, template, start, text, reasoning):
    body, prompt = await reply(template, text, start=start)
    assert (body.reasoning.strip(), body.content, prompt.endswith(start)) == (reasoning, "Noon", True)


async def test_text_before_a_typed_tag_is_kept(reply):
    body, _ = await reply(TAGS, "Hm</ponder> tag.", start="It is a <ponder>")
    assert body.content.startswith("It is a <ponder>")


async def test_a_grammar_begins_after_a_typed_thought_unless_it_describes_it(reply):
    body, _ = await reply(TAGS, "Hm\n</ponder>\n\n12", start="<ponder>", constraint=regex(r"\d+"))
    assert (body.reasoning.strip(), body.content, body.facts.constraint) == ("Hm", "12", "complete")
    body, _ = await reply(TAGS, "Hm</ponder>12", start="<ponder>", constraint=regex(r"<ponder>Hm</ponder>\d+"))
    assert (body.reasoning, body.content) == ("", "<ponder>Hm</ponder>12")


def regex(source):
    return Constraint(ConstraintKind.REGEX, source)


async def test_the_switch_reaches_the_template(reply):
    template = TAGS + "{{ '<ponder></ponder>' if enable_thinking is false }}"
    body, prompt = await reply(template, "\n\nNoon", enable_thinking=False)
    assert (body.reasoning, body.content, prompt.endswith("<ponder></ponder>")) == ("", "Noon", True)


async def test_a_continued_answer_follows_its_own_thought_and_no_imported_one(reply):
    body, prompt = await reply(CHANNELS, "on", start=MessageBody("assistant", "No", "Hm", facts=WRITTEN))
    assert (body.reasoning, body.content, prompt.endswith(f"{NOTES}Hm{TO_USER}No")) == ("Hm", "Noon", True)
    body, prompt = await reply(CHANNELS, "on", start=MessageBody("assistant", "No", "Hidden", facts=ReplyMetadata()))
    assert (body.reasoning, body.content, "Hidden" in prompt) == ("Hidden", "Noon", False)


async def test_each_round_of_calls_is_replayed_with_its_own_thought(reply):
    rounds = [f"<ponder>\n{thought}\n</ponder>\n\n{CALL}" for thought in ("One", "Two")]
    body, prompt = await reply(TAGS, *rounds, "<ponder>\nThree\n</ponder>\n\nNoon", has_tools=True)
    assert (body.reasoning.split(), len(body.steps), body.content) == (["One", "Two", "Three"], 2, "Noon")
    turns = [turn.partition("<use>")[0].split() for turn in prompt.split("<|turn|>assistant")[1:]]
    assert turns == [["<ponder>", "One", "</ponder>"], ["<ponder>", "Two", "</ponder>"], []]


async def test_a_reply_that_was_stopped_after_a_call_goes_on_with_its_thought(reply):
    steps = (ToolStep("", (ToolCall("a", "clock", "{}", "done", "Noon"),)),)
    stopped = MessageBody("assistant", "", "One\n\n", facts=WRITTEN, steps=steps)
    body, prompt = await reply(TAGS, "Noon", start=stopped, has_tools=True)
    assert (body.content, "<ponder>\nOne\n</ponder>\n\n\n<use>" in prompt) == ("Noon", True)


@pytest.mark.parametrize("mode", ["chat", "chat-instruct"])
async def test_a_character_may_think_too(reply, mode):
    body, _ = await reply(NO_TOOLS, " <think>Hm</think>Noon", mode=mode)
    assert (body.reasoning, body.content) == ("Hm", "Noon")


async def test_the_answers_opening_follows_a_thought_that_the_prompt_closed(reply):
    body, prompt = await reply(OPEN, "<|say|>Noon<|say_end|>", enable_thinking=False)
    assert (prompt.endswith("<ponder></ponder>"), body.content) == (True, "Noon")
