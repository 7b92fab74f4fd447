/** DOM helpers. Strings always become text nodes, so no outside text is parsed as HTML. */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children) element.append(child);
  return element;
}

/**
 * @param {string} id
 * @returns {HTMLElement}
 */
export function getElement(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`Element #${id} not found`);
  return element;
}

/**
 * Shows `text` in the element `id`, or hides the element if `text` is empty.
 * @param {string} id
 * @param {string | null} text
 */
export function showText(id, text) {
  Object.assign(getElement(id), { textContent: text, hidden: !text });
}

/**
 * A button that is disabled while `action` runs.
 * @param {string} label
 * @param {string} className
 * @param {(button: HTMLButtonElement) => unknown} action
 * @returns {HTMLButtonElement}
 */
export function createButton(label, className, action) {
  const button = createElement("button", { type: "button", className }, [label]);
  button.addEventListener("click", async () => {
    if (button.ariaDisabled) return;
    // `disabled` would move the keyboard focus away.
    button.ariaDisabled = "true";
    try {
      await action(button);
    } finally {
      button.ariaDisabled = null;
    }
  });
  return button;
}

/** @returns {boolean} */
export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** @type {{ time?: Intl.DateTimeFormat, dateTime?: Intl.DateTimeFormat }} Created on first use, which is slow. */
const formats = {};

/**
 * @param {number} milliseconds Since the Unix epoch.
 * @returns {string}
 */
export function formatTime(milliseconds) {
  const isToday = new Date(milliseconds).toDateString() === new Date().toDateString();
  const key = isToday ? "time" : "dateTime";
  formats[key] ??= new Intl.DateTimeFormat(undefined, {
    dateStyle: isToday ? undefined : "medium",
    timeStyle: "short",
  });
  return formats[key].format(milliseconds);
}

/** @returns {string} 16 random hexadecimal digits. `crypto.randomUUID` is missing on plain HTTP origins. */
export function generateKey() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
