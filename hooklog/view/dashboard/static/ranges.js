// The controls below the heatmap: the range of the colours, and that of the steps.

import { html } from "./dom.js";

export class Ranges {
  constructor(onChoose) {
    const number = (key, label, attributes) =>
      html("input", {
        type: "number",
        "aria-label": label,
        ...attributes,
        onchange: ({ target }) =>
          onChoose({ [key]: target.value === "" ? null : target.valueAsNumber / this.unitOf(key) }),
      });
    this.inputs = {
      low: number("low", "Lowest colour", { step: "any", placeholder: "min" }),
      high: number("high", "Highest colour", { step: "any", placeholder: "max" }),
      from: number("from", "First step", { placeholder: "first" }),
      to: number("to", "Last step", { placeholder: "last" }),
    };
    this.clip = html("input", { type: "checkbox", onchange: () => onChoose({ clip: this.clip.checked }) });
    this.reset = html("button", { onclick: () => onChoose({ from: null, to: null }) }, "All steps");
    this.percent = html("span", {}, "%");
    const { low, high, from, to } = this.inputs;
    this.element = html(
      "div",
      { class: "ranges" },
      html("span", {}, "Colours", low, "to", high, this.percent),
      html(
        "label",
        { title: "Leave the highest and lowest 2% of the cells out of the range" },
        this.clip,
        "Clip outliers",
      ),
      html("span", { title: "Or drag across the heatmap to zoom" }, "Steps", from, "to", to, this.reset),
    );
  }

  /** The colours of a share are typed in percent, as the legend shows them. */
  unitOf(key) {
    return !this.percent.hidden && (key === "low" || key === "high") ? 100 : 1;
  }

  show(choices, metric) {
    this.percent.hidden = metric.kind !== "share";
    for (const [key, input] of Object.entries(this.inputs)) {
      // A refresh must not take half-typed text.
      if (choices[key] === this.shown?.[key]) continue;
      input.value = choices[key] === null ? "" : Number((choices[key] * this.unitOf(key)).toPrecision(15));
    }
    this.shown = { ...choices };
    this.clip.checked = choices.clip;
    this.reset.setAttribute("aria-disabled", choices.from === null && choices.to === null);
  }
}
