/** Messages that the server has not confirmed. They are kept in IndexedDB, and sent in order until it does. */

import { ApiError, callApi, describeError, sleep } from "./api.js";

/** @import { Draft, Message } from "./types.js" */

const RETRY_DELAY_MS = 1000;

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function awaitRequest(request) {
  return new Promise((resolve, reject) => {
    request.addEventListener("success", () => resolve(request.result));
    request.addEventListener("error", () => reject(request.error));
  });
}

export class DraftQueue {
  /** @type {Draft[]} */
  drafts = [];
  /** Called when `drafts` changes, with the stored message if the server has confirmed one. */
  onChange = /** @param {Message} [_confirmed] */ (_confirmed) => {};
  #database;
  #isSending = false;

  /** @param {IDBDatabase} database */
  constructor(database) {
    this.#database = database;
  }

  /** @returns {Promise<DraftQueue>} A queue with the drafts of every session that this browser has had. */
  static async open() {
    const request = indexedDB.open("sluice");
    request.addEventListener("upgradeneeded", () => request.result.createObjectStore("drafts", { keyPath: "key" }));
    const queue = new DraftQueue(await awaitRequest(request));
    queue.drafts = await awaitRequest(queue.#openStore().getAll());
    return queue;
  }

  /** @param {string} senderId The drafts of other sessions are never sent. */
  selectSender(senderId) {
    this.drafts = this.drafts.filter((draft) => draft.sender_id === senderId).toSorted((a, b) => a.at - b.at);
  }

  /** @param {Draft} draft */
  async addDraft(draft) {
    await awaitRequest(this.#openStore().put(draft));
    this.drafts.push(draft);
    this.onChange();
    void this.sendDrafts();
  }

  /**
   * @param {Draft} draft
   * @param {Message} [confirmed]
   */
  removeDraft(draft, confirmed) {
    this.#openStore().delete(draft.key);
    this.drafts = this.drafts.filter((other) => other !== draft);
    this.onChange(confirmed);
  }

  /** The server deduplicates by `key`, so a retry or a second tab doubles nothing. */
  async sendDrafts() {
    if (this.#isSending) return;
    this.#isSending = true;
    while (true) {
      const draft = this.drafts.find(({ error }) => !error);
      if (!draft) break;
      const age_ms = Math.max(0, Date.now() - draft.at);
      const form = new FormData();
      const { key, conversation, text, quote } = draft;
      form.set("message", JSON.stringify({ key, conversation, text, reply_to: quote?.id, age_ms }));
      for (const file of draft.files) form.append("file", file);
      try {
        this.removeDraft(draft, await callApi("messages", form));
      } catch (error) {
        if (error instanceof ApiError && error.isTransient) {
          await sleep(RETRY_DELAY_MS);
        } else {
          draft.error = describeError(error);
          this.onChange();
        }
      }
    }
    this.#isSending = false;
  }

  /** @returns {IDBObjectStore} */
  #openStore() {
    return this.#database.transaction("drafts", "readwrite").objectStore("drafts");
  }
}
