// The key below the heatmap.

import { html, replace } from "./dom.js";

const LEAST_TICK_GAP = 0.17;

export function drawLegend(element, { scale, colors, panels }) {
  const ticks = [];
  // The ends go first, so that they are never the ones left out.
  for (const value of [scale.ticks[0], scale.ticks.at(-1), ...scale.ticks]) {
    const position = scale.position(value);
    const isClear = ticks.every((other) => Math.abs(other.position - position) >= LEAST_TICK_GAP);
    if (isClear) ticks.push({ value, position });
  }
  ticks.sort((a, b) => a.position - b.position);
  const swatch = (kind, label, backgroundColor = "") =>
    html("span", { class: "key" }, html("i", { class: kind, style: { backgroundColor } }), label);
  replace(
    element,
    html(
      "div",
      { class: "ramp" },
      html("i", { style: { background: `linear-gradient(to right, ${colors.stops.join(", ")})` } }),
      ticks.map(({ value, position }) =>
        html(
          "span",
          { style: { left: `${100 * position}%` } },
          (position < 1e-9 && scale.beyond[0] ? "≤" : position > 1 - 1e-9 && scale.beyond[1] ? "≥" : "") +
            scale.format(value),
        ),
      ),
    ),
    scale.position(0) < 0 &&
      panels.some(({ shown }) => shown.includes(0)) &&
      swatch("zero", "zero", colors.zero),
    swatch("nonfinite", "NaN or inf", colors.nonfinite),
    swatch("missing", "no value"),
    panels.some(({ marks }) => marks.length) && swatch("mark", "finding"),
    html("span", { class: "keys" }, "drag zooms · arrows move · − + fold"),
  );
}
