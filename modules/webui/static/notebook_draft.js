// Saves the Notebook's text: at once in sessionStorage, to survive a reload, and soon after on the server.
import { post, toast } from "./page.js";
import { pageUser, readCopy, writeCopy } from "./window_copy.js";

const ADDRESS = "page/notebook/draft";
const COPY = "notebook";
const MAX_REPLACED = 50; // The server's MAX_DRAFTS.
const SAVE_MS = 400;

export class DraftSaver {
  #window = Date.now();
  #numChanges = 0;
  #basis = null; // The draft's version at page load, which tells the server what it may overwrite.
  #unsent = null;
  #replaced = []; // Texts that were replaced in the editor, kept until the server has saved them.
  #isSending = false;
  #user;

  /** `onProblem` gets a message, or "" when all is well again. */
  constructor({ onProblem, onSetAside }) {
    Object.assign(this, { onProblem, onSetAside });
    addEventListener("gramarye:online", () => this.#sendSoon());
    addEventListener("beforeunload", (event) => this.#unsent && event.preventDefault());
  }

  /** This window's own text if it has one, or else the server's. */
  async restore() {
    this.#user = await pageUser;
    const own = readCopy(this.#user, COPY);
    this.#replaced = own?.replaced ?? [];
    const answer = await fetch(ADDRESS).then((response) => response.json()).catch((error) => ({ error }));
    if (answer.error) this.onProblem(`The last text could not be read. ${answer.error.message}`);
    const saved = answer.draft;
    this.#basis = (own ?? saved)?.stamp ?? null;
    if (own?.isUnsent) this.keep(own);
    return own ?? saved;
  }

  /** Queues a replaced text, which is sent with the next save. */
  setAside({ text, name }) {
    this.#replaced = [...this.#replaced.slice(1 - MAX_REPLACED), { text: text.toWellFormed(), name }];
  }

  keep({ text, name, passage }) {
    // The server refuses half of a surrogate pair.
    this.#unsent = { text: text.toWellFormed(), name, passage, stamp: [this.#window, ++this.#numChanges] };
    writeCopy(this.#user, COPY, { ...this.#unsent, isUnsent: true, replaced: this.#replaced });
    this.#sendSoon();
  }

  async #sendSoon() {
    if (this.#isSending || !this.#unsent) return;
    this.#isSending = true;
    await new Promise((resolve) => setTimeout(resolve, SAVE_MS));
    const draft = this.#unsent;
    await this.#send(draft).then(
      () => this.onProblem(""),
      (error) => this.onProblem(`The text is only in this window so far, so keep it open. ${error.message}`),
    );
    this.#isSending = false;
    if (this.#unsent !== draft) this.#sendSoon();
  }

  async #send(draft) {
    if (document.body.dataset.model === "offline") throw new Error("The server does not answer.");
    const change = { draft, basis: this.#basis, replaced: this.#replaced };
    const { isSetAside, isDisplaced } = await post(ADDRESS, JSON.stringify(change));
    this.#replaced = this.#replaced.filter((each) => !change.replaced.includes(each));
    if (this.#unsent === draft) {
      this.#unsent = null;
      writeCopy(this.#user, COPY, draft);
    }
    if (isDisplaced) toast({ text: "Another window had another text here. It is among the unsaved drafts.", kind: "note" });
    if (isSetAside || isDisplaced) this.onSetAside();
  }
}
