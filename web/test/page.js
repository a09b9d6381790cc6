// Drives a page that `tg plan --html` wrote, in headless Chromium. tests/suite/page.rs runs it.
//
//     node web/test/page.js PAGE.html [FOLDER]
//
// It prints what it found as JSON. With a folder, it leaves there a picture of each view, light and dark.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const [file, pictures] = process.argv.slice(2);
const folders = (process.env.PATH ?? "").split(delimiter);
const candidates = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) =>
  folders.map((at) => join(at, name)),
);
const executablePath = process.env.CHROMIUM ?? candidates.find(existsSync);
assert(executablePath, "Chromium is needed: install it, or give its path in CHROMIUM");

const browser = await chromium.launch({ executablePath });
try {
  const page = await browser.newPage({ viewport: { width: 1366, height: 768 } });
  /** @type {string[]} */
  const faults = [];
  page.on("console", (message) => ["error", "warning"].includes(message.type()) && faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`));
  page.on("request", (request) => /^(file|data):/.test(request.url()) || faults.push(`a request: ${request.url()}`));
  const open = (/** @type {string} */ name) => page.getByRole("tab", { name }).click();
  const aside = () => page.locator("aside").innerText();

  const start = performance.now();
  await page.goto(pathToFileURL(file).href);
  await page.locator("main table").first().waitFor();
  const seconds = { load: (performance.now() - start) / 1000, slowestView: 0 };
  for (const name of await page.getByRole("tab").allInnerTexts()) {
    const before = performance.now();
    await open(name.toLowerCase());
    await page.locator("main > *").waitFor();
    seconds.slowestView = Math.max(seconds.slowestView, (performance.now() - before) / 1000);
    for (const colorScheme of pictures ? /** @type {const} */ (["dark", "light"]) : []) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: join(pictures, `${name.toLowerCase()}-${colorScheme}.png`) });
    }
  }

  // What is chosen in the source is chosen in the graph, and the other way round.
  await open("source");
  const source = await page.locator("main").innerText();
  await page.locator("main tr[tabindex]:not(.selected)").last().click();
  const fromSource = await aside();
  await open("graph");
  assert.equal(await aside(), fromSource);
  for (const step of await page.locator("main .steps").first().locator("button").all()) {
    await step.click();
    assert((await page.locator("main svg .node").count()) > 0, `no graph after ${await step.innerText()}`);
  }
  await page.locator("main svg .node:not(.selected)").first().click();
  assert.notEqual(await aside(), fromSource);
  assert((await page.locator("main svg .node.selected").count()) > 0);

  await open("timeline");
  const range = () => page.locator("main .tools .note").first().innerText();
  const whole = await range();
  await page.getByRole("button", { name: "zoom in" }).click();
  assert.notEqual(await range(), whole);
  // A measured lane may outlast the prediction by any factor, so only the start of the critical path has a known place.
  await page.getByRole("button", { name: "fit" }).click();
  assert.equal(await range(), whole);
  await page.locator("canvas").click({ position: { x: 185, y: 36 } });
  const timeline = await page.locator("main").innerText();
  assert.match(await page.getByRole("status").innerText(), / from /);

  assert.deepEqual(faults, []);
  console.log(JSON.stringify({ seconds, source, timeline }));
} finally {
  await browser.close();
}
