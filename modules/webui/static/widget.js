// Turns the use of an element with data-action into its widget's `submit` event, with the data-* attributes as fields.
//   data-confirm="Question?"       asks first.
//   data-ask="Label" data-text=""  asks for a line, which becomes the field `text`.
//   <input type="file">            uploads first; the handler gets them from `event.files()`.
//   data-action="copy"             copies the [data-copy-text] of its [data-copy-scope], without the server.
import { ask, closeMenu, post, toast } from "./page.js";

const MAX_UPLOAD_MIB = 64; // The server's limit. It is checked here, since the server could only abort the upload.
const LOCK_TIMEOUT_MS = 10_000; // In case the server's answer is lost.
const lockedAt = new Map();

export function mount(element, trigger) {
  const submit = (fields) => trigger("submit", fields);
  element.addEventListener("gramarye:submit", (event) => submit(event.detail));
  element.addEventListener("click", async (event) => {
    const source = event.target.closest("[data-action]:not(input)");
    if (!source) return;
    const menu = source.closest("details.menu");
    if (menu) closeMenu(menu);
    const fields = { ...source.dataset };
    if (fields.action === "copy") return copy(source);
    if (fields.ask || fields.confirm) {
      fields.text = await ask(fields.ask ?? fields.confirm, fields.ask ? (fields.text ?? "") : null);
      if (fields.text === null) return;
    }
    submit(fields);
  });
  element.addEventListener("change", ({ target }) => {
    if (!target.matches("input[type=file][data-action]")) return;
    const files = [...target.files];
    target.value = "";
    submitFiles(target, { ...target.dataset }, files);
  });
}

/** Mounts a widget with the function `name` of a module. On a slow link, its buttons are pressed before that has loaded. */
export async function mountWhenLoaded(loading, name, element, trigger) {
  const pressed = new Set();
  const hold = (event) => {
    const button = event.target.closest("button[data-action]");
    if (!element.contains(button)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    pressed.add(button);
  };
  addEventListener("click", hold, { capture: true });
  const module = await loading.finally(() => removeEventListener("click", hold, { capture: true }));
  await module[name](element, trigger);
  for (const button of pressed) button.click();
}

/** Fires the `submit` event of the widget that holds `element`. */
export function submitFrom(element, fields) {
  element.dispatchEvent(new CustomEvent("gramarye:submit", { detail: fields, bubbles: true }));
}

export async function submitFiles(element, fields, files) {
  const tickets = [];
  element.ariaBusy = "true"; // After a successful upload, clearing this is up to the tab that displays it.
  for (const file of files) {
    try {
      if (file.size > MAX_UPLOAD_MIB * 2 ** 20) throw new Error(`A file may have at most ${MAX_UPLOAD_MIB} MiB.`);
      tickets.push((await post(`page/uploads?name=${encodeURIComponent(file.name)}`, file)).ticket);
    } catch (error) {
      toast({ text: `${file.name} was not sent. ${error.message}`, kind: "problem" });
    }
  }
  if (tickets.length) submitFrom(element, { ...fields, tickets: tickets.join(" ") });
  else element.ariaBusy = null;
}

/**
 * Makes a double click count once: a clicked button is locked until its handler has answered (`unlocks_buttons`).
 * Call this before adding other capturing listeners to `scope`, so that they miss the repeats too.
 */
export function lockOnClick(scope, selector) {
  const onClick = (event) => {
    const button = event.target.closest(selector);
    if (!button) return;
    // The second click of a double click may land on a button that has replaced the first one.
    if (event.detail > 1 || event.timeStamp - lockedAt.get(button) < LOCK_TIMEOUT_MS) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else if (!button.matches("[data-ask], [data-confirm]")) lockedAt.set(button, event.timeStamp);
  };
  scope.addEventListener("click", onClick, { capture: true });
}

/** A script that keeps a click from reaching the server must call this too. */
export function unlockButtons() {
  lockedAt.clear();
}

async function copy(button) {
  const source = button.closest("[data-copy-scope]").querySelector("[data-copy-text]");
  const text = source.dataset.copyText || source.textContent;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else { // Plain HTTP on another machine has no clipboard API.
    const box = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: text }));
    box.select();
    document.execCommand("copy");
    box.remove();
  }
  toast({ text: "Copied.", kind: "note" });
}
