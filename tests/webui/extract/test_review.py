import csv
import io
import json

import openpyxl
import pytest
from playwright.sync_api import expect
from pydantic import TypeAdapter

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.extraction.editing import RecordEditor, inferred_schema
from modules.extraction.journal import JobFile, Journal
from modules.webui.extract.runs import RunSetup
from tests.support.browser import click, downloaded
from tests.support.server import error_of

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1},
        "count": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["city", "count"],
}
LETTER = "Hi 😀😀 <b>Rome</b>,\r\n\r\nsend 3 to New York, =gift."


def evidence(confidence, span=None):
    return {"confidence": confidence, "span": span} | ({"column": "text"} if span else {})


RECORDS = [
    {"input": {"text": "Send 1 to Oslo."}, "output": {"city": "Oslo", "count": 1}, "error": None},  # As released.
    {
        "input": {"text": LETTER},
        "output": {"city": "Rome", "count": 3, "tags": ["Hi"]},
        "error": None,
        "page_starts": {"text": [0, LETTER.index("send")]},
        "fields": {
            "/city": evidence(0.2, [9, 13]),
            "/count": evidence(0.9, [27, 28]),
            "/tags/0": evidence(0.4, [0, 2]),
        },
    },
    {
        "input": {"text": "Two for Ghent."},
        "output": None,
        "error": {"code": "incomplete", "message": "The reply was cut off.", "place": "row 4"},
    },
]


@pytest.fixture(scope="module")
def finished_job(page_server):
    (folder := page_server.data / "extraction/input").mkdir(parents=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(record["input"]) + "\n" for record in RECORDS))
    journal = Journal(folder.parent / "results.jsonl")
    journal.path.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    journal.write_job(JobFile(made_from={}, rows=len(RECORDS)))
    setup = RunSetup("{text}", "", Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(SCHEMA)), 100, None)
    (folder.parent / "setup.json").write_bytes(TypeAdapter(RunSetup).dump_json(setup))


@pytest.fixture
def server(page_server, finished_job):
    for path in page_server.data.rglob("corrections.jsonl"):
        path.unlink()
    return page_server


def ask(server, position, **body):
    return server.http.post(f"/page/extract/records/{position}", json=body)


def write(key, text):
    return {"action": "write", "steps": [key], "text": text}


def listed(server, **query):
    return server.http.get("/page/extract/records", params=query).json()


def test_only_a_valid_record_that_the_user_has_seen_is_saved(server):
    first, seen = listed(server), ask(server, 2).json()["seen"]
    assert first["positions"] == [2, 1, 0]
    assert error_of(ask(server, 2, action="accept", seen=seen)) == (400, "invalid_parameter")
    edits = [write("city", "Ghent"), write("count", "two"), write("count", "1e999"), write("count", "2")]
    problems = [ask(server, 2, action="edit", seen=seen, edits=edits[:end]).json()["problem"] for end in (1, 2, 3)]
    assert problems == ["Not saved yet: count needs a value.", *["Not saved yet: count must be a whole number."] * 2]
    assert listed(server, listing=first["listing"], version=first["version"]) == {}

    assert ask(server, 2, action="accept", seen=seen, edits=edits).json()["outcome"] == "saved"
    assert ask(server, 2, action="edit", seen=seen, edits=[write("city", "Rome")]).json()["outcome"] == "stale"
    same = listed(server, listing=first["listing"])
    assert (same["positions"], same["counts"]["failed"], same["isOutdated"]) == ([2, 1, 0], 0, True)
    assert "Ghent</div>" in same["rows"][0]
    assert listed(server)["positions"] == [1, 0, 2]


def test_a_request_for_what_is_not_there_is_refused(server):
    seen = ask(server, 0).json()["seen"]
    assert error_of(ask(server, 3)) == error_of(ask(server, -1)) == (404, "not_found")
    assert error_of(ask(server, 0, action="edit", seen=seen, edits=[write("town", "Oslo")])) == (404, "not_found")
    assert error_of(ask(server, 0, action="edit", seen=seen, edits=[write("city", "x" * 100_001)]))[1] == "too_large"
    assert error_of(ask(server, 0, action="restore", seen=seen, version=7)) == (404, "not_found")


