// The Notebook's commands, shortcuts and streamed replies. The server's half is in modules/webui/notebook/.
import { DraftSaver } from "./notebook_draft.js";
import { NotebookEditor } from "./notebook_editor.js";
import { NotebookText } from "./notebook_text.js";
import { ask, post, toast } from "./page.js";

const REFRESH_MS = 400;
const NO_SERVER = "The server does not answer. Your text is kept; try again when it is back.";
const KEYS = {
  "Shift+Enter": "generate", "Alt+Enter": "resume", "Ctrl+Enter": "regenerate", Escape: "stop",
  "Ctrl+z": "undo", "Ctrl+Shift+z": "redo", "Ctrl+y": "redo",
};
// These buttons are disabled or hidden once pressed, so `draw` must move the focus on from them.
const WRITING_BUTTONS = "[data-command=generate], [data-command=resume], [data-command=regenerate], [data-command=stop]";
const note = new NotebookText();
let tab, editor, trigger, saver; // Set when the tab is first opened.
let onReady;
const ready = new Promise((resolve) => (onReady = resolve));
let reply = null;
let refreshTimer;

/** One reply as it streams from the server. Each message holds all the text so far. */
class Reply {
  id = `${performance.now()}`;
  written = ""; // The part that has been inserted into the text.
  progress = null; // The latest message.
  #address = null;
  #source = null;

  follow(ticket, { onProgress, onLoss }) {
    this.#address = `page/notebook/replies/${ticket}`;
    this.#source = new EventSource(this.#address);
    this.#source.onerror = onLoss;
    this.#source.onmessage = ({ data }) => {
      this.progress = JSON.parse(data);
      if (this.progress.is_done) this.close();
      onProgress();
    };
  }

  /** Resolves to whether the server will still send a last message. */
  async stop() {
    return Boolean(this.progress) && post(`${this.#address}/stop`).then(() => true, () => false);
  }

  /** Closes the stream, which also makes the server stop the reply. */
  close() {
    this.#source?.close();
  }
}

const commands = {
  generate: () => begin(note.atEnd()),
  resume: () => begin(note.atEnd(note.passage.match)),
  regenerate: () => begin({ ...note.passage, match: Math.min(note.passage.match, note.passage.start) }),
  async stop() {
    const stopped = reply;
    if (!(await stopped.stop()) && reply === stopped) end();
  },
  undo: () => move(() => note.undo()),
  redo: () => move(() => note.redo()),
  clear: () => open({ text: "", name: "" }),
  save: async () => savePrompt(await ask("Name of the prompt", note.name), note.name),
  view: ({ view }) => show({ view }),
  showChart: () => show({ chart: "shown" }),
  hideChart: () => show({ chart: "hidden" }),
  refresh,
  closeMatch: () => move(() => note.passage && (note.passage.is_open = false)),
  append({ text, isMatch }) {
    move(() => note.append(JSON.parse(text), isMatch !== undefined));
    editor.scrollToEnd();
  },
};

function isPossible(command) {
  const canWrite = !reply && !isTooLong();
  const needs = {
    generate: canWrite, resume: canWrite && note.passage, stop: reply,
    regenerate: canWrite && note.passage && note.passage.start < note.passage.end,
    undo: !reply && note.past.length, redo: !reply && note.future.length, clear: !reply,
    save: !isTooLong(), append: canWrite && tab.dataset.odds === "fresh",
  };
  return !(command in needs) || Boolean(needs[command]);
}

export async function mount(element, fire) {
  [tab, trigger] = [document.getElementById("notebook-tab"), fire];
  const onEdit = (text, from, caret) => {
    note.type(text, from, caret);
    changed();
  };
  editor = new NotebookEditor(element, onEdit, advance);
  saver = new DraftSaver({ onProblem: (text) => editor.warn(text), onSetAside: () => send("apply", {}) });
  note.state = (await saver.restore()) ?? note.state;
  listen(editor.box, (command, fields) => isPossible(command) && commands[command](fields));
  show({ view: "text", chart: "hidden" });
  editor.box.disabled = false;
  editor.scrollToEnd();
  onReady();
}

export async function open(state) {
  await ready;
  if (reply) end();
  if (note.text.trim() && note.text !== state.text && !isTooLong()) saver.setAside(note.state);
  move(() => note.replace(state));
}

export function rename(name) {
  note.name = name;
  saver.keep(note.state);
  draw();
}

export async function confirmReplacing(name) {
  if ((await ask(`Replace the saved prompt “${name}”?`, null)) !== null) savePrompt(name, name);
}

/** Opens the reply's stream. There is no ticket if the server refused the controls' values. */
export function follow({ id, ticket }) {
  if (id !== reply?.id) return;
  if (ticket) reply.follow(ticket, { onProgress: advance, onLoss: abandon });
  else end();
}

export function abandon() {
  if (reply) end();
  toast({ text: NO_SERVER, kind: "problem" });
}

