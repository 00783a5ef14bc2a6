"""One visit, from the login through every tab with something in it, which is audited at each stop."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.accessibility import DESKTOP, PHONE, findings, set_screen
from tests.support.browser import click, open_tab, upload, wait_until_ready
from tests.support.chat_page import ChatPage
from tests.support.extensions import write_extension
from tests.support.in_process import serving
from tests.support.scripted_loader import script

OWN_TAB = """
import gradio as gr
params = {"is_tab": True, "display_name": "Own", "greeting": "Hello", "is_loud": False}
def ui(): gr.Textbox(label="Your note")
"""
REPLY = "A [link](https://a.test) and `code`:\n\n```python\nx = 'a'  # One.\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |"
SCHEMA = '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}'


@pytest.fixture
def server(until_pages_close, tmp_path, scripted_model):
    write_extension(tmp_path / "data", "own", OWN_TAB)
    flags = ("--model", scripted_model, "--loader", "scripted", "--gradio-auth", "ann:secret-of-ann")
    return until_pages_close(serving(tmp_path, *flags, "--extensions", "own", "--subpath", "llm"))


def login_and_addresses(page):
    yield "login"
    page.get_by_label("User name").fill("ann")
    page.get_by_label("Password").fill("secret-of-ann")
    page.keyboard.press("Enter")
    wait_until_ready(page)
    expect(page.get_by_label("Your note")).to_be_visible()
    expect(page).to_have_url(re.compile(r"/llm/\?tab=extension-own&chat=\w+$"))
    expect(page).to_have_title("Own · Gramarye")
    page.get_by_role("tab", name="Own").press("Home")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"/llm/\?chat=\w+$"))
    page.go_back()
    expect(page.get_by_label("Your note")).to_be_visible()
    page.go_forward()


def chat_tab(page):
    chat = ChatPage(page)
    chat.send(script(REPLY))
    click(page, "New chat")
    expect(chat.messages).to_have_count(0)
    yield "empty chat"
    page.go_back()
    expect(chat.reply).to_contain_text("A link")
    upload(page.locator("#attach input"), "notes.txt", b"A note.")
    expect(page.locator("#attached .chip")).to_be_visible()
    page.locator("#composer-menu summary").click()
    yield "chat"
    page.keyboard.press("Escape")
    expect(page.locator("#composer-menu details")).not_to_have_attribute("open", "")
    page.locator("#chat").evaluate("chat => chat.classList.add('shows-list')")
    chat.rows.first.locator("summary").click()
    yield "list of chats"
    click(chat.rows.first, "Rename")
    yield "question"
    page.keyboard.press("Escape")
    chat.constrain(SCHEMA)
    chat.send(script('{"city": "Oslo"}'))
    click(chat.last, "Regenerate")
    expect(chat.last.locator(".versions")).to_have_text("2/2")
    click(chat.last, "Versions side by side")
    expect(chat.last.locator(".version")).to_have_count(2)
    page.locator("#chat").evaluate("chat => chat.classList.remove('shows-list')")
    yield "versions"
    page.locator("#chat").evaluate("chat => chat.classList.add('shows-panel')")
    yield "chat settings"
    for dialog, button in (("choice of model", "#model-state"), ("account", "#open-account")):
        page.locator(button).click()
        expect(page.locator("dialog:modal button").first).to_be_visible()
        yield dialog
        page.keyboard.press("Escape")


def notebook_tab(page):
    open_tab(page, "Notebook")
    page.get_by_label("Notebook text").fill(script("Once"))
    click(page.locator("#notebook-tab"), "Show")
    expect(page.locator("#notebook-tab")).to_have_attribute("data-odds", "fresh")
    yield "notebook"


def grammar_tab(page):
    open_tab(page, "Grammar")
    page.locator("#grammar-library summary").click()
    click(page.locator("#grammar-library"), "arithmetic.gbnf")
    expect(page.locator("#grammar-diagrams")).to_contain_text("factor")
    yield "diagram"
    open_tab(page, "Test")
    expect(page.locator("#grammar-match .piece").first).to_be_visible()
    yield "test"
    open_tab(page, "Trial run")
    page.locator("#grammar-prompt textarea").fill(script("1+a=2\n"))
    click(page, "Run")
    expect(page.locator("#grammar-trial .facts")).to_contain_text("Grammar")
    yield "trial run"
    open_tab(page, "Field table")
    expect(page.locator("#grammar-tab .field-table")).to_be_visible()
    unfold(page, "#grammar-panels")
    yield "field table"


def extract_tab(page):
    open_tab(page, "Extract")
    rows = json.dumps({"text": script('{"city": "Oslo"}')})
    upload(page.locator("#extract-source input[type=file]"), "rows.jsonl", rows.encode())
    page.locator("#extract-fields li").first.get_by_label("Name").fill("city")
    page.locator("#extract-prompt textarea").fill("{text}")
    click(page, "Run all")
    expect(page.locator("#extract-progress .facts")).to_contain_text("Done")
    expect(page.locator("#extract-records tbody tr")).to_have_count(1)
    yield "extract"
    page.locator("#extract-records tbody th button").click()
    expect(page.locator("dialog.review textarea")).to_be_visible()
    yield "review"
    page.locator("dialog.review").evaluate("dialog => dialog.close()")


def train_tab(page):
    open_tab(page, "Train")
    upload(page.locator("#train-form input[type=file]"), "bad.jsonl", b'{"messages": 3}')
    expect(page.locator("#train-form .notice").first).to_be_visible()
    unfold(page, "#train")
    yield "train"


def characters_tab(page):
    open_tab(page, "Characters")
    card = {"name": "Owl", "description": "A brass owl.", "alternate_greetings": ["Hoo."]}
    upload(page.locator("[data-action=import][data-kind=characters]"), "owl.json", json.dumps(card).encode())
    expect(page.locator(".tile:visible")).to_have_count(1)
    yield "gallery"
    page.locator(".tile .cover").first.click()
    expect(page.locator("#profile-form")).to_be_visible()
    unfold(page, "#profile-form")
    yield "character"


def settings_tabs(page):
    open_tab(page, "Models")
    expect(page.get_by_role("button", name="Load again")).to_be_visible()
    unfold(page, "#models-tab")
    yield "models"
    open_tab(page, "Parameters")
    expect(page.locator("#preset-summary")).to_contain_text("min_p")
    yield "parameters"
    open_tab(page, "Extensions")
    expect(page.locator("#extension-cards").get_by_label("Greeting")).to_be_visible()
    yield "extensions"


def unfold(page, scope):
    page.locator(f"{scope} details:not(.menu)").evaluate_all("all => all.forEach((each) => (each.open = true))")


# Each goes on from the one before, and yields whenever there is a screen to audit.
WALK = (login_and_addresses, chat_tab, notebook_tab, grammar_tab, extract_tab, train_tab, characters_tab, settings_tabs)


def test_each_tab_has_an_address_and_no_screen_has_a_serious_fault_or_a_small_target(visit, server):
    page, found = visit(server, query="llm?tab=extension-own", is_locked=True), []
    for screen in (screen for part in WALK for screen in part(page)):
        for size, scheme in ((PHONE, "light"), (DESKTOP, "dark")):
            set_screen(page, size, scheme)
            found += [f"{screen}, {scheme}, {size['width']} px: {finding}" for finding in findings(page)]
    assert not found, "\n".join(found)
