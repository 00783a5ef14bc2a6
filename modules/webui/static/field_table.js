// A table of fields, as the Grammar and Extract tabs have. Rows are added, moved and removed in the browser.
export const TYPING_PAUSE_MS = 400;
const MAX_UNDO_STEPS = 100;
// The hint for the "Allowed values" box, by type. Other types have no such box.
const PLACEHOLDERS = {
  "text": "Length, as in at most 40",
  "whole number": "Range, as in 1 to 5",
  "number": "Range, as in at least 0.5",
  "one of some choices": "Choices, as in red, green, blue",
};
const propertyOf = (cell) => (cell.type === "checkbox" ? "checked" : "value");

export class FieldTable {
  #element;
  #past = []; // The table before each removal of a row and each replacement.

  /** `element` holds the `frame` of templates/field_table.html. `onEdit` is called after each edit by the user. */
  constructor(element, onEdit) {
    this.#element = element;
    const edited = () => {
      this.#draw();
      onEdit();
    };
    element.addEventListener("input", edited);
    element.addEventListener("click", ({ target }) => {
      const action = target.closest("[data-row]")?.dataset.row;
      const row = target.closest("li");
      if (action === "remove") {
        this.#beginStep();
        row.remove();
      }
      if (action === "up") row.after(row.previousElementSibling ?? "");
      if (action === "add") this.#addRow({}).querySelector("input").focus();
      if (action === "undo") this.write(this.#past.pop());
      if (action) edited();
    });
  }

  get isVisible() {
    return this.#find(".field-table").checkVisibility();
  }

  read() {
    const entry = (cell) => [cell.name, cell[propertyOf(cell)]];
    const cells = (row) => Object.fromEntries([...row.querySelectorAll("[name]:not([hidden])")].map(entry));
    return { rows: [...this.#find("ol").children].map(cells), description: this.#find("[name=about]").value };
  }

  write({ rows, description }) {
    this.#find("[name=about]").value = description;
    this.#find("ol").replaceChildren();
    for (const cells of rows) this.#addRow(cells);
    this.#draw();
  }

  /** Like `write`, but Undo brings the old rows back. */
  replace(content) {
    this.#beginStep();
    this.write(content);
  }

  /** Like `write`, but switches to another table, whose undo history is `past`. */
  open(content, past = []) {
    this.#past = past;
    this.write(content);
  }

  #find(selector) {
    return this.#element.querySelector(selector);
  }

  #beginStep() {
    if (this.#past.push(this.read()) > MAX_UNDO_STEPS) this.#past.shift();
  }

  #addRow(cells) {
    const row = this.#find("template").content.firstElementChild.cloneNode(true);
    for (const cell of row.querySelectorAll("[name]")) {
      if (cell.name in cells) cell[propertyOf(cell)] = cells[cell.name];
    }
    return this.#find("ol").appendChild(row);
  }

  #draw() {
    this.#find("[data-row=undo]").disabled = !this.#past.length;
    for (const row of this.#find("ol").children) {
      const cell = (name) => row.querySelector(`[name=${name}]`);
      cell("allowed").placeholder = PLACEHOLDERS[cell("type").value] ?? "";
      cell("allowed").hidden = !cell("allowed").placeholder;
      cell("count").hidden = !cell("is_list").checked;
    }
  }
}
