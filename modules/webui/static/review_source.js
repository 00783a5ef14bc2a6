// The source pane of the review: its picture, its marks, and the text that the user selects in it.
import { create } from "./page.js";
import { enlargeOnClick } from "./pictures.js";

export class SourcePane {
  middles = {}; // For each long cell, the offset at the centre of the excerpt that is shown.
  #element;
  #shown = "";
  #waiting = null;
  #isPressed = false;
  #active;

  constructor(element) {
    this.#element = element;
    enlargeOnClick(element);
    element.addEventListener("error", ({ target }) => explainMissing(target), { capture: true });
    element.addEventListener("pointerdown", () => (this.#isPressed = true));
    for (const type of ["pointerup", "pointercancel"]) {
      addEventListener(type, () => {
        this.#isPressed = false;
        setTimeout(() => this.applyPending()); // Waits for the click event, whose target must still exist.
      });
    }
  }

  /** The update is deferred while the user is selecting, since replacing the text would drop the selection. */
  show(html, isNewRow) {
    this.#waiting = html;
    if (isNewRow) {
      this.#replace();
      this.#element.scrollTop = 0;
    } else this.applyPending();
  }

  applyPending() {
    if (this.#waiting !== null && !this.#isPressed && !this.selection()) this.#replace();
  }

  /** The selection within one cell, in code points as the server counts them. */
  selection() {
    const selection = getSelection();
    if (!selection.rangeCount || selection.isCollapsed) return null;
    const range = selection.getRangeAt(0);
    const text = [...this.#element.querySelectorAll(".text")].find((text) => range.intersectsNode(text));
    if (!text) return null;
    const excerpt = text.closest(".excerpt").dataset;
    const offsetOf = (node, offset, outside) => {
      if (!text.contains(node)) return Number(outside); // A drag or a triple click can pass the text's edge.
      const before = new Range();
      before.setStart(text, 0);
      before.setEnd(node, offset);
      return Number(excerpt.start) + [...before.toString()].length;
    };
    const start = offsetOf(range.startContainer, range.startOffset, excerpt.start);
    const end = offsetOf(range.endContainer, range.endOffset, excerpt.end);
    return start < end ? { column: JSON.parse(excerpt.column), start, end } : null;
  }

  /** Highlights the value's marks. Returns the first one, if any is in the excerpt that is shown. */
  highlight(pointer) {
    this.#active = pointer;
    const marks = [...this.#element.querySelectorAll("[data-pointers]")];
    return marks.filter((mark) => mark.classList.toggle("active", JSON.parse(mark.dataset.pointers).includes(pointer)))[0];
  }

  /** Moves a long cell's excerpt by most of its length, so that a value at the edge is seen whole. */
  moveExcerpt(excerpt, direction) {
    const [start, end] = [excerpt.dataset.start, excerpt.dataset.end].map(Number);
    const middle = (start + end) / 2 + direction * 0.95 * (end - start);
    this.middles[JSON.parse(excerpt.dataset.column)] = Math.max(0, Math.round(middle));
  }

  #replace() {
    if (this.#shown !== this.#waiting) this.#element.innerHTML = this.#shown = this.#waiting;
    this.#waiting = null;
    this.highlight(this.#active);
  }
}

/** An <img> error gives no reason, so this fetches the URL again to get the server's message. */
async function explainMissing(image) {
  const answer = await fetch(image.src).then((response) => response.json()).catch(() => null);
  const textContent = answer?.error?.message ?? "The picture did not arrive. Reload the page.";
  image.closest("a").replaceWith(create("div", { className: "notice warning", role: "note", textContent }));
}
