"""Audits what a page shows: with axe-core, and for the size of its targets on a phone."""

import sys
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import wait_until_drawn

AXE = Path(sys.prefix, "axe-core/node_modules/axe-core/axe.min.js")  # scripts/check.py installs it.
DESKTOP, PHONE = {"width": 1366, "height": 800}, {"width": 390, "height": 800}
MIN_TARGET_PIXELS = 40

_VIOLATIONS = """async () => {
  document.getAnimations().forEach((animation) => animation.cancel()); // Or a colour is read as it fades.
  const exclude = [...document.querySelectorAll("[role=tabpanel]")].filter((tab) => !tab.checkVisibility());
  const { violations } = await axe.run({ exclude }, { resultTypes: ["violations"], preload: false });
  return violations.flatMap(({ id, impact, nodes }) => nodes.map((node) =>
    [node.impact ?? impact, `${id}: ${node.target} ${node.html.slice(0, 150)} ${node.failureSummary}`]));
}"""
# A box to tick is as large as its label. A link or a token inside a line of text is as high as the line.
_SMALL_TARGETS = """least => {
  const scope = document.querySelector("dialog:modal") ?? document;
  const targets = "a[href], button, input, select, summary, textarea, [role=button], [role=option]";
  return [...scope.querySelectorAll(targets)].flatMap((target) => {
    if (!target.checkVisibility({ visibilityProperty: true }) || target.closest("[aria-hidden=true]")) return [];
    if (getComputedStyle(target).display === "inline") return [];
    const boxes = [target, ...(target.labels ?? [])].map((each) => each.getBoundingClientRect());
    if (boxes.some(({ width, height }) => Math.min(width, height) > least - 0.5)) return [];
    const size = `${Math.round(boxes.at(-1).width)}x${Math.round(boxes.at(-1).height)}`;
    return [`target of ${size} in #${target.closest("[id]")?.id}: ${target.outerHTML.slice(0, 150)}`];
  });
}"""
_IS_TOO_WIDE = "document.documentElement.scrollWidth > innerWidth"


def set_screen(page, size, scheme):
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    page.evaluate("(isDark) => document.body.classList.toggle('dark', isDark)", scheme == "dark")
    wait_until_drawn(page)  # So that the page has noticed its new size.
    expect(page.locator("div[aria-busy=true]:visible")).to_have_count(0)  # A diagram fades while it is redrawn.


def findings(page):
    """The serious faults of the screen as it is. No rule of axe-core is switched off."""
    if not page.evaluate("'axe' in window"):
        assert AXE.is_file(), f"Run python3 scripts/check.py once, to install {AXE}."
        page.evaluate(AXE.read_text(encoding="utf-8"))
    found = [text for impact, text in page.evaluate(_VIOLATIONS) if impact in ("serious", "critical")]
    if page.viewport_size == PHONE:
        found += page.evaluate(_SMALL_TARGETS, MIN_TARGET_PIXELS)
        found += ["The page is wider than the phone."] * page.evaluate(_IS_TOO_WIDE)
    return found
