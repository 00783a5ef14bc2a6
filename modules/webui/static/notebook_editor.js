// The Notebook's text box, over a backdrop that gives it its height and marks what the model wrote last.
const NEAR_END_PIXELS = 40;

export class NotebookEditor {
  isComposing = false; // True during IME composition, which any change to the text would break off.

  constructor(element, onEdit, onComposed) {
    this.element = element;
    this.box = element.querySelector("textarea");
    this.frame = element.querySelector(".sheet");
    this.backdrop = element.querySelector(".backdrop");
    this.limit = Number(this.box.dataset.limit);
    // Where the selection began. A diff cannot tell, since the new text may begin like the text that it replaces.
    let from = Infinity;
    this.box.addEventListener("beforeinput", () => (from = this.box.selectionStart));
    this.box.addEventListener("input", () => {
      onEdit(this.box.value, from, this.box.selectionEnd);
      from = Infinity;
    });
    this.box.addEventListener("compositionstart", () => (this.isComposing = true));
    this.box.addEventListener("compositionend", () => {
      this.isComposing = false;
      setTimeout(onComposed); // Some browsers report the edit only after this event.
    });
  }

  warn(text) {
    const notice = this.element.querySelector(".unsaved .notice");
    [notice.textContent, notice.parentElement.hidden] = [text, !text];
  }

  draw({ text, name, passage }) {
    this.element.querySelector(".too-long").hidden = text.length <= this.limit;
    this.element.querySelector(".prompt-name").textContent = name;
    const { start, end } = passage ?? { start: text.length, end: text.length };
    // The added space gives an empty last line its height.
    const parts = [text.slice(0, start), text.slice(start, end), `${text.slice(end)} `];
    parts.forEach((part, index) => {
      if (this.backdrop.children[index].textContent !== part) this.backdrop.children[index].textContent = part;
    });
    if (this.box.value !== text) this.box.value = text;
  }

  /** Replaces a range. The selection moves with its text, and the end stays in view unless the user scrolled away. */
  insert(text, [start, end], state) {
    const { box, frame } = this;
    const isAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < NEAR_END_PIXELS;
    const moved = (offset) => (offset >= end ? offset + text.length - (end - start) : Math.min(offset, start));
    const selection = [moved(box.selectionStart), moved(box.selectionEnd), box.selectionDirection];
    box.setRangeText(text, start, end);
    box.setSelectionRange(...selection);
    this.draw(state);
    if (isAtEnd) this.scrollToEnd();
  }

  scrollToEnd() {
    this.frame.scrollTop = this.frame.scrollHeight;
  }
}
