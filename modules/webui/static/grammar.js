// The Grammar tab's editor and live views. A view asks the server again when it is visible and the draft has changed.
// The server's half is LiveView in grammar/editor.py.
import { editorChanged } from "./grammar_fields.js";
import { ask, scrollBehavior } from "./page.js";
import { submitFrom } from "./widget.js";

const TYPING_PAUSE_MS = 150;
const views = new Map(); // By the id of the widget.
let editor; // A promise of the editor, which is loaded when the tab is first opened.

class View {
  #element; #submit; #timer;
  #width = 0;
  #isDue = true;
  request = 0;
  seed = 0;

  constructor(element, trigger) {
    this.#element = element;
    this.#submit = (fields) => trigger("submit", fields);
    new ResizeObserver(() => this.#resized()).observe(element);
  }

  invalidate(delay = TYPING_PAUSE_MS) {
    this.#isDue = true;
    this.request += 1;
    this.#element.ariaBusy = "true";
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#ask(), delay);
  }

  markAnswered(request, isOutdated) {
    if (Number(request) !== this.request) return;
    this.#element.ariaBusy = "false";
    this.#element.classList.toggle("is-outdated", isOutdated);
  }

  #resized() {
    const width = this.#element.clientWidth;
    if (width && this.#isDue) this.invalidate(0);
    else if (width && Math.abs(width - this.#width) > 30) this.invalidate(); // A smaller change is only a scroll bar.
  }

  #ask() {
    if (!this.#element.clientWidth) return;
    this.#isDue = false;
    this.#width = this.#element.clientWidth;
    this.#submit({ request: this.request, width: this.#width, seed: this.seed });
  }
}

export function mountView(element, trigger) {
  const view = new View(element, trigger);
  views.set(element.closest("[id^=grammar-]").id, view);
  element.addEventListener("click", ({ target }) => {
    const { line, column, keep, put, reseed } = target.closest("button")?.dataset ?? {};
    if (line) editor.then((shown) => shown.goTo(Number(line), Number(column ?? 1)));
    if (put && element.ariaBusy !== "true") putIntoTestBox(Number(keep), JSON.parse(put));
    if (reseed !== undefined) {
      view.seed += 1;
      view.invalidate(0);
    }
    if (target.closest("g.rule")) showRule(element, target.closest("g.rule"));
  });
}

export function mountReport(element, trigger) {
  mountView(element, trigger);
  editor = import("./grammar_editor.js").then(({ SourceEditor }) => new SourceEditor(document.getElementById("grammar-source")));
  addEventListener("gramarye:online", refresh);
}

export function edited() {
  editorChanged();
  editor?.then((shown) => shown.followBox());
  refresh();
}

function refresh() {
  for (const view of views.values()) view.invalidate();
}

export function tested() {
  views.get("grammar-match")?.invalidate(40);
}

export function markAnswered({ id, request, outdated }) {
  views.get(id).markAnswered(request, outdated);
}

export async function markText({ request, language, diagnostics }) {
  const shown = await editor;
  if (Number(request) === views.get("grammar-report").request) shown.showReport(language, diagnostics);
}

export async function confirm({ question, widget, fields }) {
  if ((await ask(question, null)) !== null) submitFrom(document.querySelector(`#${widget} .toolbar`), fields);
}

function putIntoTestBox(numKept, text) {
  const box = document.querySelector("#grammar-text textarea");
  box.value = [...box.value].slice(0, numKept).join("") + text; // The server counts characters, not UTF-16 units.
  box.dispatchEvent(new Event("input", { bubbles: true }));
  box.scrollIntoView({ block: "nearest" });
  tested();
}

function showRule(element, box) {
  const [name] = (box.querySelector("title") ?? box.querySelector("text")).textContent.split("{"); // A Lark template has {arguments}.
  const figure = [...element.querySelectorAll("figure")].find(({ dataset }) => dataset.rule.split("{")[0] === name);
  figure?.scrollIntoView({ block: "center", behavior: scrollBehavior() });
  figure?.animate([{ background: "var(--color-accent-soft)" }, {}], 1500);
}

/** Shows the probabilities for the token that has the focus, and scrolls along with the text as it is generated. */
export function mountTrial(element) {
  element.addEventListener("focusin", ({ target }) => {
    const odds = target.querySelector(".token > template");
    if (!odds) return;
    element.querySelector(".token.is-shown")?.classList.remove("is-shown");
    target.classList.add("is-shown");
    element.querySelector(".token-detail").replaceChildren(odds.content.cloneNode(true));
  });
  new MutationObserver(() => {
    const tokens = element.querySelector(".tokens");
    if (tokens && element.querySelector(".facts .pulse")) tokens.scrollTop = tokens.scrollHeight;
  }).observe(element, { childList: true, subtree: true });
}
