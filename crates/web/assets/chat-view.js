/** The messages of the selected conversation. It renders the newest page, and earlier pages on request. */

import { callApi, describeError } from "./api.js";
import { createElement, getElement, isTouchScreen, showText } from "./dom.js";
import { describeMessage, renderDraft, renderMessage } from "./message.js";

/** @import { DraftQueue } from "./drafts.js" */
/** @import { Message, Quote } from "./types.js" */

/** The server's page size. */
const PAGE_SIZE = 50;
/** While the view follows new messages, it drops older ones beyond this count. */
const MAX_RENDERED = 300;
const MAX_ANNOUNCEMENTS = 5;
const STATE_POLL_INTERVAL_MS = 1500;
const PENDING_STATES = new Set(["queued", "sent", "seen"]);

export class ChatView {
  /** @type {string | null} */
  conversation = null;
  /** @type {Map<number, { message: Message, element: HTMLElement }>} */
  #entries = new Map();
  /** @type {Map<number, { message: Message, element: HTMLElement }>} Messages with buttons in the main conversation. */
  #prompts = new Map();
  /** @type {HTMLElement[]} */
  #draftElements = [];
  /** @type {Record<number, string>} */
  #states = {};
  #stateTimer = 0;
  #isLoading = false;
  /** Whether the view stays at the newest message when the content or the window changes its size. */
  #isFollowing = true;
  #queue;
  #startReply;
  #list = getElement("messages");
  #scroller = getElement("scroller");

