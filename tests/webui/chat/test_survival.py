"""Chats through reloads, second tabs, other browsers and a crash."""

import json
import re
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.support.browser import click, open_tab
from tests.support.chat_page import ChatPage
from tests.support.scripted_loader import script
from tests.support.server import FORKED, Server, wait_until

ENDLESS = script("la ", loop=True, delay=0.1)


def test_a_second_tab_and_a_reload_see_the_same_chat(visit, scripted_server):
    first = ChatPage(visit(scripted_server))
    first.send(script("one"))
    second = ChatPage(visit(scripted_server, query=f"?{urlsplit(first.page.url).query}"))
    expect(second.reply).to_have_text("one")
    first.send(script("two"))
    second.press(0, "Delete from here")
    expect(second.problem).to_contain_text("changed in another tab")
    expect(second.reply).to_have_text("two")
    first.send(script("three"))
    second.submit(ENDLESS)
    expect(second.messages).to_have_count(8)
    first.submit("too early")
    expect(first.problem).to_contain_text("still writing")
    expect(first.box).to_have_value("too early")
    second.page.reload()
    expect(second.facts).to_contain_text("Writing…")
    expect(second.reply).to_contain_text("la la")
    click(second.page, "Stop")
    expect(first.facts).to_contain_text("Stopped")
    expect(first.page.locator(".assistant .text")).to_contain_text(["one", "two", "three", "la la"])


def test_a_second_tab_writes_with_the_saved_setup(visit, gguf_server):
    first = ChatPage(visit(gguf_server))
    second = ChatPage(visit(gguf_server, query=f"?{urlsplit(first.page.url).query}"))
    system_prompts = [chat.page.locator("#system-prompt textarea") for chat in (first, second)]
    system_prompts[0].fill("Be brief.")
    first.box.fill("one")
    first.menu("Add my message without a reply")
    expect(first.reply).to_have_text("one")
    second.box.fill("two")
    second.menu("Open the prompt in Notebook")
    expect(second.page.locator("#notebook-tab textarea").first).to_have_value(re.compile(r"Be brief\."))
    open_tab(second.page, "Chat")
    expect(system_prompts[1]).to_have_value("Be brief.")
    system_prompts[1].fill("Be kind.")
    second.menu("Add this text as the reply")
    expect(second.reply).to_have_text("two")
    first.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(system_prompts[0]).to_have_value("Be kind.")


def test_two_browsers_write_at_once_and_a_crash_loses_nothing(visit, complaints, scripted_model, tmp_path):
    with Server.scripted(tmp_path, scripted_model, command=FORKED) as server:
        stopped, crashed = ChatPage(visit(server)), ChatPage(visit(server))
        crashed.send(script("<think>hmm</think>one"))
        expect(crashed.reply).to_have_text("one")
        expect(crashed.last.get_by_text("hmm")).to_be_hidden()
        crashed.last.get_by_text("Reasoning").click()
        expect(crashed.last.get_by_text("hmm")).to_be_visible()
        for chat in (stopped, crashed):
            chat.page.locator("#composer-menu summary").click()
            chat.begin(ENDLESS)
            expect(chat.reply).to_contain_text("la")
            expect(chat.page.locator("details.menu[open]")).to_have_count(0)  # A key outside the menu closes it.
        stopped.page.locator("#composer-menu summary").click()
        stopped.box.press("Escape")  # The first only closes the menu.
        expect(stopped.page.locator("details.menu[open]")).to_have_count(0)
        stopped.wait_for_more_text()
        stopped.box.press("Escape")
        expect(stopped.facts).to_contain_text("Stopped")
        crashed.wait_for_more_text()
        seen = crashed.reply.inner_text()
        crashed.box.fill(script("after"))
        crashed.page.wait_for_timeout(1000)  # What is promised is all but the last second.
        assert complaints == []
        server.process.kill()
        expect(crashed.page.locator("#model-state")).to_contain_text("does not answer")
    same_port = ("--listen-port", str(urlsplit(server.url).port))
    with Server.scripted(tmp_path, scripted_model, *same_port, command=FORKED) as server:
        expect(crashed.last).to_contain_text("The server stopped while this reply was being written")
        assert crashed.reply.inner_text().startswith(seen)
        crashed.box.press("Enter")
        expect(crashed.page.locator(".assistant .text")).to_contain_text(["one", seen, "after"])
        stopped.begin(ENDLESS)
        expect(stopped.reply).to_contain_text("la")
        server.process.terminate()
        wait_until(lambda: server.process.poll() is not None)
    with closing(sqlite3.connect(server.data / "gramarye.db")) as database:
        text, facts = database.execute("SELECT content, facts FROM messages ORDER BY id DESC").fetchone()
    assert (text[:2], json.loads(facts)["state"]) == ("la", "stopped")
    for chat in (stopped, crashed):
        chat.page.close()
    complaints[:] = [complaint for complaint in complaints if "net::ERR_" not in complaint]  # While it was away.
