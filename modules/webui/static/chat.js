// Shows the conversation and the list of chats, which it reads from chat/routes.py. Changes go through Gradio's events.
import { startComposer } from "./composer.js";
import { showParts } from "./forms.js";
import { pickModel } from "./model_picker.js";
import { create, fill, showModelOf } from "./page.js";
import { enlargeOnClick } from "./pictures.js";
import { readAddress, setInAddress } from "./tabs.js";
import { offerUndo } from "./undo.js";
import { lockOnClick, submitFrom, unlockButtons } from "./widget.js";

const PAGE_OF_CHATS = 100;
const NUM_LAID_OUT = 12; // Older messages are laid out only when they come into view.
const RETRY_MS = 1000;
const SCROLL_PAUSE_MS = 60;
const EDIT_KEY = "gramarye-edit-"; // An open edit is stored, so it survives a reload or a switch of chats.
const LOCKED_BUTTONS = `#send, [data-do=saveEdit], :is(#chat-sidebar, #chat-centre)
  button[data-action]:not([data-action=copy], [data-action=previous], [data-action=next])`;
const $ = (id) => document.getElementById(id);
const compared = new Set(); // The ids of the messages whose replies are shown side by side.
let chatId, lastSeenId, reading, earlyRead, listing, nearView, scrollPause;
let listLength = PAGE_OF_CHATS;

export function show(id) {
  if (!chatId) start();
  setInAddress("chat", id, $("chat").checkVisibility() && $("messages").querySelector(".message") !== null);
  if (id !== chatId) {
    nearView.disconnect();
    compared.clear();
    $("messages").replaceChildren();
    for (const part of ["taken-back", "attached-files", "model-note"]) fill($(part), "");
  }
  chatId = document.querySelector("#attach input").dataset.chat = id;
  $("trash-switch").ariaPressed = "false";
  $("chat").classList.remove("shows-list");
  if (matchMedia("(pointer: fine)").matches && !$("chat-panel").contains(document.activeElement)) {
    document.querySelector("#message textarea").focus();
  }
  refresh();
  scrollToEnd();
  updateHeader();
}

/** Refreshes after the request that Send started has ended, since that one may already be streaming the reply. */
export function afterSending() {
  Promise.resolve(earlyRead).then(refresh);
}

function scrollToEnd() {
  $("scroller").scrollTop = 0; // The column is reversed, so 0 is the end and new text keeps it there.
}

export function refresh() {
  return read(false);
}

async function read(awaitsReply) {
  reading?.abort();
  const { signal } = (reading = new AbortController());
  const shown = [...$("messages").children].filter((message) => message.dataset.id);
  const known = shown.map((message) => message.dataset.key ?? "");
  const wanted = shown.filter((message) => message.isNear || !isPlain(message)).map((message) => +message.dataset.id);
  let wasGenerating = false;
  try {
    const body = JSON.stringify({ known, wanted, compared: [...compared].map(Number), awaits_reply: awaitsReply });
    const response = await fetch(`page/chats/${chatId}`, { method: "POST", body, signal });
    for await (const view of events(response)) {
      if (signal.aborted) return;
      if (view.problem) return reconcileMessages(["problem"], { problem: view.problem }, false);
      if (!view.keys) {
        updateReply(view.reply);
        continue;
      }
      reconcileMessages(view.keys, view.html, (wasGenerating = view.isGenerating));
      fill($("taken-back"), view.takenBack);
      fill($("attached-files"), view.attached);
      refreshList();
    }
    if (wasGenerating) refresh();
  } catch {
    if (!signal.aborted) setTimeout(() => signal.aborted || refresh(), RETRY_MS); // The header reports the outage.
  }
}

export async function refreshList() {
  listing?.abort();
  const { signal } = (listing = new AbortController());
  const deleted = $("trash-switch").ariaPressed;
  const query = new URLSearchParams({ words: $("chat-search").value, limit: listLength, deleted });
  const html = await fetch(`page/chats?${query}`, { signal }).then((r) => (r.ok ? r.text() : null)).catch(() => null);
  const [list, focused] = [$("chat-list"), document.activeElement];
  if (html !== null) showParts({ "chat-list": html });
  if (list.contains(focused)) focused.focus({ preventScroll: true }); // A row that is moved loses the focus.
  for (const row of list.querySelectorAll(".chat-row")) row.ariaCurrent = row.dataset.chat === chatId ? "true" : null;
}

export function closeEditor(id) {
  document.querySelector(`.message[data-id="${id}"] .editor`)?.remove();
  sessionStorage.removeItem(EDIT_KEY + id);
  refresh();
}

function updateHeader() {
  showModelOf($("chat").checkVisibility() ? chatId : "");
}

async function chooseModel() {
  const model = await pickModel($("model-state"), "The model of this chat", chatId);
  if (model) submitFrom($("scroller"), { action: "choose-model", model });
}