export function refreshSoon() {
  // Debouncing during a reply would put the refresh off until its end.
  if (!reply) refreshTimer = clearTimeout(refreshTimer);
  refreshTimer ??= setTimeout(refresh, REFRESH_MS);
}

/** Sets the tab's data-* attributes, by which the style sheet shows and hides its parts. */
export function show(state) {
  Object.assign(tab.dataset, state);
  draw();
  if (state.view || state.chart) refresh();
}

function begin(target) {
  const [text, begun] = [note.text.slice(0, target.start), note.text.slice(target.match, target.start)];
  [reply, note.target] = [new Reply(), target];
  showFacts("");
  show({ facts: "fresh" });
  if (target.end === note.text.length) editor.scrollToEnd();
  if (!send("submit", { id: reply.id, text, begun })) abandon();
}

/** Inserts the reply's new text. The old passage stays until there is some, so a failed reply leaves it alone. */
function advance() {
  if (!reply?.progress || editor.isComposing) return;
  const { thought, answer, facts, is_open, is_done } = reply.progress;
  const isRewritten = !(thought + answer).startsWith(reply.written); // An extension can replace the text so far.
  if (isRewritten) reply.written = "";
  const [text, isMore] = [(thought + answer).slice(reply.written.length), Boolean(reply.written)];
  note.target.is_open = is_open;
  if (text || isRewritten) {
    const isThoughtGrowing = reply.written.length < thought.length;
    reply.written += text;
    editor.insert(text, note.write(text, isMore), note);
    if (isThoughtGrowing) note.target.match = note.target.end - answer.length;
  }
  showFacts(facts);
  if (text || isRewritten || (is_done && isMore)) changed();
  if (is_done) end();
}

function end() {
  if (!reply.progress?.is_done) showFacts("");
  reply.close();
  reply = note.target = null;
  draw();
  refreshSoon();
}

function showFacts(html) {
  const status = document.getElementById("notebook-status");
  if (status.shown !== html) status.innerHTML = status.shown = html;
}

/** Applies a change to the text, after which the last reply's statistics no longer apply. */
function move(change) {
  change();
  tab.dataset.facts = "stale";
  changed();
}

function changed() {
  if (!isTooLong()) saver.keep(note.state);
  show({ odds: "stale" });
  refreshSoon();
}

function draw() {
  editor.draw(note);
  const passesFocus = tab.hasAttribute("data-is-writing") !== Boolean(reply) && document.activeElement.matches(WRITING_BUTTONS);
  tab.toggleAttribute("data-is-writing", Boolean(reply));
  for (const button of tab.querySelectorAll(".toolbar [data-command]")) {
    button.disabled = !isPossible(button.dataset.command);
    if (button.dataset.view) button.ariaPressed = button.dataset.view === tab.dataset.view;
  }
  if (passesFocus) tab.querySelector(`[data-command=${reply ? "stop" : "generate"}]`).focus({ preventScroll: true });
}

function refresh() {
  refreshTimer = clearTimeout(refreshTimer);
  if (!tab?.dataset.view || !tab.offsetParent || isTooLong()) return;
  const [{ view, chart }, { text }] = [tab.dataset, note];
  if (view !== "text") send("select", { view, text });
  if (chart === "shown" && !reply) send("expand", { text, begun: text.slice(note.openMatch) });
}

function savePrompt(name, replaces) {
  if (name !== null && !send("apply", { action: "save", name, replaces, text: note.text })) abandon();
}

/** Returns false, and sends nothing, if the server is offline. */
function send(event, fields) {
  const isOnline = document.body.dataset.model !== "offline";
  if (isOnline) trigger(event, fields);
  return isOnline;
}

function isTooLong() {
  return note.text.length > editor.limit;
}

/** Turns clicks on data-command elements, and the keyboard shortcuts, into commands. */
function listen(box, perform) {
  tab.addEventListener("click", ({ target }) => {
    const fields = target.closest("[data-command]")?.dataset;
    if (fields) perform(fields.command, fields);
  });
  document.addEventListener("keydown", (event) => {
    const isElsewhere = event.target !== box && event.target.closest("input, textarea, dialog");
    if (!tab.offsetParent || isElsewhere || event.isComposing || !KEYS[shortcutOf(event)]) return;
    event.preventDefault();
    perform(KEYS[shortcutOf(event)]);
  });
  box.addEventListener("beforeinput", (event) => { // Undo and Redo can also come from a menu or a non-Latin keyboard.
    const command = { historyUndo: "undo", historyRedo: "redo" }[event.inputType];
    if (!command) return;
    event.preventDefault();
    perform(command);
  });
}

function shortcutOf({ ctrlKey, metaKey, altKey, shiftKey, key = "" }) {
  const keys = [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift"];
  return [...keys.filter(Boolean), key.length === 1 ? key.toLowerCase() : key].join("+");
}
