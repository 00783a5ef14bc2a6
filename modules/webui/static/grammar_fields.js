// The Grammar tab's field table. Rows are added, moved and removed here, and the server is sent the whole table.
import { mount } from "./widget.js";
import { pageUser, readCopy, writeCopy } from "./window_copy.js";

const TYPING_PAUSE_MS = 400;
const MAX_UNDO_STEPS = 100;
const COPY = "field-table";
// The types that take allowed values.
const PLACEHOLDERS = {
  "text": "Length, as in at most 40",
  "whole number": "Range, as in 1 to 5",
  "number": "Range, as in at least 0.5",
  "one of some choices": "Choices, as in red, green, blue",
};
const table = () => document.querySelector("#grammar-fields .field-table");
const past = []; // The table before each removal of a row and each filling from the editor.
let user, timer, send; // Set when the panel is first opened.
let isShown = false;
let isEdited = false; // Since the editor last changed. The server hears of an edit only after a pause.

export async function mountTable(element, trigger) {
  [user, send] = [await pageUser, (fields) => trigger("submit", fields)];
  element.addEventListener("input", changed);
  element.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-row]")?.dataset.row;
    const row = target.closest("li");
    if (action === "remove") {
      beginStep();
      row.remove();
    }
    if (action === "up") row.after(row.previousElementSibling ?? "");
    if (action === "add") addRow({}).querySelector("input").focus();
    if (action === "undo") write(past.pop());
    if (action) changed();
  });
  const own = readCopy(user, COPY);
  send({ action: "show", table: own && JSON.stringify(own) });
}

export function mountButtons(element, trigger) {
  mount(element, trigger);
  element.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-exchange]")?.dataset.exchange;
    if (!action || !isShown) return;
    clearTimeout(timer);
    trigger("submit", { action, table: JSON.stringify(read()) });
  });
}

/** The Use buttons, which take the table if that is what was worked on last. */
export function mountUses(element, trigger) {
  element.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-action]")?.dataset.action;
    const tableFields = isShown && { table: JSON.stringify(read()), isEdited, isInSight: table().checkVisibility() };
    if (action) trigger("submit", { action, ...tableFields });
  });
}

export function editorChanged() {
  isEdited = false;
}

export function replace(content) {
  beginStep();
  write(content);
  writeCopy(user, COPY, read());
}

function changed() {
  isEdited = true;
  draw();
  writeCopy(user, COPY, read());
  clearTimeout(timer);
  timer = setTimeout(() => send({ action: "edit", table: JSON.stringify(read()), isEdited }), TYPING_PAUSE_MS);
}

function beginStep() {
  if (past.push(read()) > MAX_UNDO_STEPS) past.shift();
}

function draw() {
  document.querySelector("#grammar-fields [data-row=undo]").disabled = !past.length;
  for (const row of table().querySelectorAll("li")) {
    const cell = (name) => row.querySelector(`[name=${name}]`);
    cell("allowed").placeholder = PLACEHOLDERS[cell("type").value] ?? "";
    cell("allowed").hidden = !cell("allowed").placeholder;
    cell("count").hidden = !cell("is_list").checked;
  }
}

const propertyOf = (cell) => (cell.type === "checkbox" ? "checked" : "value");

function addRow(cells) {
  const row = document.querySelector("#grammar-fields template").content.firstElementChild.cloneNode(true);
  for (const cell of row.querySelectorAll("[name]")) {
    if (cell.name in cells) cell[propertyOf(cell)] = cells[cell.name];
  }
  return table().querySelector("ol").appendChild(row);
}

export function write({ rows, description }) {
  table().querySelector("[name=about]").value = description;
  table().querySelector("ol").replaceChildren();
  rows.forEach(addRow);
  isShown = true;
  draw();
}

function read() {
  const entry = (cell) => [cell.name, cell[propertyOf(cell)]];
  const cells = (row) => Object.fromEntries([...row.querySelectorAll("[name]:not([hidden])")].map(entry));
  return { rows: [...table().querySelectorAll("li")].map(cells), description: table().querySelector("[name=about]").value };
}
