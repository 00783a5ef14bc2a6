// The dialog that picks a model, for a chat or for one reply. header.py serves its list.
import { fill } from "./page.js";

const POLL_MS = 500;
const NUM_UNFILTERED = 8; // A longer list gets a box that filters it.
const MARGIN = 8;

/** Opens the list beside `anchor`. Resolves to the chosen model's name, or to "" if none was chosen. */
export function pickModel(anchor, title, chat) {
  const dialog = document.getElementById("model-picker");
  const [heading, box, list] = dialog.firstElementChild.children;
  heading.textContent = title;
  box.value = dialog.returnValue = "";
  box.hidden = true;
  fill(list, "");
  place(dialog, anchor.getBoundingClientRect());
  box.oninput = () => filter(list, box.value);
  dialog.onkeydown = (event) => onKey(event, box, list);
  dialog.onclick = ({ target }) => {
    const button = target.closest("button");
    if (button || target === dialog) dialog.close(button?.dataset.choice ?? ""); // The backdrop counts as the dialog.
  };
  dialog.showModal();
  read(dialog, chat, true);
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

async function read(dialog, chat, rescans) {
  const [, box, list] = dialog.firstElementChild.children;
  const response = await fetch(`page/model-choices?${new URLSearchParams({ chat, rescans })}`).catch(() => null);
  const { html, isComplete } = response?.ok ? await response.json() : { html: "<p>The server does not answer.</p>" };
  if (!dialog.open) return;
  const focused = document.activeElement.dataset.choice;
  fill(list, html);
  const choices = [...list.querySelectorAll("[data-choice]")];
  box.hidden = choices.length <= NUM_UNFILTERED;
  filter(list, box.value);
  if (document.activeElement !== box) {
    const first = box.hidden || matchMedia("(pointer: coarse)").matches ? list.querySelector("[aria-current]") : box;
    (choices.find((each) => each.dataset.choice === focused) ?? first ?? list.querySelector("button"))?.focus();
  }
  if (!isComplete) setTimeout(() => dialog.open && read(dialog, chat, !response?.ok), POLL_MS);
}

function filter(list, text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const choice of list.querySelectorAll("[data-choice]")) {
    choice.hidden = !words.every((word) => choice.dataset.choice.toLowerCase().includes(word));
  }
}

function onKey(event, box, list) {
  const stops = [box, ...list.querySelectorAll("button")].filter((each) => !each.hidden);
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops.at((stops.indexOf(event.target) + step) % stops.length)?.focus();
  else if (event.key === "Enter" && event.target === box) list.querySelector("[data-choice]:not([hidden])")?.click();
  else return;
  event.preventDefault();
}

/** Puts the dialog above or below the anchor, whichever has more room. The style sheet keeps it in the window. */
function place(dialog, { top, bottom, left }) {
  const isBelow = top < innerHeight / 2;
  dialog.style.setProperty("--left", `${left}px`);
  dialog.style.top = isBelow ? `${bottom + MARGIN}px` : "auto";
  dialog.style.bottom = isBelow ? "auto" : `${innerHeight - top + MARGIN}px`;
  dialog.style.maxHeight = `${(isBelow ? innerHeight - bottom : top) - 2 * MARGIN}px`;
}
