"""Servers with the page, and visits to them. A test gets a new server and page, or the emptied page of `chat`."""

import functools
import inspect
import os
from contextlib import ExitStack
from unittest import mock

import pytest
from gradio import routes
from gradio.blocks import Block
from playwright.sync_api import sync_playwright

from tests.support.browser import copy_with_faster_scripts, launch, new_context, open_tab, wait_until_ready
from tests.support.chat_page import ChatPage
from tests.support.fork_server import ASSETS_VARIABLE
from tests.support.preferences import preferences_of

# With one slot, so that a request that kept its slot would block the next.
SCRIPTED = ("--loader", "scripted", "--parallel", "1")


@pytest.fixture(scope="session", autouse=True)
def _cache_signatures():
    """Gradio inspects a component's constructor at each update, which would be a quarter of its work at a load."""
    kinds = [Block]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if inspect.isfunction(constructor := inspect.unwrap(kind.__init__)):
            constructor.__signature__ = inspect.signature(constructor)


@pytest.fixture(scope="session")
def _find_components_faster(made_once):
    """For servers in this process and forked ones. A real `server.py` serves Gradio's scripts as they are."""
    assets = made_once("gradio-assets", functools.partial(copy_with_faster_scripts, routes.BUILD_PATH_LIB))
    with (
        mock.patch.object(routes, "BUILD_PATH_LIB", str(assets)),
        mock.patch.dict(os.environ, {ASSETS_VARIABLE: str(assets)}),
    ):
        yield


@pytest.fixture(scope="module")
def browser(_find_components_faster):
    """For one module, because Playwright runs an event loop that must be gone before any async test."""
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def until_pages_close():
    """Keeps a context manager open for longer than the test's pages, which would complain if their server went away."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def start_server(serve, until_pages_close):
    def start(*flags):
        server = until_pages_close(serve(*flags))
        server.wait_for("ready", "no_model")
        return server

    return start


@pytest.fixture
def empty_server(start_server):
    return start_server()


@pytest.fixture
def scripted_server(start_server, scripted_model):
    return start_server("--model", scripted_model, *SCRIPTED)


@pytest.fixture
def gguf_server(start_server, smollm_gguf):
    return start_server("--model", smollm_gguf("q8_0"), "--ctx-size", "1024")


@pytest.fixture
def extension_server(start_server, smollm_gguf, minilm_gguf):
    return start_server("--model", smollm_gguf("q8_0"), "--embedding-model", minilm_gguf, "--ctx-size", "1024")


@pytest.fixture
def complaints():
    """Console errors and requests to other hosts. A test fails if any are left."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def visit(browser, complaints, until_pages_close):
    """Each visit is another browser."""
    contexts = []

    def open_page(server, tab="Chat", query="", is_locked=False, **options):
        contexts.append(context := new_context(browser, server, complaints, **options))
        page = context.new_page()
        page.goto(f"{server.url}/{query}")
        if not is_locked:
            wait_until_ready(page)
        if tab != "Chat":
            open_tab(page, tab)
        return page

    yield open_page
    for context in contexts:
        context.close()


@pytest.fixture(scope="module")
def _open_chat(browser, serve, scripted_model):
    """Gives the same server, page and complaints at each call, until its stack is closed."""

    @functools.cache
    def open_chat():
        stack.callback(open_chat.cache_clear)
        server, complaints = stack.enter_context(serve("--model", scripted_model, *SCRIPTED)), []
        page = stack.enter_context(new_context(browser, server, complaints)).new_page()
        page.goto(server.url)
        wait_until_ready(page)
        server.wait_for("ready")
        return ChatPage(page, server), complaints, stack

    with ExitStack() as stack:
        yield open_chat


@pytest.fixture
def chat(_open_chat, request):
    """The Chat tab with no chats, on a scripted `chat.server`. A module's tests share it, since a load takes seconds.

    It is replaced after a test that fails or changes a setting other than the grammar. Files that a test writes stay.
    """
    is_used = _open_chat.cache_info().currsize
    chat, complaints, stack = _open_chat()
    num_failed = request.session.testsfailed
    if is_used:
        chat.start_over()
    yield chat
    found = list(complaints)
    has_settings = any(not name.startswith("chat_grammar") for name in preferences_of(chat.server))
    if found or has_settings or request.session.testsfailed > num_failed:
        stack.close()
    assert found == []
