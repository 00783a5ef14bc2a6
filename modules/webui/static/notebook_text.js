// The Notebook's text, the passage that the model wrote last, and their history. It knows nothing of the page.
// A passage is { match, start, end, is_open }: the grammar's match began at `match`, and is incomplete if `is_open`.
const MAX_UNDO_STEPS = 100;
const TYPING_PAUSE_MS = 1000;

export class NotebookText {
  text = "";
  name = "";
  passage = null;
  target = null; // The passage that the running reply writes to. Edits move its offsets too.
  past = [];
  future = [];
  #typedAt = -Infinity;

  get state() {
    return { text: this.text, name: this.name, passage: this.passage && { ...this.passage } };
  }

  set state({ text, name, passage }) {
    Object.assign(this, { text, name, passage: passage ?? null });
  }

  /** The offset where the incomplete grammar match began, or else where a new one would begin. */
  get openMatch() {
    return this.passage?.is_open ? this.passage.match : this.text.length;
  }

  /** An empty passage at the end of the text. */
  atEnd(match = this.text.length) {
    return { match, start: this.text.length, end: this.text.length, is_open: false };
  }

  replace(state) {
    this.#beginStep();
    this.state = state;
  }

  /** Appends one token, as if the model had written it. */
  append(text, isMatch) {
    this.target = { ...this.atEnd(this.openMatch), is_open: isMatch };
    this.write(text, false);
    this.target = null;
  }

  undo() {
    this.#travel(this.past, this.future);
  }

  redo() {
    this.#travel(this.future, this.past);
  }

  /** Records the user's edit. The changed range begins at or before `from`, and ends at `caret`. */
  type(text, from, caret) {
    const old = this.text;
    let [start, kept] = [0, 0];
    while (kept < Math.min(old.length, text.length - caret) && old.at(-1 - kept) === text.at(-1 - kept)) kept++;
    while (start < Math.min(from, old.length - kept, text.length - kept) && old[start] === text[start]) start++;
    const [end, growth] = [old.length - kept, text.length - old.length];
    const isKeystroke = end - start <= 2 && Math.abs(growth) <= 2;
    if (!isKeystroke || performance.now() - this.#typedAt > TYPING_PAUSE_MS) this.#beginStep();
    if (isKeystroke) this.#typedAt = performance.now();
    this.text = text;
    if (this.passage && start < this.passage.match && end >= this.passage.end) this.passage = null;
    for (const passage of new Set([this.passage, this.target])) {
      if (passage) follow(passage, start, end, growth);
    }
  }

  /** Puts the model's text in place of `target`, or with `isMore` at its end. Returns the range that it replaced. */
  write(text, isMore) {
    if (!isMore) this.#beginStep();
    const passage = (this.passage = this.target);
    const [start, end] = [isMore ? passage.end : passage.start, passage.end];
    this.text = this.text.slice(0, start) + text + this.text.slice(end);
    passage.end = start + text.length;
    return [start, end];
  }

  #beginStep() {
    this.past = [...this.past.slice(1 - MAX_UNDO_STEPS), this.state];
    this.future = [];
    this.#typedAt = -Infinity;
  }

  #travel(from, to) {
    to.push(this.state);
    this.state = from.pop();
    this.#typedAt = -Infinity;
  }
}

/**
 * Moves a passage's offsets after an edit. Typed text is never part of a passage, so an edit inside one keeps only the
 * part after the edit or, if there is none, the part before.
 */
function follow(passage, start, end, growth) {
  const isTypedBefore = start === end && start < passage.end;
  const isTypedInto = end + growth > start && start < passage.end && end > passage.start;
  const hasRest = end < passage.end;
  for (const edge of ["match", "start", "end"]) {
    const offset = passage[edge];
    if (offset > start || (offset === start && isTypedBefore)) passage[edge] = offset >= end ? offset + growth : start;
  }
  if (isTypedInto && hasRest) passage.start = end + growth;
  else if (isTypedInto) passage.end = start;
}