/** Called when the owner switches the main model, so that the open chat goes on with the new one. */
export function useMainModel() {
  if (chatId) submitFrom($("scroller"), { action: "choose-model", model: "" });
}

async function regenerateWith(button) {
  const message = button.closest(".message");
  const model = await pickModel(button, "Regenerate with", chatId);
  if (!model) return;
  compared.add(message.dataset.parent);
  submitFrom($("scroller"), { action: "regenerate", message: message.dataset.id, model });
}

/** EventSource cannot POST, so the stream is read here. Keep-alive comments are skipped. */
async function* events(response) {
  if (!response.ok) throw new Error(response.statusText);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const parts = (rest + chunk.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) if (part.startsWith("data: ")) yield JSON.parse(part.slice("data: ".length));
  }
}

function parse(html) {
  return create("template", { innerHTML: html }).content.firstElementChild;
}

/** One call of the parser is much quicker than one for each message. */
function parseAll(htmlByKey) {
  const wrapped = Object.values(htmlByKey).map((html) => `<template>${html}</template>`);
  const parts = [...create("template", { innerHTML: wrapped.join("") }).content.children];
  return new Map(Object.keys(htmlByKey).map((key, index) => [key, parts[index].content.firstElementChild]));
}

function reconcileMessages(keys, html, isGenerating) {
  const list = $("messages");
  const byKey = new Map([...list.children].map((message) => [message.dataset.key, message]));
  const byId = new Map([...list.children].map((message) => [message.dataset.id, message]));
  const parsed = parseAll(html);
  const focused = document.activeElement;
  const focusedIndex = [...list.children].indexOf(focused.closest(".message"));
  const wanted = keys.map((key, index) => {
    if (byKey.has(key)) return byKey.get(key);
    const fresh = parsed.get(key);
    const old = byId.get(fresh.dataset.id);
    const message = old && fresh.dataset.id ? patch(old, fresh) : fresh;
    message.dataset.key = key;
    message.classList.toggle("is-old", index < keys.length - NUM_LAID_OUT);
    nearView[isPlain(message) ? "observe" : "unobserve"](message);
    if (message.querySelector(".comparison")) requestAnimationFrame(() => showVersionInUse(message));
    if (!old && sessionStorage.getItem(EDIT_KEY + message.dataset.id) !== null) edit(message);
    return message;
  });
  const kept = new Set(wanted);
  for (const message of [...list.children]) if (!kept.has(message) && !message.querySelector(".editor")) message.remove();
  wanted.reduceRight((next, message) => {
    if (!message.isConnected) list.insertBefore(message, next);
    return message;
  }, null);
  if (!focused.isConnected) passOnFocus(focused, wanted[focusedIndex]);
  lastSeenId = wanted.at(-1)?.dataset.id ?? "";
  $("composer").classList.toggle("is-writing", isGenerating);
  $("chat").dataset.chat = chatId;
  dispatchEvent(new Event("gramarye:chat-shown"));
}

/**
 * Moves the focus from a removed button to `successor`, the message that replaced the button's own. Only a version
 * arrow gets it again, since other buttons are not safe to press twice.
 */
function passOnFocus({ dataset: { action } }, successor) {
  const arrow = ["previous", "next"].includes(action) ? successor?.querySelector(`[data-action=${action}]`) : null;
  (arrow ?? $("scroller")).focus({ preventScroll: true });
}

function isPlain(message) {
  return message.classList.contains("is-plain");
}

/** A long chat's earlier messages come as plain text. Their HTML is fetched once scrolling pauses near them. */
function onNearView(entries) {
  for (const { target, isIntersecting } of entries) target.isNear = isIntersecting;
  if (!entries.some((entry) => entry.isIntersecting)) return;
  clearTimeout(scrollPause);
  scrollPause = setTimeout(refresh, SCROLL_PAUSE_MS);
}

/** Handles Home and End. The browser's smooth scroll would stop halfway, since messages change height on the way. */
function jumpToEdge(event) {
  if (!["Home", "End"].includes(event.key) || event.shiftKey || event.target.closest(".editor")) return;
  event.preventDefault();
  $("scroller").scrollTop = event.key === "End" ? 0 : -$("scroller").scrollHeight;
}

async function compare(button) {
  const message = button.closest(".message");
  if (!compared.delete(message.dataset.parent)) compared.add(message.dataset.parent);
  await refresh();
  if (document.activeElement === document.body) message.querySelector("[data-do=compare]")?.focus();
}

export function endComparison(parentId) {
  compared.delete(parentId);
  refresh();
}

function showVersionInUse(message) {
  const version = message.querySelector(".version[aria-current]");
  version?.parentElement.scrollTo(version.offsetLeft + version.offsetWidth - version.parentElement.clientWidth, 0);
}

