// CodeMirror in the place of the Grammar tab's text box. The hidden box still holds the value that Gradio sends and saves.
import * as cm from "./codemirror.min.js";
import { LANGUAGES } from "./grammar_languages.js";

// A diagnostic has only a start position. This matches the text to underline from there: an escape, a string, a JSON
// member, a character class, a repeat count or a name.
const UNDERLINED = /^(?:\\(?:[pPNux]\{[^}]*\}|.)|"(?:[^"\\]|\\.)*"?(?:\s*:\s*(?:"(?:[^"\\]|\\.)*"|[\w.-]+))?|\[(?:[^\]\\]|\\.)*\]|\{[\d, ]+\}|<[^>]+>|\(\?<?.|[\p{L}\p{M}\p{N}_%-]+|.)/u;

export class SourceEditor {
  #box; #view;
  #shared; // The text box's value when it was last in sync with the editor.
  #language;
  #colours = new cm.Compartment();

  constructor(block) {
    this.#box = block.querySelector("textarea");
    const hadFocus = document.activeElement === this.#box;
    this.#view = new cm.EditorView({ parent: block, state: this.#stateFromBox() });
    if (hadFocus) this.#select(this.#box.selectionStart, this.#box.selectionEnd);
  }

  /** Loads text that the server has put into the text box. That is a new document, so the undo history is reset. */
  followBox() {
    if (this.#box.value === this.#shared) return;
    this.#view.setState(this.#stateFromBox());
    this.#view.dispatch({ scrollIntoView: true });
  }

  showReport(language, diagnostics) {
    if (language !== this.#language) {
      this.#language = language;
      this.#view.dispatch({ effects: this.#colours.reconfigure(LANGUAGES.get(language) ?? []) });
    }
    const marks = diagnostics.map(([severity, message, line, column]) => {
      const from = this.#offsetOf(line, column);
      const rest = this.#view.state.sliceDoc(from, this.#view.state.doc.lineAt(from).to);
      return { severity, message, from, to: from + (rest.match(UNDERLINED)?.[0].length ?? 0) };
    });
    this.#view.dispatch(cm.setDiagnostics(this.#view.state, marks));
  }

  goTo(line, column) {
    this.#select(this.#offsetOf(line, column));
  }

  #select(anchor, head = anchor) {
    this.#view.dispatch({ selection: { anchor, head }, effects: cm.EditorView.scrollIntoView(head, { y: "center" }) });
    this.#view.focus();
  }

  /** The server counts characters, not UTF-16 units, and drops a byte order mark from anything but a regex. */
  #offsetOf(line, column) {
    const { doc } = this.#view.state;
    if (line > doc.lines) return doc.length;
    const { from, text } = doc.line(line);
    const hasMark = line === 1 && text.startsWith("\ufeff") && this.#language !== "regex";
    return from + [...text].slice(0, column - 1 + hasMark).join("").length;
  }

  #stateFromBox() {
    this.#shared = this.#box.value;
    const extensions = [
      cm.lintGutter(),
      cm.lineNumbers(),
      cm.history(),
      cm.bracketMatching(),
      cm.highlightSpecialChars(),
      cm.placeholder(this.#box.placeholder),
      cm.syntaxHighlighting(cm.classHighlighter),
      this.#colours.of(LANGUAGES.get(this.#language) ?? []),
      // Tab is not bound, so that it moves the focus on.
      cm.keymap.of([{ key: "Enter", run: cm.insertNewlineKeepIndent }, ...cm.standardKeymap, ...cm.historyKeymap, ...cm.searchKeymap]),
      cm.EditorView.contentAttributes.of({ "aria-label": "Grammar text", tabindex: "0" }),
      cm.EditorView.updateListener.of(({ docChanged }) => docChanged && this.#writeBox()),
    ];
    return cm.EditorState.create({ doc: this.#shared, extensions });
  }

  #writeBox() {
    // The server has just changed the box, and `followBox` is about to load it.
    if (this.#box.value !== this.#shared) return;
    this.#box.value = this.#view.state.doc.toString();
    this.#shared = this.#box.value;
    this.#box.dispatchEvent(new Event("input", { bubbles: true }));
  }
}