def test_a_run_that_saved_no_schema_is_corrected_by_the_types_of_its_records():
    schema = inferred_schema([{"zip": "9000", "count": None}, {"count": 2, "tags": ["a"]}])
    editor = RecordEditor({"input": {}, "output": {"zip": "9000"}, "error": None}, None, schema, {"text": "9000"})
    assert editor.fields["/zip"]["span"] == [0, 4]
    for steps, text in ((("zip",), "8000"), (("count",), "3"), (("tags", 0), "4")):
        editor.write(steps, text)
    assert editor.output == {"zip": "8000", "count": 3, "tags": ["4"]}


def select(page, words):
    page.locator("dialog.review .text").evaluate(
        """(text, words) => {
            const node = [...text.childNodes].find((node) => node.data?.includes(words));
            const start = node.data.indexOf(words);
            getSelection().setBaseAndExtent(node, start, node, start + words.length);
        }""",
        words,
    )


def test_a_row_is_corrected_accepted_and_downloaded(visit, server):
    page = visit(server, "Extract")
    rows, dialog = page.locator("#extract-records tbody tr"), page.locator("dialog.review")
    expect(rows.locator("th")).to_have_text(["3Failed", "2Doubtful", "1"])
    expect(rows.locator("td.doubtful")).to_have_text(["Rome", "Hi"])
    rows.nth(1).locator("td.input").click()
    expect(dialog.locator("mark")).to_have_text(["Hi", "Rome", "3"])
    assert dialog.locator(".text").text_content() == LETTER
    expect(dialog.get_by_label("city", exact=True)).to_be_focused()
    select(page, " New York")
    page.keyboard.press("Enter")
    expect(dialog.locator("mark")).to_have_text(["Hi", "3", "New York"])
    dialog.get_by_label("count", exact=True).fill("three")
    page.keyboard.press("Control+Enter")
    expect(dialog.get_by_role("alert")).to_have_text("Not saved yet: count must be a whole number.")
    page.keyboard.press("Control+z")
    expect(dialog.get_by_label("count", exact=True)).to_have_value("3")
    click(dialog, "Remove tags #1")
    expect(dialog.locator("mark")).to_have_text(["3", "New York"])
    dialog.get_by_label("tags #1", exact=True).fill("=gift")
    page.keyboard.press("Control+Enter")
    expect(dialog.locator("mark")).to_have_text(["1", "Oslo"])
    page.keyboard.type("Bergen\n")
    expect(rows.locator("th")).to_have_text(["3Failed", "2Accepted", "1Corrected"])
    page.keyboard.press("Control+z")
    expect(rows.locator("th")).to_have_text(["3Failed", "2Accepted", "1"])
    page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()

    lines = downloaded(page, lambda: click(page, "JSON Lines"))[1].splitlines()
    first, second, third = map(json.loads, lines)
    assert (first, third) == (RECORDS[0], RECORDS[2])
    assert second["output"] == {"city": "New York", "count": 3, "tags": ["=gift"]}
    assert second["fields"]["/city"] == evidence(1, [LETTER.index("New"), LETTER.index(", =")]) | {"page": 2}
    page.get_by_text("One row for each item").click()
    table = downloaded(page, lambda: click(page, "tags, as CSV"))[1].decode("utf-8-sig")
    row = list(csv.DictReader(io.StringIO(table, newline="")))[1]
    assert (row["city"], row["tags"], row["doubtful"]) == ("New York", "'=gift", "")
    sheet = openpyxl.load_workbook(io.BytesIO(downloaded(page, lambda: click(page, "Excel"))[1])).active
    assert (sheet["B3"].value, sheet["B3"].fill.fill_type) == ("New York", None)
