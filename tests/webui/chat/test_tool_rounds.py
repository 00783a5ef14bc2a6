"""Rounds of tool calls, from the chat session down to the generator, with a model whose every reply is given."""

import asyncio
import json
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import (
    AlteredValue,
    CallText,
    ChatFormat,
    Finished,
    ModelInfo,
    ReplySettings,
    Started,
    TextDelta,
    Usage,
)
from modules.contracts.users import OWNER, Identity
from modules.conversation.participants import Participants
from modules.isolation.sandbox import Sandbox, SandboxLimits
from modules.store.chat_export import as_json, as_markdown
from modules.store.chat_records import Attachment, ChatSetup, MessageBody, ReplyMetadata
from modules.store.database import Database
from modules.webui.chat import generation as chat_generation
from modules.webui.chat import tools as chat_tools
from modules.webui.chat.generation import ChatGeneration
from modules.webui.chat.prompt import ChatRequest
from modules.webui.chat.session import ChatKey, ChatSessions
from modules.webui.chat.tools import ToolRunner, TrustedTools
from modules.webui.generation import GenerationTasks
from tests.support.chats import import_chat
from tests.support.extensions import application_in, write_extension

pytestmark = pytest.mark.anyio

PROBE = """
import asyncio
from dataclasses import replace
from modules.contracts.chat_tools import ChatTool, ToolResult
from modules.contracts.extensions import ChatFile, ChatMessage
from modules.contracts.users import Permission
from tests.support.cards import picture

async def act(arguments, identity):
    if arguments["how"] == "draw":
        return ToolResult("Drawn.", [b"x", picture()])
    if arguments["how"] == "hang":
        await asyncio.Event().wait()
    return {"long": "x" * 9999, "user": identity.user, "number": 7}[arguments["how"]]

def chat_tools(context):
    schema = {"properties": {"how": {"type": "string"}}}
    if context.state.get("is_withdrawn"):
        return []
    return [
        ChatTool("free", "", schema, act, needs_approval=False),
        ChatTool("guarded", "", schema, act),
        ChatTool("private", "", schema, act, permission=Permission.OWNER),
    ]

def prepare_chat(messages, context):
    if messages[-1].content == "Shout":
        return [replace(m, files=tuple(ChatFile(f.name, f.text.upper()) for f in m.files)) for m in messages]
    return [ChatMessage("user", "Anew")] if messages[-1].content == "Rebuild" else messages

def chat_input_modifier(text, visible, state):
    return text.replace("magic", "plain"), visible

def output_modifier(text):
    if text == "huge":
        return text * 5_000_001
    return f"<b onclick=a>{text}</b>" if "bold" in text else text
"""
QUESTION = MessageBody("user", "Go.")


def calling(*calls, before="", reason="tool_calls"):
    texts = [json.dumps({"name": name, "arguments": {"how": how}}) for name, how in calls]
    text = "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)
    text = text[:-17] if reason == "length" else text
    return [TextDelta(before), CallText(text), Finished(reason, "complete", Usage(num_completion_tokens=10))]


def saying(text, status=None):
    return [TextDelta(text), Finished("stop", status, Usage(num_completion_tokens=1))]


class Model:
    """Also its own host."""

    def __init__(self):
        self.replies, self.requests, self.sees = [], [], True

    async def find(self):
        return "given", self

    async def engine(self):
        return self

    def status_of(self, name):
        return None

    async def describe(self):
        chat_format = ChatFormat("{% for m in messages %}[{{ m.content }}]{% endfor %}")
        return ModelInfo("given", "cpu", 1000, chat_format, sees=self.sees)

    async def tokenize(self, text, **_):
        return list(text)

    async def generate(self, request):
        self.requests.append(request)
        for event in [Started(), *self.replies.pop(0)]:
            if isinstance(event, Exception):
                raise event
            yield event


