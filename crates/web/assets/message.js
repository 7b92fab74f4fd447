/** Renders one message. */

import { callApi, describeError } from "./api.js";
import { createButton, createElement, formatTime, generateKey } from "./dom.js";
import { flattenText, renderText } from "./rich-text.js";

/** @import { Draft, Message, Quote, StoredFile } from "./types.js" */

/** The server's length of an excerpt, for a quote or a conversation's title. */
const MAX_EXCERPT_LENGTH = 120;

/**
 * @param {Message} message
 * @param {(quote: Quote) => void} startReply
 * @returns {HTMLElement}
 */
export function renderMessage(message, startReply) {
  const isOwn = message.client_key !== null;
  const status = createElement("span", { className: "status" });
  const buttons = message.buttons.map(({ label, data }, index) =>
    createButton(label, index === 0 && message.buttons.length > 1 ? "primary" : "", async () => {
      const click = { key: generateKey(), message_id: message.id, data };
      status.textContent = ` · ${await callApi("clicks", click).catch(describeError)}`;
    }),
  );
  const replyButton = createButton("Reply", "reply", () =>
    startReply({ id: message.id, excerpt: getExcerpt(message) }),
  );
  const footer = [formatTime(message.at), message.reaction ? ` · ${message.reaction}` : "", status, replyButton];
  return createElement(
    "article",
    { className: isOwn ? "message own" : "message", ariaLabel: isOwn ? "You" : "Agent" },
    [
      renderQuote(message.quote),
      message.text.length > 0 ? createElement("div", { className: "body" }, renderText(message.text)) : "",
      ...message.files.map(renderFile),
      ...(buttons.length > 0 ? [createElement("div", { className: "buttons" }, buttons)] : []),
      createElement("footer", {}, footer),
    ],
  );
}

/**
 * @param {Message} message
 * @returns {string} Its text without styles, or the name of its file.
 */
export function describeMessage({ text, files }) {
  return flattenText(text).trim() || (files[0]?.name ?? "");
}

/**
 * @param {Message} message
 * @returns {string}
 */
export function getExcerpt(message) {
  return describeMessage(message).slice(0, MAX_EXCERPT_LENGTH);
}

/**
 * @param {Quote | null} quote
 * @returns {Node | string}
 */
function renderQuote(quote) {
  if (!quote) return "";
  const label = createElement("span", { className: "visually-hidden" }, ["In reply to: "]);
  return createElement("p", { className: "quote" }, [label, quote.excerpt]);
}

/**
 * @param {StoredFile} file
 * @returns {HTMLElement}
 */
function renderFile({ id, name, size, image_type }) {
  const href = `/api/files/${id}`;
  const content = image_type
    ? createElement("img", { src: href, alt: name, loading: "lazy" })
    : `${name} (${Math.ceil(size / 1000).toLocaleString()} KB)`;
  return createElement("div", {}, [createElement("a", { href, download: name }, [content])]);
}

/**
 * @param {Draft} draft
 * @param {() => void} discard
 * @returns {HTMLElement}
 */
export function renderDraft(draft, discard) {
  const text = [draft.text, ...draft.files.map((file) => file.name)].filter(Boolean).join("\n");
  const footer = draft.error
    ? [
        createElement("span", { className: "error" }, [`Not sent: ${draft.error} `]),
        createButton("Discard", "small", discard),
      ]
    : ["sending…"];
  return createElement("article", { className: "message own", ariaLabel: "You" }, [
    renderQuote(draft.quote),
    createElement("div", { className: "body" }, [text]),
    createElement("footer", {}, footer),
  ]);
}
