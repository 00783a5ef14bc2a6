import json
import re

from playwright.sync_api import expect

from tests.support.browser import answer, choose, click, downloaded, open_tab, upload, wait_until_ready
from tests.support.preferences import preferences_of
from tests.support.server import wait_until

MARKUP = '<img src="http://example.invalid/a.png">'


def editor(page):
    return page.locator("#grammar-source .cm-content")


def source(page):
    """The hidden box that holds the editor's text for the server."""
    return page.locator("#grammar-source textarea")


def expect_text(page, text):
    expect(source(page)).to_have_value(text)
    read = "lines => lines.map(line => line.querySelector('.cm-placeholder') ? '' : line.textContent)"
    wait_until(lambda: "\n".join(page.locator(".cm-line").evaluate_all(read)) == source(page).input_value())


def open_grammar(page, name):
    page.locator("#grammar-library summary").click()
    click(page.locator("#grammar-library"), name)


def open_listed(page, words):
    """The oldest unsaved draft or removed file with these words."""
    entry = page.locator("#grammar-library .recoverable", has_text=words).last
    expect(entry).to_be_attached()
    page.locator("#grammar-library summary").click()
    entry.click()


def reload(page):
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Grammar")


def save_as(page, name):
    click(page.locator("#grammar-library"), "Save…")
    answer(page, name)


def test_a_grammar_is_mended_drawn_and_tested_with_no_model(visit, empty_server):
    page = visit(empty_server)
    assert "codemirror" not in page.evaluate("JSON.stringify(performance.getEntriesByType('resource'))")
    open_tab(page, "Grammar")
    report, match = page.locator("#grammar-report"), page.locator("#grammar-match")
    editor(page).fill('root ::= item\nitem ::= "🦊" vlaue\nvalue ::= "b"')
    expect(report).to_contain_text("Did you mean value?")
    expect(page.locator(".cm-lintRange-error")).to_have_text(["vlaue"])
    expect(page.locator(".tok-definition")).to_have_text(["root", "item", "value"])
    click(report, "Line 2, column 14")
    page.keyboard.type("x")
    expect(page.locator(".cm-lintRange-error")).to_have_text(["xvlaue"])
    page.keyboard.press("ControlOrMeta+z")
    expect(report).to_contain_text("The rule vlaue is not defined")
    page.keyboard.press("Tab")
    expect(editor(page)).not_to_be_focused()

    # The answers to one text are held back while the next is typed.
    def is_stale(request):
        return "root ::= (" in (request.post_data or "") and '"request":' in request.post_data

    page.route("**/gradio_api/**", lambda route: None if is_stale(route.request) else route.continue_())
    with page.expect_request(is_stale):
        editor(page).fill("root ::= (")
    editor(page).fill(f'start: "🦊" ({json.dumps(MARKUP)} | "no") /[0-9a-z]/')
    page.unroute_all()  # This lets them go.
    expect(page.locator("#grammar-diagrams g.literal text")).to_have_text(["🦊", MARKUP, "no"])
    expect(report.locator(".verdict")).to_have_text("Valid Lark, detected", use_inner_text=True)

    open_tab(page, "Test")
    page.get_by_label("Text to test").fill("🦊nix")
    expect(match).to_contain_text("“i” does not fit at line 1, column 3")
    click(match, "o")
    expect(match).to_contain_text("Prefix")
    click(match, "0")
    expect(match).to_contain_text("Complete")
    expect(page.get_by_label("Text to test")).to_have_value("🦊no0")
    page.locator("#grammar-examples .example", has_text=MARKUP).first.click()
    expect(page.get_by_label("Text to test")).to_have_value(re.compile(re.escape(MARKUP)))

    editor(page).fill('{"type": "array",\n "uniqueItems": true}')
    page.get_by_label("Text to test").fill("[[], []]")
    expect(report).to_contain_text("Line 2, column 2")
    expect(page.locator(".cm-lintRange-warning")).to_have_text(['"uniqueItems": true'])
    expect(match).to_contain_text("breaks #/uniqueItems")
    page.get_by_label("Text to test").fill("[1,2]\n")
    expect(match.locator(".verdict strong")).to_have_text("Valid")
    expect(match).to_contain_text("Only its layout differs")

    open_tab(page, "Trial run")
    click(page, "Run")
    expect(page.locator("#grammar-trial [role=alert]")).to_contain_text(re.compile("no model", re.IGNORECASE))

    open_tab(page, "From JSON")
    page.get_by_label("Examples of JSON").fill('[{"b": 1, "a": "x"}, {"b": 2.5}]')
    click(page, "Make the schema")
    expect(page.locator("#grammar-inferred")).to_contain_text("2 examples")
    expect_text(page, re.compile(r'"required": \["b"\]'))
    open_listed(page, "array")
    expect_text(page, re.compile("uniqueItems"))


