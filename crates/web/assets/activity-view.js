/** The approvers' view of sessions, the queue and the log. */

import { callApi, describeError } from "./api.js";
import { createButton, createElement, formatTime, getElement } from "./dom.js";

/** @import { Activity, LogEntry } from "./types.js" */

/** @param {string} [errorText] The error of the last action. */
export async function showActivity(errorText) {
  const content = await callApi("activity").then(renderActivity, (error) => [renderError(describeError(error))]);
  const container = getElement("activity-content");
  if (container.contains(document.activeElement)) getElement("activity").focus({ preventScroll: true });
  container.replaceChildren(...(errorText ? [renderError(errorText)] : []), ...content);
}

/**
 * @param {Activity} activity
 * @returns {HTMLElement[]}
 */
function renderActivity({ sessions, pending_count, problems, queued, entries }) {
  const sessionItems = sessions.map(({ name, project, role, reason }) =>
    renderRecord([role, project, reason], name, ""),
  );
  /** @param {LogEntry} entry */
  const renderEntry = (entry) =>
    renderRecord([formatTime(entry.at), entry.state, entry.sender], entry.text, renderAction(entry));
  return [
    ...problems.map(renderError),
    ...renderSection("Sessions", sessionItems, "No session is running."),
    ...renderSection(`Queue (${pending_count})`, queued.map(renderEntry), "No event is waiting."),
    ...renderSection("Recent activity", entries.map(renderEntry), "Nothing has arrived yet."),
  ];
}

/**
 * @param {string} title
 * @param {HTMLElement[]} items
 * @param {string} emptyText
 * @returns {HTMLElement[]}
 */
function renderSection(title, items, emptyText) {
  const content =
    items.length > 0
      ? createElement("ul", { className: "records" }, items)
      : createElement("p", { className: "muted" }, [emptyText]);
  return [createElement("h2", {}, [title]), content];
}

/**
 * @param {string[]} labels
 * @param {string} text
 * @param {Node | string} action
 * @returns {HTMLElement}
 */
function renderRecord(labels, text, action) {
  const lines = [
    createElement("p", {}, [text]),
    createElement("p", { className: "muted" }, [labels.filter(Boolean).join(" · ")]),
  ];
  return createElement("li", {}, [createElement("div", {}, lines), action]);
}

/**
 * @param {LogEntry} entry
 * @returns {Node | string}
 */
function renderAction({ event_id, state }) {
  if (event_id === null) return "";
  const [label, action] = state === "queued" ? ["Discard", "discard"] : ["Replay", "replay"];
  const button = createButton(label, "small", async () => {
    await showActivity(await callApi(`activity/${action}`, { event_id }).then(() => "", describeError));
  });
  return Object.assign(button, { ariaLabel: `${label} event ${event_id}` });
}

/**
 * @param {string} text
 * @returns {HTMLElement}
 */
function renderError(text) {
  return createElement("p", { className: "error", role: "alert" }, [text]);
}
