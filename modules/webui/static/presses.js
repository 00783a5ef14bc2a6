// Makes a double click count once: a button is deaf until the server's answer to it is on the page. See presses.py.
const LOST_ANSWER_MS = 10_000;
const pressedAt = new Map();

/** Call it before adding other capturing listeners to `scope`, so that they miss the repeats too. */
export function guard(scope, selector) {
  const onClick = (event) => {
    const button = event.target.closest(selector);
    if (!button) return;
    // The second half of a double click may land on a button that has taken the place of the first.
    if (event.detail > 1 || event.timeStamp - pressedAt.get(button) < LOST_ANSWER_MS) {
      event.preventDefault();
      event.stopImmediatePropagation();
    } else if (!button.matches("[data-ask], [data-confirm]")) pressedAt.set(button, event.timeStamp);
  };
  scope.addEventListener("click", onClick, { capture: true });
}

/** Also for a script that keeps a click from the server. */
export function release() {
  pressedAt.clear();
}
