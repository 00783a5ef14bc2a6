// Gives each tab a URL, as in ?tab=models, so that a reload, a link and Back lead to it. Chat's URL has no `tab`.
// A query is used since, unlike a fragment, it reaches the server and so survives the login's redirects.
import { isOwner } from "../user.js";

const HOME = "chat";
const TABS = "#tabs > .tab-wrapper [role=tab]";
const EXTENSION_WAIT_MS = 15_000;
const POLL_MS = 50;
const appName = document.title;

/** Resolves to false if the address names a tab that this user does not have. Chat is shown then. */
export async function startTabs() {
  const bar = document.querySelector("#tabs > .tab-wrapper");
  bar.addEventListener("click", ({ target }) => target.matches(TABS) && onOpened(target));
  bar.addEventListener("keydown", moveFocus);
  addEventListener("popstate", followAddress);
  // An extension's tab appears only when a load event has found that the extension is on.
  const deadline = performance.now() + EXTENSION_WAIT_MS;
  while (isOwner && addressedTab().startsWith("extension-") && !buttonOf(addressedTab()) && performance.now() < deadline) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  return followAddress();
}

/** Does nothing for a tab that this user does not have. */
export function goTo(tab) {
  buttonOf(tab)?.click();
}

/** Sets a query parameter, or removes it if `value` is null. With `isStep`, it adds a history entry. */
export function setInAddress(name, value, isStep) {
  const address = new URL(location);
  if (address.searchParams.get(name) === value) return;
  if (value === null) address.searchParams.delete(name);
  else address.searchParams.set(name, value);
  history[isStep ? "pushState" : "replaceState"](null, "", address);
}

export function readAddress(name) {
  return new URLSearchParams(location.search).get(name);
}

function addressedTab() {
  return readAddress("tab") ?? HOME;
}

function shownButtons() {
  return [...document.querySelectorAll(TABS)].filter((button) => button.checkVisibility());
}

function buttonOf(tab) {
  return shownButtons().find((button) => button.dataset.tabId === tab);
}

function followAddress() {
  const exists = Boolean(buttonOf(addressedTab()));
  if (!exists) setInAddress("tab", null, false);
  goTo(addressedTab());
  return exists;
}

function onOpened(button) {
  const tab = button.dataset.tabId;
  if (tab !== addressedTab()) setInAddress("tab", tab === HOME ? null : tab, true);
  document.title = tab === HOME ? appName : `${button.textContent.trim()} · ${appName}`;
  button.scrollIntoView({ block: "nearest", inline: "nearest" }); // A phone shows only some of the tabs.
}

/** Adds the arrow, Home and End keys, which Gradio's tab list lacks. Enter or Space then opens the tab. */
function moveFocus(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return; // Alt+← is Back.
  const buttons = shownButtons();
  const index = buttons.indexOf(event.target);
  const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % buttons.length, Home: 0, End: -1 }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  buttons.at(next).focus();
}
