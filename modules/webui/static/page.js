// What belongs to the whole page: the header, toasts, dialogs, and the calls that handlers queue with `run_script`.
import { isOwner } from "../user.js";
import "./session.js";
import { goTo, startTabs } from "./tabs.js";

const STATUS_MS = 1500;
const THEME_KEY = "gramarye-theme";
let shownChat = ""; // While a chat is showing, the header shows that chat's model.
let numStatusReads = 0;
let lastEffect = Promise.resolve();

// Added at import, so that it runs before the tabs' own shortcuts, for which Escape stops a reply.
addEventListener("keydown", closeMenuOnEscape, { capture: true });

export function start() {
  const asked = new URLSearchParams(location.search).get("__theme") ?? localStorage.getItem(THEME_KEY);
  if (asked === "dark" || asked === "light") document.body.classList.toggle("dark", asked === "dark");
  document.addEventListener("click", ({ target, isTrusted }) => {
    if (target.closest("#theme-switch")) {
      localStorage.setItem(THEME_KEY, document.body.classList.toggle("dark") ? "dark" : "light");
    }
    if (target.closest("#open-account")) perform([["accounts", "open"]]);
    if (target.closest("[data-go-to]")) goTo(target.closest("[data-go-to]").dataset.goTo);
    if (isTrusted) closeMenusOutside(target); // Scripts click hidden buttons to poll, which must not close a menu.
  });
  document.addEventListener("keyup", ({ target }) => closeMenusOutside(target));
  addEventListener("popstate", () => closeMenusOutside(document.body));
  document.body.classList.toggle("is-guest", !isOwner);
  startTabs().then((exists) => exists || toast({ text: "That address names a tab that you do not have.", kind: "warning" }));
  document.body.classList.add("is-ready");
  watchModel();
}

/** One handler's effects wait for those of the one before, which may still be loading a module. */
export function perform(effects) {
  for (const [module, name, argument] of effects ?? []) {
    lastEffect = lastEffect.then(async () => void (await import(`./${module}.js`))[name](argument)).catch(reportError);
  }
}

export function download(ticket) {
  Object.assign(document.createElement("a"), { href: `page/downloads/${ticket}`, download: "" }).click();
}

export function toast({ text, kind }) {
  const container = document.getElementById("toasts") ?? document.body.appendChild(create("div", { id: "toasts" }));
  if ([...container.children].some((shown) => shown.textContent === text)) return;
  const note = container.appendChild(create("div", { className: `notice ${kind}`, role: "status", textContent: text }));
  note.onclick = () => note.remove();
  setTimeout(() => note.remove(), kind === "note" ? 3000 : 15000);
}

/** A dialog, which Gradio lacks. Resolves to the answer, or null if cancelled. With a null `text` it only confirms. */
export function ask(question, text) {
  const box = create("input", { value: text ?? "", maxLength: 200, required: true });
  const cancel = create("button", { type: "button", className: "button", textContent: "Cancel" });
  const confirm = create("button", { className: "button primary", value: "yes", textContent: "OK" });
  const label = create("label", { textContent: question }, ...(text === null ? [] : [box]));
  const form = create("form", { method: "dialog" }, label, create("div", { className: "toolbar" }, cancel, confirm));
  const dialog = document.body.appendChild(create("dialog", { className: "question" }, form));
  cancel.onclick = () => dialog.close();
  dialog.showModal();
  box.select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue ? box.value : null);
    };
  });
}

export async function post(address, body) {
  const response = await fetch(address, { method: "POST", body });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

export function create(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function scrollBehavior() {
  return matchMedia("(prefers-reduced-motion)").matches ? "instant" : "smooth";
}

/** Leaves the element alone if nothing has changed, so that an open menu stays open. */
export function fill(element, html) {
  if (html !== element.shown) element.innerHTML = element.shown = html;
}

/** Without a chat, the header shows the main model and leads to the Models tab. */
export function showModelOf(chat) {
  const pill = document.getElementById("model-state");
  if (chat === shownChat) return;
  shownChat = chat;
  pill.ariaHasPopup = chat ? "dialog" : null;
  if (chat) delete pill.dataset.goTo;
  else pill.dataset.goTo = "models";
  refreshModel();
}

/** Moves the focus to the menu's button, since it would be lost when the focused item is hidden. */
export function closeMenu(menu) {
  if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
  menu.open = false;
}

function closeMenusOutside(element) {
  for (const menu of document.querySelectorAll("details.menu[open]")) menu.open = menu.contains(element);
}

/** The focus may be elsewhere: Safari does not focus what is clicked, and a handler may have moved it since. */
function closeMenuOnEscape(event) {
  if (event.key !== "Escape" || event.isComposing) return;
  const menu = (document.querySelector("dialog:modal") ?? document).querySelector("details.menu[open]");
  if (!menu?.checkVisibility()) return;
  event.preventDefault();
  event.stopImmediatePropagation();
  closeMenu(menu);
}

async function watchModel() {
  if (!document.hidden || !document.body.dataset.model) await refreshModel();
  setTimeout(watchModel, STATUS_MS);
}

export async function refreshModel() {
  const [pill, number] = [document.getElementById("model-state"), ++numStatusReads];
  const offline = { state: "offline", html: "<span>The server does not answer</span>" };
  const response = await fetch(shownChat ? `page/status?chat=${shownChat}` : "page/status").catch(() => null);
  const status = response?.ok ? await response.json().catch(() => offline) : offline;
  if (number !== numStatusReads) return; // An older answer may be about the chat that was open before.
  const { state, html, note } = status;
  if (pill.dataset.state === "offline" && state !== "offline") dispatchEvent(new Event("gramarye:online"));
  document.body.dataset.model = pill.dataset.state = state;
  fill(pill, html);
  if (shownChat) fill(document.getElementById("model-note"), note ?? "");
}
