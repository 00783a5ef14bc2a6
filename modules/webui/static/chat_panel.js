// The controls around a conversation: suggested prompts, the active grammar's indicator and the context meter.
import { refresh } from "./chat.js";
import { putBack, removeSent } from "./composer.js";
import { mount, submitFrom } from "./widget.js";

const PAUSE_MS = 500;
const $ = (id) => document.getElementById(id);

export function mountGrammarSign(element, trigger) {
  mount(element, trigger);
  document.addEventListener("click", ({ target }) => {
    const grammar = target.closest("#suggestions button")?.dataset.grammar;
    if (grammar) submitFrom(element, { action: "try", grammar });
  });
}

/** Puts a suggested prompt into the message box. It replaces an earlier suggestion, but keeps what the user typed. */
export function suggest(prompt) {
  for (const button of $("suggestions").children) removeSent(button.dataset.prompt);
  putBack(prompt);
}

export function showGrammar(name) {
  $("grammar-sign").hidden = name === "None";
  $("grammar-sign").firstElementChild.textContent = `Replies follow ${name === "Custom" ? "your custom grammar" : name}`;
  measureSoon();
}

let timer;

function measureSoon() {
  clearTimeout(timer);
  timer = setTimeout(() => {
    const isBusy = document.body.dataset.model === "offline" || $("composer").classList.contains("is-writing");
    if (!isBusy && $("chat").dataset.chat && $("chat").checkVisibility()) submitFrom($("context-use"), {});
  }, PAUSE_MS);
}

export function mountMeter(element, trigger) {
  mount(element, trigger);
  const ifInChat = ({ target }) => target.closest?.("#composer, #chat-panel") && measureSoon();
  for (const name of ["input", "change", "focusout"]) document.addEventListener(name, ifInChat);
  addEventListener("gramarye:chat-shown", measureSoon);
  new IntersectionObserver(measureSoon).observe(element); // Fires when the Chat tab is opened again.
  new MutationObserver(measureSoon).observe($("model-state"), { childList: true });
}

export function showContext(html) {
  $("context-use").innerHTML = html || " ";
}

/** Reloads the chat and its settings after another tab of the page has changed them. */
export function reloadChat() {
  $("refresh-setup").click();
  refresh();
}