class ChatFixture:
    """One user's chat."""

    def __init__(self, generator, database, model, generations, user):
        self.generator, self.model, self.generations = generator, model, generations
        self.sandbox = Sandbox(SandboxLimits(60))
        self.sessions = ChatSessions(database, generations, generator, model, self.sandbox)
        self.pictures = self.sessions.pictures(user)
        self.trusted = TrustedTools(database, user)
        with self.sessions.store(user).create(ChatSetup()) as tree:
            self.key = ChatKey(user, tree.summary.id)

    async def request(self, history, constraint=None):
        request = ChatRequest(
            Participants(ChatSetup()), history, {}, ReplySettings(), constraint, self.sandbox, self.pictures
        )
        prompt = request.generation_input(MessageBody("assistant", "")).prompt
        hooks = await self.generator.start_hooks(
            prompt, request.settings, constraint, user=self.key.user, caller="chat"
        )
        return replace(request, hooks=hooks)

    async def begin(self, *replies, history=(QUESTION,), prefix=None, constraint=None):
        self.model.replies += replies
        prefix = prefix or MessageBody("assistant", "", facts=ReplyMetadata("writing"))
        message_id = await self.sessions.change(self.key, lambda tree: tree.add(None, prefix))
        keep = partial(self.pictures.keep, self.key.chat_id, message_id)
        tools = ToolRunner(Identity(self.key.user), {"free", "guarded", "private"}, self.trusted, self.model, keep)
        request = await self.request(history, constraint)
        self.reply, self.state = ChatGeneration(request, prefix, tools), lambda: request.hooks.state
        self.sessions.start_generation(self.key, message_id, self.reply)

    async def call_that_is(self, state):
        async for _ in self.reply.changes():
            for call in (call for step in self.reply.body.steps for call in step.calls if call.state == state):
                return call
        raise AssertionError(self.reply.body)

    async def saved(self):
        async for _ in self.reply.changes():
            pass
        return (await self.sessions.read(self.key)).messages[-1].body


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def generator(tmp_path_factory):
    write_extension(data := tmp_path_factory.mktemp("data"), "round_probe", PROBE)
    async with application_in(data, "--nowebui", "--extensions", "round_probe") as application:
        yield application.services.generator


@pytest.fixture
async def chat(generator, tmp_path, request):
    with closing(Database(tmp_path / "chats.db")) as database:
        async with aclosing(GenerationTasks(model := Model(), generator)) as generations:
            chat = ChatFixture(generator, database, model, generations, getattr(request, "param", OWNER))
            async with aclosing(chat.sandbox):
                yield chat


def outcomes(body):
    return [(call.state, call.result) for step in body.steps for call in step.calls]


async def test_results_go_back_and_the_steps_are_kept_exported_and_replayed(chat):
    await chat.begin(calling(("free", "user"), before="Let me see."), saying("Done."))
    body = await chat.saved()
    assert (body.steps[0].text, outcomes(body), body.content) == ("Let me see.", [("done", "owner")], "Done.")
    assert (body.facts.state, body.facts.num_tokens) == ("finished", 11)
    steps = '[Let me see.\n<tool_call>[{"name": "free", "arguments": {"how": "user"}}]</tool_call>]'
    steps += "[<tool_response>\nowner\n</tool_response>]"
    assert chat.model.requests[1].prompt.endswith(f"Go.]{steps}")
    store = chat.sessions.store(OWNER)
    copy = store.read(import_chat(store, "a.json", await chat.sessions.change(chat.key, as_json)))
    assert copy.messages[-1].body == body
    assert b'*Called free (done)*\n\n```\n{"how": "user"}\n```\n\n```\nowner\n```' in as_markdown(copy, "A", "B")
    await chat.begin(saying("Yes."), history=[QUESTION, body, MessageBody("user", "Sure?")])
    await chat.saved()
    assert chat.model.requests[2].prompt.endswith(f"{steps}[Done.][Sure?]")


async def test_a_tools_picture_is_stored_with_the_reply_and_shown_to_a_model_that_sees(chat):
    await chat.begin(calling(("free", "draw")), saying("Teal."))
    body = await chat.saved()
    [(state, result)], [saved], [seen] = outcomes(body), body.pictures, chat.model.requests[1].pictures
    assert (state, chat.pictures.store.pictures.read(saved.digest), seen.width) == ("done", seen, 40)
    assert result.startswith("Drawn.\n[A picture is left out. free, picture 1 cannot be used")
    assert chat.model.requests[1].prompt.endswith(f"{result}\n{seen.mark}\n</tool_response>]")
    chat.model.sees = False
    await chat.begin(saying("Sure."), history=[QUESTION, body, QUESTION])
    assert "cannot see pictures" in (await chat.saved()).facts.warnings[0]
    assert ("you are not shown" in chat.model.requests[2].prompt, chat.model.requests[2].pictures) == (True, ())


