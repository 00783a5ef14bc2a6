"""The Models tab, from an empty machine to a model that answers."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

from modules.models.conversion.convert import convert_adapter
from modules.models.downloads.hub_cache import cached_models
from modules.models.inspection.report import size_text
from modules.models.starters import STARTERS
from tests.support.back_ends import gguf_of
from tests.support.browser import answer, click, holding, open_tab, wait_until_ready
from tests.support.chat_page import ChatPage
from tests.support.mock_hub import mock_hub
from tests.support.model_files import LFS_POINTER, write_files
from tests.support.server import text_of, wait_until
from tests.support.stand_in import says, stand_in
from tests.support.vision_ggufs import write_language_model, write_projector

ODD_NAME = "<img src=x onerror=alert(1)> {{ 1 }}.gguf"
PLAIN = "[{{ 6 * 7 }} {{ messages[-1].content }}]"


@pytest.fixture
def server(until_pages_close, start_server, tmp_path_factory):
    """With no model, and a mock `hub` with its own cache."""
    hub = until_pages_close(mock_hub(tmp_path_factory.mktemp("hub")))
    server = start_server()
    server.hub = hub
    return server


def write_gguf_adapter(base, folder, out):
    write_files(folder, {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": str(base)}})
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    factors = {name.format("A"): torch.ones(2, 64), name.format("B"): torch.ones(64, 2)}
    save_file(factors, folder / "adapter_model.safetensors")
    convert_adapter(folder, out)


def run_script(page, function):
    """Calls a function that the page calls by itself: `updateReport` when the free memory has changed, or `poll`."""
    page.evaluate(f"import(new URL('page/static/models.js', document.baseURI)).then((m) => m.{function}())")


def test_a_newcomer_gets_a_starter_and_a_download_outlives_a_reload(visit, server, tiny_model):
    weights = gguf_of(tiny_model()).read_bytes()
    starter = next(starter for starter in STARTERS if starter.format == "gguf")
    server.hub.add(starter.name.partition(":")[0], {"m-Q4_K_M.gguf": weights})
    server.hub.add("acme/big", {"big-Q8_0.gguf": weights})
    page = visit(server, "Models")
    jobs, workers = page.locator("#model-jobs"), page.locator("#model-workers")
    click(page.locator("#model-welcome .starter", has_text=starter.title), "Download and load")
    expect(workers).to_contain_text("Ready")
    expect(workers).to_contain_text(f"pid {server.health()['worker_pid']}")
    expect(page.locator("#model-welcome")).to_be_hidden()

    server.hub.stall_at = 100 * 1024
    page.locator("#model-name input").fill("no such thing")
    page.keyboard.press("Enter")
    expect(page.locator("#model-name-problem")).to_contain_text("There is no model named no such thing")
    page.get_by_role("searchbox").fill("BIG")
    page.keyboard.press("Enter")
    page.locator(".hub-repo summary", has_text="acme/big").click()
    expect(page.locator(".hub-variants li")).to_have_text([re.compile(r"Q8_0.*KiB.*Fits", re.DOTALL)])
    click(page, "Download Q8_0")
    expect(jobs).to_contain_text("Downloading")
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Models")
    click(jobs, "Cancel")
    expect(jobs).to_contain_text("Cancelled")
    server.hub.stall_at = None
    click(jobs, "Resume")
    click(jobs, "Choose it")
    expect(page.locator("#model-report")).to_contain_text("big-Q8_0.gguf")
    assert server.hub.downloads[-1] == ("big-Q8_0.gguf", 100 * 1024)
    click(page, "Load beside")
    expect(workers.locator("[data-state=ready]")).to_have_count(2)
    click(workers.locator(".activity", has_text="acme/big"), "Chat")
    expect(page.locator("#model-state")).to_contain_text("big")
    open_tab(page, "Models")
    expect(workers.locator(".activity", has_text="Main")).to_contain_text("acme/big")
    click(workers.locator(".activity", has_text=starter.name), "Unload")
    expect(workers.locator(".activity")).to_have_count(1)
    assert server.health()["model"] == "acme/big:Q8_0"
    click(jobs, "Dismiss")
    expect(jobs).to_be_hidden()

    click(page, "Delete model")
    expect(page.locator("#model-problem")).to_contain_text("it is loaded. Unload it first")
    with holding(page, lambda: run_script(page, "updateReport"), '"action":"report"', until="request"):
        page.locator(".model-row", has_text=starter.name).click()
        expect(page.locator("#model-report")).to_contain_text("m-Q4_K_M.gguf")
    click(page, "Delete model")
    expect(page.locator("dialog[open]")).to_contain_text(f"Delete {starter.name}? This frees {size_text(len(weights))}")
    click(page.locator("dialog[open]"), "Cancel")
    click(page, "Delete model")
    answer(page)
    expect(page.locator("#model-list .model-row")).to_have_count(1)
    assert cached_models() == ["acme/big:Q8_0"]


def test_a_model_is_converted_and_loaded_with_settings_that_are_saved_and_removed(visit, server, tiny_model, tmp_path):
    write_gguf_adapter(tiny_model(), tmp_path, server.data / "loras/style.gguf")
    write_files(server.data, {f"models/{ODD_NAME}": LFS_POINTER, "instruction-templates/Plain.jinja": PLAIN})
    write_language_model(server.data / "models/seer.gguf")
    write_projector(server.data / "models/mmproj-F16.gguf")
    page = visit(server, "Models")
    expect(page.locator(".model-row", has_text="Sees pictures")).to_contain_text(["seer.gguf"])
    expect(page.locator(".model-row")).to_have_count(2)
    report, problem, workers = (page.locator(f"#model-{part}") for part in ("report", "problem", "workers"))
    expect(page.locator(".model-row", has_text=ODD_NAME)).to_contain_text("Git LFS pointer")
    click(page, "Load")
    expect(workers).to_contain_text(f"{ODD_NAME} is a Git LFS pointer")

    page.locator("#model-name input").fill(f'"{tiny_model()}"')
    click(page, "Choose")
    page.get_by_text("Convert to GGUF").click()
    expect(page.get_by_role("button", name="Delete model")).to_have_count(0)  # Its path was typed.
    run_script(page, "poll")  # As each second of a download does. The menu stays open.
    assert page.get_by_role("button", name="Q8_0, nearly exact").is_visible()
    click(page, "Q8_0, nearly exact")
    click(page.locator("#model-jobs"), "Choose it")
    click(page.locator("#model-jobs"), "Dismiss")
    expect(page.get_by_label("Context precision")).to_be_visible()

    context = page.get_by_label("Context length")
    context.fill("-5")
    context.press("Enter")
    expect(problem).to_contain_text("“Context length” must be from 0")
    context.fill("256")
    context.press("Tab")
    expect(report).to_contain_text("with a context of 256")
    page.get_by_label("style.gguf").check()
    page.locator("#model-template-fold > summary").click()
    page.locator("#model-template textarea").fill("{% if %}")
    click(page, "Save settings")
    expect(problem).to_contain_text("The template override is not valid Jinja, at line 1")
    template = page.locator("#model-template textarea")
    page.get_by_text("Copy from a file").click()
    click(page, "Plain")
    expect(template).to_have_value(PLAIN)
    click(page, "Bring back the text before")
    expect(template).to_have_value("{% if %}")
    expect(problem).to_contain_text("not valid Jinja")
    page.get_by_text("Copy from a file").click()
    click(page, "Plain")
    expect(problem).to_be_hidden()
    expect(report).to_contain_text(re.compile(r"override\s*Thinks\s*no\s*Tool calls\s*through generic instructions"))
    click(page, "Save settings")
    click(page, "Load")
    expect(workers).to_contain_text("template override")
    expect(workers).to_contain_text("LoRA style.gguf")
    body = {"messages": [{"role": "user", "content": "up"}]}
    assert server.http.post("/v1/internal/chat-prompt", json=body).json()["prompt"] == "[42 up]"
    assert text_of(server.chat("up", choice=["Yes"])) == "Yes"
    saved = json.loads((server.data / "model-settings.json").read_text())["models"]
    assert saved == {"byte_level-q8_0.gguf": {"ctx_size": 256, "lora": ["style.gguf"], "chat_template": PLAIN}}

    with holding(page, lambda: click(page, "Reset"), '"action":"forget"'):
        run_script(page, "updateReport")  # With the form as it was.
        expect(context).to_have_value("")
    assert json.loads((server.data / "model-settings.json").read_text())["models"] == {}
    click(page.locator("#model-saving"), "Undo")
    expect(context).to_have_value("256")
    assert json.loads((server.data / "model-settings.json").read_text())["models"] == saved


def test_the_owner_connects_to_a_server_and_chats_with_it(visit, empty_server, until_pages_close):
    upstream = until_pages_close(stand_in())
    upstream.reset(key="sk-secret")
    upstream.replies = [says("Hello from ", "afar.")]
    page = visit(empty_server, "Models")
    page.locator("#model-name input").fill(upstream.address)
    page.keyboard.press("Enter")
    page.locator("#option-api_key input").fill("sk-secret")
    click(page, "Connect")
    expect(page.locator("#model-report")).to_contain_text("vLLM server")
    click(page.locator("#model-workers"), upstream.address)
    expect(page.locator("#option-api_key input")).to_have_value("")
    upstream.paths.clear()
    click(page, "Connect again")  # With the key that it has.
    wait_until(lambda: "/version" in upstream.paths)
    expect(page.locator("#model-workers")).to_contain_text("Ready")
    click(page.locator("#model-workers"), "Chat")
    ChatPage(page).send("Hi")
    expect(page.get_by_text("Hello from afar.")).to_be_visible()
    assert "sk-secret" not in page.content()


def test_a_name_that_is_typed_while_the_tabs_script_loads_wins_over_the_first_model(visit, scripted_server):
    page, held = visit(scripted_server), []
    page.route("**/static/models.js", lambda route, _request: held.append(route))
    with page.expect_request("**/static/models.js"):
        open_tab(page, "Models")
    page.locator("#model-name input").fill("http://127.0.0.1:9/v1")
    with page.expect_request_finished(lambda request: "127.0.0.1:9/v1" in (request.post_data or "")):
        page.keyboard.press("Enter")
    page.evaluate("new Promise(requestIdleCallback)")
    held[0].continue_()
    expect(page.locator("#option-api_key input")).to_be_visible()