function updateReply(html) {
  const fresh = parse(html);
  const old = fresh && $("messages").querySelector(`[data-id="${fresh.dataset.id}"]`);
  if (old) delete patch(old, fresh).dataset.key;
}

/** Patches the DOM in place, so that a selection, an open <details> and an open editor survive. */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeName !== fresh.nodeName) {
    old.replaceWith(fresh);
    return fresh;
  }
  if (old.nodeType === Node.TEXT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.data.length));
    else old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, news] = [[...old.childNodes].filter((node) => !node.classList?.contains("editor")), [...fresh.childNodes]];
  news.forEach((node, index) => (olds[index] ? patch(olds[index], node) : old.append(node)));
  for (const node of olds.slice(news.length)) node.remove();
  return old;
}

function edit(part) {
  const message = part.closest(".message");
  const key = EDIT_KEY + message.dataset.id;
  const box = message.appendChild($("editor-template").content.firstElementChild.cloneNode(true)).firstElementChild;
  box.value = sessionStorage.getItem(key) ?? message.querySelector(".text").dataset.copyText;
  box.oninput = () => sessionStorage.setItem(key, box.value);
  box.rows = Math.min(16, 2 + box.value.split("\n").length + Math.floor(box.value.length / 90));
  box.focus();
}

function saveEdit(button) {
  const message = button.closest(".message");
  const text = message.querySelector(".editor textarea").value;
  if (button.value === "save" && text === message.querySelector(".text").dataset.copyText) {
    closeEditor(message.dataset.id);
    unlockButtons();
  } else submitFrom(button, { action: button.value, message: message.dataset.id, text });
}

function cancelEdit(button) {
  const message = button.closest(".message");
  const text = message.querySelector(".editor textarea").value;
  closeEditor(message.dataset.id);
  if (text === message.querySelector(".text").dataset.copyText) return;
  offerUndo("Discarded your edit.", () => {
    sessionStorage.setItem(EDIT_KEY + message.dataset.id, text);
    const shown = $("messages").querySelector(`[data-id="${message.dataset.id}"]`);
    shown?.querySelector(".editor")?.remove();
    if (shown) edit(shown);
  });
}

function toggleTrash(button) {
  button.ariaPressed = String(button.ariaPressed !== "true");
  refreshList();
}

/** Toggles a sidebar. Sidebars are shown by default on a wide screen, and hidden by default on a narrow one. */
function toggle(side) {
  $("chat").classList.toggle(`${matchMedia("(max-width: 1080px)").matches ? "shows" : "hides"}-${side}`);
}

function start() {
  const commands = {
    edit,
    saveEdit,
    cancelEdit,
    toggleTrash,
    regenerateWith,
    compare,
    impersonate: (button) => (button.closest("details").open = false) || $("impersonate").click(),
    listMore: () => refreshList((listLength += PAGE_OF_CHATS)),
    toggleList: () => toggle("list"),
    togglePanel: () => toggle("panel"),
  };
  $("chat").addEventListener("click", ({ target }) => {
    const button = target.closest("[data-do]");
    if (button) commands[button.dataset.do](button);
    else if (target === $("chat")) $("chat").classList.remove("shows-list", "shows-panel");
  });
  nearView = new IntersectionObserver(onNearView, { root: $("scroller"), rootMargin: "100% 0px" });
  startComposer(); // This comes before `lockOnClick`, so that a click that the composer blocks locks no button.
  lockOnClick($("chat"), LOCKED_BUTTONS);
  enlargeOnClick($("chat"));
  const stamp = ({ target }) => {
    // Lets the server refuse to remove messages that this tab has not seen.
    target.closest("#chat-centre :is([data-action=delete], [data-action=take-back])")?.setAttribute("data-last", lastSeenId);
    target.closest("[data-action=detach]")?.setAttribute("data-chat", chatId);
  };
  $("chat").addEventListener("click", stamp, { capture: true });
  $("send").addEventListener("click", () => {
    earlyRead = read(true);
    scrollToEnd();
  });
  $("scroller").addEventListener("keydown", jumpToEdge);
  $("model-state").addEventListener("click", () => $("model-state").ariaHasPopup && chooseModel());
  new IntersectionObserver(updateHeader).observe($("chat")); // Fires when the Chat tab is shown or hidden.
  $("chat-search").addEventListener("input", refreshList);
  addEventListener("popstate", () => {
    const chat = readAddress("chat");
    if (!chat) setInAddress("chat", chatId, false);
    else if (chat !== chatId) submitFrom($("chat-list"), { action: "open", chat });
  });
  // Another browser tab may have changed the chat, or the server may have been restarted.
  for (const name of ["focus", "gramarye:online"]) addEventListener(name, refresh);
  addEventListener("focus", () => document.body.dataset.model === "offline" || $("refresh-setup").click());
}
