import csv
import io
import json

import openpyxl
from playwright.sync_api import expect

from modules.webui.extract.results import duration_text
from tests.support.browser import answer, choose, click, downloaded, open_tab, upload, wait_until_ready
from tests.support.scripted_loader import script


def set_up(page, name, data, prompt, grammar):
    upload(page.locator("#extract-source input[type=file]"), name, data)
    page.locator("#extract-prompt textarea").fill(prompt)
    choose(page, "#extract-grammar", "Custom")
    page.locator("#extract-grammar-source textarea").fill(grammar)


def test_a_real_model_fills_a_workbook(visit, gguf_server):
    page = visit(gguf_server, "Extract")
    click(page, "Run all")
    expect(page.locator("#extract-problem")).to_contain_text("no input yet")
    data = "id;Country\n007;France\n=1+1;Japan\n<img src=x>;France\n".encode("utf-16")
    set_up(page, "countries.csv", data, "What is the capital of {countyr}?", 'root ::= "Rome" | "Paris" | "Tokyo"')
    expect(page.locator("#extract-source td")).to_have_text(["007", "France", "=1+1", "Japan", "<img src=x>", "France"])
    click(page, "Run all")
    expect(page.locator("#extract-progress")).to_contain_text("The columns are {id}, {Country}")
    page.locator("#extract-prompt textarea").fill("What is the capital of {country}? Answer in one word.")
    click(page, "Run all")
    expect(page.locator("#extract-progress .facts")).to_contain_text("Done")
    expect(page.locator("#extract-records td:nth-child(3)")).to_have_text(["Paris", "Tokyo", "Paris"])
    name, workbook = downloaded(page, lambda: click(page, "Excel"))
    sheet = openpyxl.load_workbook(io.BytesIO(workbook)).active
    assert (name, sheet["C2"].value) == ("results.xlsx", "Paris")
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:3]] == [("007", "s"), ("=1+1", "s")]


def test_a_run_is_tried_outlasts_a_reload_and_is_cancelled_and_resumed(visit, scripted_server, tmp_path):
    page, rows = visit(scripted_server, "Extract"), [script(str(n)) for n in range(30)]
    (gate := tmp_path / "gate").touch()
    rows[15] = script("15", delay=0.2, loop_while=str(gate))
    data = "".join(json.dumps({"script": row}) + "\n" for row in rows).encode()
    set_up(page, "../rows.jsonl", data, "{script}", "root ::= [0-9]+")
    expect(page.locator("#extract-source tbody tr")).to_have_count(5)
    progress = page.locator("#extract-progress")
    click(page, "Try 5 rows")
    expect(page.locator("#extract-records tbody tr")).to_have_count(5)
    click(page, "Run all")
    expect(progress).to_contain_text("left")
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Extract")
    expect(page.locator("#extract-records tbody tr").nth(6)).to_be_visible()
    click(page, "Cancel")
    expect(progress).to_contain_text("Stopped")
    gate.unlink()
    page.locator("#extract-prompt textarea").fill("{script} ")
    click(page, "Resume")
    expect(progress).to_contain_text("The prompt has changed")
    page.locator("#extract-prompt textarea").fill("{script}")
    click(page, "Resume")
    expect(progress).to_contain_text("30 of 30 rows")
    _, table = downloaded(page, lambda: click(page, "CSV"))
    outputs = [row["output"] for row in csv.DictReader(io.StringIO(table.decode("utf-8-sig"), newline=""))]
    assert outputs == list(map(str, range(30)))
    click(page, "Discard")
    answer(page)
    expect(page.locator("#extract-records")).to_be_empty()


def test_time_left_is_put_roundly():
    assert list(map(duration_text, [0.2, 59, 90, 3599, 360_000])) == [
        "1 s",
        "59 s",
        "2 min",
        "1 h 0 min",
        "100 h 0 min",
    ]
