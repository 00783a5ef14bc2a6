// Polls the server for changes to the Models tab, but only while the tab is visible.
import { askForVariants } from "./hub_search.js";
import { ask, scrollBehavior } from "./page.js";
import { submitFrom } from "./widget.js";

const POLL_MS = 1000;
let timer, shownVersion;

export function watch() {
  timer ??= setInterval(pollIfChanged, POLL_MS);
  poll();
}

/** `selector` names the part in which the change will show, which is scrolled into view. */
export function poll(selector) {
  shownVersion = null; // This poll may show a passing state, after which the version is the old one again.
  if (selector) reveal(document.querySelector(selector));
  document.getElementById("models-poll").click();
}

/** Has the server make the chosen model's report again. */
export function updateReport() {
  submitFrom(document.getElementById("model-report"), { action: "report" });
}

/** After the models on disk or the free memory have changed. */
export function updateAll() {
  updateReport();
  askForVariants();
}

export async function confirmDeletion({ question, name, digest }) {
  if ((await ask(question, null)) !== null) submitFrom(document.getElementById("model-report"), { action: "delete", name, digest });
}

export function afterDeletion() {
  document.querySelector("#model-report [role=status]").focus(); // The button that had the focus is gone.
  askForVariants();
  poll();
}

// Not gr.Timer: it would send events to a server that is down, and Gradio then reloads the page, losing what was typed.
async function pollIfChanged() {
  const isShowing = !document.hidden && document.getElementById("models-tab").offsetParent;
  if (!isShowing || document.body.dataset.model === "offline") return;
  const version = await fetch("page/models/version").then((reply) => reply.ok && reply.json(), () => null);
  if (!version || version === shownVersion) return;
  poll();
  shownVersion = version;
}

function reveal(part) {
  const { top } = (part.offsetParent ? part : part.parentElement).getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.7) scrollBy({ top: top - 30, behavior: scrollBehavior() });
}
