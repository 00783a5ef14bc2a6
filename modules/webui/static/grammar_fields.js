// The Grammar tab's field table, the buttons that send it, and the forms that make a schema.
// The server is sent the whole table.
import { FieldTable, TYPING_PAUSE_MS } from "./field_table.js";
import { mount as mountFields } from "./forms.js";
import { mount } from "./widget.js";
import { pageUser, readCopy, writeCopy } from "./window_copy.js";

const COPY = "field-table";
let table, user, timer, send; // Set when the panel is first opened.
let isShown = false;
// Whether the table was edited after the grammar editor last changed. It is sent with events, since an edit itself
// reaches the server only after a pause.
let isEdited = false;

export async function mountTable(element, trigger) {
  [user, send] = [await pageUser, (fields) => trigger("submit", fields)];
  table = new FieldTable(element, changed);
  const own = readCopy(user, COPY);
  send({ action: "show", table: own && JSON.stringify(own) });
}

export function mountButtons(element, trigger) {
  mount(element, trigger);
  element.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-exchange]")?.dataset.exchange;
    if (!action || !isShown) return;
    clearTimeout(timer);
    trigger("submit", { action, table: JSON.stringify(table.read()) });
  });
}

/** The Use buttons. They send the table too, which the server uses if it was worked on last. */
export function mountUses(element, trigger) {
  element.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-action]")?.dataset.action;
    const tableFields = isShown && { table: JSON.stringify(table.read()), isEdited, isInSight: table.isVisible };
    if (action) trigger("submit", { action, ...tableFields });
  });
}

/** A form with one text box, whose text survives a reload. */
export async function mountForm(element, trigger) {
  mountFields(element, (name, fields) => trigger(name, { ...fields, table: isShown ? JSON.stringify(table.read()) : "" }));
  const [box, owner] = [element.querySelector("textarea"), await pageUser];
  const copy = element.querySelector("[data-form]").dataset.form;
  box.value ||= readCopy(owner, copy) ?? "";
  box.addEventListener("input", () => writeCopy(owner, copy, box.value));
}

export function editorChanged() {
  isEdited = false;
}

export function open({ content, past }) {
  table.open(content, past);
  isShown = true;
}

export function replace(content) {
  table.replace(content);
  writeCopy(user, COPY, table.read());
}

export function takeDraft(content) {
  table.replace(content);
  changed();
}

function changed() {
  isEdited = true;
  writeCopy(user, COPY, table.read());
  clearTimeout(timer);
  timer = setTimeout(() => send({ action: "edit", table: JSON.stringify(table.read()), isEdited }), TYPING_PAUSE_MS);
}
