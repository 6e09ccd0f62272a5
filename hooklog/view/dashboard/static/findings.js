// The list of findings, or what was checked where there are none, and the open finding's whole text.

import { heading, html, note, replace } from "./dom.js";
import { plural } from "./numbers.js";

const kindOf = ({ kind }) => kind.replaceAll("_", " ");

/** Those of all runs, earliest first, each with its run's index as `panel` and a `key` for the address. */
export const findingsOf = (runs) =>
  runs
    .flatMap((run, panel) =>
      run.findings.map((finding) => ({
        ...finding,
        panel,
        key: `${panel}:${finding.kind}:${finding.layer}`,
      })),
    )
    .sort((a, b) => a.step - b.step);

export class Findings {
  /** `onOpen` gets one of `findingsOf`. */
  constructor(onOpen) {
    this.onOpen = onOpen;
    this.count = html("b", { class: "count" });
    this.list = html("div", { class: "list" });
    this.checked = html("div", { class: "checked" });
    const attributes = { class: "findings", "aria-label": "Findings" };
    this.element = html("section", attributes, this.count, this.list, this.checked);
    this.advice = html("section", { class: "advice", "aria-label": "Open finding", hidden: true });
  }

  /** `kinds` has the meaning of each kind. */
  show(runs, kinds) {
    const findings = findingsOf(runs);
    const runName = (run) =>
      runs.length > 1 && html("span", { class: "run-name", title: run.name }, run.label);
    const isSaidBelow = (run, panel) =>
      runs.slice(panel + 1).some((next) => !next.findings.length && next.limits === run.limits);
    const limitsOf = (run, panel) => !isSaidBelow(run, panel) && note(run.limits);
    const verdict = (run, panel) =>
      run.findings.length === 0 &&
      html("p", { class: `run-${panel}` }, runName(run), run.verdict, " ", limitsOf(run, panel));
    replace(this.checked, runs.map(verdict));

    const [names, content] = [JSON.stringify(runs.map(({ name }) => name)), JSON.stringify(findings)];
    // Redrawing the same list would lose its scroll position.
    if (names === this.names && content === this.content) return;
    const known = names === this.names && new Set(this.findings.map(({ key }) => key));
    Object.assign(this, { names, content, findings, kinds });
    const item = (finding) =>
      html(
        "button",
        {
          class: `finding run-${finding.panel}`,
          "data-key": finding.key,
          title: finding.message,
          onclick: () => this.onOpen(finding),
        },
        html("span", { class: "step" }, `step ${finding.step}`),
        html("span", { class: "kind", title: kinds[finding.kind] }, kindOf(finding)),
        runName(runs[finding.panel]),
        html("code", {}, finding.layer),
        html("span", { class: "message" }, finding.message),
      );
    replace(this.count, plural(findings.length, "finding")).hidden = findings.length === 0;
    replace(this.list, findings.map(item));
    if (known) this.scrollTo(findings.findLastIndex(({ key }) => !known.has(key)));
  }

  /** Marks the finding with this key, if there is one, and gives its text in the side panel. */
  open(key) {
    const at = this.findings.findIndex((finding) => finding.key === key);
    [...this.list.children].forEach((item, index) => item.setAttribute("aria-current", index === at));
    const finding = this.findings[at];
    this.advice.hidden = !finding;
    const isNew = key !== this.key;
    this.key = key;
    if (!finding) return;
    const title = html(
      "span",
      { title: this.kinds[finding.kind] },
      kindOf(finding),
      " in ",
      html("code", {}, finding.layer),
    );
    replace(
      this.advice,
      heading(title, `step ${finding.step}`),
      html("p", { class: "verdict" }, finding.message),
    );
    if (!isNew) return;
    this.scrollTo(at);
    this.advice.parentElement.scrollTop = 0;
  }

  /** Not `scrollIntoView`, which would also scroll a notebook around the page. */
  scrollTo(index) {
    const { list } = this;
    const item = list.children[index];
    if (!item) return;
    const least = item.offsetTop + item.offsetHeight - list.clientHeight;
    list.scrollTop = Math.max(least, Math.min(list.scrollTop, item.offsetTop));
  }
}
