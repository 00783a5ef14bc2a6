"""The model loads while the page is built, the page works meanwhile, and an idle server leaves the cores alone."""

import time
from statistics import median

import psutil
from playwright.sync_api import expect

from tests.support.browser import open_tab
from tests.support.chat_page import ChatPage
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import Server

# Python runs it first. A server that began the load only after the page would never come up.
HOLD_GRADIO_UNTIL_THE_LOAD_BEGINS = """
import pathlib, sys, time

def hold(event, details):
    while event == "import" and details[0] == "gradio" and not pathlib.Path(__file__).with_name("held").exists():
        time.sleep(0.02)

sys.addaudithook(hold)
"""


def libraries_of(pid):
    return " ".join(region.path for region in psutil.Process(pid).memory_maps())


def wake_ups_per_second(pid):
    """Of the main thread. A busy machine can only lower the count."""
    began, before = time.monotonic(), psutil.Process(pid).num_ctx_switches().voluntary
    time.sleep(0.2)
    return (psutil.Process(pid).num_ctx_switches().voluntary - before) / (time.monotonic() - began)


def test_the_page_is_up_while_the_model_loads_and_only_the_worker_holds_torch(visit, tmp_path):
    model = write_scripted_model(tmp_path / "slow", load_fault="hold")
    (model / "sitecustomize.py").write_text(HOLD_GRADIO_UNTIL_THE_LOAD_BEGINS)
    with Server.scripted(tmp_path, model) as server:
        chat = ChatPage(page := visit(server))
        expect(page.locator("#model-state")).to_have_text("slow loading")
        open_tab(page, "Models")
        expect(page.locator("#model-workers [data-state=loading]")).to_be_visible()
        open_tab(page, "Chat")
        chat.begin(script("at last"))
        assert server.health()["status"] == "loading"
        (model / "held").unlink()
        expect(chat.reply).to_have_text("at last")
        expect(page.locator("#model-state")).to_have_text("slow ready")
        page.close()
        assert "libtorch" in libraries_of(server.health()["worker_pid"])
        assert "libtorch" not in libraries_of(server.process.pid)
        assert median(wake_ups_per_second(server.process.pid) for _ in range(7)) < 150  # Gradio alone would make 900.
