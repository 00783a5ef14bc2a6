// The Extract tab's field table. The browser holds its rows, so the tab's widgets send them with each event.
import { FieldTable, TYPING_PAUSE_MS } from "./field_table.js";
import { mount as mountForm } from "./forms.js";
import { submitFrom } from "./widget.js";

let table, timer, version; // Set when the tab is first opened.
let written; // The job, and its table as the server last sent it.

function tableFields() {
  return table && written ? { job: written.job, table: JSON.stringify(table.read()) } : {};
}

export function mount(element, trigger) {
  mountForm(element, (name, fields) => trigger(name, { ...fields, ...tableFields() }));
}

export function mountTable(element, trigger) {
  table = new FieldTable(element, () => {
    clearTimeout(timer);
    timer = setTimeout(() => trigger("submit", tableFields()), TYPING_PAUSE_MS);
  });
  if (written) table.open(written.table);
}

/** A click and a poll can both open the same job. The second must not erase what was typed in between. */
export function open(content) {
  if (content.job === written?.job) return;
  table?.open(content.table);
  written = content;
}

export function write(content) {
  if (content.job !== written?.job) return open(content);
  table?.replace(content.table);
  written = content;
}

export function showTable(isShown) {
  document.getElementById("extract-tab")?.classList.toggle("has-grammar", !isShown);
}

/** Call this after each poll. A correction, the end of a run or another window may have made the form stale. */
export function refresh() {
  const latest = document.querySelector("#extract-actions [data-version]")?.dataset.version;
  const bar = document.querySelector("#extract-jobs .toolbar");
  if (!bar || !written || latest === version) return;
  version = latest;
  submitFrom(bar, { action: "refresh" });
}
