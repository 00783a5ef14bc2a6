import re

from playwright.sync_api import expect

from modules.store.drafts import UnsavedDrafts
from tests.support.browser import answer, choose, click, open_tab, wait_until_ready
from tests.support.scripted_loader import script
from tests.support.server import wait_until

PROMPT = "\n\t<b>Quiz</b> 😀 \n\nThe capital of France is the city of"
ANSWER = " Paris\r\n1, 2, 3, 4."


def box(page):
    return page.get_by_label("Notebook text")


def notebook(page):
    return page.locator("#notebook-tab")


def expect_end(page, words):
    expect(page.locator("#notebook-status")).to_contain_text(words)
    expect(notebook(page).get_by_role("button", name="Generate", exact=True)).to_be_enabled()


def text_on(server):
    return (server.http.get("/page/notebook/draft").json()["draft"] or {}).get("text")


def test_a_real_model_writes_under_a_grammar_with_every_view(visit, gguf_server):
    page, whole = visit(gguf_server, "Parameters"), PROMPT + ANSWER.replace("\r", "␍")
    page.get_by_label("number input for max_tokens").fill("9")
    page.get_by_label("finish_in_budget").uncheck()
    open_tab(page, "Notebook")
    tab, bars = notebook(page), page.locator("#notebook-chart .bars button")
    box(page).fill(PROMPT)
    click(tab, "Tokens")
    expect(tab.locator(".chip", has_text="France")).to_have_text("␣France4649")
    expect(tab.locator(".chips")).to_contain_text(r"\xF0\x9F")
    click(tab, "Markdown")
    expect(page.locator("#notebook-markdown")).to_contain_text("<b>Quiz</b>")
    click(tab, "Text")

    choose(page, "#notebook-grammar", "Custom")
    source = page.locator("#notebook-grammar-source textarea")
    source.fill(r'root ::= (" Paris" | "!") "\r\n1, 2, 3, 4."')
    click(tab, "Show")
    expect(tab.locator(".bars .unfit").first).to_be_disabled()
    expect(bars.first).to_contain_text("␣Paris")
    expect(tab).to_have_attribute("data-odds", "fresh")
    bars.first.click()
    expect(page.locator("#notebook-chart")).to_contain_text("under way")
    expect(bars.first.locator("small.after")).to_have_text("100%")
    click(tab, "Hide the chart")

    click(tab, "Continue")
    expect_end(page, "Grammar incomplete")
    half = box(page).input_value()
    box(page).press("Control+End")
    box(page).press("x")
    box(page).press("Alt+Enter")
    expect(page.locator("#notebook-status")).to_contain_text("stops matching the grammar at line 2")
    box(page).press("Control+z")
    click(tab, "Continue")
    expect_end(page, "Grammar complete")
    expect(box(page)).to_have_value(whole)
    for text in (half, f"{PROMPT} Paris", PROMPT):
        click(tab, "Undo")
        expect(box(page)).to_have_value(text)
    for _ in range(3):
        click(tab, "Redo")

    wait_until(lambda: text_on(gguf_server) == whole)
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Notebook")
    expect(box(page)).to_have_value(whole)
    click(tab, "Regenerate")
    expect_end(page, "Grammar complete")
    expect(box(page)).to_have_value(whole)
    click(tab, "Undo")  # There is a step only if the passage was written again.


def test_typing_while_it_writes_two_browsers_and_saved_prompts(visit, scripted_server):
    page, start, name = visit(scripted_server, "Notebook"), script("a", loop=True, delay=0.1), "R&amp;D 'one'"
    tab, marked = notebook(page), page.locator("#notebook-editor mark")
    box(page).fill(start)
    click(tab, "Save…")
    answer(page, name)
    wait_until(lambda: text_on(scripted_server) == start)
    other = visit(scripted_server, "Notebook")
    expect(box(other)).to_have_value(start)

    box(page).press("Shift+Enter")
    expect(marked).to_contain_text("a")
    page.keyboard.type("end ")
    box(page).press("Control+Home")
    page.keyboard.type(" top")
    click(notebook(other), "Generate")
    expect(other.locator("#notebook-status")).to_contain_text("Writing")
    click(notebook(other), "Stop")
    expect_end(other, "Stopped")
    expect(marked).to_contain_text(f"{marked.text_content()}aa")
    page.keyboard.press("Escape")
    expect_end(page, "Stopped")
    written = box(page).input_value()
    assert re.fullmatch(f" top{re.escape(start)}a+end ", written)

    wait_until(lambda: text_on(scripted_server) == written)
    box(other).fill("other text")
    click(notebook(other), "Save…")
    answer(other, "a/b")
    expect(notebook(other).get_by_role("alert")).to_contain_text("cannot be a file's name")
    drafts = UnsavedDrafts(scripted_server.data / "prompts")
    wait_until(lambda: written in [listed.draft.text for listed in drafts.all()])

    click(tab, name)
    expect(box(page)).to_have_value(start)
    click(tab, "Undo")
    expect(box(page)).to_have_value(written)
    click(tab, "New")
    click(tab, "Save…")
    answer(page, name.upper())
    expect(page.locator("dialog[open]")).to_contain_text(f"Replace the saved prompt “{name}”")
    click(page.locator("dialog[open]"), "Cancel")
    assert (scripted_server.data / "prompts" / f"{name}.txt").read_text() == start
    click(tab, f"Remove {name}")
    expect(page.locator("#notebook-prompts li")).to_have_count(0)
    tab.get_by_role("button", name=f"Restore {name}.txt").click()
    expect(page.locator("#notebook-prompts li")).to_have_text(name)

    box(page).fill("An hour's work")
    click(tab, name)
    expect(box(page)).to_have_value(start)
    page.on("dialog", lambda leaving: leaving.accept())
    page.reload()
    wait_until_ready(page)
    open_tab(page, "Notebook")
    tab.get_by_role("button", name="An hour's work").click()
    expect(box(page)).to_have_value("An hour's work")


def test_what_is_typed_over_the_models_text_is_the_users(visit, scripted_server):
    page, start = visit(scripted_server, "Notebook"), script("one two three four")
    tab, marked = notebook(page), page.locator("#notebook-editor mark")

    def type_over(old, new):
        place = box(page).input_value().rindex(old)
        box(page).evaluate("(box, range) => (box.focus(), box.setSelectionRange(...range))", [place, place + len(old)])
        page.keyboard.type(new)

    box(page).fill(start)
    click(tab, "Generate")
    expect_end(page, "tokens")
    expect(tab.get_by_role("button", name="Generate", exact=True)).to_be_focused()
    expect(marked).to_have_text("one two three four")
    type_over("four", "five")
    expect(marked).to_have_text("one two three")
    type_over("two", "ten")
    expect(marked).to_have_text("three")
    click(tab, "Regenerate")
    expect(marked).not_to_have_text("three")
    expect_end(page, "token")
    assert box(page).input_value() == f"{start}one ten{marked.text_content()}five"
    type_over(marked.text_content(), "mine")
    expect(marked).to_be_empty()
    expect(tab.get_by_role("button", name="Regenerate")).to_be_disabled()
