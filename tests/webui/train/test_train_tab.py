import json
import re

import pytest
from huggingface_hub import constants
from playwright.sync_api import expect

from modules.webui.train.loss_curve import loss_curve
from tests.support.browser import click, upload
from tests.support.server import text_of
from tests.support.training import write_chats, write_trainable


def test_chats_are_trained_on_and_the_adapter_is_compared_converted_and_loaded(
    visit, start_server, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    server = start_server("--model-dir", write_trainable(tmp_path / "models/tiny").parent, "--threads", "1")
    chats = write_chats(tmp_path / "chats.jsonl", [(f"one {n}", "the lazy dog") for n in range(12)]).read_bytes()
    page = visit(server, "Train")
    form, trainings = page.locator("#train-form"), page.locator("#train-list")
    expect(form.get_by_label("Base model")).to_have_value("tiny")
    upload(form.locator("input[type=file]"), "bad.jsonl", chats + json.dumps({"messages": 3}).encode())
    expect(form).to_contain_text("bad.jsonl, line 13")
    form.locator("summary").click()
    form.get_by_label("Epochs").fill("6")
    form.get_by_label("Learning rate").fill("fast")
    upload(form.locator("input[type=file]"), "<i>dogs.jsonl", chats)
    expect(form).to_contain_text("<i>dogs.jsonl: 12 chats")
    expect(form).to_contain_text("Learning rate must be a number")
    form.get_by_label("Learning rate").fill("0.01")
    page.keyboard.press("Tab")
    expect(form).to_contain_text("takes about")
    expect(form.get_by_label("Name of the adapter")).to_have_value("i-dogs")
    click(form, "Start")
    expect(trainings.locator(".model-badge")).to_have_text("Finished")
    expect(trainings).to_contain_text("Perplexity on 1 held-out chat")
    expect(trainings.locator(".smoothed")).to_be_visible()
    assert server.health()["status"] == "no_model"

    compare = page.locator("#compare")
    compare.locator("summary").click()
    compare.get_by_label("tiny").check()
    compare.get_by_label("i-dogs").check()
    compare.locator("textarea").fill("a:the lazy dog")
    click(compare.locator("#compare-results"), "Compare")
    expect(compare.locator("tr.best td").first).to_have_text("tiny + i-dogs")
    assert set(re.findall(r'route="(extract|perplexity)"', server.http.get("/metrics").text)) == {"perplexity"}
    click(trainings, "Convert for GGUF")
    expect(trainings).to_contain_text("Converted as i-dogs-lora.gguf")
    click(trainings, "Load")
    expect(trainings.locator(".complete")).to_have_text("Loaded")
    assert text_of(server.chat("one 3")) == "the lazy dog"

    requests = []
    page.on("request", lambda request: requests.append(request.url.rpartition("/page/")[2]))
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.url.endswith("/page/status"))
    assert set(requests) == {"status"}


@pytest.mark.parametrize("losses", [[0, 0], [3e-7, 1e-7, 0], [7.5, 2.0] * 5000, [1e30, 1]])
def test_the_loss_curve_stays_within_its_axes(losses):
    curve = loss_curve(losses, num_steps=2 * len(losses))
    points = [tuple(map(float, point.split(","))) for point in f"{curve.raw} {curve.smoothed}".split()]
    assert len(points) <= 480
    assert all(0 <= y <= 100 for _, y in points)
    assert max(x for x, _ in points) == 50
    assert (curve.loss_ticks[0], curve.loss_ticks[-1].position) == ((100, "0"), 0)
    assert 2 <= len(curve.step_ticks) <= 6
