// Ties a tab to the user for whom it was opened, since all the tabs of a browser share one login cookie.
// templates/login.html uses the same two keys.
import { name } from "../user.js";

const TAB_USER = "gramarye-user"; // In sessionStorage: whose drafts this tab holds.
const BROWSER_USER = `gramarye-user ${new URL(".", document.baseURI).pathname}`; // In localStorage: who is logged in.
const plainFetch = fetch;
let isLeaving = false;

if ((sessionStorage.getItem(TAB_USER) ?? "") !== name) sessionStorage.clear();
sessionStorage.setItem(TAB_USER, name);
localStorage.setItem(BROWSER_USER, name);

// The server refuses a request that names another user than its cookie does. Gradio's events come through here too.
window.fetch = async (address, options) => {
  const headers = new Headers(options?.headers ?? address.headers);
  headers.set("X-Page-User", encodeURIComponent(name));
  const response = await plainFetch(address, { ...options, headers });
  if (response.status !== 401) return response;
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

function leaveIfReplaced() {
  if ((localStorage.getItem(BROWSER_USER) ?? name) !== name) leave();
}

/** The page that comes next empties the tab's storage, unless the same user's login has only run out. */
function leave() {
  if (isLeaving) return;
  isLeaving = true;
  document.documentElement.style.display = "none";
  location.reload();
}
