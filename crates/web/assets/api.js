/** Requests to the server. */

export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if there was no response.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    /** Whether the same request may succeed later. */
    this.isTransient = status === 0 || status === 429 || status >= 500;
  }
}

/**
 * Sends a POST request if there is a `body`, and otherwise a GET request.
 * @param {string} path Relative to `/api/`.
 * @param {object} [body]
 * @returns {Promise<any>} The response's JSON.
 */
export async function callApi(path, body) {
  /** @type {RequestInit} */
  const options = body === undefined ? {} : { method: "POST" };
  if (body instanceof FormData) {
    options.body = body;
  } else if (body !== undefined) {
    Object.assign(options, { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
  }
  let response, text;
  try {
    response = await fetch(`/api/${path}`, options);
    text = await response.text();
  } catch {
    throw new ApiError(0, "The server is unreachable");
  }
  if (!response.ok) throw new ApiError(response.status, text || `HTTP ${response.status}`);
  return JSON.parse(text);
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function describeError(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
