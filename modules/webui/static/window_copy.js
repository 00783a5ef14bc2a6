// This window's own copy of what is being written, which survives a reload. Each user has a separate copy.
// gr.BrowserState would not do: all windows share it.
let onIdentified;
const restored = new Set();

/** Resolves to the user for whom the page was loaded. */
export const pageUser = new Promise((resolve) => (onIdentified = resolve));

export function identify(user) {
  onIdentified(user);
}

const keyOf = (user, name) => `gramarye-${name}:${user}`;

export function readCopy(user, name) {
  return JSON.parse(sessionStorage.getItem(keyOf(user, name)));
}

export function writeCopy(user, name, value) {
  try {
    sessionStorage.setItem(keyOf(user, name), JSON.stringify(value));
  } catch { // The storage is full. Remove the stale copy, or a reload would prefer it to the server's.
    sessionStorage.removeItem(keyOf(user, name));
  }
}

/** `store` and `restore` keep the values of Gradio controls. See `keep_window_copy` in events.py. */
export function store(name, user, ...values) {
  if (restored.has(name)) writeCopy(user[0], name, values);
}

export function restore(name, user, ...values) {
  const own = user && !restored.has(name) && readCopy(user[0], name);
  if (user) restored.add(name);
  const updates = own || values.map(() => ({ __type__: "update" }));
  return updates.length === 1 ? updates[0] : updates;
}
