// A toast with an Undo button. Only the latest is shown.
import { create } from "./page.js";
import { submitFrom } from "./widget.js";

const SHOWN_MS = 15_000;

export function offerUndo(text, undo) {
  dismissUndo();
  const button = create("button", { type: "button", className: "button", textContent: "Undo", onclick: undo });
  const note = create("div", { id: "undo", className: "notice note", role: "status" }, create("span", {}, text), button);
  document.body.appendChild(note).onclick = () => note.remove();
  setTimeout(() => note.remove(), SHOWN_MS);
}

export function dismissUndo() {
  document.getElementById("undo")?.remove();
}

/** Called by server handlers. Undo fires the event of the widget that holds the element with the id `widget`. */
export function offerAction({ text, widget, fields }) {
  offerUndo(text, () => submitFrom(document.getElementById(widget), fields));
}
