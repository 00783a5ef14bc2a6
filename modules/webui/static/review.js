// The table of a run's records. The server keeps their order fixed until the user asks for another.
import { RowDialog } from "./review_row.js";

const SLOW_MS = 1000;

export function refreshRecords() {
  const element = document.getElementById("review");
  return (element.table ??= new RecordTable(element)).poll();
}

class RecordTable {
  positions = []; // The record positions of the rows on this page.
  start = 0;
  total = 0;
  #element;
  #dialog;
  #query = { listing: "", page: 0, version: "" };
  #loading = Promise.resolve();
  #numLoading = 0;
  #isInUse = false; // Whether the user has touched the table. If not, it is sorted again when the run ends.

  constructor(element) {
    this.#element = element;
    this.#dialog = new RowDialog(this);
    element.onchange = () => this.#sort();
    element.onclick = ({ target }) => this.#click(target);
    for (const type of ["pointermove", "wheel", "focusin"]) {
      this.#find("#extract-records").addEventListener(type, (event) => {
        this.#isInUse ||= event.movementX !== 0 || event.movementY !== 0;
      }, { passive: true });
    }
  }

  poll() {
    return this.#numLoading ? this.#loading : this.load();
  }

  /** Requests run one at a time, so that a late response cannot undo a later choice. */
  load(changes = {}) {
    this.#numLoading += 1;
    return (this.#loading = this.#loading.then(() => this.#fetch(changes)).finally(() => (this.#numLoading -= 1)));
  }

  /** The position of the row that is `step` after this one, on whichever page. Undefined past either end. */
  async neighbour(position, step) {
    const at = this.positions.indexOf(position) + step;
    if (at in this.positions || this.start + at < 0 || this.start + at >= this.total) return this.positions[at];
    const before = this.#query.page;
    await this.load({ page: before + step });
    return this.#query.page === before ? position : this.positions.at(step > 0 ? 0 : -1);
  }

  /** The argument for `load` that returns to this page. */
  get place() {
    return { page: this.#query.page };
  }

  focusRow(position) {
    this.#find("tbody").rows[this.positions.indexOf(position)]?.querySelector("button").focus();
  }

  #find(selector) {
    return this.#element.querySelector(selector);
  }

  #sort() {
    this.#isInUse = false;
    return this.load({ listing: "" });
  }

  #click(target) {
    const command = target.closest("[data-do]")?.dataset.do;
    const rows = [...this.#find("tbody").rows];
    if (command === "sort") return this.#sort();
    const row = command === "review" ? (rows.find((row) => !row.querySelector(".is-accepted")) ?? rows[0]) : target.closest("tbody tr");
    this.#isInUse ||= Boolean(row || command);
    if (command === "previous" || command === "next") this.load({ page: this.#query.page + (command === "next" ? 1 : -1) });
    else if (row && (target.closest("button") || getSelection().isCollapsed)) {
      this.#dialog.open(this.positions[rows.indexOf(row)], target.closest("td.output")?.dataset.cell);
    }
  }

  async #fetch(changes) {
    const choices = [...this.#element.querySelectorAll("select")].map((select) => [select.name, select.value]);
    const query = new URLSearchParams({ ...this.#query, ...changes, ...Object.fromEntries(choices) });
    const wait = document.getElementById("review-wait"); // A large job takes seconds to read for the first time.
    const timer = setTimeout(() => (wait.hidden = !this.#element.hidden), SLOW_MS);
    const response = await fetch(`page/extract/records?${query}`, { cache: "no-store" }).catch(() => null);
    const answer = await response?.json().catch(() => null);
    clearTimeout(timer);
    wait.hidden = true;
    if (!answer) return; // The page's header says that the server does not answer.
    const problem = document.getElementById("review-problem");
    problem.hidden = response.ok;
    if (!response.ok) problem.textContent = answer.error.message;
    else if (answer.hasRunEnded && !this.#isInUse) await this.#fetch({ listing: "" });
    else if (answer.version) this.#show(answer);
  }

  #show({ listing, page, version, positions, start = 0, total = 0, counts = {}, head = "", rows = [], isOutdated }) {
    const hasMoved = listing !== this.#query.listing || page !== this.#query.page;
    if (listing !== this.#query.listing) this.#isInUse = this.#dialog.isOpen;
    this.#query = { listing, page, version };
    Object.assign(this, { positions, start, total });
    this.#element.hidden = !listing;
    for (const option of this.#find("[name=shown]").options) {
      const text = `${option.dataset.label} (${(counts[option.value] ?? 0).toLocaleString("en")})`;
      if (option.text !== text) option.text = text;
    }
    const body = this.#find("tbody");
    replaceHtml(this.#find("thead"), head);
    while (body.rows.length > rows.length) body.deleteRow(-1);
    rows.forEach((html, at) => {
      const row = body.rows[at] ?? body.insertRow();
      const hadFocus = row.contains(document.activeElement);
      if (replaceHtml(row, html) && hadFocus) row.querySelector("button").focus({ preventScroll: true });
    });
    if (hasMoved) this.#find("#extract-records").scrollTop = 0;
    const [first, last, all] = [start + 1, start + rows.length, total].map((number) => number.toLocaleString("en"));
    this.#find(".range").textContent = total ? `Records ${first} to ${last} of ${all}` : "There are no such rows.";
    const [previous, next] = ["previous", "next"].map((name) => this.#find(`[data-do=${name}]`));
    previous.disabled = !start;
    next.disabled = start + rows.length >= total;
    previous.hidden = next.hidden = previous.disabled && next.disabled;
    this.#find("[data-do=review]").disabled = !total;
    this.#find("[data-do=sort]").style.visibility = isOutdated ? "" : "hidden";
  }
}

function replaceHtml(element, html) {
  if (element.shown === html) return false;
  element.innerHTML = element.shown = html;
  return true;
}
