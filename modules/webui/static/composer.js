// The message box: its draft, dropped and pasted files, and the keyboard shortcuts of the Chat tab.
import { toast } from "./page.js";
import { submitFiles } from "./widget.js";

const DRAFT_KEY = "gramarye-draft";
const MAX_DRAFT_CHARACTERS = 1_000_000; // A browser stores only a few million.
const DOUBLE_PRESS_MS = 700;
const box = () => document.querySelector("#message textarea");
const fileInput = () => document.querySelector("#attach input");
const press = (selector) => document.querySelector(selector)?.click();

export function removeSent(text) {
  if (box().value.startsWith(text)) fill(box().value.slice(text.length));
}

export function putBack(text) {
  fill([text, box().value].filter(Boolean).join("\n"));
  focus();
}

export function focus() {
  requestAnimationFrame(() => box().focus());
}

export function endReading() {
  fileInput().ariaBusy = null;
}

export function startComposer() {
  const chat = document.getElementById("chat");
  if (!box().value) fill(sessionStorage.getItem(DRAFT_KEY) ?? "");
  addEventListener("pagehide", () => sessionStorage.setItem(DRAFT_KEY, box().value.slice(0, MAX_DRAFT_CHARACTERS)));
  addEventListener("keydown", (event) => chat.checkVisibility() && onKey(event), { capture: true });
  let sentAt = -Infinity;
  const holdBack = (event) => {
    // Send and Attach are blocked while earlier files are still being read.
    let isHeld = fileInput().ariaBusy && event.target.closest("#send, #attach");
    if (!isHeld && event.target.closest("#send")) {
      // The second of two quick Enters would send an empty message, which makes a character reply again.
      isHeld = !box().value && event.timeStamp - sentAt < DOUBLE_PRESS_MS;
      sentAt = event.timeStamp;
    }
    if (!isHeld) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  chat.addEventListener("click", holdBack, { capture: true });
  chat.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  chat.addEventListener("drop", (event) => attach(event, event.dataTransfer));
  // Pasted text wins over files, since office programs copy a picture of the text along with it.
  chat.addEventListener("paste", (event) => event.clipboardData.getData("text") || attach(event, event.clipboardData));
}

function fill(text) {
  box().value = text;
  box().dispatchEvent(new Event("input", { bubbles: true }));
}

function attach(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  if (fileInput().ariaBusy) toast({ text: "Wait until the earlier files have been read.", kind: "warning" });
  else submitFiles(fileInput(), { ...fileInput().dataset }, [...files]);
}

function onKey(event) {
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const held = [(event.ctrlKey || event.metaKey) && "Ctrl", event.altKey && "Alt", event.shiftKey && "Shift"];
  const keys = [...held.filter(Boolean), event.key?.length === 1 ? event.key.toUpperCase() : event.key].join("+");
  const shortcut = shortcutFor(keys, event.target);
  if (!shortcut) return;
  event.preventDefault();
  event.stopPropagation();
  shortcut();
}

function shortcutFor(keys, target) {
  const editor = target.closest?.(".editor");
  if (editor) {
    const selector = { "Ctrl+Enter": "[value=save]", Escape: "[data-do=cancelEdit]" }[keys];
    return selector && (() => editor.querySelector(selector).click());
  }
  const isInBox = target === box();
  if (!isInBox && target.matches?.("input, textarea")) return null;
  if (isInBox && (keys === "Shift+Enter" || (keys === "Enter" && matchMedia("(pointer: coarse)").matches))) {
    return () => document.execCommand("insertText", false, "\n");
  }
  if (keys === "Ctrl+S") return () => ["toggleList", "togglePanel"].forEach((name) => press(`[data-do=${name}]`));
  const selectors = { Escape: "#stop", "Ctrl+Shift+O": "#chat-sidebar [data-action=new]" };
  if (isInBox) selectors.Enter = "#send";
  if (isInBox && !box().value) {
    selectors.ArrowLeft = ".message:last-child [data-action=previous]";
    selectors.ArrowRight = ".message:last-child [data-action=next]";
    selectors.ArrowUp = ".message:nth-last-child(1 of .user):not(:has(.editor)) [data-do=edit]";
  }
  const button = document.querySelector(selectors[keys] ?? `#composer-menu [data-keys="${CSS.escape(keys)}"]`);
  return button && (() => button.click());
}
