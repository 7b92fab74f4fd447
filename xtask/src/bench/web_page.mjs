// Measures the web chat's page in Chromium, with an empty history and with 5,000 messages.
// Usage: node web_page.mjs SLUICE_WEB PLAYWRIGHT_DIRECTORY
// PLAYWRIGHT_DIRECTORY contains `node_modules/playwright-core`. `chromium` must be on the PATH.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposableSync } from "node:fs";
import { createRequire } from "node:module";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { setTimeout } from "node:timers/promises";

const LOAD_COUNT = 15;
const MESSAGE_COUNT = 5000;
const FRAME_COUNT = 300;
const ANSWER = [
  "The test failed because ",
  { style: "code", children: ["round"] },
  " truncates half cents. The fix:\n",
  { style: "block", language: "diff", code: "-amount.trunc()\n+amount.round()" },
  {
    style: "table",
    rows: [
      ["Suite", "Result"],
      ["invoice", "42 passed"],
    ],
  },
];

const [binary, playwrightDirectory] = process.argv.slice(2);
if (!playwrightDirectory) throw new Error("Usage: node web_page.mjs SLUICE_WEB PLAYWRIGHT_DIRECTORY");
const { chromium } = createRequire(resolve(playwrightDirectory, "package.json"))("playwright-core");

/** @returns {Promise<number>} */
async function findFreePort() {
  await using listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  return listener.address().port;
}

/**
 * @param {number[]} values In milliseconds.
 * @returns {string}
 */
function formatDistribution(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const formatQuantile = (fraction) => `${sorted[Math.ceil(fraction * sorted.length) - 1].toFixed(1)} ms`;
  return `median ${formatQuantile(0.5)}, 95th percentile ${formatQuantile(0.95)}, maximum ${formatQuantile(1)}`;
}

/** Runs in the page. It is usable once a frame has shown the input, with messages or with the empty state. */
function observeUsableTime() {
  globalThis.usableTime = new Promise((resolve) => {
    const checkFrame = () => {
      const isUsable = document.querySelector("#app:not([hidden]) :is(#messages article, #empty:not([hidden]))");
      // A task that is queued in an animation frame runs after that frame is painted.
      if (isUsable) globalThis.setTimeout(() => resolve(performance.now()));
      else requestAnimationFrame(checkFrame);
    };
    checkFrame();
  });
}

/**
 * Loads the page in new tabs. The server forbids caching, so each load fetches every file.
 * @param {import("playwright-core").BrowserContext} context
 * @param {string} origin
 * @returns {Promise<string>}
 */
async function measureLoads(context, origin) {
  const times = [];
  while (times.length < LOAD_COUNT) {
    const page = await context.newPage();
    await page.goto(origin);
    times.push(await page.evaluate(() => globalThis.usableTime));
    await page.close();
  }
  return formatDistribution(times);
}

/**
 * Runs in the page: scrolls up by 60 pixels in each frame.
 * @param {number} frameCount
 * @returns {Promise<number[]>} The intervals between the frames.
 */
async function measureScrolling(frameCount) {
  const [scroller, times] = [document.getElementById("scroller"), []];
  while (times.length <= frameCount) {
    times.push(await new Promise(requestAnimationFrame));
    scroller.scrollTop = scroller.scrollTop > 0 ? scroller.scrollTop - 60 : scroller.scrollHeight;
  }
  return times.slice(1).map((time, index) => time - times[index]);
}

using directory = mkdtempDisposableSync(join(tmpdir(), "sluice-bench-"));
const port = await findFreePort();
const origin = `http://127.0.0.1:${port}`;
const env = { HOME: directory.path, WEB_STATE_DIR: directory.path, WEB_LISTEN_PORT: `${port}`, SLUICE_LOG: "warn" };
using server = spawn(resolve(binary), ["listen"], { env, stdio: ["ignore", "ignore", "inherit"] });
while (!(await fetch(origin).catch(() => null))) {
  if (server.exitCode !== null) throw new Error(`${binary} exited with code ${server.exitCode}`);
  await setTimeout(50);
}
await using browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
});
const context = await browser.newContext({ viewport: { width: 1100, height: 720 } });
await context.addInitScript(observeUsableTime);
const page = await context.newPage();
await page.goto(execFileSync(resolve(binary), ["open", "--no-browser"], { env, encoding: "utf8", stdio: "pipe" }));
const byteCount = await page.evaluate(async () => {
  await globalThis.usableTime;
  const files = performance.getEntries().filter(({ name }) => !name.includes("/api/"));
  return files.reduce((sum, entry) => sum + (entry.decodedBodySize ?? 0), 0);
});
await page.goto("about:blank");
console.log(`Page size: ${byteCount} bytes`);
console.log(`Usable, empty history: ${await measureLoads(context, origin)}`);

using history = new DatabaseSync(join(directory.path, "history/chat.db"), { timeout: 10_000 });
history
  .prepare(`
    WITH RECURSIVE numbers (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM numbers WHERE number < ?)
    INSERT INTO messages (chat, revision, conversation, is_inbound, dedup_key, at, text, buttons)
    SELECT sender_id, number, '', number % 2, number, 0, iif(number % 4, json_array('Message ' || number), ?), '[]'
    FROM numbers, browsers`)
  .run(MESSAGE_COUNT, JSON.stringify(ANSWER));
console.log(`Usable, ${MESSAGE_COUNT} messages: ${await measureLoads(context, origin)}`);

await page.goto(origin);
await page.evaluate(() => globalThis.usableTime);
console.log(`Frame interval, newest page: ${formatDistribution(await page.evaluate(measureScrolling, FRAME_COUNT))}`);
const pageTimes = await page.evaluate(async () => {
  const [button, list] = ["load-older", "messages"].map((id) => document.getElementById(id));
  const times = [];
  while (!button.hidden) {
    const startTime = performance.now();
    button.click();
    while (list.ariaBusy) await new Promise(requestAnimationFrame);
    times.push(performance.now() - startTime);
  }
  return times;
});
console.log(`Loading an earlier page: ${formatDistribution(pageTimes)}`);
const renderedCount = await page.locator("#messages article").count();
const intervals = await page.evaluate(measureScrolling, FRAME_COUNT);
console.log(`Frame interval, ${renderedCount} messages rendered: ${formatDistribution(intervals)}`);
