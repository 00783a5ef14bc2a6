"""The page, in Chromium."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect

expect.set_options(timeout=60_000)

# Chromium takes only the last such list, so those of Playwright's that bear on these tests are repeated.
DISABLED_FEATURES = (
    "WebUIOmniboxPopup",  # With the next, two pages for each window's address bar: a quarter of a visit's CPU time.
    "WebUIOmniboxAimPopup",
    *("AimEnabled", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints"),
    *("PreconnectToSearch", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "PaintHolding"),
    *("DestroyProfileOnBrowserClose", "AvoidUnnecessaryBeforeUnloadCheckSync", "AvoidCorsURLLoaderRestartOnRedirect"),
)
# The timer of Gradio's loading screen asks for every frame even after the screen has gone, for a tenth of a core.
STOP_HIDDEN_TIMERS = """{
  const request = requestAnimationFrame;
  window.requestAnimationFrame = (callback) => (new Error().stack.includes("/statustracker-") ? 0 : request(callback));
}"""

# At each event, Gradio searches its whole tree for each component that was ever an input: half of a test's time in the
# browser. This search gives the same node, but first tries the path where it was found before.
_TREE_SEARCH = re.compile(
    r"function (\w+)\(e,t\)\{if\(e\.id===t\)return e;if\(e\.children\)for\(let n of e\.children\)\{let e=\1\(n,t\);"
    r"if\(e\)return e\}return null\}"
)
_CACHED_SEARCH = r"""function \1(root, id) {
  const paths = (\1.paths ??= new Map());
  const follow = () => paths.get(id)?.reduce((node, index) => node?.children?.[index], root);
  const search = (node) => {
    if (node.id === id) return [];
    for (const [index, child] of (node.children ?? []).entries()) {
      const path = search(child);
      if (path) return [index, ...path];
    }
  };
  if (follow()?.id !== id) paths.set(id, search(root));
  return follow() ?? null;
}"""


# Svelte copies each prop of those components with structuredClone, even a string, and a function, for which it throws.
_CLONE = re.compile(r"if\(e instanceof EventTarget\)return e;try\{return structuredClone\(e\)\}")
_CLONE_ONLY_OBJECTS = r'if(typeof e!="object"||e===null)return e;\g<0>'


def copy_with_faster_scripts(assets, copy):
    """The edits change no result."""
    shutil.copytree(assets, copy)
    for name, pattern, replacement in (("core", _TREE_SEARCH, _CACHED_SEARCH), ("index", _CLONE, _CLONE_ONLY_OBJECTS)):
        num_edits = 0
        for script in copy.glob(f"{name}-*.js"):
            text, count = pattern.subn(replacement, script.read_text(encoding="utf-8"))
            script.write_text(text, encoding="utf-8")
            num_edits += count
        assert num_edits == 1, f"Gradio's {name}.js has changed. Adapt the pattern, or drop it if the code is fast now."


def launch(playwright):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    flags.append(f"--disable-features={','.join(DISABLED_FEATURES)}")
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # The first is lighter.
    return playwright.chromium.launch(executable_path=program, args=flags)


def new_context(browser, server, complaints, **options):
    """Another browser, whose console errors and requests to other hosts are added to `complaints`."""
    context = browser.new_context(**{"viewport": {"width": 1366, "height": 800}, "reduced_motion": "reduce"} | options)
    context.set_default_timeout(60_000)
    context.add_init_script(STOP_HIDDEN_TIMERS)
    context.on(
        "console", lambda said: said.type == "error" and complaints.append(f"{said.text} {said.location['url']}")
    )
    context.on("weberror", lambda error: complaints.append(str(error.error)))
    context.on("request", lambda request: request.url.startswith(server.url) or complaints.append(request.url))
    return context


def wait_until_ready(page):
    page.locator("body.is-ready").wait_for(timeout=60_000)


def wait_until_drawn(page):
    """Two frames, since a frame's callbacks run before it is drawn."""
    page.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame); }")


@contextmanager
def holding(page, act, text, until="answer"):
    """Runs `act`, and holds back the event that it sends with `text` in it, to force one order of a race.

    The block runs before the page gets the answer or, with `until="request"`, before the server gets the event.
    """
    held = []

    def hold(route):
        if held or text not in (route.request.post_data or ""):
            return route.fallback()
        held.append(route)
        return page.evaluate("window.isHolding = true")

    page.route("**/gradio_api/**", hold)
    act()
    page.wait_for_function("() => window.isHolding && delete window.isHolding")
    response = held[0].fetch() if until == "answer" else None
    yield
    with page.expect_request_finished(lambda request: request == held[0].request):
        held[0].fulfill(response=response or held[0].fetch())
    page.unroute("**/gradio_api/**", hold)


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()
    wait_until_drawn(page)  # Gradio then sets a new tab's controls again, which would erase what a test had typed.


def click(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def choose(page, dropdown, option):
    page.locator(f"{dropdown} input").click()
    page.get_by_role("option", name=option, exact=True).click()


def answer(page, text=None):
    """The question that a button asks."""
    if text is not None:
        page.locator("dialog[open] input").fill(text)
    click(page.locator("dialog[open]"), "OK")
    expect(page.locator("dialog.question:not([open])")).to_have_count(0)  # The page acts on it a frame later.


def upload(file_input, name, data):
    file_input.set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})


def downloaded(page, act):
    """The name and the bytes of the file that `act` makes the browser fetch."""
    with page.expect_download() as started:
        act()
    return started.value.suggested_filename, started.value.path().read_bytes()
