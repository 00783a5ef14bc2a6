"""The page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted_loader import script
from tests.support.server import text_of

expect.set_options(timeout=60_000)


class ChatPage:
    def __init__(self, page):
        self.page = page
        self.replies = page.locator("#chat .reply")
        self.facts = page.locator("#chat .reply-facts").last
        self.problem = page.locator("#chat .problem").last
        self.message = page.locator("#message textarea")
        self.source = page.locator("#grammar-source textarea")

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def pick_grammar(self, name):
        self.page.locator("#grammar input").click()
        self.page.get_by_role("option", name=name).click()

    def send(self, message):
        count = self.replies.count()
        self.message.fill(message)
        self.click("Send")
        expect(self.replies).to_have_count(count + 1)

    def load(self, name):
        self.page.locator("#model input").fill(str(name))
        self.click("Load")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visit(browser):
    """Fails the test on a console error or a request to another host."""
    context, complaints = browser.new_context(), []
    context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    context.on("request", lambda request: request.url.startswith("http://127.0.0.1") or complaints.append(request.url))

    def open_page(server):
        page = context.new_page()
        page.goto(server.url)
        expect(page.locator("#model-status")).to_contain_text("is ready")
        return ChatPage(page)

    yield open_page
    context.close()
    assert complaints == []


def test_a_real_model_obeys_the_grammar_that_was_picked(visit, gguf_server):
    chat = visit(gguf_server)
    chat.pick_grammar("yes_no.gbnf")
    chat.send("Is snow cold?")  # Without waiting for the grammar's text to arrive.
    expect(chat.facts).to_contain_text("Grammar complete")
    assert chat.replies.last.inner_text() in ("Yes", "No")
    expect(chat.source).to_have_value(re.compile("root ::="))
    chat.source.fill('root ::= "  *" [a-z]{4} "*"')
    chat.send("And now?")
    expect(chat.facts).to_contain_text("Grammar complete")
    assert re.fullmatch(r"  \*[a-z]{4}\*", chat.replies.last.inner_text())


def test_a_regex_is_steered_to_its_end_by_default(visit, scripted_server):
    chat = visit(scripted_server)
    chat.source.fill("a+!")
    chat.page.locator("#grammar-kind input").click()
    chat.page.get_by_role("option", name="Regex").click()
    chat.send(script("a", loop=True))
    expect(chat.facts).to_contain_text("Grammar complete · steered")
    assert chat.replies.last.inner_text() == "a" * 511 + "!"


def test_text_streams_and_stop_or_leaving_frees_the_slot(visit, scripted_server):
    chat = visit(scripted_server)
    endless = script("la ", loop=True, delay=1)
    chat.send(endless)
    expect(chat.replies.last).to_contain_text("la")
    chat.click("Stop")
    expect(chat.facts).to_have_text("Stopped")
    assert text_of(scripted_server.complete(script("free"))) == "free"
    chat.send(endless)
    expect(chat.replies.last).to_contain_text("la")
    chat.page.close()
    assert text_of(scripted_server.complete(script("free"))) == "free"


def test_errors_appear_in_place_and_keep_the_message(visit, scripted_server):
    (scripted_server.data / "grammars/damaged.gbnf").write_text('root ::= "é"', encoding="cp1252")
    chat = visit(scripted_server)
    chat.source.fill("root ::= missing")
    chat.send("hello")
    expect(chat.problem).to_contain_text("Line 1, column 10")
    expect(chat.message).to_have_value("hello")
    chat.pick_grammar("damaged.gbnf")
    chat.send("hello")
    expect(chat.problem).to_contain_text("not UTF-8")
    chat.click("New chat")
    expect(chat.replies).to_have_count(0)


def test_a_failure_leaves_the_next_draft_alone(visit, scripted_server):
    chat = visit(scripted_server)
    chat.send(script("abcdef", delay=0.5, fault="type_error", at=4))
    chat.message.fill("my draft")
    expect(chat.problem).to_contain_text("TypeError")
    chat.page.wait_for_timeout(500)
    expect(chat.message).to_have_value("my draft")


def test_old_turns_are_left_out_when_the_context_is_full(visit, gguf_server):
    chat = visit(gguf_server)
    chat.source.fill('root ::= "Noted."')
    for words in ("Grammar complete", "2 oldest messages no longer fit"):
        chat.send("word " * 600)
        expect(chat.facts).to_contain_text(words)


def test_html_stays_text_and_images_are_not_fetched(visit, scripted_server):
    chat = visit(scripted_server)
    html = '<b id="probe" onclick="document.title=1">hi</b>'
    chat.send(script(f"{html} **bold** ![x]({scripted_server.url}/a.png)"))
    expect(chat.facts).to_contain_text("tokens")
    expect(chat.replies.last).to_contain_text(html)
    expect(chat.replies.last.locator("strong")).to_have_text("bold")
    expect(chat.page.locator("#probe, #chat img")).to_have_count(0)


def test_the_model_picker_loads_a_model_and_survives_a_slip(visit, gguf_server, smollm_gguf):
    chat = visit(gguf_server)
    chat.load("no-such-model")
    expect(chat.page.locator("#model-status")).to_contain_text("no model named no-such-model")
    assert gguf_server.health()["status"] == "ready"
    (gguf_server.data / "models/picked.gguf").symlink_to(smollm_gguf("q8_0"))
    chat.load("picked.gguf")
    expect(chat.page.locator("#model-status")).to_contain_text("picked.gguf is ready")
    assert (gguf_server.data / "last-model.txt").read_text() == "picked.gguf\n"
