import csv
import io
import json
from contextlib import closing

import openpyxl
from playwright.sync_api import expect

from modules.contracts.users import OWNER
from modules.extraction.recipe import digest
from modules.store.database import Database, Preferences
from modules.webui.markup import duration_text
from tests.support.browser import answer, choose, click, downloaded, holding, open_tab, upload, wait_until_ready
from tests.support.scripted_loader import script
from tests.support.server import ROOT


def set_up(page, name, data, prompt, grammar):
    upload(page.locator("#extract-source input[type=file]"), name, data)
    page.locator("#extract-prompt textarea").fill(prompt)
    choose(page, "#extract-grammar", "Custom")
    page.locator("#extract-grammar-source textarea").fill(grammar)


def in_job_list(page, name, action):
    page.locator("#extract-jobs summary").click()
    page.locator("#extract-jobs .job", has_text=name).locator(f"[data-action={action}]").click()


def test_a_real_model_fills_a_workbook(visit, gguf_server):
    page = visit(gguf_server, "Extract")
    click(page, "Run all")
    expect(page.locator("#extract-problem")).to_contain_text("no input yet")
    data = "id;Country\n007;France\n=1+1;Japan\n<img src=x>;France\n".encode("utf-16")
    set_up(page, "countries.csv", data, "What is the capital of {countyr}?", 'root ::= "Rome" | "Paris" | "Tokyo"')
    expect(page.locator("#extract-source td")).to_have_text(["007", "France", "=1+1", "Japan", "<img src=x>", "France"])
    click(page, "Run all")
    expect(page.locator("#extract-problem")).to_contain_text("The columns are {id}, {Country}")
    page.locator("#extract-prompt textarea").fill("What is the capital of {country}? Answer in one word.")
    click(page, "Run all")
    expect(page.locator("#extract-progress .facts")).to_contain_text("Done")
    page.get_by_label("Order", exact=True).select_option("Input order")
    expect(page.locator("#extract-records td.output")).to_have_text(["Paris", "Tokyo", "Paris"])
    name, workbook = downloaded(page, lambda: click(page, "Excel"))
    sheet = openpyxl.load_workbook(io.BytesIO(workbook)).active
    assert (name, sheet["C2"].value) == ("results.xlsx", "Paris")
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:3]] == [("007", "s"), ("=1+1", "s")]


def test_a_run_is_tried_outlasts_a_reload_and_is_cancelled_and_resumed(visit, scripted_server, tmp_path):
    page, rows = visit(scripted_server, "Extract"), [script(str(n)) for n in range(60)]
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
    page.locator("#extract-prompt textarea").fill("Another: {script}")
    page.locator("#extract-grammar-source textarea").fill('root ::= "other"')  # As Use in Extract does.
    click(page, "Resume")
    expect(progress).to_contain_text("60 of 60 rows")
    expect(page.locator("#extract-setup pre")).to_have_text(["{script}", "root ::= [0-9]+"])
    _, table = downloaded(page, lambda: click(page, "CSV"))
    outputs = [row["output"] for row in csv.DictReader(io.StringIO(table.decode("utf-8-sig"), newline=""))]
    assert outputs == list(map(str, range(60)))
    page.get_by_label("Order", exact=True).select_option("Input order")
    expect(page.locator("#extract-pages")).to_contain_text("Records 1 to 50")
    click(page, "Next")
    expect(page.locator("#extract-records td.output")).to_have_text(outputs[50:])

    source, jobs = page.locator("#extract-source"), page.locator("#extract-jobs .job span")
    upload(source.locator("input[type=file]"), "photo.png", b"\x89PNG\r\n\x1a\n" + bytes(100))
    expect(source).to_contain_text("The input above is kept")
    expect(source.locator("tbody tr")).to_have_count(5)
    expect(progress).to_contain_text("Done")
    upload(source.locator("input[type=file]"), "new.csv", b"script\nhello\n")
    expect(jobs).to_have_text(["_rows.jsonl (earlier run)", "new.csv"])
    expect(progress).not_to_contain_text("Done")
    expect(page.locator("#extract-records")).to_be_empty()
    in_job_list(page, "rows.jsonl", "open")
    expect(page.locator("#extract-grammar-source textarea")).to_have_value("root ::= [0-9]+")
    expect(source.locator(".file-name")).to_contain_text("rows.jsonl")
    expect(progress).to_contain_text("Done")
    in_job_list(page, "rows.jsonl", "delete")
    answer(page)
    expect(jobs).to_have_text(["new.csv"])
    expect(page.locator("#extract-prompt textarea")).to_have_value("Another: {script}")

    fields, bar = page.locator("#extract-fields"), page.locator("#extract-jobs .toolbar")
    refresh = {"detail": {"action": "refresh"}, "bubbles": True}
    submit = "(bar, options) => bar.dispatchEvent(new CustomEvent('gramarye:submit', options))"
    # The poll's refresh arrives after the switch, and so opens the new job a second time.
    with holding(page, lambda: bar.evaluate(submit, refresh), '"action":"refresh"', until="request"):
        click(page, "New job")
        fields.get_by_label("Name").fill("city")
    upload(source.locator("input[type=file]"), "trip.jsonl", json.dumps({"text": script('{"city": "Rome"}')}).encode())
    expect(source).to_contain_text("trip.jsonl")
    assert fields.get_by_label("Name").input_value() == "city"
    expect(page.locator("#extract-examples")).to_contain_text("No field is quoted")
    click(page, "Run all")
    expect(page.locator("#extract-records td.output")).to_have_text(["Rome"])


