/** Logs in or pairs, then connects the views to the server's stream of changes. */

import { showActivity } from "./activity-view.js";
import { ApiError, callApi, describeError, sleep } from "./api.js";
import { ChatView } from "./chat-view.js";
import { Composer } from "./composer.js";
import { createElement, generateKey, getElement, isTouchScreen, showText } from "./dom.js";
import { DraftQueue } from "./drafts.js";
import { getExcerpt } from "./message.js";
import { renderText } from "./rich-text.js";

/** @import { Message, Session } from "./types.js" */
/** @typedef {Extract<Session, { is_paired: true }>} PairedSession */

const RETRY_DELAY_MS = 1000;

/** @returns {string} The ID of the conversation in the address. */
function getRoutedConversation() {
  return /^#([0-9a-f]{16})$/.exec(location.hash)?.[1] ?? "";
}

/** @returns {Promise<PairedSession>} */
async function waitForPairing() {
  // The code is in the fragment, which reaches no log or link preview.
  const loginCode = /^#login=(\w+)$/.exec(location.hash)?.[1];
  if (loginCode) history.replaceState(null, "", "/");
  /** @type {{ login_code?: string, conversation?: string }} */
  let request = { login_code: loginCode, conversation: getRoutedConversation() };
  for (let shownJson = ""; ; await sleep(RETRY_DELAY_MS)) {
    /** @type {import("./types.js").TextNode[]} */
    let text;
    try {
      /** @type {Session} */
      const session = await callApi("session", request);
      request = {};
      if (session.is_paired) return session;
      const intro = session.pairing_text ?? ["This browser is not paired."];
      text = [...intro, "\n\nFor a login link, run ", { style: "code", children: ["sluice-web open"] }];
    } catch (error) {
      if (!(error instanceof ApiError && error.isTransient)) throw error;
      text = [`${error.message}. Retrying…`];
    }
    // Rendering the same text again would clear the user's selection.
    if (shownJson !== JSON.stringify(text)) {
      shownJson = JSON.stringify(text);
      getElement("entry-content").replaceChildren(createElement("div", { className: "body" }, renderText(text)));
    }
  }
}

/** @param {boolean} isOpen Whether the list of conversations covers a narrow window. */
function setMenuOpen(isOpen) {
  const menu = getElement("menu");
  if (isOpen === (menu.ariaExpanded === "true")) return;
  menu.ariaExpanded = String(isOpen);
  getElement("app").classList.toggle("menu-open", isOpen);
  (isOpen ? getElement("new-conversation") : menu).focus();
}

class App {
  /** @type {Map<string, string>} Each conversation's title, oldest first. */
  #titles;
  /** @type {Set<string>} */
  #unread = new Set();
  #revision;
  #chat;
  #composer;
  /** @type {EventSource | undefined} */
  #source;

