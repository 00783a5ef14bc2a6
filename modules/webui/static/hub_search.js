// Hugging Face search. The hub may be slow, so each request shows a waiting text. Only the latest result is shown.
import { mount as mountForm, showParts } from "./forms.js";
import { create } from "./page.js";
import { submitFrom } from "./widget.js";

let awaited;
let numRequests = 0;

export function mount(element, trigger) {
  mountForm(element, trigger);
  const search = () => ask(document.getElementById("hub-results"), { action: "search" }, "Searching…");
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    search();
  });
  element.addEventListener("change", ({ target }) => {
    if (target.name === "gguf" && document.getElementById("hub-results").firstChild) search();
  });
  element.addEventListener("toggle", ({ target }) => target.open && askForVariants("Reading its files…"), true);
}

/** Requests the open repository's variants. Without a `waiting` text, the old list stays until the new one comes. */
export function askForVariants(waiting) {
  const repo = document.querySelector(".hub-repo[open]");
  if (!repo) return;
  const part = repo.querySelector(".hub-variants");
  part.id ||= `hub-variants-${numRequests}`;
  ask(part, { action: "variants", repo: repo.dataset.repo }, waiting);
}

export function show({ ticket, html }) {
  if (ticket === awaited?.ticket) showParts({ [awaited.id]: html });
}

function ask(part, fields, waiting) {
  awaited = { ticket: String(++numRequests), id: part.id };
  if (waiting) {
    part.shown = undefined;
    part.replaceChildren(create("p", { className: "muted pulse", textContent: waiting }));
  }
  submitFrom(part, { ...fields, ticket: awaited.ticket });
}
