// The dialog in which one record is corrected. Each change is sent at once, and the server answers with the whole row.
import { ask, post, toast } from "./page.js";
import { SourcePane } from "./review_source.js";

const MAX_UNDO_STEPS = 500;
const ADVICE = "Type a value, or select it in the text.";

export class RowDialog {
  #table;
  #dialog;
  #source;
  #fields;
  #position;
  #seen = "";
  #unsaved = []; // Edits that have not yet made a valid record.
  #undoSteps = [];
  #active; // The JSON pointer of the field that selected text is put into.
  #queue = Promise.resolve();
  #isRendering = false;

  constructor(table) {
    this.#table = table;
    const dialog = document.getElementById("review-dialog").content.firstElementChild.cloneNode(true);
    this.#dialog = document.body.appendChild(dialog);
    this.#source = new SourcePane(this.#find(".source"));
    this.#fields = this.#find(".fields");
    dialog.onclick = (event) => this.#click(event);
    // A button leaves the focus and the selection where they are.
    dialog.onmousedown = (event) => event.target.closest("[data-do]") && event.preventDefault();
    dialog.oncancel = (event) => {
      event.preventDefault();
      this.#command("close");
    };
    this.#fields.addEventListener("focusin", ({ target }) => this.#isRendering || this.#activate(target.closest(".field")));
    this.#fields.addEventListener("focusout", () => this.#isRendering || this.#saveTyped());
    // The listener is on the document, since after a click on the text nothing in the dialog has the focus.
    document.addEventListener("keydown", (event) => this.isOpen && !document.querySelector("dialog.question, dialog.picture") && this.#key(event));
    document.addEventListener("selectionchange", () => this.isOpen && this.#showSelection());
    addEventListener("beforeunload", (event) => this.isOpen && (this.#unsaved.length || this.#typed().length) && event.preventDefault());
  }

  get isOpen() {
    return this.#dialog.open;
  }

  /** `cell` is the JSON pointer of the table cell that was clicked. */
  open(position, cell) {
    this.#enqueue(() => this.#open(position, cell));
  }

  #find(selector) {
    return this.#dialog.querySelector(selector);
  }

  #field(pointer) {
    return [...this.#fields.querySelectorAll(".field")].find((field) => pointerOf(field) === pointer);
  }

  /** Steps run one at a time, since each needs the server's response to the one before. */
  #enqueue(step) {
    this.#queue = this.#queue.then(step).catch((error) => {
      const text = error instanceof TypeError ? "The server does not answer, so nothing was saved. Try again." : error.message;
      if (this.isOpen) this.#showProblem(text);
      else toast({ text, kind: "problem" });
    });
  }

  async #open(position, cell) {
    const answer = await post(`page/extract/records/${position}`, "{}");
    [this.#position, this.#unsaved, this.#active, this.#source.middles] = [position, [], undefined, {}];
    getSelection().removeAllRanges();
    this.#render(answer, true);
    if (!this.isOpen) this.#dialog.showModal();
    const fields = [...this.#fields.querySelectorAll(".field:has(textarea)")];
    const clicked = cell && fields.filter((field) => `${pointerOf(field)}/`.startsWith(`${JSON.parse(cell)}/`));
    const confidence = (field) => Number(field.dataset.confidence ?? 1);
    const [first] = (clicked?.length ? clicked : fields).sort((one, other) => confidence(one) - confidence(other));
    this.#fields.scrollTop = 0;
    this.#focus(first);
  }

  /** Focuses the field's text box, except on a touch screen, where the keyboard would cover the source text. */
  #focus(field) {
    const box = matchMedia("(pointer: coarse)").matches ? null : field?.querySelector("textarea");
    (box ?? this.#fields).focus();
    box?.select();
    field?.scrollIntoView({ block: "nearest" });
    this.#activate(field);
  }

  #activate(field) {
    if (!field?.querySelector("textarea")) return;
    const pointer = (this.#active = pointerOf(field));
    const reveal = () => this.#source.highlight(pointer)?.scrollIntoView({ block: "nearest" });
    const { column, start } = field.dataset;
    this.#markActive();
    if (this.#source.highlight(pointer) || !column) return reveal();
    this.#enqueue(async () => { // The value is in another part of a long text.
      if (this.#active !== pointer || this.#source.highlight(pointer)) return;
      this.#source.middles[JSON.parse(column)] = Number(start);
      await this.#send("show");
      this.#source.highlight(pointer)?.scrollIntoView({ block: "center" });
    });
  }

  #markActive() {
    this.#fields.querySelector(".field.active")?.classList.remove("active");
    this.#field(this.#active)?.classList.add("active");
  }

  #showSelection() {
    const hasSelection = this.#dialog.classList.toggle("has-selection", Boolean(this.#source.selection()));
    const name = this.#field(this.#active)?.querySelector("textarea")?.ariaLabel;
    if (hasSelection && name) this.#find(".advice").textContent = `Enter puts the selection into ${name}.`;
    else if (this.#find(".advice").textContent.startsWith("Enter")) this.#find(".advice").textContent = ADVICE;
    this.#source.applyPending();
  }

