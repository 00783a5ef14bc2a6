// The Characters tab: searching the gallery, the editor's rows, and unsaved edits.
import { create } from "./page.js";
import { offerUndo, dismissUndo } from "./undo.js";
import { lockOnClick, submitFrom, unlockButtons } from "./widget.js";

const tab = document.getElementById("characters-tab");
const DRAFT_KEY = "gramarye-character-drafts";
const ALWAYS_SAVING = ["save", "duplicate"];
const SAVING_FIRST = ["chat", "export", "remove", "revert"];
const form = () => document.getElementById("profile-form");
const bar = () => document.getElementById("profile-bar");
const isEdited = () => form()?.classList.contains("is-edited");
let drafts = JSON.parse(sessionStorage.getItem(DRAFT_KEY)) ?? []; // The forms that were left with unsaved changes.

/** Importing this module starts the listeners below. */
export function watch() {
  requestAnimationFrame(search);
  showDrafts(drafts);
  const interrupted = drafts.find((draft) => draft.wasOpen);
  if (interrupted && !form()) resume(interrupted);
}

/** Called when the editor opens. `resumed` is the JSON of the draft that it was opened with, if any. */
export function opened(resumed) {
  dismissUndo();
  showDrafts(drafts.filter((draft) => draft.form !== resumed));
  form().reset(); // Gradio patches an open form in place, which leaves what was typed in its boxes.
  form().classList.toggle("is-edited", Boolean(resumed));
  // The focus was in the gallery.
  if (!document.activeElement.closest("#profile")) bar().querySelector("button").focus();
  scrollTo(0, 0);
}

function currentDraft() {
  return { ...bar().dataset, form: readForm() };
}

function resume(draft) {
  delete draft.wasOpen;
  submitFrom(document.getElementById("gallery-search"), draft);
}

function discard(draft) {
  showDrafts(drafts.filter((other) => other !== draft));
  offerUndo("Discarded the unsaved changes.", () => showDrafts([...drafts, draft]));
}

function showDrafts(kept) {
  drafts = [...new Map(kept.map((draft) => [draft.name + draft.form, draft])).values()];
  const button = (textContent, onclick) => create("button", { type: "button", className: "button", textContent, onclick });
  const rows = drafts.map((draft) => {
    const text = create("span", {}, `Unsaved changes to ${JSON.parse(draft.form).name || "one with no name"}`);
    const buttons = [button("Go on editing", () => resume(draft)), button("Discard", () => discard(draft))];
    return create("div", { className: "notice warning" }, text, ...buttons);
  });
  document.getElementById("unsaved-forms").replaceChildren(...rows);
}

/** What was typed while the save was on its way still counts as unsaved. */
export function markSaved(sent) {
  form()?.classList.toggle("is-edited", readForm() !== sent);
}

function readPart(part) {
  const controls = [...part.querySelectorAll("[name]")].filter((control) => control.closest("[data-part]") === part);
  return Object.fromEntries(controls.map((control) => [control.name, valueOf(control)]));
}

function valueOf(control) {
  if (control.type === "checkbox") return control.checked;
  if (control.type === "number") return control.value === "" ? null : control.valueAsNumber;
  return control.value.toWellFormed();
}

function readForm() {
  const parts = (name) => [...form().querySelectorAll(`:not(.blank-row) > [data-part=${name}]`)].map(readPart);
  const alternate_greetings = parts("greeting").map(({ text }) => text);
  return JSON.stringify({ ...readPart(form()), alternate_greetings, book: parts("book")[0], entries: parts("entry") });
}

function search() {
  const words = document.getElementById("gallery-search").value.toLowerCase().split(/\s+/);
  for (const tile of tab.querySelectorAll(".tile")) {
    tile.hidden = !words.every((word) => tile.dataset.words.toLowerCase().includes(word));
  }
}

/** Sets the data-* fields that widget.js is about to send, or blocks the event while the form is invalid. */
function prepare(event) {
  const source = event.target.closest("#profile [data-action]");
  if (!source) return;
  const { kind, name, version } = bar().dataset;
  Object.assign(source.dataset, { kind, name, version, form: "" });
  const { action } = source.dataset;
  if (action === "close") {
    dismissUndo(); // Once the form is closed, Undo could not put a removed row back.
    if (isEdited()) showDrafts([...drafts, currentDraft()]);
  } else if (!name || ALWAYS_SAVING.includes(action) || (isEdited() && SAVING_FIRST.includes(action))) {
    if (form().reportValidity()) return void (source.dataset.form = readForm());
    event.preventDefault();
    event.stopPropagation();
    unlockButtons();
  }
}

function addRow(button) {
  const blank = button.previousElementSibling;
  const row = blank.parentElement.insertBefore(blank.firstElementChild.cloneNode(true), blank);
  row.open = true;
  row.querySelector("textarea, input[type=text]").focus();
}

function removeRow(row) {
  const [place, owner] = [new Comment(), form()];
  row.replaceWith(place);
  owner.classList.add("is-edited");
  offerUndo(`Removed the ${row.dataset.part}.`, () => {
    place.replaceWith(row);
    owner.classList.add("is-edited");
  });
}

lockOnClick(tab, "button[data-action]");
tab.addEventListener("click", prepare, true);
tab.addEventListener("click", (event) => {
  const [add, remove] = ["[data-add-row]", "[data-remove-row]"].map((selector) => event.target.closest(selector));
  if (add) addRow(add);
  if (remove && event.detail < 2) removeRow(remove.closest("[data-part]"));
});
tab.addEventListener("change", prepare, true);
tab.addEventListener("input", ({ target }) => {
  if (target.id === "gallery-search") search();
  if (!target.closest("#profile-form")) return;
  form().classList.add("is-edited");
  const entry = target.closest(".entry");
  if (!entry) return;
  const { comment, keys, content } = readPart(entry);
  entry.querySelector("summary span").textContent = comment || keys || content.slice(0, 80) || "New entry";
});
tab.addEventListener("invalid", ({ target }) => {
  for (const fold of form().querySelectorAll("details")) fold.open ||= fold.contains(target);
}, true);
tab.addEventListener("submit", (event) => event.preventDefault());
tab.addEventListener("keydown", (event) => {
  if (!form() || event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  bar().querySelector("[data-action=save]").click();
});
tab.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
tab.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  const library = tab.querySelector("[name=library]:checked").value;
  const input = tab.querySelector(form() ? ".portrait input" : `[data-library=${library}] input[type=file]`);
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
});
addEventListener("beforeunload", (event) => (isEdited() || drafts.length) && event.preventDefault());
// Drafts are stored here because Gradio reloads the page by itself when a lost server is back.
addEventListener("pagehide", () => {
  const open = isEdited() ? [{ ...currentDraft(), wasOpen: true }] : [];
  sessionStorage.setItem(DRAFT_KEY, JSON.stringify([...drafts, ...open]));
});