def test_the_library_keeps_every_character_and_loses_no_text(visit, empty_server):
    page = visit(empty_server, "Grammar")
    title, saved = page.locator("#grammar-title"), empty_server.data / "grammars" / "padded.regex"
    choose(page, "#grammar-kind", "Read as Regex")
    editor(page).fill(" a+ ")
    open_grammar(page, "yes_no.gbnf")
    expect(title).to_have_text("yes_no.gbnf")
    open_listed(page, "a+")
    expect(title).to_contain_text("not saved")
    save_as(page, "padded")
    expect(title).to_have_text("padded.regex")
    assert saved.read_text() == " a+ (?:)"
    open_grammar(page, "New, empty")
    expect_text(page, "")
    open_grammar(page, "padded.regex")
    expect_text(page, " a+ ")
    expect(page.locator("#grammar-library").get_by_label("Remove")).to_be_visible()
    assert downloaded(page, lambda: click(page.locator("#grammar-library"), "Download")) == (
        "padded.regex",
        b" a+ (?:)",
    )

    saved.write_text("changed elsewhere")
    save_as(page, "PADDED")
    expect(page.locator("dialog[open]")).to_contain_text("padded.regex holds another text")
    answer(page)
    wait_until(lambda: saved.read_text() == " a+ (?:)")
    click(page.locator("#grammar-library"), "Remove")
    expect(title).to_contain_text("not saved")
    assert not list(saved.parent.glob("*.regex"))
    expect(page.locator("#grammar-library [data-action=restore]")).to_have_count(2)
    open_listed(page, "Restore padded.regex")
    expect_text(page, "changed elsewhere")
    assert saved.read_text() == "changed elsewhere"
    open_listed(page, "a+")
    expect_text(page, " a+ ")

    file_input = page.locator("#grammar-library input[type=file]")
    upload(file_input, "old.gbnf", 'root ::= "é"'.encode("utf-16")[:-1])
    expect(page.locator("#grammar-problem")).to_contain_text("text is damaged")
    expect_text(page, " a+ ")
    upload(file_input, "Pets.JSON", '["cat",\r\n"émeu"]'.encode("utf-16"))
    expect_text(page, "cat\némeu")
    for tab in ("Notebook", "Extract", "Chat"):
        open_tab(page, "Grammar")
        click(page, f"Use in {tab}")
        expect(page.get_by_role("tab", name=tab, exact=True)).to_have_attribute("aria-selected", "true")
        expect(page.locator(f"#{tab.lower()}-grammar-source textarea")).to_have_value('["cat", "émeu"]')


def test_the_field_table_rewrites_a_schema_and_all_survives_a_reload(visit, empty_server):
    page = visit(empty_server, "Grammar")
    rows = page.locator("#grammar-fields li")
    open_grammar(page, "review.json")
    expect_text(page, re.compile("sentiment"))
    open_tab(page, "Field table")
    expect(rows).to_have_count(3)
    click(page, "Fill from the editor")
    expect(rows).to_have_count(4)
    click(rows.last, "Remove the field")
    for count in (4, 3):
        click(page.locator("#grammar-fields"), "Undo")
        expect(rows).to_have_count(count)
    click(page, "Fill from the editor")
    expect(rows).to_have_count(4)
    click(rows.first, "Remove the field")
    click(page, "Add a field")
    rows.last.get_by_label("Name").fill("shop.kind")
    rows.last.get_by_label("Type").select_option("one of some choices")
    expect(page.locator("#grammar-mistakes")).to_contain_text("Row 4: It needs its choices")
    rows.last.get_by_label("Allowed values").fill("web, street")
    click(rows.last, "Move up")
    click(page, "Write the schema")
    expect_text(page, re.compile("street"))
    properties = json.loads(source(page).input_value())["properties"]
    assert list(properties) == ["sentiment", "stars", "shop", "topics"]
    assert properties["shop"]["properties"]["kind"]["enum"] == ["web", "street"]

    editor(page).fill(" pasted ")
    expect(page.locator("#grammar-report")).to_contain_text("Not valid")
    reload(page)
    expect_text(page, " pasted ")
    expect(page.locator("#grammar-title")).to_have_text(re.compile(r"review.json\s*not saved"))
    open_tab(page, "Field table")
    expect(rows.nth(2).get_by_label("Allowed values")).to_have_value("web, street")

    used = page.locator("#extract-grammar-source textarea")
    rows.first.get_by_label("Name").fill("mood")
    click(page, "Use in Extract")
    expect(used).to_have_value(re.compile("mood"))
    open_tab(page, "Grammar")
    expect_text(page, used.input_value())
    editor(page).fill('root ::= "newer"')
    click(page, "Use in Extract")
    expect(used).to_have_value('root ::= "newer"')
    open_tab(page, "Grammar")
    rows.first.get_by_label("Name").fill("temper")
    wait_until(lambda: "temper" in str(preferences_of(empty_server)["workbench_table"]))
    reload(page)
    click(page, "Use in Extract")
    expect(used).to_have_value(re.compile("temper"))


