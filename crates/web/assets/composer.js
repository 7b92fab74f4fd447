/** The input form: text, attached files, the quoted message and the command menu. */

import { describeError } from "./api.js";
import { createButton, createElement, getElement, isTouchScreen, showText } from "./dom.js";

/** @import { Quote } from "./types.js" */
/** @typedef {(text: string, files: File[], quote: Quote | null) => Promise<void>} SendMessage */

/** The server's limit. */
const MAX_FILES = 10;

export class Composer {
  /** @type {File[]} */
  #files = [];
  /** @type {Quote | null} */
  #quote = null;
  #selectedIndex = 0;
  #input = /** @type {HTMLTextAreaElement} */ (getElement("input"));
  #menu = getElement("commands");
  #commands;
  #maxFileSize;

  /**
   * @param {{ name: string, description: string }[]} commands
   * @param {number} maxFileSize In bytes.
   * @param {SendMessage} send
   */
  constructor(commands, maxFileSize, send) {
    this.#commands = commands;
    this.#maxFileSize = maxFileSize;
    const form = /** @type {HTMLFormElement} */ (getElement("composer"));
    const fileInput = /** @type {HTMLInputElement} */ (getElement("file-input"));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      void this.#submitMessage(send);
    });
    this.#input.addEventListener("input", () => this.#renderMenu(0));
    this.#input.addEventListener("keydown", (event) => this.#handleKey(event, form));
    this.#input.addEventListener("paste", (event) => this.#addFiles(event.clipboardData?.files));
    getElement("cancel-reply").addEventListener("click", () => {
      this.setQuote(null);
      this.#input.focus();
    });
    getElement("attach").addEventListener("click", () => fileInput.click());
    fileInput.addEventListener("change", () => {
      this.#addFiles(fileInput.files);
      fileInput.value = "";
    });
    document.addEventListener("dragover", (event) => event.preventDefault());
    document.addEventListener("drop", (event) => {
      if (event.dataTransfer?.files.length) event.preventDefault();
      this.#addFiles(event.dataTransfer?.files);
    });
  }

  /** @param {Quote | null} quote The message that the next one replies to. */
  setQuote(quote) {
    this.#quote = quote;
    getElement("reply-excerpt").textContent = quote && `Replying to: ${quote.excerpt}`;
    getElement("reply-target").hidden = !quote;
  }

  /** @param {SendMessage} send */
  async #submitMessage(send) {
    const [text, files, quote] = [this.#input.value, this.#files, this.#quote];
    if (!text.trim() && files.length === 0) return;
    this.#setContent("", []);
    this.setQuote(null);
    try {
      await send(text, files, quote);
      showText("composer-error", null);
    } catch (error) {
      this.#setContent(text, files);
      this.setQuote(quote);
      showText("composer-error", `Failed to save the message in this browser: ${describeError(error)}`);
    }
  }

  /**
   * @param {KeyboardEvent} event
   * @param {HTMLFormElement} form
   */
  #handleKey(event, form) {
    if (event.isComposing || event.shiftKey) return;
    const matches = this.#menu.hidden ? [] : this.#findCommands();
    const selected = matches[this.#selectedIndex];
    // A touch keyboard has no Shift+Enter, so there Enter inserts a line break.
    const sendsOnEnter = !isTouchScreen();
    if (selected && (event.key === "ArrowDown" || event.key === "ArrowUp")) {
      this.#renderMenu((this.#selectedIndex + (event.key === "ArrowDown" ? 1 : matches.length - 1)) % matches.length);
    } else if (selected && event.key === "Escape") {
      this.#menu.hidden = true;
      this.#input.removeAttribute("aria-activedescendant");
    } else if (this.#quote && event.key === "Escape") {
      this.setQuote(null);
    } else if (selected && ["Enter", "Tab"].includes(event.key) && this.#input.value !== `/${selected.name}`) {
      this.#setContent(`/${selected.name} `, this.#files);
    } else if (event.key === "Enter" && sendsOnEnter) {
      form.requestSubmit();
    } else {
      return;
    }
    event.preventDefault();
  }

  /** @returns {{ name: string, description: string }[]} */
  #findCommands() {
    const text = this.#input.value.toLowerCase();
    return text ? this.#commands.filter(({ name }) => `/${name}`.startsWith(text)) : [];
  }

  /** @param {number} selectedIndex */
  #renderMenu(selectedIndex) {
    this.#selectedIndex = selectedIndex;
    const options = this.#findCommands().map(({ name, description }, index) => {
      const onclick = () => this.#setContent(`/${name} `, this.#files);
      const properties = {
        id: `command-${name}`,
        role: "option",
        ariaSelected: String(index === selectedIndex),
        onclick,
      };
      return createElement("li", properties, [
        `/${name} `,
        createElement("span", { className: "muted" }, [description]),
      ]);
    });
    this.#menu.replaceChildren(...options);
    this.#menu.hidden = options.length === 0;
    this.#input.setAttribute("aria-activedescendant", options[selectedIndex]?.id ?? "");
    options[selectedIndex]?.scrollIntoView({ block: "nearest" });
  }

  /** @param {FileList | null | undefined} fileList */
  #addFiles(fileList) {
    const files = [...this.#files, ...(fileList ?? [])];
    const totalSize = files.reduce((sum, file) => sum + file.size, 0);
    const isOverLimit = files.length > MAX_FILES || totalSize > this.#maxFileSize;
    const limit = `A message can have at most ${MAX_FILES} files, of ${this.#maxFileSize / 2 ** 20} MiB in total.`;
    showText("composer-error", isOverLimit ? limit : null);
    if (!isOverLimit && fileList?.length) this.#setContent(this.#input.value, files);
  }

  /**
   * @param {string} text
   * @param {File[]} files
   */
  #setContent(text, files) {
    this.#input.value = text;
    this.#files = files;
    const buttons = files.map((file, index) => {
      const removeFile = () => this.#setContent(this.#input.value, files.toSpliced(index, 1));
      return Object.assign(createButton(`${file.name} ×`, "small", removeFile), { ariaLabel: `Remove ${file.name}` });
    });
    getElement("attachments").replaceChildren(...buttons);
    this.#renderMenu(0);
    this.#input.focus();
  }
}
