// Ties a tab to the user for whom it was opened, since all the tabs of a browser share one login cookie.
// templates/login.html uses the same two keys.
import { name } from "../user.js";

const TAB_USER = "gramarye-user"; // In sessionStorage: whose drafts this tab holds.
const BROWSER_USER = `gramarye-user ${new URL(".", document.baseURI).pathname}`; // In localStorage: who is logged in.
const plainFetch = fetch;
let isLeaving = false;
let renewal = null; // The request that is replacing this browser's login.
let numRenewals = 0;

if ((sessionStorage.getItem(TAB_USER) ?? "") !== name) sessionStorage.clear();
sessionStorage.setItem(TAB_USER, name);
localStorage.setItem(BROWSER_USER, name);

// Every request names this tab's user, and the server refuses it if the cookie is another user's. Gradio's events use
// this `fetch` too.
window.fetch = async (address, options) => {
  const headers = new Headers(options?.headers ?? address.headers);
  headers.set("X-Page-User", encodeURIComponent(name));
  const numAtStart = numRenewals;
  const response = await plainFetch(address, { ...options, headers });
  if (response.status !== 401) return response;
  await renewal;
  // Retries a request that was sent with the old cookie.
  if (numRenewals !== numAtStart) return window.fetch(address, options);
  leave();
  return new Promise(() => {}); // Never resolves, so that no script acts on the refusal.
};

for (const event of ["storage", "pageshow", "visibilitychange"]) addEventListener(event, leaveIfReplaced);
addEventListener("beforeunload", (event) => isLeaving && event.stopImmediatePropagation(), { capture: true });

export async function logOut() {
  await plainFetch("logout", { method: "POST" });
  localStorage.setItem(BROWSER_USER, "");
  leave();
}

/** Posts to a route that answers with a new login cookie. If the user's name changes with it, the drafts follow. */
export async function renewLogin(address, body) {
  const headers = { "X-Page-User": encodeURIComponent(name) };
  const sending = plainFetch(address, { method: "POST", body, headers }).then(async (response) => {
    if (response.status === 401) leave();
    const answer = await response.json();
    if (!response.ok) throw new Error(answer.error.message);
    numRenewals += 1;
    if (answer.name !== name) {
      sessionStorage.setItem(TAB_USER, answer.name);
      leave();
    }
    return answer;
  });
  renewal = Promise.allSettled([sending]);
  return sending;
}

function leaveIfReplaced() {
  if ((localStorage.getItem(BROWSER_USER) ?? name) !== name) leave();
}

/** Reloads. The next page clears this tab's sessionStorage, unless the same user's login has merely expired. */
function leave() {
  if (isLeaving) return;
  isLeaving = true;
  document.documentElement.style.display = "none";
  location.reload();
}