def test_a_button_that_is_pressed_while_its_script_loads_counts_once(visit, empty_server):
    page, held, uses = visit(empty_server), [], []
    page.route("**/static/grammar_fields.js", lambda route, _request: held.append(route))
    page.on("request", lambda request: '"action":"notebook"' in (request.post_data or "") and uses.append(request))
    with page.expect_request("**/static/grammar_fields.js"):
        open_tab(page, "Grammar")
    page.get_by_role("button", name="Use in Notebook").dblclick()
    held[0].continue_()
    expect(page.locator("#notebook-grammar-source textarea")).to_have_value(re.compile("::="))
    assert len(uses) == 1


def test_a_draft_outlasts_a_server_that_is_down_and_another_window(visit, empty_server, complaints):
    page, other = visit(empty_server, "Grammar"), visit(empty_server, "Grammar")
    draft = 'root ::= "typed with no server"'
    expect(page.locator("#grammar-report")).to_contain_text("Valid")
    page.context.set_offline(True)
    editor(page).fill(draft)
    expect(page.locator("#model-state")).to_contain_text("does not answer")
    # The notice can come before the edit's event has run, and no person leaves a page that quickly.
    wait_until(lambda: "typed with no server" in page.evaluate("JSON.stringify(sessionStorage)"))
    page.goto("about:blank")
    page.context.set_offline(False)
    page.goto(empty_server.url)
    wait_until_ready(page)
    complaints[:] = [each for each in complaints if "ERR_INTERNET_DISCONNECTED" not in each]
    open_tab(page, "Grammar")
    expect_text(page, draft)
    wait_until(lambda: preferences_of(empty_server).get("workbench_source") == draft)

    open_grammar(other, "yes_no.gbnf")
    wait_until(lambda: preferences_of(empty_server)["workbench_source"] != draft)
    reload(page)
    expect_text(page, draft)
    expect(page.locator("#grammar-title")).to_have_text(re.compile(r"Untitled\s*not saved"))
    page.close()
    reload(other)
    expect(other.locator("#grammar-title")).to_have_text("yes_no.gbnf")
    open_listed(other, "typed with no server")
    expect_text(other, draft)


def test_a_trial_shows_what_the_grammar_did_to_each_token_on_a_phone(visit, gguf_server):
    page = visit(gguf_server, "Grammar", viewport={"width": 390, "height": 800}, has_touch=True)
    trial = page.locator("#grammar-trial")
    editor(page).fill('root ::= ("Zebras" | "Quokkas") " hop 🦘 in the" [a-z ]{20} "."')
    open_tab(page, "Trial run")
    click(page, "Run")
    expect(trial).to_contain_text("Grammar complete")
    counts = [int(trial.locator(f"[data-count={name}]").inner_text()) for name in ("free", "forced", "overruled")]
    assert min(counts[1:]) > 0
    expect(trial.locator(".facts")).to_contain_text(f"{sum(counts)} tokens")
    expect(trial.locator(".tokens .token", has_text="🦘")).to_have_count(1)
    first = trial.locator(".tokens .token").first
    expect(first).to_have_class(re.compile("overruled"))
    first.tap()
    expect(trial.locator(".odds .refused code").first).to_have_text(first.locator("rt").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    editor(page).fill("root ::= [0-9]{900}")
    click(page, "Run")
    expect(trial.locator(".tokens .token").first).to_contain_text(re.compile(r"^\d"))
    page.locator("#grammar-stop").click()
    expect(trial.locator(".facts")).to_contain_text("Stopped")
    expect(page.locator("#grammar-stop")).to_be_hidden()

    open_tab(page, "Field table")
    first_name = page.locator("#grammar-fields li [name=name]").first
    first_name.fill("mine")
    page.get_by_label("Describe the fields").fill("A film with its title and year")
    click(page, "Draft with the model")
    expect(first_name).to_have_value("title")
    wait_until(lambda: "title" in str(preferences_of(gguf_server).get("workbench_table")))
    reload(page)
    open_tab(page, "Field table")
    expect(first_name).to_have_value("title")
    click(page.locator("#grammar-fields"), "Undo")
    expect(first_name).to_have_value("mine")
