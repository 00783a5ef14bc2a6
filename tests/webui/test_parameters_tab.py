from playwright.sync_api import expect

from tests.support.browser import answer, choose, click, open_tab, wait_until_ready
from tests.support.model_files import write_files
from tests.support.preferences import preferences_of
from tests.support.server import wait_until


def test_what_the_controls_show_is_what_is_stored_and_no_preset_is_lost(visit, empty_server):
    presets = empty_server.data / "presets"
    write_files(presets, {"Wild.yaml": "temperature: 1.5\nseed: 42\nnegative_prompt: dull"})
    page = visit(empty_server, "Parameters")
    temperature, top_k, top_p = (
        page.get_by_label(f"number input for {name}", exact=True) for name in ("temperature", "top_k", "top_p")
    )
    preset, seed, buttons = page.locator("#preset input"), page.get_by_label("seed"), page.locator("#preset-buttons")

    def expect_stored(**values):
        wait_until(lambda: values.items() <= preferences_of(empty_server).items(), 60)

    expect(page.locator("#preset-summary")).to_contain_text("min_p")
    preset.focus()
    expect(page.get_by_role("option", name="Wild")).to_be_visible()
    preset.press("End")
    preset.press("Enter")
    expect(temperature).to_have_value("1.5")
    expect_stored(preset="Wild", seed="42", negative_prompt="dull")
    page.locator(".block", has=temperature).get_by_label("Reset to default value").click()
    expect_stored(temperature=0.7)
    top_p.fill("0.9")
    expect_stored(top_p=0.9)
    top_p.fill("5")
    top_p.press("Tab")
    expect(top_p).to_have_value("1")
    expect_stored(top_p=1)
    top_k.fill("500")
    top_k.press("Tab")
    expect_stored(top_k=500)
    expect(top_k).to_have_value("500")

    page.reload()
    wait_until_ready(page)
    open_tab(page, "Parameters")
    preset.focus()
    top_p.fill("0.5")  # Leaving the list does not apply its preset again.
    expect_stored(top_p=0.5)
    expect(top_k).to_have_value("500")
    choose(page, "#preset", "Precise")
    expect_stored(temperature=0.3, top_k=0, seed="", negative_prompt="")
    click(buttons, "Undo")
    expect(preset).to_have_value("Wild")
    expect_stored(preset="Wild", top_k=500, top_p=0.5, seed="42")
    seed.fill("7")
    choose(page, "#preset", "Precise")
    expect(temperature).to_have_value("0.3")
    expect(seed).to_have_value("7")

    click(buttons, "Save as…")
    answer(page, "WILD")
    expect(preset).to_have_value("Wild")
    click(buttons, "Remove")
    expect(preset).to_have_value("Balanced")
    buttons.get_by_text("Restore", exact=True).click()
    buttons.get_by_role("button", name="Restore Wild.yaml").last.click()
    expect(temperature).to_have_value("1.5")
    assert [path.name for path in presets.glob("*.yaml")] == ["Wild.yaml"]
