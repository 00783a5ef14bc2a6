"""Servers with the page, and visits to them. Each test gets a new server, so none depends on what another left."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests.support.browser import launch, open_tab, wait_until_ready


@pytest.fixture(scope="module")
def browser():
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
    """With one slot, so that a request that kept its slot would block the next."""
    return start_server("--model", scripted_model, "--loader", "scripted", "--parallel", "1")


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
        context = browser.new_context(
            **{"viewport": {"width": 1366, "height": 800}, "reduced_motion": "reduce"} | options
        )
        contexts.append(context)
        context.set_default_timeout(60_000)
        context.on(
            "console", lambda said: said.type == "error" and complaints.append(f"{said.text} {said.location['url']}")
        )
        context.on("weberror", lambda error: complaints.append(str(error.error)))
        context.on("request", lambda request: request.url.startswith(server.url) or complaints.append(request.url))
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
