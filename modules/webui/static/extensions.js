// The Extensions tab's forms, and the styles and scripts that extensions bring.
import { create, toast } from "./page.js";
import { submitFrom } from "./widget.js";

const INSTALL = ""; // The install form's card has this as its data-extension.
const drafts = new Map(); // Each extension's unsaved form values, which survive a redraw of the cards.
const nameOf = (element) => element.closest("[data-extension]").dataset.extension;
const cardOf = (name) => document.querySelector(`#extension-cards [data-extension="${CSS.escape(name)}"]`);

export function loadAssets(assets) {
  for (const { name, css, script } of assets) {
    if (css) document.head.append(create("style", { textContent: css }));
    try {
      // Indirect eval runs in the global scope, where the extension's handlers look for its functions.
      if (script) (0, eval)(script);
    } catch (error) {
      toast({ text: `The script of the extension ${name} failed. ${error}`, kind: "problem" });
    }
  }
}

export function watch() {
  const cards = document.getElementById("extension-cards");
  if (!cards.oninput) {
    cards.oninput = ({ target }) => {
      const value = target.type === "checkbox" ? target.checked : target.value;
      drafts.set(nameOf(target), { ...drafts.get(nameOf(target)), [target.name]: value });
      target.form.querySelector("button").disabled = false;
    };
    cards.onsubmit = (event) => {
      event.preventDefault();
      const name = nameOf(event.target);
      if (cardOf(name).classList.contains("pulse")) return; // A second press would be refused as a second install.
      setErrors(cardOf(name));
      cardOf(name).classList.add("pulse");
      const action = event.target.dataset.submit ?? "save";
      submitFrom(event.target, { action, name, values: JSON.stringify(drafts.get(name) ?? {}) });
    };
    cards.onclick = ({ target }) => target.closest("[data-name]:not([data-confirm])")?.closest(".extension").classList.add("pulse");
    new MutationObserver(restore).observe(cards, { childList: true, subtree: true });
  }
  for (const card of cards.querySelectorAll(".extension")) setErrors(card);
  restore();
}

export function clearDraft(name) {
  drafts.delete(name);
  const form = cardOf(name)?.querySelector("form");
  form?.reset();
  if (form) form.querySelector("button").disabled = true;
}

export function showInstalled(name) {
  clearDraft(INSTALL);
  requestAnimationFrame(() => cardOf(name)?.querySelector("h2").focus());
}

/** The toast is of a kind that stays longer, since it may say where the user's files are kept. */
export function showRemoved({ name, text }) {
  drafts.delete(name);
  toast({ text, kind: "outcome" });
  document.querySelector("#extension-cards [data-action=refresh]").focus();
}

export function showError({ name, text }) {
  const card = cardOf(name);
  if (!card) return toast({ text, kind: "problem" });
  setErrors(card, create("div", { className: "notice problem", role: "alert", textContent: text }));
}

function setErrors(card, ...errors) {
  card.classList.remove("pulse");
  card.querySelector("[data-errors]").replaceChildren(...errors);
}

function restore() {
  for (const [name, values] of drafts) {
    for (const control of cardOf(name)?.querySelectorAll("form [name]") ?? []) {
      if (!Object.hasOwn(values, control.name)) continue;
      control[control.type === "checkbox" ? "checked" : "value"] = values[control.name];
      control.form.querySelector("button").disabled = false;
    }
  }
}
