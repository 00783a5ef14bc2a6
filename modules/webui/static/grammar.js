// The Grammar tab's editor and live views. A view asks the server again when it is visible and the draft has changed.
// The server's half is LiveView in grammar/editor.py.
import { editorChanged } from "./grammar_fields.js";
import { ask, create } from "./page.js";
import { submitFrom } from "./widget.js";

const TYPING_PAUSE_MS = 150;
const views = new Map(); // By the id of the widget.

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
    else if (width && Math.abs(width - this.#width) > 30) this.invalidate(); // More than a scroll bar's coming and going.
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
    if (line) goToLine(Number(line), Number(column ?? 1));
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
  mountGutter();
  addEventListener("gramarye:online", refresh);
}

export function edited() {
  editorChanged();
  refresh();
}

function refresh() {
  drawGutter();
  for (const view of views.values()) view.invalidate();
}

export function tested() {
  views.get("grammar-match")?.invalidate(40);
}

export function markAnswered({ id, request, outdated }) {
  views.get(id).markAnswered(request, outdated);
  drawGutter();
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
  const [name] = (box.querySelector("title") ?? box.querySelector("text")).textContent.split("{"); // Lark templates.
  const figure = [...element.querySelectorAll("figure")].find(({ dataset }) => dataset.rule.split("{")[0] === name);
  figure?.scrollIntoView({ block: "center", behavior: "smooth" });
  figure?.animate([{ background: "var(--color-accent-soft)" }, {}], 1500);
}

const textBox = () => document.querySelector("#grammar-source textarea");
const lineHeight = (box) => parseFloat(getComputedStyle(box).lineHeight);

/** Line numbers. Only the visible ones are drawn, so a long grammar costs no more than a short one. */
function mountGutter() {
  const box = textBox();
  box.before(create("div", { className: "gutter", ariaHidden: "true" }, create("div", {})));
  for (const event of ["scroll", "input"]) box.addEventListener(event, drawGutter);
  new ResizeObserver(drawGutter).observe(box);
}

let frame;

function drawGutter() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(drawNumbers);
}

function drawNumbers() {
  const box = textBox();
  const numbers = document.querySelector("#grammar-source .gutter > div");
  if (!numbers || !box.clientHeight) return;
  const height = lineHeight(box);
  const first = Math.floor(box.scrollTop / height) + 1;
  const last = Math.min(box.value.split("\n").length, first + box.clientHeight / height);
  const rows = [];
  for (let line = first; line <= last; line++) {
    const diagnostic = document.querySelector(`#grammar-report .diagnostic:has([data-line="${line}"])`);
    rows.push(create("div", { textContent: line, className: diagnostic?.classList[1] ?? "" }));
  }
  numbers.replaceChildren(...rows);
  numbers.style.translate = `0 ${-(box.scrollTop % height)}px`;
}

function goToLine(line, column) {
  const box = textBox();
  const lines = box.value.split("\n", line);
  const before = [...lines.pop()].slice(0, column - 1).join("");
  const offset = [...lines, before].join("\n").length;
  box.setSelectionRange(offset, offset);
  box.focus();
  box.scrollTop = (line - 1) * lineHeight(box) - box.clientHeight / 2;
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
