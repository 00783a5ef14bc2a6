// Fills the Train tab whenever it is shown. It polls only while it is shown and work such as a training is running.
import { mount as mountForm, showParts } from "./forms.js";
import { scrollBehavior } from "./page.js";
import { submitFrom } from "./widget.js";

const POLL_MS = 1000;
let tab, timer, isBusy;
let numPolls = 0;

export function mount(element, trigger) {
  mountForm((tab = element), trigger);
  new IntersectionObserver(open).observe(element);
  addEventListener("gramarye:online", open);
  document.addEventListener("visibilitychange", poll);
}

export async function poll() {
  clearTimeout(timer);
  if (!isShown()) return;
  const number = ++numPolls;
  const progress = await fetch("page/train/progress").then((reply) => reply.ok && reply.json(), () => null);
  if (number < numPolls) return;
  if (progress) {
    showParts(progress.parts);
    isBusy = progress.isBusy;
  }
  if (isBusy) timer = setTimeout(poll, POLL_MS);
}

/** On a phone the list is below the form. */
export function revealList() {
  const list = document.getElementById("train-trainings");
  const { top } = list.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) list.scrollIntoView({ behavior: scrollBehavior() });
}

function open() {
  if (!isShown()) return;
  submitFrom(tab, { action: "open" });
  poll();
}

function isShown() {
  return !document.hidden && tab.checkVisibility() && document.body.dataset.model !== "offline";
}
