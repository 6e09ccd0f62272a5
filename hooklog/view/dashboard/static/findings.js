// The list of findings, and the metric that shows each one best.

import { NONFINITE, fetchGrid } from "./api.js";
import { html, replace } from "./dom.js";
import { nearest } from "./numbers.js";
import { layerOf } from "./view.js";

const GRADIENTS = ["grad_output_norm", "grad_norm"];
const EVIDENCE = new Map([
  ["nonfinite", ["activation_std", ...GRADIENTS, "weight_norm"]],
  ["dead_units", ["dead_units", "activation_zeros"]],
  ["saturation", ["activation_std"]],
  ["vanishing_gradient", GRADIENTS],
  ["exploding_gradient", GRADIENTS],
  ["exploding_activation", ["activation_std"]],
  ["no_gradient", ["grad_norm"]],
  ["not_updated", ["update_ratio", "grad_norm"]],
]);

export class Findings {
  /** `onOpen` gets a finding with the index of its run as `panel`. */
  constructor(onOpen) {
    this.onOpen = onOpen;
    this.element = html("section", { class: "findings", "aria-label": "Findings" });
  }

  show(runs) {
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
        html("span", { class: "kind" }, finding.kind.replaceAll("_", " ")),
        runs.length > 1 && html("span", { class: "run-name" }, runs[finding.panel].name),
        html("code", {}, finding.layer),
        html("span", { class: "message" }, finding.message),
      );
    replace(this.element, findings.length ? findings.map(item) : html("p", {}, "No findings."));
  }
}

/** The first metric in which the finding can be seen, or undefined. */
export async function evidenceFor(run, { kind, layer, step }) {
  let fallback;
  for (const name of EVIDENCE.get(kind) ?? []) {
    const metric = run.metrics.find((candidate) => candidate.name === name);
    if (!metric) continue;
    const { names, steps, states, rowOf } = await fetchGrid(run, name);
    const own = names.filter((row) => row === layer || layerOf([run], row, metric.of_parameters) === layer);
    if (own.length === 0) continue;
    const isNonfinite = (row) => states[rowOf.get(row) * steps.length + nearest(steps, step)] & NONFINITE;
    if (kind !== "nonfinite" || own.some(isNonfinite)) return name;
    fallback ??= name;
  }
  return fallback;
}
