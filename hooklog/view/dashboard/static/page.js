// The entry point of a page that stands in one file.

import { html } from "./dom.js";
import { start } from "./start.js";
import { contents } from "./transport.js";

contents.then(async ({ runs, run, step }) => {
  const app = start(null);
  await app.load();
  const found = run.findings.length > 0 && html("span", { class: "note" }, run.verdict);
  app.toolbar.element.prepend(html("h1", { title: run.limits }, runs.runs[0], found));
  if (app.choices.step !== null || !app.data) return;
  // Whoever is sent the page should see at once what it was sent for.
  if (step !== null) await app.choose({ step, changes: true });
  else if (app.findings.findings.length) await app.openFinding(app.findings.findings[0]);
});
