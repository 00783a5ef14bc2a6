// Polls the run's progress while the Extract tab is visible. The run itself is a task of the server.
import { refresh } from "./extract_form.js";
import { showParts } from "./forms.js";
import { create } from "./page.js";
import { refreshRecords } from "./review.js";

const POLL_MS = 1000;

export function watch() {
  const panel = document.getElementById("extract-panel");
  if (!panel) return; // Gradio builds a tab when it is first opened.
  panel.timer ??= setInterval(poll, POLL_MS);
  poll();
}

export async function poll() {
  const panel = document.getElementById("extract-panel");
  if (document.hidden || !panel.offsetParent || document.body.dataset.model === "offline") return;
  refreshRecords();
  const number = (panel.numPolls = (panel.numPolls ?? 0) + 1);
  const parts = await fetch("page/extract/progress")
    .then((reply) => reply.ok && reply.json(), () => null);
  if (!parts || number < panel.shownPoll) return;
  panel.shownPoll = number;
  showParts(parts);
  refresh();
}

export function download(suffix) {
  create("a", { href: `page/extract/results/${suffix}`, download: "" }).click();
}
