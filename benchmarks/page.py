"""How fast the Chat tab opens a long chat and shows a streaming reply, beside an empty chat.

    .venv/bin/python -m benchmarks.page

The real server runs the tests' scripted loader, which writes a token every 20 ms and notes when it did. The page is
in headless Chromium on the same machine, so both read one clock.
"""

import statistics
import tempfile
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

from modules.contracts.users import OWNER
from modules.store.chat_records import ChatSetup, MessageBody, ReplyMetadata
from modules.store.chats import ChatStore
from modules.store.database import Database
from modules.store.paths import UserData
from tests.support.browser import launch
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import Server

NUM_ROUNDS = 7
NUM_MESSAGES = 500
_REPLY = (
    "Here is **step {0}** of the plan, with a sum, $x^2 + {0}$, and some more words to fill a line or two.\n\n"
    "- The first point, which says little\n- The second, with `code`\n\n"
    "```python\ndef step_{0}(items):\n    return [item + {0} for item in items if item]\n```\n\nThat is all for now."
)
# A time counts once the frame that follows the change has been drawn.
_WATCH = """() => {
  const painted = (then) => requestAnimationFrame(() => setTimeout(() => then(Date.now())));
  const list = document.getElementById("messages"), before = list.children.length;
  let length = 0;
  window.watcher?.disconnect();
  window.paints = [];
  window.watcher = new MutationObserver(() => {
    const now = list.children[before + 1]?.querySelector(".text").textContent.length ?? 0;
    if (now > length) painted((time) => paints.push(time));
    length = now;
  });
  watcher.observe(list, { childList: true, subtree: true, characterData: true });
}"""
# A chat is open once it has all its messages, and none of those in view still waits for its Markdown.
_OPEN = """async ([id, count]) => {
  const began = performance.now(), frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  document.querySelector(`#chat-list .title[data-chat="${id}"]`).click();
  const chat = document.getElementById("chat");
  const isPlainInView = () => [...chat.querySelectorAll(".is-plain")].at(-1)?.getBoundingClientRect().bottom > 0;
  while (chat.dataset.chat !== id || chat.querySelectorAll(".message").length < count || isPlainInView()) await frame();
  await frame();
  return performance.now() - began;
}"""


def write_chat(store: ChatStore, num_messages: int, salt: int) -> str:
    """The salt keeps the server's caches of rendered code from helping."""
    facts = ReplyMetadata(num_tokens=90, seconds=2, num_prompt_tokens=1000)
    with store.create(ChatSetup()) as tree:
        last_id = None
        for turn in range(salt * 1000, salt * 1000 + num_messages // 2):
            reply = MessageBody("assistant", _REPLY.format(turn), facts=facts)
            last_id = tree.add(last_id, MessageBody("user", f"What is step {turn}?"), reply)
        tree.rename(f"{num_messages} messages")
        return tree.summary.id


def measure(page: Page, chat_id: str, num_messages: int, clock: Path) -> dict[str, float]:
    opening = page.evaluate(_OPEN, [chat_id, num_messages])
    page.evaluate(_WATCH)
    page.locator("#message textarea").fill(script("word " * 40, delay=0.02, clock=str(clock)))
    page.keyboard.press("Enter")
    page.locator("#messages .message").nth(num_messages + 1).locator(".actions").wait_for()
    paints: list[float] = page.evaluate("paints")
    gaps = [later - earlier for earlier, later in pairwise(paints)]
    return {
        "open": opening,
        "first token": paints[0] - 1000 * float(clock.read_text()),
        "median gap": statistics.median(gaps),
        "longest gap": max(gaps),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder, sizes = Path(scratch), (0, NUM_MESSAGES)
        with closing(Database(UserData(folder / "data").database)) as database:
            chats = [(n, write_chat(ChatStore(database, OWNER), n, salt)) for salt in range(NUM_ROUNDS) for n in sizes]
        results: dict[int, list[dict[str, Any]]] = {size: [] for size in sizes}
        with Server.scripted(folder, write_scripted_model(folder / "model")) as server:
            server.wait_for("ready")
            page = launch(playwright).new_page()
            page.goto(server.url)
            page.locator("#chat-list .title").first.wait_for()
            for size, chat_id in chats:
                results[size].append(measure(page, chat_id, size, folder / "clock"))
    print(f"{'ms: median (worst)':<20}{'empty':>14}{f'{NUM_MESSAGES} messages':>16}{'ratio':>8}")
    for name in results[0][0]:
        empty, long = ([result[name] for result in results[size]] for size in sizes)
        cells = [f"{statistics.median(values):.0f} ({max(values):.0f})" for values in (empty, long)]
        print(f"{name:<20}{cells[0]:>14}{cells[1]:>16}{statistics.median(long) / statistics.median(empty):>8.2f}")


if __name__ == "__main__":
    main()