async def test_pictures_keep_their_places_and_pass_by_the_hooks(chat):
    await chat.begin(calling(("free", "draw")), saying("Teal."))
    [saved], [seen] = (await chat.saved()).pictures, chat.model.requests[1].pictures
    files = (Attachment("a.png", "", (saved,)), Attachment("b.pdf", "[Page 1]\n\nTwo", (replace(saved, page=1),)))
    prompts = {
        "Look": '<file name="b.pdf">\n[Page 1]\n@\n\nTwo\n</file>\n\n@Look]',
        "Shout": 'TWO\n</file>\n\n<file name="b.pdf">\n[Page 1]\n@\n</file>\n\n@Shout]',
        "Rebuild": "Anew]",
    }
    for text, ending in prompts.items():
        await chat.begin(saying("Yes."), history=[MessageBody("user", text, attachments=files)])
        warnings = (await chat.saved()).facts.warnings
        assert chat.model.requests[-1].prompt.replace(seen.mark, "@").endswith(ending)
        assert any("An extension left" in warning for warning in warnings) == (text == "Rebuild")


async def test_a_call_with_a_cut_argument_waits_for_approval_though_its_tool_needs_none(chat):
    *events, finished = calling(("free", "user"), ("free", "us"))
    cut = replace(finished, altered_values=(AlteredValue("/how", "max_tokens", 1),))
    await chat.begin([*events, cut], saying("Done."))
    call = await chat.call_that_is("waiting")
    assert chat.reply.body.facts.warnings[0].startswith("Closed early to fit max_tokens: /how in the call of free.")
    await chat.sessions.decide(chat.key, call.id, "refuse")
    assert [state for state, _ in outcomes(await chat.saved())] == ["done", "refused"]


async def test_each_failure_reaches_the_model(chat, monkeypatch):
    monkeypatch.setattr(chat_tools, "MAX_CALL_SECONDS", 0.05)
    monkeypatch.setattr(chat_generation, "MAX_CALLS_IN_ROUND", 4)
    await chat.begin(calling(*(("free", how) for how in ("hang", "what", "number", "long", "user"))), saying("Oh."))
    assert outcomes(await chat.saved()) == [
        ("failed", "Error: The tool gave no result within 0.05 seconds."),
        ("failed", "Error: The tool failed with KeyError: 'what'"),
        ("failed", "Error: The tool returned int instead of text."),
        ("done", "x" * 1000 + "\n[8,999 more characters are left out.]"),
        ("failed", "Error: Only 4 calls are run at a time."),
    ]
    assert "KeyError" in chat.model.requests[1].prompt


@pytest.mark.parametrize("chat", ["guest"], indirect=True)
async def test_only_the_chats_user_decides_and_only_once(chat):
    await chat.begin(calling(*[("guarded", "user")] * 4), saying("Done."))
    for decision in ("refuse", "allow", "always-allow"):
        call = await chat.call_that_is("waiting")
        for key, call_id in ((chat.key._replace(user=OWNER), call.id), (chat.key, "another")):
            with pytest.raises(GramaryeError, match="no longer waits"):
                await chat.sessions.decide(key, call_id, "allow")
        await chat.sessions.decide(chat.key, call.id, decision)
        with pytest.raises(GramaryeError, match="no longer waits"):
            await chat.sessions.decide(chat.key, call.id, "allow")
        await asyncio.sleep(0)
    assert [state for state, _ in outcomes(await chat.saved())] == ["refused", "done", "done", "done"]
    assert list(chat.model.requests[0].calls.constraint.tools) == ["free", "guarded"]
    assert (chat.trusted.read(), replace(chat.trusted, user=OWNER).read()) == (["guarded"], [])


