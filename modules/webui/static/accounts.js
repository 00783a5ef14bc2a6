// The Account dialog. The server renders it from templates/accounts.html, and again after each change.
import { ask, create, post, toast } from "./page.js";
import { logOut, renewLogin } from "./session.js";

const NO_ANSWER = "The server does not answer. Try again.";

export async function open() {
  const answer = await fetch("page/account").then((response) => response.json()).catch(() => null);
  if (!answer?.html) return toast({ text: answer?.error.message ?? NO_ANSWER, kind: "problem" });
  if (document.getElementById("account")) return; // A double click must not open two dialogs.
  const dialog = document.body.appendChild(create("dialog", { id: "account", innerHTML: answer.html }));
  dialog.setAttribute("aria-labelledby", "account-title");
  dialog.onclose = () => dialog.remove(); // A new API key that it shows must not stay in the page.
  dialog.onclick = ({ target }) => onClick(dialog, target);
  dialog.onsubmit = (event) => {
    event.preventDefault();
    submit(dialog, event.target);
  };
  dialog.showModal();
  dialog.querySelector("[data-close]").focus(); // Otherwise Log out has the focus, and a second Enter would press it.
}

function onClick(dialog, target) {
  if (target.closest("[data-close]")) dialog.close();
  if (target.closest("[data-log-out]")) {
    dialog.close();
    logOut().catch(() => toast({ text: "You are still logged in, since the server does not answer.", kind: "problem" }));
  }
  if (target.closest("[data-copy]")) copyKey(target.closest(".new-key"));
  const opener = target.closest("[aria-controls]");
  if (!opener) return;
  const form = document.getElementById(opener.getAttribute("aria-controls"));
  opener.ariaExpanded = form.hidden;
  form.hidden = !form.hidden;
  form.elements.password.focus();
}

async function submit(dialog, form) {
  const { route, question, renewsLogin } = form.dataset;
  if (dialog.ariaBusy || (question && (await ask(question, null)) === null)) return;
  dialog.querySelector("[role=alert]")?.remove();
  dialog.ariaBusy = "true";
  try {
    const send = renewsLogin === undefined ? post : renewLogin;
    dialog.innerHTML = (await send(`page/${route}`, JSON.stringify(Object.fromEntries(new FormData(form))))).html;
    const outcome = dialog.querySelector("[data-outcome]");
    outcome?.focus();
    outcome?.select?.();
  } catch (error) {
    const textContent = error instanceof TypeError ? NO_ANSWER : error.message;
    const problem = create("div", { className: "notice problem", role: "alert", textContent });
    (form.closest("li") ?? form).appendChild(problem).scrollIntoView({ block: "nearest" });
  } finally {
    dialog.ariaBusy = null;
  }
}

async function copyKey(scope) {
  const box = scope.querySelector("input");
  box.select();
  // Plain HTTP on another machine has no clipboard API.
  await (navigator.clipboard?.writeText(box.value) ?? document.execCommand("copy"));
  scope.querySelector("[data-copy] span").textContent = "Copied";
}
