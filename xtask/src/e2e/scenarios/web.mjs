// Drives the web chat. Arguments: the path of Playwright's executable, and optionally a directory for screenshots.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createRequire } from "node:module";
import { DatabaseSync } from "node:sqlite";

const [playwrightPath, screenshotDirectory] = process.argv.slice(2);
const { chromium } = createRequire(playwrightPath)("playwright-core");
const ORIGIN = "http://127.0.0.1:8787";
const PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

const runSluice = (...args) => execFileSync("sluice-web", args, { encoding: "utf8" });
const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
});
const context = await browser.newContext({ viewport: { width: 1100, height: 720 } });
context.setDefaultTimeout(90_000);
const page = await context.newPage();
const problems = [];
page.on("pageerror", (error) => problems.push(error.message));
page.on("dialog", (dialog) => problems.push(dialog.message()));
page.on("request", (request) => request.url().startsWith(ORIGIN) || problems.push(request.url()));

async function captureScreenshots(name) {
  for (const [width, height, colorScheme] of [
    [360, 720, "light"],
    [360, 720, "dark"],
    [1100, 720, "dark"],
    [1100, 720, "light"],
  ]) {
    await page.setViewportSize({ width, height });
    await page.emulateMedia({ colorScheme });
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${name} overflows`);
    await page.locator("#scroller").evaluate((scroller) => scroller.scrollTo(0, scroller.scrollHeight));
    if (screenshotDirectory)
      await page.screenshot({ path: `${screenshotDirectory}/${name}-${width}-${colorScheme}.png` });
  }
}

async function sendMessage(text) {
  await page.getByRole("textbox", { name: "Message" }).fill(text);
  await page.keyboard.press("Enter");
}

const clickButton = (name) => page.getByRole("button", { name, exact: true }).filter({ visible: true }).last().click();
const waitForText = (text) =>
  page.getByText(text).and(page.locator(":not(#announcements *)")).filter({ visible: true }).last().waitFor();

async function pressUntilFocused(key, label) {
  for (let count = 0; (await page.locator(":focus").textContent()) !== label; count++) {
    assert.ok(count < 20, `${key} does not reach ${label}`);
    await page.keyboard.press(key);
  }
}

await page.goto(ORIGIN);
await waitForText("/web:access pair");
await captureScreenshots("pairing");
await page.goto("about:blank");
await page.goto(runSluice("open").split("\n")[0]);
await clickButton("New conversation");
await waitForText("Start a conversation");
await captureScreenshots("empty");

await sendMessage("Why does CI fail on main?");
await waitForText("echo passed > result.txt");
await captureScreenshots("approval");
// By keyboard: the prompt's buttons precede the input, which gets the focus back when they are removed.
await pressUntilFocused("Shift+Tab", "Allow");
await page.keyboard.press("Enter");
await page.locator("#input:focus").waitFor();
await page.getByRole("cell", { name: "42 passed" }).waitFor();
await waitForText("answered");
assert.match(await page.locator("ins").last().innerText(), /round\(\)/);
assert.ok(await page.getByText("Show earlier messages").isHidden());
await captureScreenshots("answer");

await page
  .locator("#file-input")
  .setInputFiles({ name: "pixel.png", mimeType: "image/png", buffer: Buffer.from(PNG, "base64") });
await sendMessage("Show markup");
await waitForText("<img src=x");
assert.deepEqual(await page.locator("#messages img").evaluateAll((images) => images.map((image) => image.alt)), [
  "pixel.png",
]);

await page.getByRole("article").filter({ hasText: "42 passed" }).getByRole("button", { name: "Reply" }).click();
await waitForText("Replying to: The test failed");
await captureScreenshots("reply");
await sendMessage("Explain this");
await waitForText("The quote arrived");
await page.getByRole("log").getByText("The quote arrived").waitFor();

await sendMessage("Run forever");
await waitForText("tail -f /dev/null");
await clickButton("Allow");
await page.getByRole("button", { name: "Stop", exact: true }).waitFor();
await captureScreenshots("progress");
await clickButton("Stop");
await waitForText("Stopped");

await page.route("**/api/messages", (route) => route.abort());
await sendMessage("Written offline");
await waitForText("sending…");
await page.reload();
await waitForText("sending…");
await page.unroute("**/api/messages");
await waitForText("Received after reconnecting");
await page.reload();
await waitForText("Received after reconnecting");
assert.equal(await page.locator("#chat").getByText("Written offline").count(), 1);

await page.getByRole("textbox", { name: "Message" }).fill("/sta");
await page.getByRole("option", { name: /^\/status/ }).waitFor();
await page.keyboard.press("Enter");
await page.keyboard.press("Enter");
await waitForText(/claude --resume/);

await page.getByRole("link", { name: "Activity" }).click();
await page.getByRole("button", { name: "Replay event 1", exact: true }).waitFor();
await captureScreenshots("activity");

const history = new DatabaseSync(`${JSON.parse(runSluice("status", "--json")).state_dir}/history/chat.db`, {
  timeout: 10_000,
});
history.exec(`
  WITH RECURSIVE numbers (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM numbers WHERE number < 5000)
  INSERT INTO messages (chat, revision, conversation, is_inbound, dedup_key, at, text, buttons)
  SELECT sender_id, 0, '', 0, number, 0, json_array('Message ' || number), '[]' FROM numbers, browsers WHERE was_paired`);
await page.goto("about:blank");
await page.goto(ORIGIN);
await waitForText("Message 5000");
assert.equal(await page.locator("#messages article").count(), 50);
await clickButton("Show earlier messages");
await waitForText("Message 4901");
const byteCount = await page.evaluate(() =>
  performance
    .getEntries()
    .filter(({ name }) => !name.includes("/api/"))
    .reduce((sum, entry) => sum + (entry.decodedBodySize ?? 0), 0),
);
assert.ok(byteCount > 0 && byteCount < 150_000, `the page has ${byteCount} bytes`);
assert.deepEqual(problems, []);
await browser.close();