  #showProblem(text) {
    Object.assign(this.#find(".problem-note"), { textContent: text, hidden: !text });
  }

  #click({ target, detail }) {
    const [button, mark] = [target.closest("[data-do]"), target.closest("[data-pointers]")];
    // The second click of a double click would hit the next row or item.
    if (detail > 1 && button?.matches("[data-do=accept], [data-do=add], [data-do=remove]")) return;
    if (button) this.#command(button.dataset.do, button);
    else if (mark && !this.#source.selection()) {
      // Repeated clicks cycle through overlapping values. The focus is not moved, so a double click still selects.
      const pointers = JSON.parse(mark.dataset.pointers);
      const field = this.#field(pointers[(pointers.indexOf(this.#active) + 1) % pointers.length]);
      this.#activate(field);
      field?.scrollIntoView({ block: "nearest" });
    }
  }

  #key(event) {
    const { key, target, altKey, shiftKey } = event;
    const isCommand = event.ctrlKey || event.metaKey;
    const isTyping = target.matches("textarea") && target.value !== target.saved;
    if (event.isComposing) return;
    if (key === "Enter" && isCommand) event.repeat || this.#command("accept");
    else if (key === "Enter" && this.#source.selection()) this.#command("quote", this.#field(this.#active));
    else if (key === "Enter" && !shiftKey && target.matches("textarea")) this.#command("save", target);
    else if (altKey && (key === "ArrowDown" || key === "ArrowUp")) this.#command(key === "ArrowUp" ? "previous" : "next");
    else if (isCommand && !shiftKey && key.toLowerCase() === "z" && !isTyping) this.#command("undo");
    else if (key === "Escape" && isTyping) target.value = target.saved;
    else if (key === "Escape") this.#command("close");
    else return;
    event.preventDefault();
  }

  #command(name, element) {
    const field = element?.closest(".field");
    const steps = field && JSON.parse(field.dataset.steps);
    const selection = this.#source.selection();
    const box = field?.querySelector("textarea");
    if (box && name !== "save") box.value = box.saved; // The button's value replaces what was typed.
    if (name === "accept") return this.#accept();
    this.#saveTyped();
    const position = this.#position;
    const edit = (change, pointerToFocus) => this.#enqueue(async () => {
      if (position !== this.#position) return;
      await this.#send("edit", [{ steps, ...change }]);
      if (pointerToFocus !== undefined) this.#focus(this.#firstBox(pointerToFocus));
    });
    const commands = {
      save: () => field.matches(".new-value") && this.#enqueue(() => this.#focus(this.#nextNewItem(steps))),
      add: () => edit({ action: "add" }, pointerOf(field)),
      remove: () => {
        this.#fields.ariaBusy = "true"; // Blocks clicks until the later items are renumbered.
        edit({ action: "remove" });
        this.#enqueue(() => (this.#fields.ariaBusy = null));
      },
      choose: () => edit({ action: "write", text: element.value }),
      quote: () => {
        if (!field || !selection) return;
        getSelection().removeAllRanges();
        edit({ action: "quote", ...selection }, pointerOf(field));
      },
      earlier: () => this.#moveExcerpt(element, -1),
      later: () => this.#moveExcerpt(element, 1),
      undo: () => this.#enqueue(() => this.#undo()),
      revert: () => this.#enqueue(() => this.#restore(null, true)),
      previous: () => this.#enqueue(async () => (await this.#mayLeave()) && this.#move(-1)),
      next: () => this.#enqueue(async () => (await this.#mayLeave()) && this.#move(1)),
      close: () => this.#enqueue(async () => (await this.#mayLeave()) && this.#close()),
    };
    commands[name]();
  }

  #firstBox(pointer) {
    return [...this.#fields.querySelectorAll(".field:has(textarea)")].find((field) => `${pointerOf(field)}/`.startsWith(`${pointer}/`));
  }

  #nextNewItem(steps) {
    const isOfList = (field) => String(JSON.parse(field.dataset.steps).slice(0, -1)) === String(steps.slice(0, -1));
    return [...this.#fields.querySelectorAll(".new-value")].find(isOfList);
  }

  #moveExcerpt(button, direction) {
    this.#source.moveExcerpt(button.closest(".excerpt"), direction);
    getSelection().removeAllRanges();
    this.#enqueue(async () => {
      await this.#send("show");
      this.#find(".source").scrollTop = direction > 0 ? 0 : this.#find(".source").scrollHeight;
    });
  }

  #typed() {
    return [...this.#fields.querySelectorAll("textarea")].filter((box) => box.value !== box.saved);
  }

  #takeTyped() {
    return this.#typed().map((box) => {
      box.saved = box.value;
      return { action: "write", steps: JSON.parse(box.closest(".field").dataset.steps), text: box.value };
    });
  }

  #saveTyped() {
    const [edits, position] = [this.#takeTyped(), this.#position];
    if (edits.length) this.#enqueue(() => position === this.#position && this.#send("edit", edits));
  }

  /** A row is accepted only if it was on the screen when the key was pressed. */
  #accept() {
    const [edits, position] = [this.#takeTyped(), this.#position];
    this.#enqueue(async () => {
      if (this.isOpen && position === this.#position && (await this.#send("accept", edits)) === "saved") await this.#move(1);
    });
  }

  async #send(action, newEdits = [], more = {}) {
    const edits = [...this.#unsaved, ...newEdits];
    const body = { action, edits, seen: this.#seen, middles: this.#source.middles, ...more };
    const answer = await post(`page/extract/records/${this.#position}`, JSON.stringify(body)).catch((error) => {
      // Marks the typed text as unsaved again, so that it is not lost.
      for (const box of this.#fields.querySelectorAll("textarea")) box.saved = box.rendered;
      throw error;
    });
    if (answer.outcome !== "shown") this.#unsaved = answer.outcome === "invalid" ? edits : [];
    if (answer.outcome === "saved") {
      if (!more.isUndo) this.#undoSteps.push({ position: this.#position, version: answer.versionBefore, seen: answer.seen, place: this.#table.place });
      this.#undoSteps.splice(0, this.#undoSteps.length - MAX_UNDO_STEPS);
      this.#table.load();
    }
    this.#render(answer, false);
    return answer.outcome;
  }

  #restore(version, canBeUndone, seen = this.#seen) {
    this.#unsaved = [];
    return this.#send("restore", [], { version, seen, isUndo: !canBeUndone });
  }

  async #undo() {
    if (this.#unsaved.pop()) return this.#send(this.#unsaved.length ? "edit" : "show");
    const step = this.#undoSteps.at(-1);
    if (!step) return;
    if (step.position !== this.#position) {
      await this.#table.load(step.place);
      await this.#open(step.position);
    }
    await this.#restore(step.version, false, step.seen);
    this.#undoSteps.pop();
    this.#showUndo();
  }

  async #mayLeave() {
    const hasUnsaved = this.#unsaved.length || this.#typed().length;
    return !hasUnsaved || (await ask("This row has changes that could not be saved. Leave it, and lose them?", null)) !== null;
  }

  async #move(step) {
    const position = await this.#table.neighbour(this.#position, step);
    if (position !== undefined) return this.#open(position);
    if (step < 0) return;
    this.#close();
    toast({ text: "That was the last row.", kind: "note" });
  }

  #close() {
    this.#unsaved = [];
    this.#isRendering = true; // The focusout handler must not save edits that the user chose to discard.
    this.#dialog.close();
    this.#isRendering = false;
    this.#table.focusRow(this.#position);
  }

  #showUndo() {
    this.#find("[data-do=undo]").disabled = !this.#unsaved.length && !this.#undoSteps.length;
  }

  #render({ title, source, fields, seen, problem, outcome, isDoubtful, canRevert }, isNewRow) {
    const at = this.#table.positions.indexOf(this.#position);
    const place = [this.#table.start + at + 1, this.#table.total].map((number) => number.toLocaleString("en"));
    const saved = isDoubtful ? "Saved. Accept the row to make it an example." : "Saved.";
    this.#seen = seen;
    this.#find("h2").innerHTML = title;
    this.#find(".place").textContent = at < 0 ? "" : place.join(" of ");
    this.#find(".advice").textContent = outcome === "saved" ? saved : source.includes('class="excerpt"') ? ADVICE : "";
    this.#find("[data-do=previous]").disabled = this.#table.start + at === 0;
    this.#find("[data-do=revert]").hidden = !canRevert;
    this.#showUndo();
    this.#showProblem(problem);
    this.#source.show(source, isNewRow);
    this.#replaceFields(fields, isNewRow);
    this.#showSelection();
  }

  /** Keeps typed text and the focus, since the user may have moved to another field during the request. */
  #replaceFields(html, isNewRow) {
    const pointerAt = (box) => pointerOf(box.closest(".field"));
    const focused = !isNewRow && this.#fields.contains(document.activeElement) ? document.activeElement : null;
    const typed = isNewRow ? [] : this.#typed();
    this.#isRendering = true;
    this.#fields.innerHTML = html;
    for (const box of this.#fields.querySelectorAll("textarea")) box.saved = box.rendered = box.value;
    for (const old of typed) {
      const box = this.#field(pointerAt(old))?.querySelector("textarea");
      if (box) box.value = old.value;
    }
    const control = focused?.closest(".field") && this.#field(pointerAt(focused))?.querySelector(focused.tagName);
    if (focused) (control ?? this.#fields).focus({ preventScroll: true });
    if (control?.matches("textarea")) {
      if (control.value === focused.value) control.setSelectionRange(focused.selectionStart, focused.selectionEnd);
      else control.select();
    }
    this.#isRendering = false;
    this.#markActive();
  }
}

function pointerOf(field) {
  return JSON.parse(field.dataset.pointer);
}
