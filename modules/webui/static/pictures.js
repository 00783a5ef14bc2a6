// Opens a thumbnail's picture in a dialog. A thumbnail is a link, so the keyboard and "Open in new tab" work too.
import { create } from "./page.js";

export function enlargeOnClick(scope) {
  scope.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-picture]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    enlarge(link);
  });
}

function enlarge(link) {
  const picture = create("img", { src: link.href, alt: link.querySelector("img").alt });
  // Focusable, so that the keyboard can scroll it.
  const frame = create("div", { className: "frame", tabIndex: 0 }, picture);
  const size = create("button", { type: "button", className: "button", textContent: "Actual size", hidden: true });
  const close = create("button", { type: "button", className: "button", textContent: "Close", autofocus: true });
  const bar = create("div", { className: "toolbar" }, create("span", { className: "spacer" }, link.title), size, close);
  const dialog = document.body.appendChild(create("dialog", { className: "picture", ariaLabel: link.title }, bar, frame));
  picture.onload = () => (size.hidden = picture.width >= picture.naturalWidth);
  size.onclick = picture.onclick = () => {
    if (size.hidden) return;
    size.textContent = dialog.classList.toggle("is-actual") ? "Fit to window" : "Actual size";
    frame.focus();
  };
  dialog.onclick = ({ target }) => [dialog, frame, close].includes(target) && dialog.close();
  dialog.onclose = () => dialog.remove();
  dialog.showModal();
}