  /**
   * @param {DraftQueue} queue
   * @param {(quote: Quote) => void} startReply
   */
  constructor(queue, startReply) {
    this.#queue = queue;
    this.#startReply = startReply;
    getElement("load-older").addEventListener("click", () => this.#loadPage(Math.min(...this.#entries.keys())));
    let previousTop = 0;
    this.#scroller.addEventListener("scroll", () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      // Only an upward scroll stops following: the content may have grown since `scrollToEnd`.
      this.#isFollowing =
        scrollHeight - scrollTop - clientHeight < 80 || (this.#isFollowing && scrollTop >= previousTop);
      previousTop = scrollTop;
    });
    const observer = new ResizeObserver(() => this.#isFollowing && this.scrollToEnd());
    for (const element of [this.#scroller, ...this.#scroller.children]) observer.observe(element);
  }

  /**
   * @param {string} conversation
   * @param {Message[] | null} newestPage Loaded from the server if it is null.
   */
  async showConversation(conversation, newestPage) {
    this.conversation = conversation;
    this.#isFollowing = true;
    this.#entries.clear();
    this.#list.replaceChildren();
    // Otherwise `applyMessages` would skip the changes that arrive while the page loads.
    getElement("load-older").hidden = true;
    if (newestPage) this.#renderPage(newestPage);
    else await this.#loadPage();
  }

  /** After a reconnection: refreshes the delivery states, and loads the page again if the last attempt failed. */
  async resumeLoading() {
    this.#scheduleStateRefresh(0);
    if (this.#isLoading) await this.#loadPage();
  }

  /** @param {Message[]} messages New or changed, in any conversation. */
  applyMessages(messages) {
    const oldestId = getElement("load-older").hidden ? 0 : Math.min(...this.#entries.keys());
    for (const message of messages) {
      const isNew = !this.#entries.has(message.id) && !this.#prompts.has(message.id);
      this.#updatePrompt(message);
      if (message.conversation === this.conversation && message.id >= oldestId) this.#upsertMessage(message);
      if (isNew && message.client_key === null) this.#announceMessage(message.id);
    }
    if (this.#isFollowing) this.#dropOldestMessages();
    this.#renderFooter();
    if (messages.length > 0) this.#scheduleStateRefresh(100);
  }

  scrollToEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** @param {number} [beforeId] */
  async #loadPage(beforeId) {
    const conversation = this.conversation;
    this.#isLoading = true;
    this.#list.ariaBusy = "true";
    this.#renderFooter();
    try {
      /** @type {Message[]} */
      const page = await callApi(`messages?conversation=${conversation}${beforeId ? `&before=${beforeId}` : ""}`);
      if (conversation === this.conversation) this.#renderPage(page);
    } catch (error) {
      showText("connection", `Failed to load messages: ${describeError(error)}`);
    }
  }

  /** @param {Message[]} page Inserted without moving the messages that are in view. */
  #renderPage(page) {
    const distanceFromEnd = this.#isFollowing ? 0 : this.#scroller.scrollHeight - this.#scroller.scrollTop;
    for (const message of page) this.#upsertMessage(message);
    const [button, isLastPage] = [getElement("load-older"), page.length < PAGE_SIZE];
    if (isLastPage && button === document.activeElement) this.#scroller.focus({ preventScroll: true });
    button.hidden = isLastPage;
    this.#isLoading = false;
    this.#list.ariaBusy = null;
    this.#renderFooter();
    this.#scroller.scrollTop = this.#scroller.scrollHeight - distanceFromEnd;
    this.#scheduleStateRefresh(0);
  }

  /** @param {Message} message */
  #upsertMessage(message) {
    const previous = this.#entries.get(message.id);
    if (previous && previous.message.revision >= message.revision) return;
    const element = renderMessage(message, this.#startReply);
    if (previous) {
      replaceKeepingFocus(previous.element, element);
    } else {
      const nextId = Math.min(...this.#entries.keys().filter((id) => id > message.id));
      this.#list.insertBefore(element, this.#entries.get(nextId)?.element ?? null);
    }
    this.#entries.set(message.id, { message, element });
    this.#renderState(message.id);
  }

  /**
   * Approvals go to the main conversation, so the others show its open prompts too.
   * @param {Message} message
   */
  #updatePrompt(message) {
    const previous = this.#prompts.get(message.id);
    if (message.conversation === "" && message.buttons.length > 1) {
      const element = renderMessage(message, this.#startReply);
      if (previous) replaceKeepingFocus(previous.element, element);
      else getElement("prompts").append(element);
      this.#prompts.set(message.id, { message, element });
    } else if (previous) {
      replaceKeepingFocus(previous.element, null);
      this.#prompts.delete(message.id);
    }
  }

  /**
   * The list is not a live region: a screen reader would read each loaded page, and each edit of a streamed answer.
   * @param {number} id
   */
  #announceMessage(id) {
    const entry = this.#entries.get(id) ?? this.#prompts.get(id);
    if (!entry) return;
    const log = getElement("announcements");
    log.append(createElement("p", {}, [describeMessage(entry.message)]));
    if (log.childElementCount > MAX_ANNOUNCEMENTS) log.firstChild?.remove();
  }

  #dropOldestMessages() {
    const ids = [...this.#entries.keys()].toSorted((a, b) => a - b);
    for (const id of ids.slice(0, -MAX_RENDERED)) {
      this.#entries.get(id)?.element.remove();
      this.#entries.delete(id);
      getElement("load-older").hidden = false;
    }
  }

  /** Renders what follows the stored messages: drafts, prompts and the typing indicator. */
  #renderFooter() {
    const messages = [...this.#entries.values()].map(({ message }) => message);
    const storedKeys = new Set(messages.map((message) => message.client_key));
    const drafts = this.#queue.drafts.filter(
      (draft) => draft.conversation === this.conversation && (draft.error || !storedKeys.has(draft.key)),
    );
    for (const element of this.#draftElements) element.remove();
    this.#draftElements = drafts.map((draft) => renderDraft(draft, () => this.#queue.removeDraft(draft)));
    this.#list.after(...this.#draftElements);
    getElement("prompts").hidden = this.conversation === "";
    const [typing, typingText] = [
      getElement("typing"),
      messages.some(({ is_working }) => is_working) ? "Working…" : "",
    ];
    if (typing.textContent !== typingText) typing.textContent = typingText;
    getElement("loading").hidden = !this.#isLoading || messages.length > 0;
    getElement("empty").hidden = this.#isLoading || messages.length + drafts.length > 0;
  }

  /** @param {number} delay In milliseconds. */
  #scheduleStateRefresh(delay) {
    clearTimeout(this.#stateTimer);
    this.#stateTimer = setTimeout(async () => {
      this.#states = await callApi(`states?conversation=${this.conversation}`).catch(() => this.#states);
      for (const id of this.#entries.keys()) this.#renderState(id);
      const isPending = Object.values(this.#states).some((state) => PENDING_STATES.has(state));
      if (isPending && !document.hidden) this.#scheduleStateRefresh(STATE_POLL_INTERVAL_MS);
    }, delay);
  }

  /** @param {number} id */
  #renderState(id) {
    const status = this.#entries.get(id)?.element.querySelector(".status");
    const text = ` · ${this.#states[id]}`;
    if (status && id in this.#states && status.textContent !== text) status.textContent = text;
  }
}

/**
 * A progress message changes often, and its Stop button must keep the keyboard focus. If the focused button is gone,
 * the focus moves to the input, or on a touch screen, where that would open the keyboard, to the list.
 * @param {HTMLElement} previous
 * @param {HTMLElement | null} replacement
 */
function replaceKeepingFocus(previous, replacement) {
  const [oldButtons, focused] = [[...previous.querySelectorAll("button")], document.activeElement];
  const [hasFocus, newButtons] = [previous.contains(focused), replacement?.querySelectorAll("button")];
  previous.replaceWith(replacement ?? "");
  if (!hasFocus) return;
  const focusIndex = /** @type {(Element | null)[]} */ (oldButtons).indexOf(focused);
  const successor = newButtons?.length === oldButtons.length ? newButtons[focusIndex] : null;
  (successor ?? getElement(isTouchScreen() ? "scroller" : "input")).focus({ preventScroll: true });
}