def test_the_preview_shows_what_the_run_reads(visit, scripted_server):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for sheet, rows in ((book.active, ["id,price", "1,9"]), (book.create_sheet("Notes"), ["id,note", "2,late"])):
        for row in rows:
            sheet.append(row.split(","))
    book.save(data)
    page = visit(scripted_server, "Extract")
    cells = page.locator("#extract-source td")
    set_up(page, "two.xlsx", data.getvalue(), "", 'root ::= "ok"')
    expect(cells).to_have_text(["1", "9"])
    page.locator("#extract-prompt textarea").fill("{note}")
    expect(cells).to_have_text(["2", "late"])
    click(page, "Run all")
    expect(page.locator("#extract-records td")).to_have_text(["2", "late", "ok"])

    upload(page.locator("#extract-source input[type=file]"), "bare.csv", b"7,late\n")
    click(page, "Take the new file anyway")
    expect(page.locator("#extract-source .file-name")).to_have_text("bare.csv")
    page.get_by_role("button", name="How it is read").click()
    page.get_by_label("No header").check()
    expect(cells).to_have_text(["7", "late"])
    page.locator("#extract-prompt textarea").fill("{column 2}")
    click(page, "Run all")
    expect(page.locator("#extract-records td")).to_have_text(["7", "late", "ok"])


def test_a_released_run_is_resumed_after_the_form_has_changed(visit, scripted_server, scripted_model):
    released, place = ROOT / "tests/extraction/released_jobs", scripted_server.data / "extraction"
    (place / "input").mkdir(parents=True)
    rows = [f"{number},Plain one" for number in range(8)]
    (place / "input/old.csv").write_text("\n".join(["id,message", *rows]))
    records = ({"input": {"id": str(n), "message": "Plain one"}, "output": "ok", "error": None} for n in range(6))
    (place / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    job = json.loads((released / ".msgs.out.jsonl.job").read_text()) | {"rows": 8}
    job["made_from"]["model"] = digest(["/".join(scripted_model.parts[-2:])])
    (place / ".results.jsonl.job").write_text(json.dumps(job))
    form = {"extract_prompt": "{message}", "extract_grammar": "Custom", "extract_grammar_source": 'root ::= "ok"'}
    with closing(Database(scripted_server.services.data.database)) as database:
        Preferences(database, OWNER).write(form)

    page = visit(scripted_server, "Extract")
    expect(page.locator("#extract-progress")).to_contain_text("6 of 8 rows")
    expect(page.locator("#extract-setup pre")).to_have_text(["{message}", 'root ::= "ok"'])
    page.locator("#extract-grammar-source textarea").fill('root ::= "other"')
    click(page, "Resume")
    expect(page.locator("#extract-records td.output")).to_have_text(["ok"] * 8)


def test_time_left_is_put_roundly():
    assert list(map(duration_text, [0.2, 59, 90, 3599, 360_000])) == [
        "1 s",
        "59 s",
        "2 min",
        "1 h 0 min",
        "100 h 0 min",
    ]