async def test_a_tool_that_is_withdrawn_during_the_wait_does_not_run(chat):
    await chat.begin(calling(*[("guarded", "user")] * 2), saying("Oh."))
    call = await chat.call_that_is("waiting")
    chat.state()["is_withdrawn"] = True
    await chat.sessions.decide(chat.key, call.id, "allow")
    assert outcomes(await chat.saved()) == [("failed", "Error: This tool is no longer offered.")] * 2


@pytest.mark.parametrize(("tool", "state", "told"), [("guarded", "waiting", "before"), ("free", "running", "while")])
async def test_stop_ends_a_call_and_the_chat_goes_on(chat, tool, state, told):
    await chat.begin(calling((tool, "hang")))
    await chat.call_that_is(state)
    await chat.generations.stop(chat.key)
    body = await chat.saved()
    [(last_state, result)] = outcomes(body)
    assert (body.facts.state, last_state, told in result) == ("stopped", "stopped", True)
    await chat.begin(saying("Without it."), prefix=body)
    assert (await chat.saved()).content == "Without it."
    assert chat.model.requests[1].prompt.endswith(f"{result}\n</tool_response>]")


async def test_a_call_that_is_cut_off_or_never_approved_does_not_run(chat, monkeypatch):
    monkeypatch.setattr(chat_generation, "MAX_APPROVAL_SECONDS", 0)
    await chat.begin(calling(("free", "user"), reason="length"))
    cut_off = await chat.saved()
    await chat.begin(calling(("guarded", "user")), history=[QUESTION, cut_off, QUESTION])
    ignored = await chat.saved()
    assert outcomes(cut_off) == outcomes(ignored) == [("stopped", "The reply ended before it could run.")]
    assert (cut_off.facts.reached_limit, "Nobody approved" in ignored.facts.warnings[0]) == (True, True)
    assert chat.model.requests[1].prompt.endswith("Go.\n\nGo.]")


async def test_rounds_end_and_the_constraint_holds_for_the_answer(chat):
    constraint = Constraint(ConstraintKind.REGEX, "yes|no")
    await chat.begin(*[calling(("free", "user"))] * 8, saying("yes", "complete"), constraint=constraint)
    body, last = await chat.saved(), chat.model.requests[-1]
    assert (len(body.steps), body.content, body.facts.constraint, last.calls) == (8, "yes", "complete", None)
    assert ("After 8 rounds" in body.facts.warnings[0], all(r.constraint for r in chat.model.requests)) == (True, True)
    await chat.begin(calling(("free", "user")), [GramaryeError(ErrorCode.OVERLOADED, "No.")], constraint=constraint)
    facts = (await chat.saved()).facts
    assert (facts.state, facts.constraint, facts.error) == ("failed", "incomplete", "No.")


async def test_a_model_that_fetches_a_text_twice_is_asked_to_answer_from_it(chat):
    await chat.begin(*[calling(("free", "long"))] * 2, saying("Many x."))
    body, last = await chat.saved(), chat.model.requests[-1]
    assert (len(body.steps), body.content, last.calls, "tool_call" in last.prompt) == (2, "Many x.", None, False)
    assert f'Go.\n\nThe result of free for {{"how": "long"}}:\n{body.steps[0].calls[0].result}' in last.prompt


async def test_what_hooks_show_is_kept_beside_what_the_model_reads(chat):
    [asked] = (await (await chat.request([MessageBody("user", "magic <i>")])).with_input_hooks()).history
    assert (asked.content, ">magic &lt;i&gt;<" in asked.visible_html) == ("plain <i>", True)
    await chat.begin(saying("bold <i>"))
    body = await chat.saved()
    assert (body.content, "<p><b>bold &lt;i&gt;</b></p>" in body.visible_html) == ("bold <i>", True)
    store = chat.sessions.store(OWNER)
    uploaded = store.read(import_chat(store, "a.json", await chat.sessions.change(chat.key, as_json)))
    assert uploaded.messages[-1].body == replace(body, visible_html="")
    await chat.begin(saying("huge"))
    body = await chat.saved()
    assert (body.content, body.visible_html, "20,000,000" in body.facts.warnings[0]) == ("huge", "", True)