  /**
   * @param {PairedSession} session
   * @param {DraftQueue} queue
   */
  constructor(session, queue) {
    this.#titles = new Map(session.conversations.map(({ id, title }) => [id, title]));
    this.#revision = session.revision;
    this.#chat = new ChatView(queue, (quote) => {
      this.#composer.setQuote(quote);
      getElement("input").focus();
    });
    this.#chat.applyMessages(session.open_prompts);
    queue.onChange = (confirmed) => this.#applyMessages(confirmed ? [confirmed] : []);
    this.#composer = new Composer(session.commands, session.max_file_size, async (text, files, quote) => {
      const conversation = this.#chat.conversation ?? "";
      await queue.addDraft({
        key: generateKey(),
        sender_id: session.sender_id,
        conversation,
        at: Date.now(),
        text,
        files,
        quote,
      });
      this.#chat.scrollToEnd();
    });
    showText("banner", session.banner);
    getElement("activity-link").hidden = !session.is_approver;
    getElement("new-conversation").addEventListener("click", () => (location.hash = generateKey()));
    const menu = getElement("menu");
    menu.addEventListener("click", () => setMenuOpen(menu.ariaExpanded !== "true"));
    getElement("sidebar").addEventListener("click", () => setMenuOpen(false));
    addEventListener("keydown", (event) => event.key === "Escape" && setMenuOpen(false));
    getElement("skip").addEventListener("click", () => getElement("input").focus());
    getElement("refresh").addEventListener("click", () => showActivity());
    addEventListener("hashchange", () => this.#showRoute(null));
    document.addEventListener("visibilitychange", () => this.#subscribe());
    getElement("entry").hidden = true;
    getElement("app").hidden = false;
    this.#showRoute(session.messages);
    this.#subscribe();
    void queue.sendDrafts();
  }

  /** @param {Message[] | null} newestPage Of the routed conversation, if it is already loaded. */
  #showRoute(newestPage) {
    if (location.hash.startsWith("#login=")) return location.reload();
    const isActivity = location.hash === "#activity";
    getElement("chat").hidden = isActivity;
    getElement("activity").hidden = !isActivity;
    getElement("skip").hidden = isActivity;
    if (isActivity) {
      getElement("activity").focus();
      void showActivity();
    } else {
      const conversation = getRoutedConversation();
      this.#composer.setQuote(null);
      this.#unread.delete(conversation);
      void this.#chat.showConversation(conversation, newestPage);
      if (!isTouchScreen()) getElement("input").focus();
    }
    this.#renderNavigation();
  }

  #renderNavigation() {
    const current = getElement("chat").hidden ? null : this.#chat.conversation;
    /** @type {[string, string][]} */
    const conversations = [["", "Main"], ...[...this.#titles].toReversed()];
    const items = conversations.map(([id, title]) => {
      const link = createElement("a", { href: `#${id}`, className: this.#unread.has(id) ? "unread" : "" }, [title]);
      if (this.#unread.has(id)) link.ariaLabel = `${title}, unread`;
      link.ariaCurrent = id === current ? "page" : null;
      return createElement("li", {}, [link]);
    });
    const list = getElement("conversations");
    const focusedTarget = list.querySelector(":focus")?.getAttribute("href");
    list.replaceChildren(...items);
    [...list.querySelectorAll("a")].find((link) => link.getAttribute("href") === focusedTarget)?.focus();
    getElement("activity-link").ariaCurrent = current === null ? "page" : null;
    getElement("title").textContent =
      current === null ? "Activity" : (new Map(conversations).get(current) ?? "New conversation");
  }

  /** @param {Message[]} messages */
  #applyMessages(messages) {
    this.#chat.applyMessages(messages);
    const previousCount = this.#titles.size + this.#unread.size;
    for (const message of messages) {
      const { conversation } = message;
      if (conversation !== this.#chat.conversation) this.#unread.add(conversation);
      if (conversation && !this.#titles.has(conversation)) this.#titles.set(conversation, getExcerpt(message));
    }
    if (this.#titles.size + this.#unread.size !== previousCount) this.#renderNavigation();
  }

  /**
   * Resumes from the last revision, so that a dropped connection loses and doubles nothing. A hidden tab keeps no
   * stream, because a browser opens only six HTTP/1.1 connections to a server.
   */
  #subscribe() {
    this.#source?.close();
    if (document.hidden) return;
    const source = new EventSource(`/api/changes?after=${this.#revision}`);
    this.#source = source;
    source.addEventListener("open", () => {
      showText("connection", null);
      void this.#chat.resumeLoading();
    });
    source.addEventListener("message", (event) => {
      this.#revision = Number(event.lastEventId);
      this.#applyMessages(JSON.parse(event.data));
    });
    source.addEventListener("error", async () => {
      source.close();
      await sleep(RETRY_DELAY_MS);
      /** @type {Session | null} */
      const session = await callApi("session", {}).catch(() => null);
      if (session && !session.is_paired) return location.reload();
      if (!session) showText("connection", "Offline. Messages that you send are kept until the server is back.");
      this.#subscribe();
    });
  }
}

try {
  const [session, queue] = await Promise.all([waitForPairing(), DraftQueue.open()]);
  queue.selectSender(session.sender_id);
  void new App(session, queue);
} catch (error) {
  const retryLink = createElement("a", { href: "/" }, ["Continue"]);
  getElement("entry-content").replaceChildren(
    createElement("p", { className: "error" }, [describeError(error)]),
    retryLink,
  );
}
