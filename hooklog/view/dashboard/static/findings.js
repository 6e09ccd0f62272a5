// The list of findings.

import { html, replace } from "./dom.js";

export class Findings {
  /** `onOpen` gets a finding with the index of its run as `panel`. */
  constructor(onOpen) {
    this.onOpen = onOpen;
    this.element = html("section", { class: "findings", "aria-label": "Findings" });
  }

  /** `kinds` has the meaning of each kind. */
  show(runs, kinds) {
    const findings = runs
      .flatMap((run, panel) => run.findings.map((finding) => ({ ...finding, panel })))
      .sort((a, b) => a.step - b.step);
    const content = JSON.stringify([findings, runs.map(({ name }) => name)]);
    // Redrawing the same list would lose its focus and scroll position.
    if (content === this.content) return;
    this.content = content;
    const item = (finding) =>
      html(
        "button",
        {
          class: `finding run-${finding.panel}`,
          title: finding.message,
          onclick: () => this.onOpen(finding),
        },
        html("span", { class: "step" }, `step ${finding.step}`),
        html("span", { class: "kind", title: kinds[finding.kind] }, finding.kind.replaceAll("_", " ")),
        runs.length > 1 && html("span", { class: "run-name" }, runs[finding.panel].name),
        html("code", {}, finding.layer),
        html("span", { class: "message" }, finding.message),
      );
    replace(this.element, findings.length ? findings.map(item) : html("p", {}, "No findings."));
  }
}
